"""The steps of a site on generated CPU kernels."""

from typing import Any

from torch import Tensor

from mhc_compile.kernels.cpu import launch
from mhc_compile.kernels.cpu.launch import fresh
from mhc_compile.kernels.private_torch import dense
from mhc_compile.kernels.spec import Spec, decode
from mhc_compile.kernels.steps import Backward, Opened, Read, Settings, stats_columns


def _sizes(settings: Settings, x: Tensor) -> tuple[Spec, int, int]:
    spec, row = decode(settings.text), x.shape[-1]
    return spec, x.numel() // row, (row - spec.tail) // spec.streams


def _fits(x: Tensor | None, size: int) -> bool:
    """A kernel reads whatever it is pointed to."""
    return x is None or (x.is_cpu and x.numel() == size and x.data_ptr() != 0)


def _like(x: Tensor | None) -> Any:
    return x if x is None else fresh(x)


def write_forward(settings: Settings, x: Tensor, ys: list[Tensor], hs: list[Tensor]) -> list[Tensor]:
    (spec, tokens, width), results = _sizes(settings, x), [dense(x)]
    for y, h in zip(map(dense, ys), map(dense, hs), strict=True):
        if not y.is_floating_point() or not _fits(y, tokens * width) or not _fits(h, tokens * spec.coefficients):
            raise ValueError(f"The branch's output does not fit {tokens} tokens of width {width} on the CPU.")
        results.append(fresh(x))
        launch.run("forward.write", spec, settings, tokens, width, (results[-2], y, h, results[-1]))
    return results[1:]


def read_forward(settings: Settings, inputs: Read[Tensor]) -> Opened[Tensor]:
    spec, tokens, width = _sizes(settings, inputs.x)
    given, bias = [*map(dense, inputs)], inputs.bias
    if not _fits(bias, spec.logits) or not _fits(inputs.phi, spec.logits * spec.streams * width):
        raise ValueError(f"The routing does not fit streams of width {width} on the CPU.")
    new = None if inputs.y_before is None else _like(given[0])
    u = fresh(inputs.x, (*inputs.x.shape[:-1], width), settings.dtype)
    h, z = (
        bias.new_empty(spec.coefficients, tokens),
        bias.new_empty(tokens, spec.dynamic * (spec.logits + spec.streams)),
    )
    launch.run("forward.read", spec, settings, tokens, width, (*given, new, u, h, z))
    return Opened(new, u, h, z, bias.new_empty(tokens, stats_columns(spec.streams, settings.norm)))


def read_backward(settings: Settings, saved: Backward[Tensor]) -> Read[Tensor]:
    spec, tokens, width = _sizes(settings, saved.x)
    s: Any = Backward._make(map(dense, saved))
    dx = fresh(s.x, (*s.du.shape[:-1], s.x.shape[-1]))
    grads = Read(dx, _like(s.y_before), None, *map(_like, (s.phi, s.bias, s.alpha, s.norm_weight, s.norm_bias)))
    given = s.x, s.h_before, s.phi, s.bias, s.alpha, s.norm_weight, s.h, s.z, s.du, s.dh, s.g, s.y
    tensors = (*given, dx, grads.y_before, *grads[3:])
    launch.run("backward.read_backward", spec, settings, tokens, width, tensors, launch.sums_size(spec, width))
    return grads


def branch_gradient(settings: Settings, g: Tensor, h: Tensor) -> Tensor:
    spec, tokens, width = _sizes(settings, g)
    dy = fresh(g, (*g.shape[:-1], width), settings.dtype)
    launch.run("backward.branch_gradient", spec, settings, tokens, width, (dense(g), dense(h), dy))
    return dy


def skip_gradients(settings: Settings, g: Tensor, x: Tensor, y: Tensor, h: Tensor) -> list[Tensor]:
    (spec, tokens, width), grads = _sizes(settings, x), [fresh(x), fresh(h)]
    launch.run("backward.skip_gradients", spec, settings, tokens, width, (*map(dense, (g, x, y, h)), *grads))
    return grads


def sinkhorn(settings: Settings, logits: Tensor, grad: Tensor | None) -> Tensor:
    given = [x if x is None else dense(x.flatten(1).T) for x in (logits, grad)]
    out = _like(given[0])
    launch.run("forward.sinkhorn", decode(settings.text), settings, len(logits), 0, (*given, out))
    return logits.new_empty(logits.shape).copy_(out.T.reshape(logits.shape))


def fuses_norm(spec: Spec, width: int) -> bool:
    return True


def has_single_pass(spec: Spec, x: Tensor) -> bool:
    return False
