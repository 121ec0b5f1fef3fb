"""Checkpoints through `torch.distributed.checkpoint`, under the model's own names."""

import pickle
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.optim import Optimizer

from mhc_compile.runtime.errors import CheckpointMismatch
from mhc_compile.scheduler.placement import is_here

_MOMENTS, _SETTINGS, _EXTRA, _DRAFT = "optimizer/", "optimizer_group/", "extra/", ".draft"
DRAWS = "pipeline/draws"


def _own_extra() -> str:
    """Rank 0's extras stand for those of any rank that the saved job did not have."""
    return f"extra.{dist.get_rank()}/" if dist.get_rank() else _EXTRA


def _flat(optimizer_state: Any) -> dict[str, Any]:
    """By parameter, so that any partition and any grouping can read it."""
    moments = optimizer_state["state"].items()
    flat = {f"{_MOMENTS}{name}/{key}": value for name, values in moments for key, value in values.items()}
    for group in optimizer_state["param_groups"]:
        settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        flat |= {_SETTINGS + name: settings for name in group["params"]}
    return flat


def _take_over(folder: Path) -> None:
    """The draft's files move in under new names, and then one rename of the index makes them current."""
    draft, tag = folder / _DRAFT, secrets.token_hex(4)
    index = dcp.FileSystemReader(draft).read_metadata()
    index.storage_data = {k: replace(v, relative_path=tag + v.relative_path) for k, v in index.storage_data.items()}
    for file in draft.glob("*.distcp"):
        file.rename(folder / (tag + file.name))
    (draft / ".metadata").write_bytes(pickle.dumps(index))
    (draft / ".metadata").replace(folder / ".metadata")
    for file in [file for file in folder.glob("*__*_*.distcp") if not file.name.startswith(tag)]:
        file.unlink()
    shutil.rmtree(draft)


def save(
    path: Path, model: nn.Module, state: dict[str, Any], optimizer: Optimizer | None, extra: dict[str, Any]
) -> None:
    """A rank that dies on the way leaves the last checkpoint whole. The folder itself stays where and as it is."""
    if path.is_file():
        raise ValueError(f"{path} is a file, and a checkpoint is a folder.")
    state = state | {_own_extra() + key: value for key, value in extra.items()}
    if optimizer is not None:
        with _without_new_state(optimizer):
            state |= _flat(get_optimizer_state_dict(model, optimizer))
    if dist.get_rank() == 0:
        shutil.rmtree(path / _DRAFT, ignore_errors=True)
    dist.barrier()
    dcp.save(state, checkpoint_id=path / _DRAFT, planner=dcp.DefaultSavePlanner(flatten_state_dict=False))
    if dist.get_rank() == 0:
        _take_over(path)
    dist.barrier()


def _parameters(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@contextmanager
def _without_new_state(optimizer: Optimizer) -> Iterator[None]:
    """DCP's helpers would let an optimizer without state or gradients take a step."""
    first = _parameters(optimizer)[0]
    grad, first.grad = first.grad, torch.zeros_like(first) if first.grad is None else first.grad
    try:
        yield
    finally:
        first.grad = grad


def load(path: Path, model: nn.Module, optimizer: Optimizer | None) -> tuple[dict[str, Any], Any]:
    """Returns this rank's extras, and what seeds the pipeline's random draws."""
    if not path.exists() and (older := path.with_name(f".{path.name}.replaced")).exists():
        path = older  # format 1 swapped folders, and was cut short
    saved: dict[str, Any] = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    if missing := sorted(model.state_dict().keys() - saved.keys()):
        raise CheckpointMismatch(f"{path} has no {missing[0]}.")
    if optimizer is not None and not any(key.startswith((_MOMENTS, _SETTINGS)) for key in saved):
        raise CheckpointMismatch(f"{path} was saved without optimizer state.")

    def read(state: dict[str, Any]) -> dict[str, Any]:
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        dcp.load(state, checkpoint_id=path, planner=planner)
        return state

    def blank(key: str, like: Any = None) -> Any:
        entry = saved[key]
        if not hasattr(entry, "size"):
            return None
        dtype = entry.properties.dtype
        is_sharded_alike = like is not None and like.shape == entry.size and like.ndim
        return torch.empty_like(like, dtype=dtype) if is_sharded_alike else torch.empty(entry.size, dtype=dtype)

    state = {name: value for name, value in model.state_dict().items() if is_here(value)}
    for keys in [key for key in state if key.endswith("_extra_state")], state:  # the options first: they may not match
        model.load_state_dict(read({key: state[key] for key in keys}), strict=False)
    if optimizer is not None:
        _load_optimizer(model, optimizer, saved, lambda likes: read({k: blank(k, like) for k, like in likes.items()}))
    prefix = _own_extra() if any(key.startswith(_own_extra()) for key in saved) else _EXTRA
    rest = read({key: blank(key) for key in saved if key.startswith(prefix) or key == DRAWS})
    return {key.removeprefix(prefix): value for key, value in rest.items() if key != DRAWS}, rest.get(DRAWS)


def _load_optimizer(model: nn.Module, optimizer: Optimizer, saved: dict[str, Any], read: Any) -> None:
    with _without_new_state(optimizer):
        groups: Any = get_optimizer_state_dict(model, optimizer)["param_groups"]
        parameters = {name: model.get_parameter(name) for group in groups for name in group["params"]}
        owners = {key: key.removeprefix(_MOMENTS).rpartition("/")[0] for key in saved if key.startswith(_MOMENTS)}
        wanted = {key: parameters[name] for key, name in owners.items() if name in parameters}
        firsts = [_SETTINGS + group["params"][0] for group in groups if group["params"]]
        values = read(wanted | dict.fromkeys(key for key in firsts if key in saved))
        moments: dict[str, Any] = {name: {} for name in parameters}
        for key in wanted:
            moments[owners[key]][key.rpartition("/")[2]] = values[key]
        groups = [group | values.get(_SETTINGS + next(iter(group["params"]), ""), {}) for group in groups]
        set_optimizer_state_dict(model, optimizer, {"state": moments, "param_groups": groups})
