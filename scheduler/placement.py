"""Leaves a rank with its own share of the weights, and keeps copies on other ranks equal."""

import zlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mhc_compile.kernels.private_torch import own_buffers, own_parameters, resetter
from mhc_compile.runtime import private_transformers
from mhc_compile.runtime.routing import Routing

Initialiser = Callable[[Any], Any]


def default_initialiser(model: Any) -> Initialiser:
    """How to give values to a module that was built on the meta device. Raises if some module has no way."""
    if own := private_transformers.initialiser(model):
        return own
    for path, module in model.named_modules():
        tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        if any(t.is_meta for t in tensors) and not resetter(module):
            raise ValueError(f"{path or 'The model'} is on the meta device and has no reset_parameters. Pass init=.")
    return lambda module: resetter(module)()


def keep_only(
    model: nn.Module, names: set[str], device: torch.device, initialise: Initialiser | None, seed: int
) -> None:
    """Moves the named parameters and all buffers to `device`, and the other parameters to the meta device."""
    moved: dict[Tensor, Any] = {}
    for name, parameter in model.named_parameters():
        place = device if name in names else torch.device("meta")
        values = torch.empty_like(parameter, device=place) if parameter.is_meta else parameter.detach().to(place)
        moved[parameter] = parameter if parameter.device == place else nn.Parameter(values, parameter.requires_grad)
    for buffer in model.buffers():
        moved[buffer] = torch.empty_like(buffer, device=device) if buffer.is_meta else buffer.to(device)
    fresh: list[tuple[str, Any]] = []
    for path, module in model.named_modules():
        for table in own_parameters(module), own_buffers(module):
            for key, old in list(table.items()):
                if old is not None:
                    table[key] = moved[old]
                    fresh += [(path, module)] * (old.is_meta and not moved[old].is_meta)
    for path, module in dict(fresh).items():
        # A seed for each module makes the weights the same under every partition.
        with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.no_grad():
            torch.manual_seed(seed + zlib.crc32(path.encode()))
            if isinstance(module, Routing) or initialise is None:
                module.reset_parameters()
            else:
                initialise(module)


def gather_copies(tensor: Tensor, holders: Iterable[int], group: Any) -> list[Tensor]:
    """The tensor as each of `holders`, which are ranks of `group`, has it."""
    me = dist.get_rank(group)
    copies = {rank: tensor if rank == me else torch.empty_like(tensor) for rank in holders}
    ops = [
        dist.P2POp(op, value, group=group, group_peer=rank)
        for rank, copy in copies.items()
        for op, value in ((dist.isend, tensor), (dist.irecv, copy))
        if rank != me
    ]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    return list(copies.values())
