"""Tensor parallelism and FSDP2 for the share of a model that a rank holds."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mhc_compile.kernels.private_torch import forward_hooks, own_parameters
from mhc_compile.runtime.sharded import is_dtensor


def local(x: Any) -> Tensor:
    return x.to_local() if is_dtensor(x) else x


def like(values: Tensor, own: Any) -> Tensor:
    """Whole `values`, sharded as `own` is."""
    if is_dtensor(values) or not is_dtensor(own):
        return values
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(values.to(own.device), own.device_mesh, own.placements, src_data_rank=None)


def _places(model: nn.Module) -> dict[nn.Parameter, list[tuple[nn.Module, str]]]:
    places = defaultdict(list)
    for module in model.modules():
        for key, parameter in own_parameters(module).items():
            if parameter is not None:
                places[parameter].append((module, key))
    return places


def apply_tensor_plan(model: nn.Module, mesh: Any, plan: Any) -> None:
    """Modules that live on other ranks stay plain, since a stage runs some of them on zeros. Ties stay tied."""
    from torch.distributed.tensor.parallel import parallelize_module

    places, names = _places(model), {parameter: name for name, parameter in model.named_parameters()}
    absent = [m for m in model.modules() if (weights := list(m.parameters())) and all(p.is_meta for p in weights)]
    tables: Any = [
        (table, table.copy()) for module in absent for table in (*forward_hooks(module), own_parameters(module))
    ]
    plan(model, mesh) if callable(plan) else parallelize_module(model, mesh, plan)
    for old, holders in places.items():
        new = [own_parameters(module)[key] for module, key in holders]
        if len({getattr(parameter, "placements", None) for parameter in new}) > 1:
            raise ValueError(f"{names[old]} is tied, and tp_plan does not shard each of its uses in the same way.")
        for module, key in holders:
            own_parameters(module)[key] = old if old.is_meta else new[0].requires_grad_(old.requires_grad)
    for table, before in tables:
        table.clear()
        table.update(before)


class _Group(nn.Module):
    """Weights that FSDP2 gathers and reduces together. The model never calls it, so the blocks have no hooks."""

    def __init__(self, owners: Iterable[nn.Module]) -> None:
        super().__init__()
        self.owners = nn.ModuleList(dict.fromkeys(owners))

    def forward(self, x: Tensor) -> Tensor:
        return x.clone()


class Shards:
    """As in torch's own pipelines, weights are whole from the start of a step to its end, and reduced once."""

    def __init__(self, model: nn.Module, layers: Iterable[set[str]], mesh: Any) -> None:
        from torch.distributed.fsdp import fully_shard

        parameters, places = dict(model.named_parameters()), _places(model)
        members, seen = defaultdict(list), set[str]()
        for number, names in enumerate(layers):
            for name in sorted(names - seen):
                members[number, parameters[name].dtype].append(parameters[name])
            seen |= names
        self.groups: list[Any] = []
        for weights in members.values():
            group = _Group(module for weight in weights for module, _ in places[weight])
            others = set(group.parameters()) - set(weights)
            self.groups.append(fully_shard(group, mesh=mesh, reshard_after_forward=False, ignored_params=others))

    @contextmanager
    def gathered(self, device: torch.device) -> Iterator[None]:
        """On leaving, the gradients that the whole weights have are averaged into those of the shards."""
        ends = [group(torch.zeros((), device=device, requires_grad=True)) for group in self.groups]
        try:
            yield
            for end in ends if torch.is_grad_enabled() else ():
                end.backward()
        finally:
            for group in self.groups:
                group.reshard()
