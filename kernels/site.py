"""The differentiable ops of a site: `read`, `write`, and `boundary`, which fuses a write with the next read.

A read also returns two *links*, tensors with a shape and no data. The write of the same site takes
them, and in the backward pass returns through them its incoming gradient and its branch's output. The
read's backward pass then does the work of both in two passes over the streams. A write that is given no
links computes ordinary gradients instead.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mhc_compile.kernels import ops, replay
from mhc_compile.kernels.replay import History
from mhc_compile.kernels.spec import decode


def _differentiable_op(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `function` one node to anything that traces it. Eager calls skip the dispatcher."""
    name = function.__name__
    ops.library.define(name + torch.library.infer_schema(function, mutates_args=()))
    ops.library.impl(name, function, "CompositeImplicitAutograd")
    op = getattr(torch.ops.mhc, name).default

    @wraps(function)
    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling() or torch.overrides.has_torch_function_unary(arguments[0]):
            return op(*arguments)
        return function(*arguments)

    return call


def _flat(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _link(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(()).expand(shape)


class _Open(torch.autograd.Function):
    """A read, after the previous site's write if `y` is given. Returns the new streams, u, h and the links."""

    @staticmethod
    def forward(ctx: Any, text: str, history: History | None, norm: tuple[Any, ...], *tensors: Any) -> Any:
        x, y, h_before, _, _, phi, bias, alpha, weight, norm_bias = tensors
        kind, eps, dtype = norm
        lead, flat_y = x.shape[:-1], None if y is None else _flat(y)
        new, u, h, z, stats = ops.open_site(
            _flat(x), flat_y, h_before, phi, bias, alpha, kind, eps, weight, norm_bias, dtype, text
        )
        new = None if y is None else _shaped(new, lead)
        history = history or History(x if new is None else new)
        kept, ctx.slots = history.tensors(), history.slots
        ctx.save_for_backward(y, h_before, phi, bias, alpha, weight, norm_bias, h, z, stats, *kept)
        ctx.text, ctx.norm, ctx.lead = text, (kind, eps), lead
        ctx.set_materialize_grads(False)
        return new, _shaped(u, lead), h, _link(x, *x.shape), _link(x, *lead, u.shape[1])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_new: Any, du: Any, dh: Any, g: Any, y: Any) -> Any:
        y_before, h_before, phi, bias, alpha, weight, norm_bias, h, z, stats, *kept = ctx.saved_tensors
        spec, text = decode(ctx.text), ctx.text
        x = _flat(replay.rebuild(tuple(kept), ctx.slots, du, text))
        width = spec.width(x)
        du = x.new_zeros(x.shape[0], width) if du is None else _flat(du)
        g, y = (None, None) if g is None or y is None else (_flat(g), _flat(y))
        dx, dy, wide, gates = ops.open_site_backward(
            x, h_before, phi, bias, alpha, *ctx.norm, weight, norm_bias, h, z, stats, du, dh, g, y, text
        )
        if d_new is not None:  # something besides this site uses the streams
            dx, dy = dx + _flat(d_new), dy + ops.branch_gradient(_flat(d_new), h_before, text)
        dx = dx.unflatten(0, ctx.lead) if ctx.lead else dx[0]
        parameters = (
            None if phi is None else wide[: phi.numel()].view(phi.shape),
            gates[:-3],
            None if alpha is None else gates[-3:],
            None if weight is None else wide[-2 * width : -width],
            None if norm_bias is None else wide[-width:],
        )
        if y_before is None:
            return None, None, None, dx, None, None, None, None, *parameters
        return None, None, None, None, dy.view(y_before.shape), None, dx, y_before, *parameters


def _shaped(flat: Tensor, lead: tuple[int, ...]) -> Tensor:
    """Like `view`, but autograd sees a tensor of its own, which the model may then change in place."""
    return torch.ops.aten._unsafe_view(flat, (*lead, flat.shape[1]))


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, text: str, x: Tensor, y: Tensor, h: Tensor, g_link: Tensor | None, y_link: Any) -> Tensor:
        ctx.text = text
        ctx.save_for_backward(x if g_link is None else None, y, h)
        return _shaped(ops.write_streams(_flat(x), [_flat(y)], [h], None, text)[0], x.shape[:-1])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, g: Tensor) -> Any:
        x, y, h = ctx.saved_tensors
        g = g.contiguous()
        dy = ops.branch_gradient(_flat(g), h, ctx.text).view(y.shape)
        if x is None:
            return None, None, dy, None, g, y
        dx, dh = ops.skip_gradients(_flat(g), _flat(x), _flat(y), h, ctx.text)
        return None, dx.view(x.shape), dy, dh, None, None


def _extended(x: Tensor, y: Tensor, h: Tensor, g_link: Tensor | None, text: str) -> History | None:
    """The history of the streams after this write, unless they start a new group."""
    if g_link is None or not (g_link.requires_grad and torch.is_grad_enabled()):
        return None
    history = replay.recall(x)
    return history.then(_flat(y.detach()), h) if len(history.ys) + 1 < decode(text).group else None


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
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Opens a site on `[..., n*C]` streams. Returns the branch's input, the coefficients and the two links."""
    history = replay.recall(x) if torch.is_grad_enabled() and not x.is_inference() else None
    norm = norm_kind, norm_eps, dtype or x.dtype
    return _Open.apply(text, history, norm, x, None, None, None, None, phi, bias, alpha, norm_weight, norm_bias)[1:]


@_differentiable_op
def write(x: Tensor, y: Tensor, h: Tensor, g_link: Tensor | None, y_link: Tensor | None, text: str) -> Tensor:
    """Closes a site. With links, `x` and `h` must be the very ones that the read took and gave."""
    if g_link is not None:
        result = _Write.apply(text, x.detach(), y, h.detach(), g_link, y_link)
    else:
        result = _Write.apply(text, x, y, h, None, None)
    if history := _extended(x, y, h, g_link, text):
        replay.remember(result, history)
    return result


@_differentiable_op
def boundary(
    x: Tensor,
    y: Tensor,
    h: Tensor,
    g_link: Tensor,
    y_link: Tensor,
    phi: Tensor | None,
    bias: Tensor,
    alpha: Tensor | None,
    text: str,
    norm_kind: str = "",
    norm_eps: float = 0.0,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """A linked `write` and the `read` of its result. Returns the new streams, then what `read` does."""
    history, norm = _extended(x, y, h, g_link, text), (norm_kind, norm_eps, dtype or x.dtype)
    results = _Open.apply(
        text, history, norm, x.detach(), y, h.detach(), g_link, y_link, phi, bias, alpha, norm_weight, norm_bias
    )
    if history:
        replay.remember(results[0], history)
    return results


class _Sinkhorn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, text: str) -> Tensor:
        ctx.text = text
        ctx.save_for_backward(logits)
        return ops.sinkhorn_rounds(logits, None, text)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ops.sinkhorn_rounds(*ctx.saved_tensors, grad, ctx.text), None


@_differentiable_op
def sinkhorn(logits: Tensor, text: str) -> Tensor:
    """Sinkhorn of `[T, n, n]` logits."""
    return _Sinkhorn.apply(logits, text)


def spread_phi(phi: Tensor, streams: int) -> Tensor:
    """The `[n + 2, C]` weights of an "hc" site as the `[m, n*C]` matrix that gives the same logits."""
    own_stream = torch.eye(streams, dtype=phi.dtype, device=phi.device)
    return (phi[:, None, None, :] * own_stream[:, :, None]).flatten(2).flatten(0, 1)
