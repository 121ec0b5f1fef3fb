"""One site's weights in DeepSeek-V4's convention: `fn`, `base` and `scale`, with the mix logits transposed.

The same functions convert a learned collapse, which DeepSeek-V4 calls `hc_fn`, `hc_base` and `hc_scale`.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from mhc_compile.kernels.variants.mhc import MHC
from mhc_compile.runtime.connection import Connection
from mhc_compile.runtime.errors import CheckpointMismatch
from mhc_compile.runtime.streams import Streams

EPS = 1e-6
_NAMES = {"phi": "fn", "bias": "base", "alpha": "scale"}


def _names(module: Connection | Streams, eps: float) -> dict[str, str]:
    options = module.options
    if (
        module.phi is None
        or type(module.spec.definition) is not MHC
        or options.mix_tanh
        or options.mix_top_k
        or options.eps != eps
    ):
        raise CheckpointMismatch(
            f'DeepSeek-V4 weights need variant="mhc", dynamic=True and eps={eps}, and collapse="learned" for the head.'
        )
    return {ours: theirs if isinstance(module, Connection) else f"hc_{theirs}" for ours, theirs in _NAMES.items()}


def _transposed(module: Connection | Streams, name: str, values: Tensor) -> Tensor:
    if name == "alpha" or isinstance(module, Streams):
        return values.clone()
    n = module.spec.streams
    return torch.cat([values[: 2 * n], values[2 * n :].unflatten(0, (n, n)).transpose(0, 1).flatten(0, 1)])


def to_deepseek(module: Connection | Streams, eps: float = EPS) -> dict[str, Tensor]:
    """`eps` is the other side's `hc_eps`, which must be the module's."""
    return {
        theirs: _transposed(module, ours, getattr(module, ours).detach())
        for ours, theirs in _names(module, eps).items()
    }


def load_deepseek(module: Connection | Streams, weights: Mapping[str, Tensor], eps: float = EPS) -> None:
    names = _names(module, eps)
    for ours, theirs in names.items():
        if weights[theirs].shape != getattr(module, ours).shape:
            raise CheckpointMismatch(
                f"{theirs} is {list(weights[theirs].shape)}, not {list(getattr(module, ours).shape)}."
            )
    module.load_state_dict({ours: _transposed(module, ours, weights[theirs]) for ours, theirs in names.items()})
