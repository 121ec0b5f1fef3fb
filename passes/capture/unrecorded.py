"""What a torch function mode does not see: an `autograd.Function` as a whole, and kernels that take raw pointers."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

FUNCTION, KERNEL = "autograd_function", "raw_kernel"
"""The names of their nodes."""


def as_one_op(cls: Any, apply: Callable[..., Any], args: Any) -> Any:
    """Shows the mode a Function as one op, which keeps its backward. One that runs the model's code is looked into."""
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if not tensors or any(callable(arg) and not isinstance(arg, type) for arg in args):
        return apply(*args)

    def autograd_function(*args: Any) -> Any:
        return apply(*args)

    if not has_torch_function(tensors):  # it is inside another op
        return apply(*args)
    return handle_torch_function(autograd_function, tensors, *args)


def raw_kernel(result: Tensor, *operands: Tensor) -> Tensor:
    """Stands in the graph for a kernel that filled `result`. It cannot be run again."""
    raise NotImplementedError
