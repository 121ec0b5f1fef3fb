"""ResiDual (arXiv 2304.14802): beside a post-norm stack, a stream that sums the branches and is never normalised."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mhc_compile.kernels.variants.identity import Identity

if TYPE_CHECKING:
    from mhc_compile.kernels.spec import Spec


class Dual(Identity):
    name = "dual"
    stream_counts = range(2, 3)
    collapses = ("mean",)
    is_fixed = True
    needs_post_norm = True

    def shapes(self, spec: "Spec", width: int) -> dict[str, tuple[int, ...]]:
        return {}

    def fixed_bias(self, spec: "Spec", device: torch.device, dtype: torch.dtype) -> Tensor:
        """Reads 1 and 0, writes 1 and 1."""
        return (torch.arange(4, device=device) != 1).to(dtype)

    def gate(self, spec: "Spec", group: str, f: Any, z: Any, alpha: Any, bias: Any) -> Any:
        return alpha * z + bias

    def trunk_streams(self, spec: "Spec") -> int:
        return 1

    def collapse_shapes(self, spec: "Spec", how: str, width: int) -> dict[str, tuple[int, ...]]:
        """`bias` is the gain of the second stream's norm."""
        return {"bias": (width,)}

    def collapse_start(self, spec: "Spec", width: int) -> Tensor:
        return torch.zeros(width, dtype=torch.float64, device="cpu")

    def collapse(self, spec: "Spec", how: str, streams: Tensor, phi: Any, bias: Any, alpha: Any) -> Tensor:
        x, d = streams.to(bias.dtype).unbind(-2)
        return x + bias * torch.nn.functional.layer_norm(d, d.shape[-1:])
