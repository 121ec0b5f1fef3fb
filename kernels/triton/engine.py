"""The steps of a site on generated Triton kernels. The trunk's tail, which they leave out, is handled here."""

from typing import Any

import torch
from torch import Tensor

from mhc_compile.kernels import pending
from mhc_compile.kernels.spec import Spec, decode
from mhc_compile.kernels.steps import Backward, Opened, Read, Settings
from mhc_compile.kernels.triton import steps, targets
from mhc_compile.kernels.triton.forms import read, single_pass
from mhc_compile.kernels.triton.launch import run


def _tail(spec: Spec, x: Tensor) -> Tensor:
    return x.view(-1, x.shape[-1])[:, -spec.tail :]


def _leave_reads(spec: Spec, x: Tensor, h: Tensor) -> None:
    _tail(spec, x).copy_(pending.pack(h[: spec.streams].T, x.dtype))


def write_forward(settings: Settings, x: Tensor, ys: list[Tensor], hs: list[Tensor]) -> list[Tensor]:
    spec, results = decode(settings.text), run(steps.write_forward, settings, (x, *ys, *hs))
    if spec.tail:
        for result, h in zip(results, hs, strict=True):
            _leave_reads(spec, result, h)
    return results


def read_forward(settings: Settings, inputs: Read[Tensor]) -> Opened[Tensor]:
    spec = decode(settings.text)
    if spec.tail and inputs.h_before is None:
        inputs = inputs._replace(h_before=pending.unpack(inputs.x, spec.streams))
    opened: Opened[Tensor] = Opened._make(run(steps.read_forward, settings, inputs))
    if spec.tail and opened.x is not None and inputs.h_before is not None:
        _leave_reads(spec, opened.x, inputs.h_before)
    return opened


def _write_products(settings: Settings, g: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """[n + n*n, T], the gradients of the write and mix coefficients."""
    spec, [parts] = decode(settings.text), run(steps.write_products, Settings(settings.text), (x, g, y))
    return parts[:, :, spec.streams : spec.coefficients].sum(0).T


def read_backward(settings: Settings, saved: Backward[Tensor]) -> Read[Tensor]:
    spec = decode(settings.text)
    if not spec.tail:
        return Read._make(run(steps.read_backward, settings, saved))
    n, g = spec.streams, torch.zeros_like(saved.x) if saved.g is None else saved.g
    dh = torch.zeros_like(saved.h) if saved.dh is None else saved.dh.clone()
    dh[:n] += pending.leading(g, n)
    if settings.single_pass and saved.y is not None:
        dh[n:] += _write_products(settings, g, saved.x, saved.y)
    h_before = pending.unpack(saved.x, n) if saved.h_before is None else saved.h_before
    grads: Read[Tensor] = Read._make(run(steps.read_backward, settings, saved._replace(h_before=h_before, dh=dh, g=g)))
    _tail(spec, grads.x).zero_()
    if settings.single_pass:
        return grads
    _tail(spec, grads.x)[:, :n] = grads.h_before.T  # type: ignore[union-attr]
    return grads._replace(h_before=None)


def branch_gradient(settings: Settings, g: Tensor, h: Tensor) -> Tensor:
    return run(steps.branch_gradient, settings, (g, h))[0]


def skip_gradients(settings: Settings, g: Tensor, x: Tensor, y: Tensor, h: Tensor) -> list[Tensor]:
    spec = decode(settings.text)
    n, transposed = spec.streams, torch.zeros_like(h)
    transposed[2 * n :] = h[2 * n :].unflatten(0, (n, n)).transpose(0, 1).flatten(0, 1)
    [dx] = write_forward(Settings(settings.text), g, [torch.zeros_like(y)], [transposed])
    d_reads = pending.leading(g, n) if spec.tail else transposed[:n]
    return [dx.view(x.shape), torch.cat([d_reads, _write_products(settings, g, x, y)])]


def sinkhorn(settings: Settings, logits: Tensor, grad: Tensor | None) -> Tensor:
    return run(steps.sinkhorn, settings, (logits.flatten(1), grad))[0].view(logits.shape)


def fuses_norm(spec: Spec, width: int) -> bool:
    return read.fuses_norm(spec.streams, width)


def has_single_pass(spec: Spec, x: Tensor) -> bool:
    target: Any = targets.target_for(x.device)
    return single_pass.applies(spec, spec.width(x), x.dtype, target)
