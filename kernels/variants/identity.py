"""mHC with the mix fixed at the identity, as in transformers' `hy_v4`. It has 2n logits and no Sinkhorn."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from mhc_compile.kernels.variants.base import for_each_token
from mhc_compile.kernels.variants.mhc import MHC

if TYPE_CHECKING:
    from mhc_compile.kernels.spec import Spec


class Identity(MHC):
    name = "identity"
    sinkhorn = False
    triton_mix = """
{% macro forward() %}
    mix = tl.where(i == j, 1.0, 0.0 * mix)
{%- endmacro %}
{% macro backward() %}
    d_mix = 0.0 * mix
{%- endmacro %}
"""

    def mix_rows(self, streams: int) -> int:
        return 0

    def start_mix(self, streams: int) -> Tensor:
        return torch.zeros(0, dtype=torch.float64, device="cpu")

    def mix(self, spec: "Spec", logits: Tensor) -> Tensor:
        return for_each_token(torch.eye(spec.streams, dtype=logits.dtype, device=logits.device), logits)
