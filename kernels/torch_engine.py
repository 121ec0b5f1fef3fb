"""The steps of a site in PyTorch, for CPU, MPS and fp64. `engine.Engine` documents each one."""

import torch
from torch import Tensor

from mhc_compile.kernels import maths
from mhc_compile.kernels.engine import Gradients, Saved
from mhc_compile.kernels.spec import Norm, Spec, routing_dtype


def _streams(spec: Spec, x: Tensor) -> Tensor:
    """[T, n, C] in the coefficients' dtype."""
    width = spec.width(x)
    return x[:, : spec.streams * width].unflatten(1, (spec.streams, width)).to(routing_dtype(x.dtype))


def _rows(spec: Spec, streams: Tensor, dtype: torch.dtype) -> Tensor:
    rows = streams.flatten(1).to(dtype)
    return torch.nn.functional.pad(rows, (0, spec.tail)) if spec.tail else rows


def _groups(spec: Spec, table: Tensor) -> tuple[Tensor, ...]:
    return table.split([spec.streams, spec.streams, spec.streams**2])


def _mix(spec: Spec, h: Tensor) -> Tensor:
    return _groups(spec, h)[2].T.unflatten(1, (spec.streams, spec.streams)).contiguous()


def _weighted(weights: Tensor, streams: Tensor) -> Tensor:
    return torch.bmm(weights.T.contiguous().unsqueeze(1), streams).squeeze(1)


def _kept(spec: Spec, logits: Tensor) -> Tensor:
    """Which entries top-k keeps: the diagonal, then the largest; the first of equals wins."""
    diagonal = torch.eye(spec.streams, dtype=torch.bool, device=logits.device).unsqueeze(-1)
    order = logits.masked_fill(diagonal, torch.inf).argsort(dim=1, descending=True, stable=True)
    return torch.zeros_like(logits, dtype=torch.bool).scatter_(1, order[:, : spec.mix_top_k], True)


def _sinkhorn_history(spec: Spec, logits: Tensor) -> list[Tensor]:
    """The result of every half-step on [n, n, T] logits. Tokens come last so that each step vectorises."""
    step = maths.torch_half_step(spec).forward
    if spec.mix_top_k:
        logits = logits.masked_fill(~_kept(spec, logits), -torch.inf)
    columns = logits.log_softmax(0)
    history = [columns.exp()]
    if spec.eps:
        m = history[0] + spec.eps * (columns > -torch.inf).to(logits.dtype)
        history.append(step(m, m.sum(1, keepdim=True)))
    else:
        history.append(columns.softmax(1))
    for i in range(2, 2 * spec.sinkhorn_iters):
        history.append(step(history[-1], history[-1].sum(i % 2, keepdim=True)))
    return history


def _sinkhorn_backward(spec: Spec, logits: Tensor, grad: Tensor) -> Tensor:
    step = maths.torch_half_step(spec).backward
    history = _sinkhorn_history(spec, logits)
    d = grad * history[-1]
    for i, result in reversed(list(enumerate(history))):
        if i == 0 and spec.eps:
            d = d * result / (result + spec.eps)
        d = step(d, result, d.sum(i % 2, keepdim=True))
    return d


def sinkhorn(spec: Spec, logits: Tensor, grad: Tensor | None) -> Tensor:
    logits = logits.permute(1, 2, 0).contiguous()
    if grad is None:
        return _sinkhorn_history(spec, logits)[-1].permute(2, 0, 1).contiguous()
    return _sinkhorn_backward(spec, logits, grad.permute(1, 2, 0).contiguous()).permute(2, 0, 1).contiguous()


def write(spec: Spec, x: Tensor, ys: list[Tensor], hs: list[Tensor]) -> list[Tensor]:
    results = []
    for y, h in zip(ys, hs, strict=True):
        mixed = torch.bmm(_mix(spec, h), _streams(spec, x))
        mixed.addcmul_(_groups(spec, h)[1].T.unsqueeze(2), y.unsqueeze(1))
        x = _rows(spec, mixed, x.dtype)
        results.append(x)
    return results


