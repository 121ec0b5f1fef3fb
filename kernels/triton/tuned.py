"""The tiles that `mhc-compile tune` has chosen, stored in the user's cache for one GPU and one set of versions."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from mhc_compile.kernels import cache_files
from mhc_compile.kernels.cache_files import cache_folder
from mhc_compile.kernels.spec import REVISION
from mhc_compile.kernels.triton import targets
from mhc_compile.kernels.triton.plan import Chooser
from mhc_compile.kernels.triton.tiles import Tile, neighbours

Tiles = dict[str, dict[str, Tile]]
"""By case, then by form."""

on_store: list[Callable[[], None]] = []


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _machine(device: torch.device) -> str:
    import triton

    card = torch.cuda.get_device_name(device) if targets.is_gpu(device) else ""
    return f"{card} {targets.target_for(device)} torch {torch.__version__} triton {triton.__version__} {REVISION}"


def path_for(device: torch.device) -> Path:
    return cache_folder() / f"tiles-{_digest(_machine(device))}.json"


def _seal(device: torch.device, tiles: object) -> str:
    return _digest(_machine(device) + json.dumps(tiles, sort_keys=True))


@cache
def stored(device: torch.device) -> Tiles:
    """Nothing, unless the file is as `store` wrote it for this GPU and these versions."""
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        saved = json.loads(path_for(device).read_bytes())
        if saved["seal"] == _seal(device, saved["tiles"]):
            return {case: {form: Tile(*t) for form, t in forms.items()} for case, forms in saved["tiles"].items()}
    return {}


targets.on_change.append(stored.cache_clear)


def store(device: torch.device, winners: Tiles) -> Path:
    """Adds to what is stored, and puts it to use."""
    stored.cache_clear()
    path, tiles = path_for(device), stored(device) | winners
    saved = {"machine": _machine(device), "tiles": tiles, "seal": _seal(device, tiles)}
    cache_files.write(path, json.dumps(saved).encode())
    for forget in stored.cache_clear, *on_store:
        forget()
    return path


def chooser_of(chosen: dict[str, Tile]) -> Chooser:
    def choose(form: str, tile: Tile, free: str) -> Tile:
        return chosen[form] if chosen.get(form) in neighbours(tile, free) else tile

    return choose


def choosers(device: torch.device, case: Callable[[], str]) -> list[Chooser]:
    """One that gives the tuned tiles of a step, if it has any."""
    chosen = stored(device) and stored(device).get(case())
    return [chooser_of(chosen)] if chosen else []
