"""Makes a gradient of a kernel's gradient an error, where autograd would take it for zero."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from mhc_compile.kernels.errors import UnsupportedModel
from mhc_compile.kernels.private_torch import is_batched


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grads: list[Tensor], *origins: Tensor) -> Any:
        return tuple(grad.detach() for grad in grads)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise UnsupportedModel(
            "An mHC site has no gradient of its gradient under torch.autograd.",
            "Use torch.func (grad, jvp, hessian), which takes the plain PyTorch path.",
        )


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Unlike `once_differentiable`, it ties the error to all that a gradient depends on, so no path gets past it."""

    @wraps(backward)
    def run(ctx: Any, *given: Any) -> Any:
        if is_batched(given[0] if len(given) == 1 else given[1]):
            raise UnsupportedModel(
                "An mHC site takes no batched gradients under torch.autograd.", "Use torch.func.jacrev."
            )
        if not torch.is_grad_enabled():
            return backward(ctx, ctx.saved_tensors, *given)
        saved = ctx.saved_tensors
        with torch.no_grad():
            grads = backward(ctx, saved, *given)
        origins = [x for x in (*given, *saved) if x is not None and x.requires_grad]
        refusing = iter(_Refusal.apply([grad for grad in grads if grad is not None], *origins))
        return tuple(None if grad is None else next(refusing) for grad in grads)

    return run
