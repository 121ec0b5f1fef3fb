"""Runs consecutive blocks of a stage as one compiled graph, so that the boundaries between them fuse too."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from mhc_compile.kernels.private_torch import tree_leaves
from mhc_compile.scheduler.layers import Layer


class Call(NamedTuple):
    block: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    trunk: int | str | None
    """The argument that holds the streams."""
    result: int | None
    """The item of the output that does. None if it is the output itself."""

    @classmethod
    def of(cls, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], layer: Layer) -> "Call":
        assert layer.returns is not None
        x, (position, structure) = tree_leaves((args, kwargs))[layer.argument], layer.returns
        trunk: Any = next((key for key, value in (*enumerate(args), *kwargs.items()) if value is x), None)
        return cls(block, args, kwargs, trunk, None if structure.is_leaf() else position)


def _in_turn(calls: list[Call]) -> Any:
    output, before = calls[0].block(*calls[0].args, **calls[0].kwargs), calls[0]
    for call in calls[1:]:
        x = output if before.result is None else output[before.result]
        args = [x if i == call.trunk else value for i, value in enumerate(call.args)]
        kwargs = {key: x if key == call.trunk else value for key, value in call.kwargs.items()}
        output, before = call.block(*args, **kwargs), call
    return output


def runner() -> Callable[[list[Call]], Any]:
    """Dynamo keeps a few graphs for each code object, so each run of blocks gets its own."""
    from mhc_compile.passes.backend import compile_fused

    return torch.compile(FunctionType(_in_turn.__code__.replace(), globals()), backend=compile_fused)
