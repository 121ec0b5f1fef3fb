"""Leaves a rank with its own share of the weights."""

from typing import Any

import torch
from torch import Tensor, nn

from mhc_compile.kernels.private_torch import own_buffers, own_parameters


def keep_only(model: nn.Module, names: set[str], device: torch.device) -> dict[Tensor, str]:
    """Moves the named parameters and all buffers to `device`, and the other parameters to the meta device.

    Returns those that have no values yet, with their names.
    """
    moved: dict[Tensor, Any] = {}
    fresh = {}
    for name, parameter in model.named_parameters():
        place = device if name in names else torch.device("meta")
        values = torch.empty_like(parameter, device=place) if parameter.is_meta else parameter.detach().to(place)
        moved[parameter] = parameter if parameter.device == place else nn.Parameter(values, parameter.requires_grad)
    for buffer in model.buffers():
        moved[buffer] = torch.empty_like(buffer, device=device) if buffer.is_meta else buffer.to(device)
    for name, old in (*model.named_parameters(), *model.named_buffers()):
        if old.is_meta and not moved[old].is_meta:
            fresh[moved[old]] = name
    for module in model.modules():
        for table in own_parameters(module), own_buffers(module):
            table.update({key: moved[old] for key, old in table.items() if old is not None})
    return fresh


def is_here(value: Any) -> bool:
    """For a value of a state dict, which may be a module's extra state."""
    return not getattr(value, "is_meta", False)
