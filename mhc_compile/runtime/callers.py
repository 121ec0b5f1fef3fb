"""Starts a stack only for a method that is ready for the streams, however it has come by the blocks."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn

from mhc_compile.kernels.private_torch import in_backward
from mhc_compile.runtime.places import is_users, originals, refusal

READY = "mhc_ready"
"""On a stack's owner and the modules around it: the methods that meet the streams, and whether each hands them on."""
_OWN_CALLERS = ("mhc_compile.passes.", "mhc_compile.scheduler.")


def without_blocks(function: Callable[[], Any]) -> Any:
    """For a call that is given blocks, in which nothing is ready for their streams."""
    return function()


def _ready_methods(frame: FrameType) -> dict[str, bool] | None:
    """Of the module whose method runs in `frame`. A function that merely takes a module first is not its method."""
    code = frame.f_code
    owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount and is_users(frame) else None
    if not issubclass(type(owner), nn.Module):
        return None
    defined_in = code.co_qualname.split(".")[-2:-1]
    is_method = code.co_filename in originals or any([cls.__name__] == defined_in for cls in type(owner).__mro__)
    return vars(owner).get(READY) if is_method else None


def check_caller() -> None:
    """Code outside the model may call blocks as it likes, and so may our own checks and pipeline stages."""
    if torch.compiler.is_compiling() or in_backward():
        return
    frame: FrameType | None = sys._getframe(1)
    while frame and not frame.f_globals.get("__name__", "").startswith(_OWN_CALLERS):
        code, ready = frame.f_code, _ready_methods(frame)
        if ready is not None and ready.get(code.co_name) is False:
            return
        if code is without_blocks.__code__ or (ready is not None and code.co_name not in ready):
            raise refusal(
                "The blocks are called in a way that cannot be followed in the source: `{line}`.",
                "Loop over the attribute that holds them, and call each one directly.",
                [(outer, outer.f_lineno) for outer in (frame, frame.f_back) if outer],
            )
        frame = frame.f_back
