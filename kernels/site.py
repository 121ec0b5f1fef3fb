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

from mhc_compile.kernels import ops, replay, single_pass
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
    """A read, after the previous site's write if `y` is given. Returns the new streams, u, h and the links.

    `earlier` is the history of `x`. It is given only to select the kernels of `single_pass`.
    """

    @staticmethod
    def forward(
        ctx: Any, text: str, history: History | None, earlier: History | None, norm: tuple[Any, ...], *tensors: Any
    ) -> Any:
        x, y, h_before, _, _, phi, bias, alpha, weight, norm_bias = tensors
        (kind, eps, dtype), lead = norm, x.shape[:-1]
        fused_norm = (kind, eps, weight, norm_bias, dtype)
        site = _flat(x), None if y is None else _flat(y), h_before, phi, bias, alpha
        new, u, h, z, stats = ops.open_site(*site, *(("", 0.0, None, None, x.dtype) if earlier else fused_norm), text)
        if earlier and kind:
            u, stats = ops.normalise(u, *fused_norm, text)
        new = None if y is None else _shaped(new, lead)
        history = history or History(x if new is None else new)
        kept = (*history.tensors(), *(earlier.tensors() if earlier else ()))
        ctx.save_for_backward(y, h_before, phi, bias, alpha, weight, norm_bias, h, z, stats, *kept)
        ctx.slots, ctx.earlier_slots = history.slots, earlier and earlier.slots
        ctx.text, ctx.norm, ctx.lead, ctx.products_given = text, (kind, eps), lead, False
        ctx.set_materialize_grads(False)
        return new, _shaped(u, lead), h, _link(x, *x.shape), _link(x, *lead, u.shape[1])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_new: Any, du: Any, dh: Any, g: Any, y: Any) -> Any:
        y_before, h_before, phi, bias, alpha, weight, norm_bias, h, z, stats, *kept = ctx.saved_tensors
        text, own = ctx.text, 1 + 2 * len(ctx.slots)
        x = _flat(History.of(kept[:own], ctx.slots).rebuild(text, du, take=True))
        width = decode(text).width(x)
        du = x.new_zeros(x.shape[0], width) if du is None else _flat(du)
        g, y = None if g is None else _flat(g), None if y is None or ctx.products_given else _flat(y)
        site = phi, bias, alpha, *ctx.norm, weight, norm_bias, h, z, stats, du, dh
        dh_before = None
        if ctx.earlier_slots is None:
            dx, dy, wide, gates = ops.open_site_backward(x, h_before, *site, g, y, text)
        else:
            before = [_flat(History.of(kept[own:], ctx.earlier_slots).rebuild(text, du)), _flat(y_before), h_before]
            g = torch.zeros_like(x) if g is None else g
            dx, dy, dh_before, wide, gates = ops.one_pass_backward(x, before, *site, g, y, text)
        if d_new is not None:  # something besides this site uses the streams
            dx, dy = dx + _flat(d_new), dy + ops.branch_gradient(_flat(d_new), h_before, text)
            if dh_before is not None:  # the pending reads' part of it travels in dx
                n = decode(text).streams
                more = ops.skip_gradients(_flat(d_new), *before, text)[1]
                dh_before = torch.cat([dh_before[:n], dh_before[n:] + more[n:]])
        dx = dx.unflatten(0, ctx.lead) if ctx.lead else dx[0]
        if y_before is None:
            streams = dx, None, None, None, None
        else:
            streams = None, dy.view(y_before.shape), dh_before, dx, y_before if dh_before is None else None
        parameters = (
            None if phi is None else wide[: phi.numel()].view(phi.shape),
            gates[:-3],
            None if alpha is None else gates[-3:],
            None if weight is None else wide[-2 * width : -width],
            None if norm_bias is None else wide[-width:],
        )
        return None, None, None, None, *streams, *parameters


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
    return _Open.apply(text, history, None, norm, x, None, None, None, None, phi, bias, alpha, norm_weight, norm_bias)[
        1:
    ]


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
    earlier, reader = None, g_link.grad_fn
    # The previous read must be at hand to be told that its inner products come with the gradient of h.
    if single_pass.applies(decode(text), x) and (hasattr(reader, "products_given") or not torch.is_grad_enabled()):
        earlier = replay.recall(x) if reader else History(x)
        if reader:
            reader.products_given = True  # type: ignore[attr-defined]
    results = _Open.apply(
        text,
        history,
        earlier,
        norm,
        x.detach(),
        y,
        h if earlier else h.detach(),
        g_link,
        y_link,
        phi,
        bias,
        alpha,
        norm_weight,
        norm_bias,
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
