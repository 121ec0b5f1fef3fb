"""The steps of a site as functions. Streams are `[..., n, C]`."""

import operator

import torch
from torch import Tensor

from mhc_compile.kernels import site
from mhc_compile.kernels.spec import REVISION, routing_dtype
from mhc_compile.runtime.options import Options


def _spec_text(streams: int, sinkhorn_iters: int, kernels: str) -> str:
    if not torch.compiler.is_compiling():
        Options(sinkhorn_iters=sinkhorn_iters, kernels=kernels)
    return f"{REVISION} streams={streams} sinkhorn_iters={operator.index(sinkhorn_iters)} kernels='{kernels}'"


def _streams(x: Tensor) -> int:
    if x.ndim < 2 or not x.is_floating_point():
        raise ValueError(f"x must be a float tensor [..., n, C], not {x.dtype} {list(x.shape)}.")
    return operator.index(x.shape[-2])


def _expect(name: str, tensor: Tensor, shape: tuple[int, ...], x: Tensor) -> None:
    if tensor.shape != shape or tensor.device != x.device:
        raise ValueError(f"{name} must be {list(shape)} on {x.device}, not {list(tensor.shape)} on {tensor.device}.")


def read(
    x: Tensor, phi: Tensor, bias: Tensor, alpha: Tensor, sinkhorn_iters: int = 20, *, kernels: str = "auto"
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the branch's input `[..., C]`, the write weights `[..., n]` and the mix `[..., n, n]`."""
    n, lead, dtype = _streams(x), x.shape[:-2], routing_dtype(x.dtype)
    _expect("phi", phi, (n * (n + 2), n * x.shape[-1]), x)
    _expect("bias", bias, (n * (n + 2),), x)
    _expect("alpha", alpha, (3,), x)
    text = _spec_text(n, sinkhorn_iters, kernels)
    u, h, *_ = site.read(x.flatten(-2), phi.to(dtype), bias.to(dtype), alpha.to(dtype), text)
    return u, h[n : 2 * n].T.reshape(*lead, n), h[2 * n :].T.reshape(*lead, n, n)


def write(x: Tensor, y: Tensor, h_write: Tensor, h_mix: Tensor, *, kernels: str = "auto") -> Tensor:
    """`h_mix @ x + outer(h_write, y)`. The last three arguments broadcast over the tokens."""
    n, lead, dtype = _streams(x), x.shape[:-2], torch.promote_types(x.dtype, y.dtype)
    _expect("y", y, (*y.shape[:-1], x.shape[-1]), x)
    _expect("h_write", h_write, (*h_write.shape[:-1], n), x)
    _expect("h_mix", h_mix, (*h_mix.shape[:-2], n, n), x)
    writes, mixes = h_write.expand(*lead, n).reshape(-1, n).T, h_mix.expand(*lead, n, n).reshape(-1, n * n).T
    h = torch.cat([torch.zeros_like(writes), writes, mixes]).to(routing_dtype(dtype))
    flat = site.write(x.flatten(-2).to(dtype), y.expand(*lead, -1), h, None, None, _spec_text(n, 20, kernels))
    return flat.view(x.shape)


def sinkhorn(logits: Tensor, iters: int = 20, *, kernels: str = "auto") -> Tensor:
    """`exp(logits)`, then `iters` times: divide by column sums, divide by row sums. Takes `[..., n, n]`."""
    logits = torch.as_tensor(logits)
    if logits.ndim < 2 or logits.shape[-1] != logits.shape[-2]:
        raise ValueError(f"logits must be [..., n, n], not {list(logits.shape)}.")
    n = operator.index(logits.shape[-1])
    flat = logits.reshape(-1, n, n).to(routing_dtype(logits.dtype))
    return site.sinkhorn(flat, _spec_text(n, iters, kernels)).view(logits.shape)


def amax_gain(matrix: Tensor) -> Tensor:
    """The largest absolute row sum or column sum of each `[..., n, n]` matrix."""
    matrix = torch.as_tensor(matrix)
    return torch.maximum(matrix.sum(-1).abs().amax(-1), matrix.sum(-2).abs().amax(-1))
