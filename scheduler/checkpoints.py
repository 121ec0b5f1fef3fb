"""Checkpoints through `torch.distributed.checkpoint`, under the model's own names."""

import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

from mhc_compile.runtime.errors import CheckpointMismatch

_OPTIMIZER, _EXTRA = "optimizer/", "extra/"


def own_state(model: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in model.state_dict().items() if not value.is_meta}


def _is_ours(entry: Path) -> bool:
    return entry.name == ".metadata" or entry.suffix == ".distcp"


def _sibling(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def save(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer | None, extra: dict[str, Any]) -> None:
    """Writes beside `path` and then swaps, so that a rank that dies on the way leaves the last checkpoint whole."""
    path = path.resolve()
    if path.is_file():
        raise ValueError(f"{path} is a file, and a checkpoint is a folder.")
    state = own_state(model) | {_EXTRA + key: value for key, value in extra.items()}
    for name, parameter in model.named_parameters():
        moments = optimizer.state.get(parameter, {}) if optimizer else {}
        state |= {f"{_OPTIMIZER}{name}/{key}": value for key, value in moments.items()}
    draft, old = _sibling(path, "writing"), _sibling(path, "replaced")
    if dist.get_rank() == 0:
        shutil.rmtree(draft, ignore_errors=True)
    dist.barrier()
    dcp.save(state, checkpoint_id=draft, planner=dcp.DefaultSavePlanner(flatten_state_dict=False))
    if dist.get_rank() == 0:
        if path.exists() and not old.exists():
            path.rename(old)
        elif path.exists():  # an earlier save died while it was tidying up
            for entry in list(path.iterdir()):
                entry.replace(old / entry.name)
            path.rmdir()
        draft.rename(path)
        for entry in list(old.iterdir()) if old.exists() else ():
            entry.unlink() if _is_ours(entry) else entry.rename(path / entry.name)
        shutil.rmtree(old, ignore_errors=True)
    dist.barrier()


def load(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer | None) -> dict[str, Any]:
    path = path.resolve()
    if not path.exists():  # the swap was cut short
        path = _sibling(path, "replaced") if _sibling(path, "replaced").exists() else path
    saved: dict[str, Any] = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    if missing := sorted(model.state_dict().keys() - saved.keys()):
        raise CheckpointMismatch(f"{path} has no {missing[0]}.")

    def read(state: dict[str, Any]) -> dict[str, Any]:
        dcp.load(
            state,
            checkpoint_id=path,
            planner=dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False),
        )
        return state

    def blanks(prefix: str) -> dict[str, Any]:
        entries = {key: entry for key, entry in saved.items() if key.startswith(prefix)}
        return {
            k: torch.empty(e.size, dtype=e.properties.dtype) if hasattr(e, "size") else None for k, e in entries.items()
        }

    state = own_state(model)
    for keys in [key for key in state if key.endswith("_extra_state")], state:  # the options first: they may not match
        model.load_state_dict(read({key: state[key] for key in keys}), strict=False)
    if optimizer is not None:
        if not any(key.startswith(_OPTIMIZER) for key in saved):
            raise CheckpointMismatch(f"{path} was saved without optimizer state.")
        names = {parameter: name for name, parameter in model.named_parameters()}
        prefixes = [f"{_OPTIMIZER}{names[p]}/" for group in optimizer.param_groups for p in group["params"]]
        values = read({key: blank for prefix in prefixes for key, blank in blanks(prefix).items()})
        moments = [
            {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)} for prefix in prefixes
        ]
        optimizer.load_state_dict(optimizer.state_dict() | {"state": {i: m for i, m in enumerate(moments) if m}})
    return {key.removeprefix(_EXTRA): value for key, value in read(blanks(_EXTRA)).items()}
