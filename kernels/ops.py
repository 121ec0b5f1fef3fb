"""The `torch.library` ops that do the work. They have no gradients of their own; `site.py` adds those.

An output that a call does not produce is an empty tensor. `engine.py` gives the shapes.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from mhc_compile.kernels import pending, single_pass, triton_engine
from mhc_compile.kernels.engine import Saved, engine_for
from mhc_compile.kernels.launch import dry_run_state
from mhc_compile.kernels.spec import Norm, Spec, decode

library = torch.library.Library("mhc", "DEF")


def _dense(value: Any) -> Any:
    """Kernels take contiguous tensors that start on a 16-byte boundary; anything else is copied."""
    if isinstance(value, list):
        return [_dense(item) for item in value]
    if isinstance(value, Tensor) and not (value.is_contiguous() and value.data_ptr() % 16 == 0):
        return value.clone(memory_format=torch.contiguous_format)
    return value


def _define(fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Registers an op whose first argument is a tensor. `torch.library.custom_op` costs more host time a call."""

    def register(function: Callable[..., Any]) -> Any:
        @wraps(function)
        def run(*arguments: Any) -> Any:
            if arguments[0].shape[0] == 0:
                return _zeroed(fake(*arguments))
            with torch._C._DisableAutocast():
                return function(*map(_dense, arguments))

        @wraps(fake)
        def describe(*arguments: Any) -> Any:
            return (run if dry_run_state.get() else fake)(*arguments)

        name = function.__name__
        library.define(name + torch.library.infer_schema(function, mutates_args=()))
        library.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"mhc::{name}", describe, lib=library)
        return getattr(torch.ops.mhc, name).default

    return register


def _zeroed(result: Any) -> Any:
    return result.zero_() if isinstance(result, Tensor) else type(result)(map(_zeroed, result))


