"""The steps of a site on any device, from `reference.py`. A backward step runs its forward again under autograd."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from mhc_compile.kernels import private_torch, reference
from mhc_compile.kernels.spec import Spec, decode, routing_dtype
from mhc_compile.kernels.steps import Backward, Opened, Read, Settings, stats_columns


def _without_autocast(step: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(step)
    def run(*arguments: Any) -> Any:
        with private_torch.without_autocast():
            return step(*arguments)

    return run


def _result(value: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Contiguous, and to autograd no view, so that the model may change it in place."""
    return private_torch.unsafe_view(value.to(dtype or value.dtype).contiguous(), value.shape)


def _pullback(
    function: Callable[..., Sequence[Tensor | None]], inputs: Sequence[Tensor | None], grads: Sequence[Tensor | None]
) -> list[Any]:
    """The gradients of `inputs`, in the coefficients' dtype, given those of the function's results."""
    with private_torch.with_autograd():
        leaves = [x if x is None else x.detach().to(routing_dtype(x.dtype)).requires_grad_() for x in inputs]
        pairs: list[Any] = [pair for pair in zip(function(*leaves), grads, strict=True) if pair[1] is not None]
        results, given = [out for out, _ in pairs], [grad.reshape(out.shape).to(out.dtype) for out, grad in pairs]
        found = iter(torch.autograd.grad(results, [x for x in leaves if x is not None], given, materialize_grads=True))
    return [None if x is None else next(found).detach() for x in leaves]


def _read(settings: Settings, x: Tensor, phi: Any, bias: Any, alpha: Any, *norm: Any) -> tuple[Tensor, Tensor]:
    u, h = reference.read(decode(settings.text), x, phi, bias, alpha)
    return reference.norm(u, settings.norm, settings.norm_eps, *norm) if settings.norm else u, h


@_without_autocast
def write_forward(settings: Settings, x: Tensor, ys: list[Tensor], hs: list[Tensor]) -> list[Tensor]:
    results = []
    for y, h in zip(ys, hs, strict=True):
        x = _result(reference.write(decode(settings.text), x, y, h))
        results.append(x)
    return results


@_without_autocast
def read_forward(settings: Settings, inputs: Read[Tensor]) -> Opened[Tensor]:
    spec, (x, y_before, h_before, *parameters), new = decode(settings.text), inputs, None
    if y_before is not None:
        [x] = [new] = write_forward(settings, x, [y_before], [h_before])
    u, h = _read(settings, x, *parameters)
    z = h.new_zeros(h.shape[1], spec.dynamic * (spec.logits + spec.streams))
    stats = h.new_zeros(h.shape[1], stats_columns(spec.streams, settings.norm))
    return Opened(new, _result(u, settings.dtype), _result(h), z, stats)


@_without_autocast
def branch_gradient(settings: Settings, g: Tensor, h: Tensor) -> Tensor:
    spec = decode(settings.text)
    dy = reference.weighted(h[spec.streams : 2 * spec.streams], reference.streams_of(spec, g))
    return _result(dy.view(*g.shape[:-1], dy.shape[1]), settings.dtype)


@_without_autocast
def skip_gradients(settings: Settings, g: Tensor, x: Tensor, y: Tensor, h: Tensor) -> list[Tensor]:
    dx, dh = _pullback(lambda x, h: [reference.write(decode(settings.text), x, y, h)], [x, h], [g])
    return [_result(dx, x.dtype), _result(dh)]


@_without_autocast
def read_backward(settings: Settings, saved: Backward[Tensor]) -> Read[Tensor]:
    spec = decode(settings.text)
    n, inputs = spec.streams, (saved.x, saved.phi, saved.bias, saved.alpha, saved.norm_weight, saved.norm_bias)

    def site(x: Tensor, *parameters: Any) -> tuple[Tensor, Tensor, Tensor | None]:
        u, h = _read(settings, x, *parameters)
        if saved.g is None:
            return u, h, None
        if saved.y is None:
            return u, h, reference.write(spec, x, torch.zeros_like(u), torch.cat([h[:n], h[n:].detach()]))
        return u, h, reference.write(spec, x, saved.y, h)

    grads = _pullback(site, inputs, [saved.du, saved.dh, saved.g])
    exact_dx = grads[0] = grads[0].reshape(*saved.du.shape[:-1], saved.x.shape[-1])
    dx, *parameters = (x if x is None else _result(grad, x.dtype) for grad, x in zip(grads, inputs, strict=True))
    dy = dh = None
    if saved.y_before is not None:
        dy = branch_gradient(settings._replace(dtype=saved.y_before.dtype), exact_dx, saved.h_before)
    if saved.x_before is not None:
        dh = skip_gradients(settings, exact_dx, saved.x_before, saved.y_before, saved.h_before)[1]
        dh[:n] = 0  # the pending reads' gradient travels in dx
    return Read(dx, dy, dh, *parameters)  # type: ignore[arg-type]


@_without_autocast
def sinkhorn(settings: Settings, logits: Tensor, grad: Tensor | None) -> Tensor:
    def rounds(logits: Tensor) -> list[Tensor]:
        return [reference.sinkhorn(decode(settings.text), logits)]

    return _result((rounds(logits) if grad is None else _pullback(rounds, [logits], [grad]))[0])


def fuses_norm(spec: Spec, width: int) -> bool:
    return True


def has_single_pass(spec: Spec, x: Tensor) -> bool:
    return False
