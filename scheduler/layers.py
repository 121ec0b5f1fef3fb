"""A converted model as a chain of layers: where it can be cut, and which parameters each piece needs."""

import copy
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Node

from mhc_compile.kernels.private_torch import own_buffers, own_parameters, tree_flatten, tree_map_only
from mhc_compile.passes.capture.facts import facts
from mhc_compile.passes.capture.inputs import Inputs, run_on_inputs
from mhc_compile.passes.capture.recorder import Capture, Visit, capture, main_output, output_tensors, own_loss
from mhc_compile.runtime.connection import Connection
from mhc_compile.runtime.errors import UnsupportedModel
from mhc_compile.runtime.sites import LiveSite, sites_of
from mhc_compile.scheduler.crossing import Carried, Crossings, ancestors, stashed_losses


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
    end: int
    """Of its block's call or, without one, of its last connection's."""
    output: Node | None = None
    """The streams that its block gives."""
    is_simple: bool = False
    """Whether the streams are an argument of the block, and its output or an item of that."""
    nodes: list[Node] = field(default_factory=list)
    """Its ops. The first layer includes the embedding, and the last one the head."""
    parameters: set[str] = field(default_factory=set)
    obstacle: str | None = None
    """Why the model cannot be cut before it."""
    buffers: set[str] = field(default_factory=set)
    carried: list[Carried] = field(default_factory=list)
    """What it makes that the loss needs."""
    leads_on: bool = False
    """Whether nothing but the next block takes what its block gives."""
    scores: Node | None = None
    """In the last layer, the model's main output."""


class Chain(NamedTuple):
    """A model on one shape of microbatch, in one mode."""

    layers: list[Layer]
    run: Capture
    loss: Node | None
    """The model's own."""
    side_losses: list[Node]
    """The scalars among its outputs that do not come from the main output alone."""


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


def _layer(sites: list[LiveSite], block: Visit | None, first: Visit, last: Visit, paths: dict[nn.Module, str]) -> Layer:
    argument = _trunk_leaf(block.arguments, sites[0]) if block else None
    if block is None or argument is None:
        return Layer(sites, sites[0].name, first.arguments[0], 0, None, first.time, last.end)
    trunk, (leaves, structure) = block.arguments[argument], tree_flatten(block.output)
    out = _trunk_leaf(leaves, sites[0])
    same_tokens = out is not None and (facts(leaves[out]).shape or ())[:-1] == (facts(trunk).shape or ())[:-1]
    returns = (out or 0, structure) if same_tokens else None
    output = None if out is None else leaves[out]
    is_flat = block.output is output or (type(block.output) in (tuple, list) and block.output[out or 0] is output)
    is_simple = same_tokens and is_flat and trunk in block.direct
    return Layer(sites, paths[block.module], trunk, argument, returns, block.time, block.end, output, is_simple)


def _split(model: nn.Module, run: Capture, sites: list[LiveSite]) -> list[Layer]:
    paths = {module: path for path, module in model.named_modules()}
    calls: list[tuple[LiveSite, Visit | None, Visit]] = []
    block, waiting, blocks = None, iter(sites), {site.block for site in sites}
    for visit in run.visits:
        if isinstance(visit.module, Connection):
            site = next(waiting, None)
            if site is None or site.connection is not visit.module:
                raise ValueError("These inputs do not run the sites in the order of the conversion. Convert with them.")
            calls.append((site, block if block and paths[block.module] == site.block else None, visit))
        elif paths[visit.module] in blocks:
            block = visit
    if next(waiting, None):
        raise ValueError("These inputs do not run all the sites of the conversion. Convert with them.")
    layers = []
    for _, group in groupby(calls, lambda call: (call[0].stack, call[0].layer, id(call[1]))):
        members = list(group)
        layers.append(_layer([site for site, _, _ in members], members[0][1], members[0][2], members[-1][2], paths))
    return layers


