"""Every private name of torch that this package uses. A test names any that a new torch has dropped."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map_only"]

without_autocast = torch._C._DisableAutocast
unsafe_view = torch.ops.aten._unsafe_view.default
"""Like `view`, but autograd sees a tensor of its own."""

_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_jit_tracing = torch._C._is_tracing
_is_functional = torch._is_functional_tensor
_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
in_torch_func = torch._C._are_functorch_transforms_active


def is_plain(x: Tensor) -> bool:
    """Whether `x` is ordinary memory, and nothing is recording the ops on it."""
    return type(x) is Tensor and not (x.is_meta or _dispatch_modes() or _is_functional(x) or _is_jit_tracing())


def has_storage(x: Tensor) -> bool:
    return type(x) is Tensor and not _is_functional(x)


def in_forward_mode_ad() -> bool:
    return forward_ad._current_level >= 0


def in_checkpoint() -> bool:
    """Whether non-reentrant checkpointing takes the tensors that are saved now."""
    hooks = _saved_tensor_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


@contextmanager
def with_autograd() -> Iterator[None]:
    """Turns autograd on inside an op, which the dispatcher may have entered below it."""
    include: Any = torch._C._SetExcludeDispatchKeyGuard
    with (
        include(DispatchKey.AutogradFunctionality, False),
        include(DispatchKey.AutogradOther, False),
        include(DispatchKey.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


def version(x: Tensor) -> int:
    """How often `x` has been changed in place."""
    return x._version
