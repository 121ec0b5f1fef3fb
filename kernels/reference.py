"""A site in plain PyTorch, to read beside the paper. Its gradients come from autograd.

    z      = phi @ rmsnorm(vec(X))
    h      = gates(alpha * z + bias)          read (n), write (n), mix (n * n, row-major)
    X'     = mix @ X + outer(write, F(read @ X))

The trunk `x` is `[..., n * C + tail]`, and the coefficients `h` are `[n * n + 2n, tokens]`.
"""

import torch
from torch import Tensor

from mhc_compile.kernels import pending
from mhc_compile.kernels.spec import Spec, routing_dtype
from mhc_compile.kernels.variants.base import GROUPS, NORM_EPS


def streams_of(spec: Spec, x: Tensor) -> Tensor:
    """`[T, n, C]`, in the coefficients' dtype."""
    body = x[..., : -spec.tail] if spec.tail else x
    return body.reshape(-1, spec.streams, spec.width(x)).to(routing_dtype(x.dtype))


def coefficients(spec: Spec, streams: Tensor, phi: Tensor | None, bias: Tensor, alpha: Tensor | None) -> Tensor:
    n, variant, rows = spec.streams, spec.definition, [1, 1, spec.definition.mix_rows(spec.streams)]
    if phi is None or alpha is None:
        z, alpha = bias.new_zeros(sum(rows), n, streams.shape[0]), bias.new_zeros(len(GROUPS))
    else:
        normed = streams.flatten(1).unsqueeze(1) if variant.shared_norm else streams
        mean_square = torch.linalg.vector_norm(normed, dim=2).T.square() / normed.shape[2]
        z = (streams.flatten(1) @ phi.T).T.contiguous().unflatten(0, (-1, n)) * torch.rsqrt(mean_square + NORM_EPS)
    groups = zip(GROUPS, z.split(rows), alpha.unbind(), bias.view(-1, n, 1).split(rows), strict=True)
    read, write, mix = (variant.gate(spec, group, torch, *inputs) for group, *inputs in groups)
    return torch.cat([read, write, variant.mix(spec, mix)]).flatten(0, 1)


def weighted(weights: Tensor, streams: Tensor) -> Tensor:
    """The sum of `[T, n, C]` streams under `[n, T]` weights."""
    return torch.bmm(weights.T.contiguous().unsqueeze(1), streams).squeeze(1)


def read(spec: Spec, x: Tensor, phi: Tensor | None, bias: Tensor, alpha: Tensor | None) -> tuple[Tensor, Tensor]:
    """The branch's input, in the coefficients' dtype, and the coefficients."""
    streams = streams_of(spec, x)
    h = coefficients(spec, streams, phi, bias, alpha)
    u = weighted(pending.unpack(x, spec.streams) if spec.tail else h[: spec.streams], streams)
    return u.view(*x.shape[:-1], u.shape[1]), h


def write(spec: Spec, x: Tensor, y: Tensor, h: Tensor) -> Tensor:
    """The trunk after the site, given the branch's output `y`."""
    n, streams = spec.streams, streams_of(spec, x)
    reads, writes, mix = h.T.split([n, n, n * n], 1)
    mixed = torch.bmm(mix.unflatten(1, (n, n)).contiguous(), streams)
    new = torch.baddbmm(mixed, writes.unsqueeze(2).contiguous(), y.reshape(-1, 1, y.shape[-1]).to(h.dtype))
    new = new.flatten(1).to(x.dtype)
    return (torch.cat([new, pending.pack(reads, x.dtype)], 1) if spec.tail else new).view(x.shape)


def norm(u: Tensor, kind: str, eps: float, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """A branch's first norm, "rms" or "layer", where the backend has fused it into the read."""
    weight, bias = (None if part is None else part.to(u.dtype) for part in (weight, bias))
    if kind == "layer":
        return torch.nn.functional.layer_norm(u, u.shape[-1:], weight, bias, eps)
    u = u * torch.rsqrt(torch.linalg.vector_norm(u, dim=-1, keepdim=True).square() / u.shape[-1] + eps)
    u = u if weight is None else u * weight
    return u if bias is None else u + bias


def sinkhorn(spec: Spec, logits: Tensor) -> Tensor:
    """The mix of `[T, n, n]` logits on its own."""
    return spec.definition.mix(spec, logits.permute(1, 2, 0).contiguous()).permute(2, 0, 1)
