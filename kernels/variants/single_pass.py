"""DeepSeek-V4.1's connection (arXiv 2609.19969): mHC in which a site reads with the previous site's weights."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from mhc_compile.kernels import autocast, pending
from mhc_compile.kernels.variants.mhc import MHC

if TYPE_CHECKING:
    from mhc_compile.kernels.spec import Spec


class SinglePass(MHC):
    name = "single-pass"
    tail = pending.COLUMNS

    def start(self, spec: "Spec", index: int) -> Tensor:
        return super().start(spec, index + 1)

    def expand(self, spec: "Spec", x: Tensor) -> Tensor:
        """The first site reads stream 0."""
        first = pending.pack(torch.eye(spec.streams, device=x.device)[0], x.dtype)
        return autocast.concat([*[x] * spec.streams, first.expand(*x.shape[:-1], -1)])
