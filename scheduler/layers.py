"""A converted model as a chain of layers: where it can be cut, and which parameters each piece needs."""

import copy
from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from mhc_compile.kernels.private_torch import own_buffers, own_parameters, tree_flatten, tree_map_only
from mhc_compile.passes.capture.facts import facts
from mhc_compile.passes.capture.inputs import Inputs, run_on_inputs
from mhc_compile.passes.capture.recorder import Capture, Visit, capture
from mhc_compile.passes.detect.candidates import reach, sources
from mhc_compile.runtime.connection import Connection
from mhc_compile.runtime.sites import LiveSite, sites_of


@dataclass
class Layer:
    sites: list[LiveSite]
    entry: str
    """The path of the module whose call starts the layer: its block or, without one, its first connection."""
    trunk: Node
    """The streams that enter it."""
    argument: int
    """Which leaf of the entry's arguments they are."""
    returns: tuple[int, Any] | None
    """Which leaf of the block's output the trunk is, and the output's structure. None if it cannot be stood in for."""
    start: int
    nodes: list[Node] = field(default_factory=list)
    """Its ops. The first layer includes the embedding, and the last one the head."""
    parameters: set[str] = field(default_factory=set)
    obstacle: str | None = None
    """Why the model cannot be cut before it."""


def weightless(model: nn.Module) -> nn.Module:
    """A copy on the meta device."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        for value in (*own_parameters(module).values(), *own_buffers(module).values(), *vars(module).values()):
            if isinstance(value, Tensor) and id(value) not in memo:
                empty = torch.empty_like(value, device="meta")
                memo[id(value)] = nn.Parameter(empty, value.requires_grad) if isinstance(value, nn.Parameter) else empty
    return copy.deepcopy(model, memo)


def on_meta(inputs: Inputs) -> Inputs:
    return tree_map_only(Tensor, lambda x: torch.empty_like(x, device="meta"), inputs)


def _trunk_leaf(leaves: list[Any], site: LiveSite) -> int | None:
    widths = site.connection.width, site.connection.spec.row(site.connection.width)
    fitting = (
        i
        for i, leaf in enumerate(leaves)
        if leaf and facts(leaf).floating and (facts(leaf).shape or (0,))[-1] in widths
    )
    return next(fitting, None)


def _layer(sites: list[LiveSite], block: Visit | None, first: Visit, paths: dict[nn.Module, str]) -> Layer:
    argument = _trunk_leaf(block.arguments, sites[0]) if block else None
    if block is None or argument is None:
        return Layer(sites, sites[0].name, first.arguments[0], 0, None, first.time)
    trunk, (leaves, structure) = block.arguments[argument], tree_flatten(block.output)
    out = _trunk_leaf(leaves, sites[0])
    same_tokens = out is not None and (facts(leaves[out]).shape or ())[:-1] == (facts(trunk).shape or ())[:-1]
    return Layer(
        sites, paths[block.module], trunk, argument, (out or 0, structure) if same_tokens else None, block.time
    )


def _split(model: nn.Module, run: Capture, sites: list[LiveSite]) -> list[Layer]:
    paths = {module: path for path, module in model.named_modules()}
    calls: list[tuple[LiveSite, Visit | None, Visit]] = []
    block, waiting = None, iter(sites)
    for visit in run.visits:
        if isinstance(visit.module, Connection):
            site = next(waiting, None)
            if site is None or site.connection is not visit.module:
                raise ValueError("These inputs do not run the sites in the order of the conversion. Convert with them.")
            calls.append((site, block if block and paths[block.module] == site.block else None, visit))
        else:
            block = visit
    layers = []
    for _, group in groupby(calls, lambda call: (call[0].stack, call[0].layer, id(call[1]))):
        members = list(group)
        layers.append(_layer([site for site, _, _ in members], members[0][1], members[0][2], paths))
    return layers


def find_layers(model: nn.Module, inputs: Inputs) -> list[Layer]:
    """`model` and `inputs` are on the meta device."""
    sites = sites_of(model)
    modules = dict(model.named_modules())
    watched = {site.connection for site in sites} | {modules[site.block] for site in sites if site.block in modules}
    run = run_on_inputs(model, inputs, lambda attempt: capture(model, attempt, watch=watched))
    layers, nodes = _split(model, run, sites), list(run.graph.nodes)
    starts = [layer.start for layer in layers]
    names = {id(parameter): name for name, parameter in model.named_parameters()}

    def position(node: Node) -> int:
        return max(0, bisect_right(starts, facts(node).index) - 1)

    def parameters(ops: Any) -> set[str]:
        values = (source.meta.get("value") for node in ops for source in node.all_input_nodes)
        return {names[id(value)] for value in values if id(value) in names}

    needed = reach(
        [output for output in nodes[-1].all_input_nodes if facts(output).shape][:1], sources, lambda node: True
    )
    for node in nodes[:-1]:
        if node.op != "placeholder":
            layers[position(node)].nodes.append(node)
    for number, layer in enumerate(layers):
        early = {
            s
            for node in layer.nodes
            if node in needed
            for s in sources(node)
            if s.op != "placeholder" and position(s) < number
        }
        for source in early:
            # What was made before the first layer, such as masks and rotary tables, each stage makes again.
            crossed = [later for later in layers[position(source) + 1 : number + 1] if source is not later.trunk]
            if facts(source).index < starts[0]:
                layer.parameters |= parameters(reach([source], sources, lambda node: True))
            else:
                file, line = facts(source).where or ("", 0)
                for later in crossed:
                    later.obstacle = f"a later layer also uses a tensor made at {file}:{line}"
        layer.parameters |= parameters(layer.nodes)
        for block in {site.block for site in layer.sites} & modules.keys():  # with the experts that no token chose
            layer.parameters |= {names[id(parameter)] for parameter in modules[block].parameters()}
    layers[0].parameters |= set(names.values()).difference(*(layer.parameters for layer in layers))
    return layers
