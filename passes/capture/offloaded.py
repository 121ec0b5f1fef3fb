"""A model whose weights accelerate has offloaded is converted as if all of it were on the meta device."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from mhc_compile.kernels.private_torch import own_buffers, own_parameters
from mhc_compile.runtime.private_transformers import execution_device, is_dispatched
from mhc_compile.runtime.routing import Routing
from mhc_compile.runtime.starting import enclosing


def is_offloaded(model: nn.Module) -> bool:
    return any(execution_device(module) is not None for module in model.modules())


def _device(holder: nn.Module) -> Any:
    """Where its first weights are when they run."""
    owners = (m for m in holder.modules() if not isinstance(m, Routing) and list(m.parameters(recurse=False)))
    first = next(owners, None)
    return first and (
        torch.device(at) if (at := execution_device(first)) is not None else next(first.parameters()).device
    )


@contextmanager
def without_weights(model: nn.Module) -> Iterator[None]:
    """Afterwards, new routing lies where its block runs, and stays there."""

    @cache
    def on_meta(x: Tensor) -> Tensor:
        blank = torch.empty_like(x, device="meta")
        return nn.Parameter(blank, x.requires_grad) if isinstance(x, nn.Parameter) else blank

    tables = [(table, dict(table)) for m in model.modules() for table in (own_parameters(m), own_buffers(m))]
    hooked = {module: vars(module).pop("forward") for module in model.modules() if is_dispatched(module)}
    for table, _ in tables:
        table.update({name: on_meta(x) for name, x in table.items() if x is not None})
    try:
        yield
    finally:
        for table, before in tables:
            table.update(before)
        for module, forward in hooked.items():
            vars(module)["forward"] = forward
    for path, module in model.named_modules():
        if isinstance(module, Routing):
            devices = (_device(model.get_submodule(outer)) for outer in reversed(enclosing(path)))
            module.to_empty(device=next(device for device in devices if device is not None))
