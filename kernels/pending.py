"""The read weights that a single-pass site leaves for the next one.

They ride in the last columns of the stream tensor, so that checkpointing, sharding and pipeline cuts
carry them without knowing. Each is stored as two terms, which keeps 16 bits even in bf16.
"""

import torch
from torch import Tensor

from mhc_compile.kernels.spec import MAX_STREAMS, PENDING_COLUMNS, routing_dtype


def pack(weights: Tensor, dtype: torch.dtype) -> Tensor:
    """[..., n] weights as [..., PENDING_COLUMNS]."""
    padded = torch.nn.functional.pad(weights, (0, MAX_STREAMS - weights.shape[-1]))
    high = padded.to(dtype)
    return torch.cat([high, (padded - high).detach().to(dtype)], -1)


def leading(x: Tensor, streams: int) -> Tensor:
    """The first terms. In a gradient of the streams, these are the gradients of the weights."""
    return x[..., -PENDING_COLUMNS : streams - PENDING_COLUMNS].to(routing_dtype(x.dtype))


def unpack(x: Tensor, streams: int) -> Tensor:
    return leading(x, streams) + x[..., -MAX_STREAMS:][..., :streams].detach()
