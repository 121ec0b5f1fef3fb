"""The steps of a site as `torch.library` ops, which is how compilers see them. Eager calls skip the dispatcher.

They have no gradients of their own; `site.py` adds those.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from mhc_compile.kernels import engine
from mhc_compile.kernels.private_torch import is_plain
from mhc_compile.kernels.spec import decode
from mhc_compile.kernels.steps import Backward, Opened, Read, Settings, stats_columns
from mhc_compile.kernels.triton import targets

library = torch.library.Library("mhc", "DEF")

_SETTINGS = "str text, ScalarType? dtype, str norm, float norm_eps, bool single_pass"


def _define(name: str, tensors: str, run: Callable[..., Iterable[Any]], fake: Callable[..., Iterable[Any]]) -> Any:
    """`run` and `fake` take the settings and `tensors`. The op returns those of their results that are not None."""

    def flattened(function: Callable[..., Iterable[Any]]) -> Callable[..., list[Tensor]]:
        def call(text: str, dtype: Any, norm: str, norm_eps: float, single_pass: bool, *rest: Any) -> list[Tensor]:
            return [x for x in function(Settings(text, dtype, norm, norm_eps, single_pass), *rest) if x is not None]

        return call

    library.define(f"{name}({_SETTINGS}, {tensors}) -> Tensor[]")
    library.impl(name, flattened(run), "CompositeExplicitAutograd")
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    described = flattened(lambda *arguments: (run if targets.is_dry_run() else fake)(*arguments))
    torch.library.register_fake(f"mhc::{name}", described, lib=library)
    return getattr(torch.ops.mhc, name).default


def _is_bare(*tensors: Tensor | None) -> bool:
    """The result of a collective is a subclass, which waits for it when it goes through the dispatcher."""
    return all(x is None or type(x) is Tensor for x in tensors)


def _optional(structure: Any) -> str:
    return ", ".join(f"Tensor? {name}" for name in structure._fields)


def _where_present(results: list[Tensor], pattern: Iterable[Any]) -> list[Any]:
    remaining = iter(results)
    return [None if x is None else next(remaining) for x in pattern]


def _like(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _narrow(settings: Settings, x: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], decode(settings.text).width(x), dtype=settings.dtype)


def _fake_read(settings: Settings, *tensors: Any) -> Opened[Tensor]:
    spec, (x, y_before, *_, bias, _, _, _) = decode(settings.text), Read(*tensors)
    tokens = x.numel() // x.shape[-1]
    return Opened(
        x=None if y_before is None else _like(x),
        u=_narrow(settings, x),
        h=bias.new_empty(spec.coefficients, tokens),
        z=bias.new_empty(tokens, spec.dynamic * (spec.logits + spec.streams)),
        stats=bias.new_empty(tokens, stats_columns(spec.streams, settings.norm)),
    )


_read_forward = _define(
    "read_forward",
    _optional(Read),
    lambda settings, *tensors: engine.run("read_forward", tensors[0], settings, Read._make(tensors)),
    _fake_read,
)


def read_forward(settings: Settings, inputs: Read[Tensor]) -> Opened[Tensor]:
    if is_plain(inputs.x) and _is_bare(inputs.y_before):
        return engine.run("read_forward", inputs.x, settings, inputs)
    results = _read_forward(*settings, *inputs)
    return Opened._make([None, *results] if inputs.y_before is None else results)


def _with_gradients(settings: Settings, saved: Backward[Tensor]) -> Read[Tensor]:
    """The inputs whose gradients `read_backward` gives."""
    inputs: Read[Tensor] = Read._make(saved[: len(Read._fields)])
    return inputs if settings.single_pass else inputs._replace(h_before=None)


def _fake_read_backward(settings: Settings, *tensors: Any) -> Read[Tensor]:
    saved = Backward(*tensors)
    grads: Read[Tensor] = Read._make(x if x is None else _like(x) for x in _with_gradients(settings, saved))
    return grads._replace(x=saved.x.new_empty(*saved.du.shape[:-1], saved.x.shape[-1]))


_read_backward = _define(
    "read_backward",
    _optional(Backward),
    lambda settings, *tensors: engine.run("read_backward", tensors[0], settings, Backward._make(tensors)),
    _fake_read_backward,
)


def read_backward(settings: Settings, saved: Backward[Tensor]) -> Read[Tensor]:
    if is_plain(saved.x) and _is_bare(saved.du, saved.g, saved.y, saved.y_before):
        return engine.run("read_backward", saved.x, settings, saved)
    return Read._make(_where_present(_read_backward(*settings, *saved), _with_gradients(settings, saved)))


_write_forward = _define(
    "write_forward",
    "Tensor x, Tensor[] ys, Tensor[] hs, Tensor? after",
    lambda settings, x, ys, hs, after: engine.run("write_forward", x, settings, x, ys, hs),
    lambda settings, x, ys, hs, after: [_like(x) for _ in ys],
)


def write_forward(x: Tensor, ys: list[Tensor], hs: list[Tensor], after: Tensor | None, text: str) -> list[Tensor]:
    """The streams after each write. `after` is not read: it holds a replay back until that gradient exists."""
    if is_plain(x) and _is_bare(*ys):
        return engine.run("write_forward", x, Settings(text), x, ys, hs)
    return _write_forward(*Settings(text), x, ys, hs, after)


_branch_gradient = _define(
    "branch_gradient",
    "Tensor g, Tensor h",
    lambda settings, g, h: [engine.run("branch_gradient", g, settings, g, h)],
    lambda settings, g, h: [_narrow(settings, g)],
)


def branch_gradient(settings: Settings, g: Tensor, h: Tensor) -> Tensor:
    return engine.run("branch_gradient", g, settings, g, h) if is_plain(g) else _branch_gradient(*settings, g, h)[0]


_skip_gradients = _define(
    "skip_gradients",
    "Tensor g, Tensor x, Tensor y, Tensor h",
    lambda settings, g, *rest: engine.run("skip_gradients", g, settings, g, *rest),
    lambda settings, g, x, y, h: [_like(x), _like(h)],
)


def skip_gradients(settings: Settings, g: Tensor, x: Tensor, y: Tensor, h: Tensor) -> list[Tensor]:
    return _skip_gradients(*settings, g, x, y, h)


_sinkhorn_rounds = _define(
    "sinkhorn_rounds",
    "Tensor logits, Tensor? grad",
    lambda settings, logits, grad: [engine.run("sinkhorn", logits, settings, logits, grad)],
    lambda settings, logits, grad: [_like(logits)],
)


def sinkhorn(text: str, logits: Tensor, grad: Tensor | None) -> Tensor:
    return _sinkhorn_rounds(*Settings(text), logits, grad)[0]
