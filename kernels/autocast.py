"""The streams keep their dtype under autocast."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def dtype_for(x: Tensor) -> torch.dtype | None:
    """What autocast would make of a matmul on `x`'s device, if it is on."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else None


def off_for(x: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(x.device.type, enabled=False) if dtype_for(x) else nullcontext()


def concat(parts: Sequence[Tensor]) -> Tensor:
    """Along the last dimension. Autocast refuses to join tensors of the 16-bit dtype that is not its own."""
    with off_for(parts[0]):
        return torch.cat(list(parts), -1)
