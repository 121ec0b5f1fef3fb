"""The maths of a site, written by hand from its definition. It shares no code with the package."""

import itertools

import torch
import torch.nn.functional as F


def sinkhorn(logits, iters=20, eps=0.0, top_k=None):
    n = logits.shape[-1]
    kept = torch.ones_like(logits)
    if top_k:
        ranked = (logits.detach() + 1e9 * torch.eye(n).to(logits)).argsort(dim=-1, descending=True, stable=True)
        kept = torch.zeros_like(logits).scatter(-1, ranked[..., :top_k], 1.0)
    m = logits.exp() * kept
    m = m / m.sum(-2, keepdim=True) + eps * kept
    m = m / (m.sum(-1, keepdim=True) + eps)
    for _ in range(iters - 1):
        m = m / (m.sum(-2, keepdim=True) + eps)
        m = m / (m.sum(-1, keepdim=True) + eps)
    return m


def rms(x):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


def coefficients(x, phi, bias, alpha, variant="mhc", sinkhorn_iters=20, eps=0.0, mix_tanh=False, mix_top_k=None, **_):
    """Read [..., n], write [..., n] and mix [..., n, n] for streams [..., n, C]."""
    n = x.shape[-2]
    read, write, mix = (part.expand(*x.shape[:-2], -1) for part in bias.tensor_split([n, 2 * n]))
    if variant == "hc":
        mix = mix.unflatten(-1, (n, n))
        if phi is not None:
            dynamic = torch.tanh(rms(x) @ phi.T)  # [..., source stream, (read, write, n destinations)]
            read, write = read + alpha[0] * dynamic[..., 0], write + alpha[1] * dynamic[..., 1]
            mix = mix + alpha[2] * dynamic[..., 2:].mT
        return read, write, mix
    if phi is not None:
        z = rms(x.flatten(-2)) @ phi.T
        read, write = read + alpha[0] * z[..., :n], write + alpha[1] * z[..., n : 2 * n]
        mix = mix + alpha[2] * z[..., 2 * n :]
    if variant == "identity":
        mix = torch.eye(n).to(x).expand(*x.shape[:-1], n)
    elif variant == "lite":
        permutations = F.one_hot(torch.tensor(list(itertools.permutations(range(n))))).to(x)
        mix = torch.einsum("...p,pij->...ij", mix.softmax(-1), permutations)
    else:
        mix = sinkhorn((mix.tanh() if mix_tanh else mix).unflatten(-1, (n, n)), sinkhorn_iters, eps, mix_top_k)
    return read.sigmoid() + eps, 2 * write.sigmoid(), mix


def weighted(weights, x):
    return (weights.unsqueeze(-1) * x).sum(-2)


def write(x, y, h_write, h_mix):
    return h_mix @ x + h_write.unsqueeze(-1) * y.unsqueeze(-2)


def stack(x, sites, **options):
    """Runs streams [..., n, C] through sites given as (phi, bias, alpha, branch)."""
    pending = F.one_hot(torch.tensor(0), x.shape[-2]).to(x)
    for phi, bias, alpha, branch in sites:
        h_read, h_write, h_mix = coefficients(x, phi, bias, alpha, **options)
        if options.get("variant") == "single-pass":
            h_read, pending = pending, h_read
        x = write(x, branch(weighted(h_read, x)), h_write, h_mix)
    return x


def dual(x, sites, gain, factor=1):
    """ResiDual on a trunk [..., C], through sites given as (branch, norm)."""
    d = x
    for branch, norm in sites:
        y = branch(x)
        x, d = norm(factor * x + y), d + y
    return x + gain * F.layer_norm(d, d.shape[-1:])


def error(got, want):
    """Relative error in the Euclidean norm."""
    got, want = got.detach().double().cpu(), want.detach().double().cpu()
    assert got.shape == want.shape
    return ((got - want).norm() / want.norm().clamp_min(1e-30)).item()