def chain_of(
    model: nn.Module, inputs: Inputs, training: bool, mode: Any = nullcontext, all_outputs: bool = False
) -> Chain:
    sites, paths = sites_of(model), {module: path for path, module in model.named_modules()}
    modules = {path: module for module, path in paths.items()}
    blocks = [modules[path] for path in {site.block for site in sites} & modules.keys()]
    watched = {site.connection for site in sites}.union(*(block.modules() for block in blocks))
    run = run_on_inputs(model, inputs, lambda attempt: capture(model, attempt, training, watched, mode))
    layers, nodes = _split(model, run, sites), list(run.graph.nodes)
    crossings = Crossings(layers, run, paths)
    for node in nodes[:-1]:
        if node.op != "placeholder":
            layers[crossings.position(node)].nodes.append(node)

    results: dict[Any, Any] = dict(zip(output_tensors(run.output), nodes[-1].args[0], strict=True))
    main, loss = results[main_output(run.output)], results.get(own_loss(run.output))
    scalars = [node for node in results.values() if not facts(node).shape]
    writes = [node for node in layers[-1].nodes if facts(node).name == "write"][-1:]
    loss = loss if loss and set(writes) <= ancestors([loss]) else None
    layers[-1].scores = main if facts(main).shape else None
    needed = ancestors([main] if facts(main).shape else writes or [main])
    for node in sorted(ancestors(results.values() if all_outputs else [main, *scalars]), key=lambda n: facts(n).index):
        crossings.follow(node, may_carry=node not in needed)
    is_mixed = any(layer.carried for layer in layers) or any(
        source in needed and source is not main and layers[0].start <= facts(source).index < layers[-1].end
        for node in ancestors(scalars) - needed
        for source in facts(node).inputs
    )
    for node in stashed_losses(run.visits):
        crossings.carry(node)
    _assign_tensors(model, layers, crossings.remade, modules)
    for layer, following in pairwise(layers):
        inner = [node for node in layer.nodes if facts(node).index < layer.end]
        uses = [(node, facts(user).index) for node in inner for user in node.users if facts(user).index >= layer.end]
        outside = {
            node for node, time in uses if node is not layer.output or not following.start <= time < following.end
        }
        handed_over = {each.node for each in layer.carried if layer.entry not in (o.path for o in each.outlets)}
        is_direct = layer.is_simple and following.is_simple and following.trunk is layer.output
        layer.leads_on = is_direct and all(
            facts(node).index < layer.start
            or (node in handed_over and min(t for n, t in uses if n is node) >= layers[-1].end)
            for node in outside
        )
    return Chain(layers, run, loss, scalars if is_mixed and facts(main).shape else [])


def _assign_tensors(
    model: nn.Module, layers: list[Layer], remade: list[set[Node]], modules: dict[str, nn.Module]
) -> None:
    for field_name, tensors in ("parameters", nn.Module.named_parameters), ("buffers", nn.Module.named_buffers):
        names = {id(tensor): name for name, tensor in tensors(model)}
        for layer, again in zip(layers, remade, strict=True):
            used = [source.meta.get("value") for node in (*layer.nodes, *again) for source in node.all_input_nodes]
            for block in {site.block for site in layer.sites} & modules.keys():  # with the experts that no token chose
                used += [tensor for _, tensor in tensors(modules[block])]
            setattr(layer, field_name, {names[id(tensor)] for tensor in used if id(tensor) in names})
        unused = set(names.values()).difference(*(getattr(layer, field_name) for layer in layers))
        getattr(layers[0], field_name).update(unused)


def find_layers(model: nn.Module, inputs: Inputs, all_outputs: bool = False) -> dict[bool, Chain]:
    """The chain in eval and in train mode. What rules out a cut in one does in both. All is on the meta device.

    The loss may need the model's main output and its scalars or, with `all_outputs`, any of its outputs.
    """
    chains = dict.fromkeys([False, True], chain_of(model, inputs, False, all_outputs=all_outputs))
    with suppress(ValueError, UnsupportedModel):  # it skips layers at random, or trains only on other inputs
        in_training = chain_of(model, inputs, True, all_outputs=all_outputs)
        for one, other in zip(chains[False].layers, in_training.layers, strict=True):
            one.obstacle = other.obstacle = one.obstacle or other.obstacle
            one.parameters = other.parameters = one.parameters | other.parameters
            one.buffers = other.buffers = one.buffers | other.buffers
        chains[True] = in_training
    return chains
