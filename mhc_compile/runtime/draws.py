"""Gives every stream the random numbers that the plain trunk would have had."""

import random
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch

Item = TypeVar("Item")


def can_rewind(device: torch.device) -> bool:
    return not (torch.compiler.is_compiling() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()))


def _state(device: torch.device) -> tuple[Any, ...]:
    own = None if device.type in ("cpu", "meta") else torch.get_device_module(device).get_rng_state(device)
    return random.getstate(), torch.get_rng_state(), own


def _rewind(device: torch.device, state: tuple[Any, ...]) -> None:
    random.setstate(state[0])
    torch.set_rng_state(state[1])
    if state[2] is not None:
        torch.get_device_module(device).set_rng_state(state[2], device)


def same_draws(items: Iterable[Item], device: torch.device) -> Iterator[Item]:
    """Rewinds the generators before each item. They end as the first item left them."""
    start, end = _state(device), None
    for item in items:
        _rewind(device, start)
        yield item
        end = end or _state(device)
    _rewind(device, end or start)