def project(
    spec: Spec, x: Tensor, y: Tensor | None, h: Tensor | None, phi: Tensor, reads: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    if y is not None and h is not None:
        [x] = write(spec, x, [y], [h])
    streams = _streams(spec, x)
    squares = torch.linalg.vector_norm(streams, dim=2).square()
    sums = torch.cat([streams.flatten(1) @ phi.T, squares], 1)
    return x, sums.unsqueeze(0), None if reads is None else _weighted(reads, streams).to(x.dtype)


def _per_logit(spec: Spec, per_stream: Tensor) -> Tensor:
    """Logit l takes its norm from stream l mod n."""
    return per_stream.repeat(spec.streams + 2, 1)


def _gate_inputs(spec: Spec, z: Tensor, bias: Tensor, alpha: Tensor | None) -> list[tuple[str, Tensor, Tensor, Tensor]]:
    if alpha is None:
        projections, alpha = bias.new_zeros(spec.logits, len(z)), bias.new_zeros(3)
    else:
        projections = z[:, : spec.logits].T.contiguous()
    return list(zip(maths.GROUPS, _groups(spec, projections), alpha, _groups(spec, bias.unsqueeze(1)), strict=True))


def coefficients(
    spec: Spec, x: Tensor, sums: Tensor | None, bias: Tensor, alpha: Tensor | None
) -> tuple[Tensor, Tensor]:
    n = spec.streams
    z = bias.new_empty(len(x), 0)
    if sums is not None:
        projections, squares = sums[0].T.split([spec.logits, n])
        if spec.constrained:
            squares = squares.mean(0).expand_as(squares)
        scale = torch.rsqrt(squares / spec.width(x) + maths.NORM_EPS)
        z = torch.cat([projections * _per_logit(spec, scale), scale]).T.contiguous()
    gates = [maths.torch_gate(spec, group)(*inputs) for group, *inputs in _gate_inputs(spec, z, bias, alpha)]
    if spec.constrained:
        gates[2] = _sinkhorn_history(spec, gates[2].unflatten(0, (n, n)))[-1].flatten(0, 1)
    return torch.cat(gates), z


def fuses_norm(spec: Spec, width: int) -> bool:
    return True


def _normalise(u: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """Normalises `u` in place. Returns it with the factor that did so."""
    if norm.kind == "layer":
        u -= u.mean(1, keepdim=True)
    scale = torch.rsqrt(torch.linalg.vector_norm(u, dim=1, keepdim=True).square() / u.shape[1] + norm.eps)
    return u.mul_(scale), scale


def read(spec: Spec, x: Tensor, weights: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor]:
    u, stats = _weighted(weights, _streams(spec, x)), weights.new_empty(len(x), 0)
    if norm is None:
        return u.to(x.dtype), stats
    u, _ = _normalise(u, norm)
    if norm.weight is not None:
        u *= norm.weight
    if norm.bias is not None:
        u += norm.bias
    return u.to(norm.dtype), stats


def stats_columns(spec: Spec, norm: Norm | None) -> int:
    return 0


def _write_products(g: Tensor, streams: Tensor, y: Tensor) -> Tensor:
    """The gradients of the write and mix coefficients, [n + n*n, T]."""
    with_y = torch.bmm(y.to(g.dtype).unsqueeze(1), g.mT).flatten(1)
    return torch.cat([with_y, torch.bmm(g, streams.mT).flatten(1)], 1).T


def write_products(spec: Spec, g: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return _write_products(_streams(spec, g), _streams(spec, x), y)


def _norm_backward(u: Tensor, dn: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """The gradient of u, and those of the norm's weight and bias as two rows."""
    normed, scale = _normalise(u, norm)
    product = dn * normed
    d_affine = torch.stack([product.sum(0), dn.sum(0)])
    weight = torch.ones_like(d_affine[0]) if norm.weight is None else norm.weight.to(u.dtype)
    du = normed.mul_((product @ weight).unsqueeze(1) / -u.shape[1]).addcmul_(dn, weight)
    if norm.kind == "layer":
        du -= du.mean(1, keepdim=True)
    return du.mul_(scale), d_affine


def _gates_backward(spec: Spec, saved: Saved, dh: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of the normalised projections, and those of bias and alpha end to end."""
    n, dz, d_bias, d_alpha = spec.streams, [], [], []
    gate_inputs = _gate_inputs(spec, saved.z, saved.bias, saved.alpha)
    for (group, *inputs), d in zip(gate_inputs, _groups(spec, dh), strict=True):
        if group == "mix" and spec.constrained:
            logits = maths.torch_gate(spec, group)(*inputs)
            d = _sinkhorn_backward(spec, logits.unflatten(0, (n, n)), d.unflatten(0, (n, n))).flatten(0, 1)
        by_z, by_alpha, by_bias = maths.torch_gate_slopes(spec, group)(*inputs)
        dz.append(d * by_z)
        d_alpha.append((d * by_alpha).sum())
        d_bias.append((d * by_bias).sum(1))
    return torch.cat(dz), torch.cat([*d_bias, torch.stack(d_alpha)])


def backward(spec: Spec, saved: Saved, du: Tensor, dh: Tensor | None, g: Tensor | None, y: Tensor | None) -> Gradients:
    n, streams = spec.streams, _streams(spec, saved.x)
    du, d_affine = du.to(streams.dtype), streams.new_empty(0)
    if saved.norm is not None:
        du, d_affine = _norm_backward(_weighted(saved.reads, streams), du, saved.norm)

    d_reads = torch.bmm(du.unsqueeze(1), streams.mT).squeeze(1).T
    dh = torch.zeros_like(saved.h) if dh is None else dh.clone()
    if not spec.single_pass:
        dh[:n] += d_reads
    if g is not None:
        g = _streams(spec, g)
        if y is not None:
            dh[n:] += _write_products(g, streams, y)
        dx = torch.bmm(_mix(spec, saved.h).mT, g).addcmul_(saved.reads.T.unsqueeze(2), du.unsqueeze(1))
    else:
        dx = saved.reads.T.contiguous().unsqueeze(2) * du.unsqueeze(1)

    dz, d_gates = _gates_backward(spec, saved, dh)
    d_phi = streams.new_empty(0)
    if saved.phi is not None:
        projections, scale = saved.z.T.split([spec.logits, n])
        shrink = (dz * projections).unflatten(0, (n + 2, n)).sum(0)
        shrink = (shrink.mean(0) if spec.constrained else shrink) * scale.square() / -streams.shape[2]
        dz = dz * _per_logit(spec, scale)
        dx.addcmul_(shrink.T.unsqueeze(2), streams).flatten(1).addmm_(dz.T, saved.phi)
        d_phi = dz @ streams.flatten(1)

    dy = None if saved.writes_before is None else _weighted(saved.writes_before, dx).to(saved.x.dtype)
    d_wide = torch.cat([d_phi.flatten(), d_affine.flatten()])
    return Gradients(_rows(spec, dx, saved.x.dtype), dy, d_wide, d_gates, d_reads)
