"""Every private name of torch that this package uses. A test names any that a new torch has dropped.

Those of `torch.distributed.pipelining`, which is slow to import, are in `scheduler/private_pipelining.py`.
"""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._C import DispatchKey
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = ["TorchDispatchMode", "tree_flatten", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten"]

NAMES = [
    "torch.Tensor._base",
    "torch.Tensor._is_zerotensor",
    "torch.Tensor._version",
    "torch._C._SetExcludeDispatchKeyGuard",
    "torch._C._current_graph_task_id",
    "torch._C._FunctionBase.apply",
    "torch._C._functorch.is_legacy_batchedtensor",
    "torch._C._has_storage",
    "torch._lazy_clone",
    "torch.autograd.function._SingleLevelFunction",
    "torch._dynamo.symbolic_convert.InstructionTranslator.current_tx",
    "torch._inductor.compile",
    "torch._inductor.list_mode_options",
    "torch.autograd.forward_ad._current_level",
    "torch.nn.Module._apply",
    "torch.nn.Module._load_from_state_dict",
    "torch.nn.MultiheadAttention._reset_parameters",
]
"""Those that importing this file does not try: they are used later, or overridden in `runtime/routing.py`."""

without_autocast = torch._C._DisableAutocast
unsafe_view = torch.ops.aten._unsafe_view.default
"""Like `view`, but autograd sees a tensor of its own."""

_dispatch_modes = torch._C._len_torch_dispatch_stack
is_jit_tracing = torch._C._is_tracing
_is_functional = torch._is_functional_tensor
_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
in_torch_func = torch._C._are_functorch_transforms_active


def is_plain(x: Tensor) -> bool:
    """Whether `x` is ordinary memory, and nothing is recording the ops on it."""
    return type(x) is Tensor and not (x.is_meta or _dispatch_modes() or _is_functional(x) or is_jit_tracing())


def is_lazy(x: Tensor) -> bool:
    """Whether its values are not what its memory holds: the gradient of `sgn` has none, and a view may be negated."""
    return x._is_zerotensor() or x.is_neg()


def dense(x: Tensor | None) -> Any:
    """`x` as a kernel can read it."""
    if x is None:
        return x
    return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x) if is_lazy(x) else x.contiguous()


def has_storage(x: Tensor) -> bool:
    return type(x) is Tensor and not _is_functional(x)


def is_batched(x: Any) -> bool:
    """Whether it is a gradient under `is_grads_batched`."""
    return isinstance(x, Tensor) and torch._C._functorch.is_legacy_batchedtensor(x)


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


def view_base(x: Tensor) -> Tensor | None:
    return x._base


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def own_children(module: nn.Module) -> dict[str, Any]:
    """The module's own table, with its repeats and its None entries. Changing it runs no hook."""
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The tables of its pre-hooks and of its hooks."""
    return module._forward_pre_hooks, module._forward_hooks


def resetter(module: nn.Module) -> Any:
    """The method that gives the module its first values, if it has one."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def inductor(graph: fx.GraphModule, inputs: list[Any], mode: str | None, options: dict[str, Any] | None) -> Any:
    return torch._inductor.compile(
        graph, inputs, torch._inductor.list_mode_options(mode or "default") | (options or {})
    )


def variables_being_compiled() -> list[Any]:
    """The values of the locals and globals of the frame that Dynamo is compiling."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    frame = InstructionTranslator.current_tx()
    return [*frame.f_locals.values(), *frame.f_globals.values()]


def packet_name(target: Any) -> str:
    """Such as "aten::add" for `torch.ops.aten.add`. Anything else counts as ATen's."""
    return getattr(target, "_qualified_op_name", "aten")


def assigns(metadata: dict[str, Any]) -> bool:
    """Whether a hook of `load_state_dict` was called under `assign=True`."""
    return metadata.get("assign_to_params_buffers", False)


def watch_for_writes(x: Tensor) -> None:
    """Marks the storage as copy-on-write. With no other owner, the first write clears the mark and copies nothing."""
    torch._lazy_clone(x.detach())


is_unwritten = torch._C._is_cow_tensor  # type: ignore[attr-defined]
"""Whether nothing has asked to write to a watched tensor's storage: not through `.data`, NumPy or a raw pointer."""


@contextmanager
def intercepting_functions(handle: Callable[[Any, Callable[..., Any], Any], Any]) -> Iterator[None]:
    """This thread's calls of any `autograd.Function` go to `handle(cls, apply, args)`, which no mode is shown."""
    base, thread = torch.autograd.function._SingleLevelFunction, threading.get_ident()
    before = vars(base).get("apply")

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        own = partial(vars(torch._C._FunctionBase)["apply"], cls, **kwargs)
        return handle(cls, own, args) if threading.get_ident() == thread else own(*args)

    base.apply = classmethod(apply)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        setattr(base, "apply", before) if before else delattr(base, "apply")


def calls_hook(caller: FrameType, callee: FrameType) -> bool:
    """Whether `callee` is a forward hook or pre-hook that a module's call has started."""
    hook = caller.f_locals.get("hook") if caller.f_globals is vars(nn.modules.module) else None
    return getattr(getattr(hook, "func", hook), "__code__", None) is callee.f_code


def storage_of(x: Any) -> Any:
    """None for anything but a dense tensor with memory of its own."""
    is_dense = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and not x.is_nested
    return x.untyped_storage() if is_dense and torch._C._has_storage(x) and not in_torch_func() else None


def graph_behind(x: Tensor, start: Tensor | None = None) -> list[Any]:
    """The autograd nodes that lead to `x`, in the order of their making. With `start`, those made after it."""
    first = -1 if start is None or start.grad_fn is None else start.grad_fn._sequence_nr()
    found, waiting = set(), [x.grad_fn]
    while waiting:
        node: Any = waiting.pop()
        if node is not None and node not in found and node._sequence_nr() > first:
            found.add(node)
            waiting += [source for source, _ in node.next_functions]
    return sorted(found, key=lambda node: node._sequence_nr())


def entries_to_dtensor(u: Tensor, y: Tensor) -> Iterator[Any]:
    """The placements under which `u`, or what is computed from it, first becomes a DTensor on the way to `y`."""
    local = {u.grad_fn}
    for node in graph_behind(y, u):
        if any(source in local for source, _ in node.next_functions if source is not None):
            placements = getattr(node, "forward_input_placements", None) or getattr(node, "previous_placement", None)
            if placements:
                yield placements
            else:
                local.add(node)


def openmp_library() -> ctypes.CDLL:
    """One through which the symbols of torch's OpenMP runtime, if it has one, are found."""
    return ctypes.CDLL(torch._C.__file__)
