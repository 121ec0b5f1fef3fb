"""The interface that the Triton and PyTorch engines share, and the choice between them.

Shapes, for T tokens, n streams of width C and m = n*n + 2n logits:

    x, g   [T, n*C + tail]   the streams and their gradient, contiguous
    y, u   [T, C]            a branch's output and input
    h      [m, T]            coefficients: n read, n write, n*n mix (row-major)
    z      [T, m + n]        normalised projections, then each stream's 1/rms
"""

from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

from mhc_compile.kernels.launch import dry_run_state
from mhc_compile.kernels.spec import MAX_STREAMS, Norm, Spec


class Saved(NamedTuple):
    """What the backward pass of a read needs."""

    x: Tensor
    h: Tensor
    z: Tensor
    stats: Tensor
    reads: Tensor
    """[n, T], the weights that the site read with."""
    writes_before: Tensor | None
    """[n, T], the previous site's write weights if its write was fused with this read."""
    phi: Tensor | None
    bias: Tensor
    alpha: Tensor | None
    norm: Norm | None


class Gradients(NamedTuple):
    x: Tensor
    y_before: Tensor | None
    wide: Tensor
    """Flat: phi if the site is dynamic, then the norm's weight and bias if it has a norm."""
    gates: Tensor
    """Flat: bias, then alpha."""
    reads: Tensor | None
    """[n, T]. A single-pass site owes it to the site that computed those weights."""


class Engine(Protocol):
    def write(self, spec: Spec, x: Tensor, ys: list[Tensor], hs: list[Tensor]) -> list[Tensor]:
        """The streams after each of several consecutive writes."""

    def project(
        self, spec: Spec, x: Tensor, y: Tensor | None, h: Tensor | None, phi: Tensor, reads: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """One pass: write if given y, project, read if given weights. Returns x, partial sums and u."""

    def coefficients(
        self, spec: Spec, x: Tensor, sums: Tensor | None, bias: Tensor, alpha: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """h and z."""

    def read(self, spec: Spec, x: Tensor, weights: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor]:
        """The weighted sum of the streams, normalised, and the statistics that `backward` wants back."""

    def fuses_norm(self, spec: Spec, width: int) -> bool:
        """Whether `read` takes a norm at this width."""

    def stats_columns(self, spec: Spec, norm: Norm | None) -> int:
        """Statistics per token that `read` returns."""

    def write_products(self, spec: Spec, g: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """[n + n*n, T], the gradients of the write and mix coefficients."""

    def backward(
        self, spec: Spec, saved: Saved, du: Tensor, dh: Tensor | None, g: Tensor | None, y: Tensor | None
    ) -> Gradients:
        """Back through a read, and through its site's mix if given the write's g. Without y, `dh` has that part."""

    def sinkhorn(self, spec: Spec, logits: Tensor, grad: Tensor | None) -> Tensor:
        """Sinkhorn of [T, n, n] logits or, given the gradient of that, the gradient of the logits."""


_engines: dict[str, Engine] = {}


def engine_for(spec: Spec, x: Tensor) -> Engine:
    on_triton = x.dtype != torch.float64 and 2 <= spec.streams <= MAX_STREAMS
    name = spec.kernels
    if name == "auto":
        name = "triton" if x.is_cuda and on_triton else "torch"
    elif name == "triton" and not on_triton:
        raise ValueError(
            f"The Triton kernels take 2 to {MAX_STREAMS} streams in bf16, fp16 or fp32, "
            f'not {spec.streams} in {x.dtype}. Use kernels="auto" or "torch".'
        )
    if x.is_meta and not dry_run_state.get():
        name = "torch"
    if name not in _engines:
        if name == "triton" and not x.is_meta and find_spec("triton") is None:
            raise RuntimeError('Triton is not installed. Install it, or pass kernels="torch" for the slower path.')
        _engines[name] = cast(Engine, import_module(f"mhc_compile.kernels.{name}_engine"))
    return _engines[name]
