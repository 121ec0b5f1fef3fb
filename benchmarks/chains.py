"""A chain of sites whose branch is one RMSNorm, in each implementation. All get the same weights.

Each builder returns a module, and functions to and from its own layout of `[T, n, C]` streams.
"""

import importlib.util
import sys
import types
from pathlib import Path

import torch
from torch import nn

import mhc_compile as mhc
from tests import oracle


class Chain(nn.Module):
    def __init__(self, streams, width, dtype, device, sites=8, norm="rms", **options):
        super().__init__()
        torch.manual_seed(0)
        self.n, self.width = streams, width
        make_norm = nn.RMSNorm if norm == "rms" else nn.LayerNorm
        self.norms = nn.ModuleList(make_norm(width, eps=1e-6, device=device, dtype=dtype) for _ in range(sites))
        self.sites = nn.ModuleList(
            mhc.Connection(width, streams=streams, device=device, **options) for _ in range(sites)
        )
        for site in self.sites:
            nn.init.normal_(site.phi, std=site.phi.shape[1] ** -0.5)
            nn.init.normal_(site.bias, std=0.5)
            nn.init.constant_(site.alpha, 0.5)
        self.site = None

    def forward(self, x):
        for site, norm in zip(self.sites, self.norms, strict=True):
            if self.site is None:
                u, skip = site(x)
                x = skip.write(norm(u))
            else:
                x = self.site(x, site.phi, site.bias, site.alpha, norm)
        return x

    def transpose_mixes(self):
        """For implementations that store the mix logits the other way round."""
        n = self.n
        order = torch.cat([torch.arange(2 * n), 2 * n + torch.arange(n * n).view(n, n).T.flatten()])
        for site in self.sites:
            site.phi.data, site.bias.data = site.phi.data[order], site.bias.data[order]


def same(x):
    return x


def ours(chain):
    def pack(x):
        tail = chain.sites[0].expand(x[:, 0])[:, chain.n * chain.width :]
        return torch.cat([x.flatten(1), tail], 1)

    return chain, pack, lambda x: x[:, : chain.n * chain.width].unflatten(1, (chain.n, -1))


def ours_compiled(chain):
    return torch.compile(chain, backend=mhc.backend(chain), fullgraph=True, dynamic=False), *ours(chain)[1:]


def inductor(chain):
    def site(x, phi, bias, alpha, norm):
        wide = x.float()
        read, write, mix = oracle.coefficients(wide, phi, bias, alpha)
        y = norm(oracle.weighted(read, wide).to(x.dtype))
        return ((mix[..., None] * wide[:, None]).sum(2) + write[..., None] * y[:, None]).to(x.dtype)

    chain.site = torch.compile(site, fullgraph=True, dynamic=False)
    return chain, same, same


def _load_transformer_engine():
    """Its two Triton files are enough, so the small pure-Python wheel serves."""
    found = importlib.util.find_spec("transformer_engine")
    if found is None:
        raise ImportError("transformer-engine")
    gemm = types.ModuleType("gemm")
    gemm.general_gemm = lambda x, grad, **_: ((grad.T @ x).float(),)
    modules = {"transformer_engine.pytorch.cpp_extensions.gemm": gemm}
    # That wheel raises when it is imported, and Liger imports it by way of PEFT.
    sys.modules.setdefault("transformer_engine", importlib.util.module_from_spec(found))
    for part in "common", "pytorch":
        name = f"transformer_engine.{part}.triton.mhc"
        spec = importlib.util.spec_from_file_location(
            name, Path(found.submodule_search_locations[0], part, "triton", "mhc.py")
        )
        modules[name] = importlib.util.module_from_spec(spec)
        sys.modules.update(modules)
        spec.loader.exec_module(modules[name])
    return modules[name]


_loaded = {}


def transformer_engine(chain):
    te = _loaded["te"] = _loaded.get("te") or _load_transformer_engine()
    ones = torch.ones(chain.n * chain.width, device=chain.norms[0].weight.device)

    def site(x, phi, bias, alpha, norm):
        u, write, mix = te.mhc_generate_mix_and_aggregate(x, phi, alpha, bias[None], norm_weight=ones, use_split_k=True)
        return te.mhc_fused_expand_combine(norm(u), None, write, x, mix, chain.n)

    chain.site = site
    chain.transpose_mixes()
    for each in chain.sites:
        each.phi.data = each.phi.data.unflatten(1, (chain.n, -1)).mT.flatten(1)
    return chain, lambda x: x.mT.contiguous()[:, None], lambda x: x[:, 0].mT


def liger(chain):
    from liger_kernel.ops import mhc as ops

    def site(x, phi, bias, alpha, norm):
        read, write, mix = ops.LigerMHCCoeffsFunction.apply(x, phi, bias, *alpha, True, 20, 1e-6, 0.0, 1e-6, 2.0)
        return ops.LigerMHCPostResFunction.apply(
            x, norm(ops.LigerMHCPreFunction.apply(x, read).to(x.dtype)), write, mix
        ).to(x.dtype)

    chain.site = site
    for each in chain.sites:
        each.phi.data = each.phi.data.T.contiguous().to(chain.norms[0].weight.dtype)
    return chain, lambda x: x[None], lambda x: x[0]


def tile_kernels(chain):
    from tile_kernels.modeling.mhc.functional import mhc_pre
    from tile_kernels.modeling.mhc.ops.post import mhc_post

    def site(x, phi, bias, alpha, norm):
        u, (write, mix) = mhc_pre(x, phi, alpha, bias, mhc_mult=chain.n, post_mult_value=2.0, sinkhorn_repeat=20)
        return mhc_post(norm(u), x, write, mix)

    chain.site = site
    chain.transpose_mixes()
    return chain, lambda x: x[None], lambda x: x[0]


def hyper_connections(chain):
    """It has parameters of its own, so its result cannot be checked against ours."""
    from hyper_connections.manifold_constrained_hyper_connections import ManifoldConstrainedHyperConnections

    sites = [
        ManifoldConstrainedHyperConnections(chain.n, dim=chain.width, branch=norm, layer_index=i)
        for i, norm in enumerate(chain.norms)
    ]
    return nn.Sequential(*sites).to(chain.norms[0].weight), lambda x: x.transpose(0, 1).contiguous(), None


OURS = {"backend": ours_compiled, "eager": ours}
PEERS = {
    "transformer-engine": transformer_engine,
    "liger": liger,
    "hyper-connections": hyper_connections,
    "inductor": inductor,
    "tile-kernels": tile_kernels,
}
NEED_A_GPU = {"transformer-engine", "liger", "tile-kernels"}
