"""The read weights that a site leaves for the next one, in variants that have a tail.

They ride in the last columns of the trunk, so that checkpointing, sharding and pipeline cuts carry them without
knowing. Each is stored as two terms, which keeps 16 bits even in bf16.
"""

import torch
from torch import Tensor

from mhc_compile.kernels import autocast

COLUMNS = 16
_TERM = COLUMNS // 2


def pack(weights: Tensor, dtype: torch.dtype) -> Tensor:
    """[..., n] weights as [..., COLUMNS]."""
    padded = torch.nn.functional.pad(weights, (0, _TERM - weights.shape[-1]))
    high = padded.to(dtype)
    return autocast.concat([high, (padded - high).detach().to(dtype)])


def leading(x: Tensor, streams: int) -> Tensor:
    """The first terms, as [n, T]. In a gradient of the trunk, these are the gradients of the weights."""
    return _weights(x, -COLUMNS, streams)


def unpack(x: Tensor, streams: int) -> Tensor:
    """[n, T]."""
    return leading(x, streams) + _weights(x, -_TERM, streams).detach()


def _weights(x: Tensor, start: int, streams: int) -> Tensor:
    return x[..., start:][..., :streams].reshape(-1, streams).T.to(torch.promote_types(x.dtype, torch.float32))
