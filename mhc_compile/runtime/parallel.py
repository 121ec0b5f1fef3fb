"""Fits the routing into tensor parallelism and FSDP2, whose plans were written for the plain model."""

import sys
import traceback
from collections.abc import Iterable
from functools import wraps
from typing import Any

import torch
from torch import nn

from mhc_compile.kernels.private_torch import own_parameters, tree_leaves
from mhc_compile.runtime.connection import Connection, Connections
from mhc_compile.runtime.references import references_of
from mhc_compile.runtime.routing import Routing
from mhc_compile.runtime.sharded import is_dtensor
from mhc_compile.runtime.sites import sites_of

_DECIDED_AT = "split_tokens_at"
_LAYOUTS = ("sequence_sharding", "input_layouts", "input_kwarg_layouts", "output_layouts", "desired_output_layouts")


def _routing(module: nn.Module) -> list[Routing]:
    """With the collapse of the stack that it is a block of."""
    return [m for m in (*module.modules(), *references_of(module).values()) if isinstance(m, Routing)]


def _replicate(routing: Routing, mesh: Any) -> None:
    from torch.distributed.tensor import DTensor, Replicate

    for name, parameter in own_parameters(routing).items():
        if parameter is not None and not is_dtensor(parameter):
            values = DTensor.from_local(parameter.detach(), mesh, [Replicate()] * mesh.ndim)
            routing.register_parameter(name, nn.Parameter(values, parameter.requires_grad))


def replicate_routing(module: nn.Module, mesh: Any, split_tokens: bool) -> None:
    """Makes the routing in `module` DTensors on a tensor-parallel mesh. `parallelize_module` does this by itself.

    `split_tokens` says whether a trunk that is not a DTensor holds only this rank's share of the tokens.
    """
    for routing in _routing(module):
        _replicate(routing, mesh)
        if vars(routing).get(_DECIDED_AT, 0) % 1 == 0:  # not a collapse after a block that gathers or splits the trunk
            routing.split_tokens, routing.is_checked = split_tokens, False


def _splits_tokens(style: Any, module: nn.Module, width: int) -> bool:
    """Whether the style has something of the trunk's width sharded along its batch or its sequence."""
    styles = [style, *(value for value in vars(style).values() if hasattr(value, "src_data_rank"))]
    layouts = tree_leaves([getattr(each, name, None) for each in styles for name in _LAYOUTS])
    sizes = {size for parameter in module.parameters() for size in parameter.shape}
    return (not sizes or width in sizes or isinstance(module, Routing)) and any(
        getattr(layout, "dim", None) in (0, 1) for layout in layouts
    )


def _follow(chain: list[nn.Module], mesh: Any, style: Any) -> None:
    """`chain` is the module that has been given `style`, and then those around it."""
    scope = next((module for module in chain if _routing(module)), None)
    for routing in _routing(scope) if scope else ():
        _replicate(routing, mesh)
    if sites := [
        m for m in chain[0].modules() if isinstance(m, Connection)
    ]:  # a style on a whole block moves the trunk
        for name, place in (
            ("desired_input_layouts", sites[0].index - 0.5),
            ("desired_output_layouts", sites[-1].index + 0.5),
        ):
            for layout in tree_leaves(getattr(style, name, None) or ())[:1] if chain[0] is not sites[0] else ():
                _note_for_collapse(references_of(chain[0]).values(), place, getattr(layout, "dim", None) in (0, 1))
    for holder in chain[1:]:
        own = [child for child in holder.children() if isinstance(child, Routing | Connections)]
        found = [
            m for child in (*own, *references_of(holder).values()) for m in child.modules() if isinstance(m, Routing)
        ]
        if sites := [m for m in found if isinstance(m, Connection)]:
            for routing in found:
                _replicate(routing, mesh)
            if _splits_tokens(style, chain[0], found[0].width):
                for site in sites:
                    site.split_tokens, site.is_checked = True, False
                _note_for_collapse(set(found) - set(sites), max(site.index for site in sites), True)
            break


def _note_for_collapse(stacks: Iterable[Routing], place: float, is_split: bool) -> None:
    """The collapse gets the trunk as it is at the last place of which the plan says anything."""
    for streams in stacks:
        if place >= vars(streams).get(_DECIDED_AT, -1):
            vars(streams).update({_DECIDED_AT: place, "split_tokens": is_split})


def install() -> None:
    """`parallelize_module` calls itself for each step of a path, so this sees calls through an earlier import too."""
    api: Any = sys.modules["torch.distributed.tensor.parallel.api"]
    inner = api.parallelize_module

    @wraps(inner)
    def parallelize_module(
        module: nn.Module, device_mesh: Any = None, parallelize_plan: Any = None, **kwargs: Any
    ) -> Any:
        is_style = isinstance(parallelize_plan, api.ParallelStyle) and device_mesh is not None
        if not (
            is_style and isinstance(module, Routing)
        ):  # a style's hooks are of no use: it takes both kinds of tensor
            module = inner(module, device_mesh, parallelize_plan, **kwargs)
        if is_style:
            around = [
                frame.f_locals["module"]
                for frame, _ in traceback.walk_stack(sys._getframe())
                if frame.f_code is inner.__code__
            ]
            _follow([module, *around], device_mesh, parallelize_plan)
        return module

    api.parallelize_module = parallelize_module


def fully_shard(model: nn.Module, **settings: Any) -> nn.Module:
    """FSDP2's `fully_shard` on each block and then on the model. Routing whose dtype differs is a group of its own."""
    from torch.distributed import fsdp

    routing = [module for module in model.modules() if isinstance(module, Routing) and module.bias is not None]
    weights = set(model.parameters()).difference(*(module.parameters() for module in routing))
    if any(p.dtype not in (torch.float32, torch.float64) for p in weights if p.is_floating_point()):
        kept_whole: Any = settings | {"reshard_after_forward": False}
        for each in routing:
            fsdp.fully_shard(each, **kept_whole)
    for path in dict.fromkeys([*(site.block for site in sites_of(model)), ""]):
        if (
            not isinstance(module := model.get_submodule(path), fsdp.FSDPModule)
            and type(module).forward is not nn.Module.forward
        ):
            fsdp.fully_shard(module, **settings)
    return model
