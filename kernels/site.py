"""The differentiable ops of a site: `read`, `write`, and `boundary`, which fuses a write with the next read.

A read also returns *links*, tensors with a shape and no data. The write of the same site takes two of them, and in the
backward pass returns through them its incoming gradient and its branch's output. The read's backward pass then does
the work of both in two passes over the streams. A write that is given no links computes ordinary gradients instead.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_exporting
from torch.overrides import has_torch_function_unary

from mhc_compile.kernels import autocast, ops, reference, replay
from mhc_compile.kernels.engine import engine_for
from mhc_compile.kernels.first_order import first_order
from mhc_compile.kernels.private_torch import in_forward_mode_ad, in_torch_func, is_jit_tracing, is_plain
from mhc_compile.kernels.replay import History
from mhc_compile.kernels.spec import decode
from mhc_compile.kernels.steps import Backward, Read, Settings


class Links(NamedTuple):
    """Autograd casts a gradient to its tensor's dtype, so `y` needs a link of its own dtype to travel as it is."""

    g: Tensor | None = None
    y: Tensor | None = None
    """In the streams' dtype."""
    short_y: Tensor | None = None
    """In the read's `branch_dtype`: the 16 bits that a branch on fp32 streams is expected to give."""

    def for_branch(self, y: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The two that a write takes."""
        return self.g, self.short_y if self.short_y is not None and self.short_y.dtype == y.dtype else self.y


def _wants_reference() -> bool:
    """`torch.func`, forward-mode AD, `jit.trace` and other runtimes need a site as plain PyTorch ops."""
    return in_torch_func() or in_forward_mode_ad() or is_jit_tracing() or is_exporting()


def is_bare_inference(x: Tensor) -> bool:
    """Whether `x` is plain CPU memory, and nothing records, traces or differentiates what is done with it."""
    if is_compiling() or torch.is_grad_enabled() or type(x) is not Tensor or not x.is_cpu:
        return False
    return not (has_torch_function_unary(x) or in_torch_func() or in_forward_mode_ad()) and is_plain(x)


def _differentiable_op(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `function` one node to anything that traces it. Eager calls skip the dispatcher."""

    def traced(*arguments: Any) -> Any:
        """An op cannot return None, so a link that is not needed is an empty tensor."""
        result = function(*arguments)
        if isinstance(result, Tensor):
            return result
        return tuple(arguments[0].new_empty(0, dtype=torch.bool) if x is None else x for x in result)

    name = function.__name__
    ops.library.define(name + torch.library.infer_schema(function, mutates_args=()))
    ops.library.impl(name, traced, "CompositeImplicitAutograd")
    op = getattr(torch.ops.mhc, name).default

    @wraps(function)
    def call(*arguments: Any) -> Any:
        is_traced = is_compiling() or (has_torch_function_unary(arguments[0]) and not _wants_reference())
        return op(*arguments) if is_traced else function(*arguments)

    return call


def _link(like: Tensor, dtype: torch.dtype) -> Tensor:
    return like.new_empty_strided(like.shape, (0,) * like.ndim, dtype=dtype)


class _Call(NamedTuple):
    """The arguments of `_Read` that are not tensors."""

    settings: Settings
    history: History | None
    """Of the streams that the site reads. None if a boundary starts a group with them."""
    history_before: History | None
    """Of the previous site's streams, under `Settings.single_pass`."""
    branch_dtype: torch.dtype | None


class _Read(torch.autograd.Function):
    """A read or a boundary. Takes the previous site's links and a `Read`; returns the new streams, u, h and `Links`."""

    @staticmethod
    def forward(ctx: Any, call: _Call, g_link: Tensor | None, y_link: Tensor | None, *tensors: Any) -> Any:
        inputs: Read[Tensor] = Read._make(tensors)
        new, u, h, z, stats = ops.read_forward(call.settings, inputs)
        history, before, x = call.history or History((new,)), call.history_before, inputs.x  # type: ignore[arg-type]
        ctx.save_for_backward(*inputs[1:], h, z, stats, *history.tensors, *(before.tensors if before else ()))
        ctx.state = call.settings, history.slots, before and before.slots, u.shape
        ctx.set_materialize_grads(False)
        short_link = None if call.branch_dtype is None else _link(u, call.branch_dtype)
        return new, u, h, _link(x, x.dtype), _link(u, x.dtype), short_link

    @staticmethod
    @first_order
    def backward(ctx: Any, tensors: Any, d_new: Any, du: Any, dh: Any, g: Any, y: Any, short_y: Any) -> Any:
        settings, slots, slots_before, shape = ctx.state
        own, histories = tensors[:_OWN], tensors[_OWN:]
        du = histories[0].new_zeros(shape, dtype=settings.dtype) if du is None else du
        if short_y is not None:  # where a compiler fills in the gradient that is missing, it is zero
            y = short_y if y is None else y + short_y
        x, x_before = replay.rebuild(histories[: 1 + 2 * len(slots)], slots, settings.text, du, True), None
        if slots_before is not None:
            x_before = replay.rebuild(histories[1 + 2 * len(slots) :], slots_before, settings.text, du, False)
        saved: Backward[Tensor] = Backward._make((x, *own, du, dh, g, y, x_before))
        grads = ops.read_backward(settings, saved)
        if saved.y_before is None:
            return None, None, None, *grads
        if d_new is not None:
            grads = _with_side_consumers(settings, saved, grads, d_new)
        return None, grads.x, None if settings.single_pass else saved.y_before, None, *grads[1:]


_OWN = Backward._fields.index("du") - 1
"""How many fields of `Backward` the forward pass saves as they are."""


def _with_side_consumers(settings: Settings, saved: Any, grads: Any, d_new: Tensor) -> Read[Tensor]:
    """Adds the gradient from whatever uses a boundary's streams besides its own site."""
    dy, dh = ops.branch_gradient(Settings(settings.text, grads.y_before.dtype), d_new, saved.h_before), grads.h_before
    if dh is not None:  # the pending reads' part of it travels in dx
        n = decode(settings.text).streams
        more = ops.skip_gradients(settings, d_new, saved.x_before, saved.y_before, saved.h_before)[1]
        dh = torch.cat([dh[:n], dh[n:] + more[n:]])
    return grads._replace(x=grads.x + d_new, y_before=grads.y_before + dy, h_before=dh)


class _LinkedWrite(torch.autograd.Function):
    """`skip` holds x and h out of autograd's sight: their gradients are the read's to find."""

    @staticmethod
    def forward(ctx: Any, text: str, skip: tuple[Tensor, Tensor], y: Tensor, g_link: Any, y_link: Any) -> Tensor:
        x, h = skip
        ctx.settings = Settings(text, y.dtype)
        ctx.save_for_backward(y, h)
        return ops.write_forward(x, [y], [h], None, text)[0]

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Any, g: Tensor) -> Any:
        (y, h), g = saved, g.contiguous()
        return (
            None,
            None,
            ops.branch_gradient(ctx.settings, g, h),
            *((g, y) if ctx.needs_input_grad[3] else (None, None)),
        )


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, text: str, x: Tensor, y: Tensor, h: Tensor) -> Tensor:
        ctx.settings = Settings(text, y.dtype)
        ctx.save_for_backward(x, y, h)
        return ops.write_forward(x, [y], [h], None, text)[0]

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Any, g: Tensor) -> Any:
        (x, y, h), g = saved, g.contiguous()
        dx, dh = ops.skip_gradients(ctx.settings, g, x, y, h)
        return None, dx, ops.branch_gradient(ctx.settings, g, h), dh


