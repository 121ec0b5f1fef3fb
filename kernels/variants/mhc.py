"""Manifold-Constrained Hyper-Connections (arXiv 2512.24880): sigmoid gates, and a mix that goes through Sinkhorn."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mhc_compile.kernels.variants.base import Variant, identity, one_hot, repeated

if TYPE_CHECKING:
    from mhc_compile.kernels.spec import Spec

START_READ = 0.94
START_MIX = 6.0


class MHC(Variant):
    name = "mhc"
    sinkhorn = True
    triton_mix: str | None = """
{% import "sinkhorn_rounds.jinja" as rounds with context %}
{% macro forward() %}{{ rounds.forward() }}{% endmacro %}
{% macro backward() %}{{ rounds.backward() }}{% endmacro %}
"""

    def start(self, spec: "Spec", index: int) -> Tensor:
        n, favoured = spec.streams, one_hot(spec.streams, index)
        read = favoured * START_READ + (1 - favoured) * (1 - START_READ) / (n - 1) - spec.eps
        return torch.cat([read.logit(), torch.zeros_like(read), self.start_mix(n)])

    def start_mix(self, streams: int) -> Tensor:
        return START_MIX * identity(streams).flatten()

    def gate(self, spec: "Spec", group: str, f: Any, z: Any, alpha: Any, bias: Any) -> Any:
        logit = alpha * z + bias
        if group == "read":
            return f.sigmoid(logit) + spec.eps if spec.eps else f.sigmoid(logit)
        if group == "write":
            return 2 * f.sigmoid(logit)
        return f.tanh(logit) if spec.mix_tanh else logit

    def mix(self, spec: "Spec", logits: Tensor) -> Tensor:
        """The first round is in the log domain, so that no row can underflow."""
        if spec.mix_top_k:
            logits = logits.masked_fill(~_top_k(logits, spec.mix_top_k), -torch.inf)
        columns = logits.log_softmax(0)
        if spec.eps:
            mix = _divided(columns.exp() + spec.eps * (columns > -torch.inf).to(logits.dtype), 1, spec.eps)
        else:
            mix = columns.softmax(1)
        return repeated(lambda m: _divided(_divided(m, 0, spec.eps), 1, spec.eps), mix, spec.sinkhorn_iters - 1)


def _divided(mix: Tensor, axis: int, eps: float) -> Tensor:
    total = mix.sum(axis, keepdim=True)
    return mix / (total + eps if eps else total)


def _top_k(logits: Tensor, count: int) -> Tensor:
    """Which entries of a row are kept: the diagonal, then the largest; the first of equals wins."""
    places = torch.arange(len(logits), device=logits.device)
    values = logits.masked_fill((places[:, None] == places)[..., None], torch.inf)
    own, other = values[:, :, None], values[:, None]
    return ((other > own) | ((other == own) & (places[:, None] > places)[..., None])).sum(2) < count
