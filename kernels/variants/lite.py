"""mHC-lite (arXiv 2601.05732): the mix is a softmax over permutation matrices, so exactly doubly stochastic."""

import itertools
import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from mhc_compile.kernels.variants.mhc import MHC, START_MIX

if TYPE_CHECKING:
    from mhc_compile.kernels.spec import Spec


class Lite(MHC):
    name = "lite"
    sinkhorn = False
    stream_counts = range(1, 5)
    triton_mix = """
{% macro softmax() %}
    mix = tl.where(mix_real, mix, -1e30)
    mix = tl.exp(mix - tl.max(tl.max(mix, 2, keep_dims=True), 1, keep_dims=True))
    weights = mix / {{ total("mix") }}
{%- endmacro %}
{% macro total(tile) %}tl.sum(tl.sum({{ tile }}, 2, keep_dims=True), 1, keep_dims=True){% endmacro %}
{% macro logit(number) %}(mix_row == {{ number // n }}) & (j == {{ number % n }}){% endmacro %}
{% macro cells(order) %}{% for b in order %}{{ " | " if not loop.first }}((i == {{ loop.index0 }}) & (j == {{ b }})){% endfor %}{% endmacro %}
{% macro forward() %}
{{ softmax() }}
    mix = 0.0
{% for order in variant.permutations(n) %}
    mix += tl.where({{ cells(order) }}, {{ total("tl.where(%s, weights, 0.0)" % logit(loop.index0)) }}, 0.0)
{% endfor %}
{%- endmacro %}
{% macro backward() %}
{{ softmax() }}
    d_weights = 0.0
{% for order in variant.permutations(n) %}
    d_weights += tl.where({{ logit(loop.index0) }}, {{ total("tl.where(%s, d_mix, 0.0)" % cells(order)) }}, 0.0)
{% endfor %}
    d_mix = weights * (d_weights - {{ total("weights * d_weights") }})
{%- endmacro %}
"""  # noqa: E501

    def permutations(self, streams: int) -> list[tuple[int, ...]]:
        """One for each logit, the identity first. Stream i takes stream `order[i]`."""
        return list(itertools.permutations(range(streams)))

    def mix_rows(self, streams: int) -> int:
        return math.factorial(streams - 1)

    def start_mix(self, streams: int) -> Tensor:
        """As much weight lies off the diagonal as in mHC."""
        logits = torch.zeros(math.factorial(streams), dtype=torch.float64, device="cpu")
        logits[0] = START_MIX + math.log(self.mix_rows(streams))
        return logits

    def mix(self, spec: "Spec", logits: Tensor) -> Tensor:
        eye = torch.eye(spec.streams, dtype=logits.dtype, device=logits.device)
        matrices = torch.stack([eye[row] for order in self.permutations(spec.streams) for row in order])
        weights = logits.flatten(0, 1).softmax(0)
        return (weights[:, None, None] * matrices.view(-1, spec.streams, spec.streams, 1)).sum(0)