def _is_linked(g_link: Tensor | None) -> bool:
    return g_link is not None and g_link.requires_grad


def _extended(x: Tensor, y: Tensor, h: Tensor, text: str) -> History | None:
    """The history of the streams after a linked write, unless they start a new group."""
    group = decode(text).group
    history = replay.recall(x) if group > 1 else None
    return history.then(y, h) if history and len(history.slots) + 1 < group else None


@_differentiable_op
def read(
    x: Tensor,
    phi: Tensor | None,
    bias: Tensor,
    alpha: Tensor | None,
    text: str,
    norm_kind: str = "",
    norm_eps: float = 0.0,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
    branch_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Opens a site on `[..., n*C]` streams. Returns the branch's input in `dtype`, the coefficients and `Links`."""
    if _wants_reference():
        with autocast.off_for(x):
            u, h = reference.read(decode(text), x, phi, bias, alpha)
            u = reference.norm(u, norm_kind, norm_eps, norm_weight, norm_bias) if norm_kind else u
        return u.to(dtype or x.dtype), h, None, None, None  # type: ignore[return-value]
    settings = Settings(text, dtype or x.dtype, norm_kind, norm_eps)
    inputs = Read(x, None, None, phi, bias, alpha, norm_weight, norm_bias)
    if not torch.is_grad_enabled():
        opened = ops.read_forward(settings, inputs)
        return opened.u, opened.h, None, None, None  # type: ignore[return-value]
    history = History((x,)) if x.is_inference() else replay.recall_if_unedited(x)
    return _Read.apply(_Call(settings, history, None, branch_dtype), None, None, *inputs)[1:]


@_differentiable_op
def write(x: Tensor, y: Tensor, h: Tensor, g_link: Tensor | None, y_link: Tensor | None, text: str) -> Tensor:
    """Closes a site. With links, `x` and `h` must be the very ones that the read took and gave."""
    if _wants_reference():
        with autocast.off_for(x):
            return reference.write(decode(text), x, y, h)
    if not torch.is_grad_enabled():
        return ops.write_forward(x, [y], [h], None, text)[0]
    if not _is_linked(g_link):
        frozen = not (x.requires_grad or h.requires_grad)
        return _LinkedWrite.apply(text, (x, h), y, None, None) if frozen else _Write.apply(text, x, y, h)
    result = _LinkedWrite.apply(text, (x, h), y, g_link, y_link)
    if history := _extended(x, y, h, text):
        replay.remember(result, history)
    return result


@_differentiable_op
def boundary(
    x: Tensor,
    y: Tensor,
    h: Tensor,
    g_link: Tensor | None,
    y_link: Tensor | None,
    phi: Tensor | None,
    bias: Tensor,
    alpha: Tensor | None,
    text: str,
    norm_kind: str = "",
    norm_eps: float = 0.0,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
    branch_dtype: torch.dtype | None = None,
    private_links: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """A linked `write` and the `read` of its result. Returns the new streams, then what `read` does.

    `private_links` says that nothing else has the links, so that one that is given no gradient stays without.
    """
    if _wants_reference():
        x = write(x, y, h, None, None, text)
        return x, *read(x, phi, bias, alpha, text, norm_kind, norm_eps, norm_weight, norm_bias, dtype)
    single_pass = private_links and engine_for(text, x).has_single_pass(decode(text), x)
    settings = Settings(text, dtype or x.dtype, norm_kind, norm_eps, single_pass)
    if not torch.is_grad_enabled():
        opened = ops.read_forward(settings, Read(x, y, h, phi, bias, alpha, norm_weight, norm_bias))
        return opened.x, opened.u, opened.h, None, None, None  # type: ignore[return-value]
    history, before = _extended(x, y, h, text) if _is_linked(g_link) else None, None
    if single_pass:
        before = replay.recall(x)
    inputs = Read(x.detach(), y, h if single_pass else h.detach(), phi, bias, alpha, norm_weight, norm_bias)
    results = _Read.apply(_Call(settings, history, before, branch_dtype), g_link, y_link, *inputs)
    if history:
        replay.remember(results[0], history)
    return results


class _Sinkhorn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, text: str) -> Tensor:
        ctx.text = text
        ctx.save_for_backward(logits)
        return ops.sinkhorn(text, logits, None)

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Any, grad: Tensor) -> Any:
        return ops.sinkhorn(ctx.text, saved[0], grad), None


@_differentiable_op
def sinkhorn(logits: Tensor, text: str) -> Tensor:
    """Sinkhorn of `[T, n, n]` logits."""
    return reference.sinkhorn(decode(text), logits) if _wants_reference() else _Sinkhorn.apply(logits, text)