def _like(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _set_tail(spec: Spec, x: Tensor, weights: Tensor) -> None:
    x[:, -spec.tail :] = pending.pack(weights.T, x.dtype)


def _norm(kind: str, eps: float, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Norm | None:
    return Norm(kind, eps, weight, bias, dtype) if kind else None


@_define(lambda x, ys, hs, after, text: [_like(x) for _ in ys])
def write_streams(x: Tensor, ys: list[Tensor], hs: list[Tensor], after: Tensor | None, text: str) -> list[Tensor]:
    """The streams after each write. `after` is not read: it holds a replay back until that gradient exists."""
    spec = decode(text)
    results = engine_for(spec, x).write(spec, x, ys, hs)
    if spec.single_pass:
        for result, h in zip(results, hs, strict=True):
            _set_tail(spec, result, h[: spec.streams])
    return results


@_define(lambda g, h, text: g.new_empty(g.shape[0], decode(text).width(g)))
def branch_gradient(g: Tensor, h: Tensor, text: str) -> Tensor:
    spec = decode(text)
    return engine_for(spec, g).read(spec, g, h[spec.streams : 2 * spec.streams], None)[0]


@_define(lambda g, x, y, h, text: (_like(x), _like(h)))
def skip_gradients(g: Tensor, x: Tensor, y: Tensor, h: Tensor, text: str) -> tuple[Tensor, Tensor]:
    """The gradients of x and h, for a write that is not linked to its read."""
    spec = decode(text)
    n, engine = spec.streams, engine_for(spec, g)
    transposed = torch.zeros_like(h)
    transposed[2 * n :] = h[2 * n :].unflatten(0, (n, n)).transpose(0, 1).flatten(0, 1)
    [dx] = engine.write(spec, g, [torch.zeros_like(y)], [transposed])
    d_reads = transposed[:n]
    if spec.single_pass:
        dx[:, -spec.tail :] = 0
        d_reads = pending.leading(g, n).T
    return dx, torch.cat([d_reads, engine.write_products(spec, g, x, y)])


def _fake_open(x: Tensor, y: Tensor | None, h: Tensor | None, phi: Any, bias: Tensor, alpha: Any, *rest: Any) -> Any:
    *norm, text = rest
    spec, tokens = decode(text), x.shape[0]
    return (
        x.new_empty(0) if y is None else _like(x),
        x.new_empty(tokens, spec.width(x), dtype=norm[-1]),
        bias.new_empty(spec.logits, tokens),
        bias.new_empty(tokens, 0 if phi is None else spec.logits + spec.streams),
        bias.new_empty(tokens, engine_for(spec, x).stats_columns(spec, _norm(*norm))),
    )


def _pending_reads(spec: Spec, x: Tensor, h_before: Tensor | None) -> Tensor:
    return pending.unpack(x, spec.streams).T.contiguous() if h_before is None else h_before[: spec.streams]


@_define(_fake_open)
def open_site(
    x: Tensor,
    y_before: Tensor | None,
    h_before: Tensor | None,
    phi: Tensor | None,
    bias: Tensor,
    alpha: Tensor | None,
    norm_kind: str,
    norm_eps: float,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    dtype: torch.dtype,
    text: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Finishes the previous site if given its y and h, then reads. Returns the new streams, u, h, z and statistics."""
    spec = decode(text)
    engine, norm = engine_for(spec, x), _norm(norm_kind, norm_eps, norm_weight, norm_bias, dtype)
    reads = _pending_reads(spec, x, h_before) if spec.single_pass else None
    sums = u = None
    if phi is not None:
        x, sums, u = engine.project(spec, x, y_before, h_before, phi, None if norm else reads)
    elif y_before is not None and h_before is not None:
        [x] = engine.write(spec, x, [y_before], [h_before])
    if reads is not None and y_before is not None:
        _set_tail(spec, x, reads)
    h, z = engine.coefficients(spec, x, sums, bias, alpha)
    stats = bias.new_empty(len(x), 0)
    if u is None:
        u, stats = engine.read(spec, x, h[: spec.streams] if reads is None else reads, norm)
    return x.new_empty(0) if y_before is None else x, u, h, z, stats


def _with_pending_gradient(spec: Spec, h: Tensor, dh: Tensor | None, g: Tensor) -> Tensor:
    dh = torch.zeros_like(h) if dh is None else dh.clone()
    dh[: spec.streams] += pending.leading(g, spec.streams).T
    return dh


def _fake_open_backward(x: Tensor, h_before: Tensor | None, phi: Tensor | None, bias: Tensor, *rest: Any) -> Any:
    spec, has_norm = decode(rest[-1]), bool(rest[1])
    width = spec.width(x)
    return (
        _like(x),
        x.new_empty(0) if h_before is None else x.new_empty(x.shape[0], width),
        bias.new_empty((0 if phi is None else phi.numel()) + 2 * width * has_norm),
        bias.new_empty(spec.logits + 3),
    )


@_define(_fake_open_backward)
def open_site_backward(
    x: Tensor,
    h_before: Tensor | None,
    phi: Tensor | None,
    bias: Tensor,
    alpha: Tensor | None,
    norm_kind: str,
    norm_eps: float,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    h: Tensor,
    z: Tensor,
    stats: Tensor,
    du: Tensor,
    dh: Tensor | None,
    g: Tensor | None,
    y: Tensor | None,
    text: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The first four fields of `Gradients`. `x` is the streams that the site read."""
    spec = decode(text)
    n, reads = spec.streams, h[: spec.streams]
    if spec.single_pass:
        reads = _pending_reads(spec, x, h_before)
        if g is not None:
            dh = _with_pending_gradient(spec, h, dh, g)
    norm = _norm(norm_kind, norm_eps, norm_weight, norm_bias, du.dtype)
    saved = Saved(x, h, z, stats, reads, None if h_before is None else h_before[n : 2 * n], phi, bias, alpha, norm)
    grads = engine_for(spec, x).backward(spec, saved, du, dh, g, y)
    if spec.single_pass and grads.reads is not None:
        grads.x[:, -spec.tail :] = torch.nn.functional.pad(grads.reads.T, (0, spec.tail - n))
    return grads.x, x.new_empty(0) if grads.y_before is None else grads.y_before, grads.wide, grads.gates


def _fake_normalise(u: Tensor, *rest: Any) -> Any:
    *norm, text = rest
    columns = triton_engine.stats_columns(single_pass.one_stream(decode(text)), _norm(*norm))
    return u.new_empty(u.shape, dtype=norm[-1]), u.new_empty(u.shape[0], columns, dtype=torch.float32)


@_define(_fake_normalise)
def normalise(
    u: Tensor, kind: str, eps: float, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype, text: str
) -> tuple[Tensor, Tensor]:
    """The norm after a single-pass boundary, and its statistics."""
    return single_pass.normalise(decode(text), u, Norm(kind, eps, weight, bias, dtype))


def _fake_one_pass_backward(x: Tensor, before: list[Tensor], *rest: Any) -> Any:
    dx, dy, wide, gates = _fake_open_backward(x, before[2], *rest)
    return dx, dy, _like(before[2]), wide, gates


@_define(_fake_one_pass_backward)
def one_pass_backward(
    x: Tensor,
    before: list[Tensor],
    phi: Tensor,
    bias: Tensor,
    alpha: Tensor,
    norm_kind: str,
    norm_eps: float,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    h: Tensor,
    z: Tensor,
    stats: Tensor,
    du: Tensor,
    dh: Tensor | None,
    g: Tensor,
    y: Tensor | None,
    text: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Like `open_site_backward`, given the previous site's x, y and h. Also returns the gradient of that h."""
    spec = decode(text)
    dh = _with_pending_gradient(spec, h, dh, g)
    if y is not None:
        dh[spec.streams :] += triton_engine.write_products(spec, g, x, y)
    norm = _norm(norm_kind, norm_eps, norm_weight, norm_bias, du.dtype)
    saved = Saved(x, h, z, stats, before[2][: spec.streams], None, phi, bias, alpha, norm)
    return single_pass.backward(spec, saved, (before[0], before[1], before[2]), du, dh, g)


@_define(lambda logits, grad, text: _like(logits))
def sinkhorn_rounds(logits: Tensor, grad: Tensor | None, text: str) -> Tensor:
    spec = decode(text)
    return engine_for(spec, logits).sinkhorn(spec, logits, grad)
