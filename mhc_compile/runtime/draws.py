"""Gives every stream, and every stage, the random numbers that the plain model would have had."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy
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


def seed_all(device: torch.device, seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def own_draws(device: torch.device) -> Iterator[None]:
    """Leaves the global generators as they were."""
    state, numpy_state = _state(device), numpy.random.get_state()
    try:
        yield
    finally:
        _rewind(device, state)
        numpy.random.set_state(numpy_state)
