"""Unconstrained Hyper-Connections (arXiv 2409.19606), the baseline that mHC repairs."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mhc_compile.kernels.variants.base import Variant, identity, one_hot

if TYPE_CHECKING:
    from mhc_compile.kernels.spec import Spec


class HC(Variant):
    name = "hc"
    shared_norm = False
    triton_mix = "{% macro forward() %}{% endmacro %}{% macro backward() %}{% endmacro %}"

    def shapes(self, spec: "Spec", width: int) -> dict[str, tuple[int, ...]]:
        return super().shapes(spec, width) | {"phi": (spec.streams + 2, width)}

    def start(self, spec: "Spec", index: int) -> Tensor:
        read = one_hot(spec.streams, index)
        return torch.cat([read, torch.ones_like(read), identity(spec.streams).flatten()])

    def shaken(self, bias: Tensor, noise: Tensor) -> Tensor:
        return bias + 0.1 * noise

    def projection(self, spec: "Spec", phi: Tensor) -> Tensor:
        """Each row of `phi` is applied to each stream alone."""
        own_stream = torch.eye(spec.streams, dtype=phi.dtype, device=phi.device)
        return (phi[:, None, None, :] * own_stream[:, :, None]).flatten(2).flatten(0, 1)

    def gate(self, spec: "Spec", group: str, f: Any, z: Any, alpha: Any, bias: Any) -> Any:
        return alpha * f.tanh(z) + bias

    def mix(self, spec: "Spec", logits: Tensor) -> Tensor:
        return logits
