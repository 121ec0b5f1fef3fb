"""Measuring time and memory, for the commands and the benchmarks."""

import time
from collections.abc import Callable, Mapping
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from mhc_compile.kernels.private_torch import tree_map_only
from mhc_compile.passes.capture.inputs import Inputs, guess_inputs, without_cache
from mhc_compile.passes.capture.recorder import main_output


def batch_for(model: nn.Module, example_inputs: Any, batch: int, length: int) -> Inputs:
    """The example inputs on the model's device or, without any, random tokens of the given size."""
    device = next(model.parameters()).device

    def resized(x: Tensor) -> Tensor:
        if x.is_floating_point():
            raise ValueError("This model does not take tokens alone. Add example_inputs.")
        return x.flatten()[torch.randint(x.numel(), (batch, length), device=device)]

    if example_inputs is None:
        return without_cache(model, tree_map_only(Tensor, resized, next(guess_inputs(model))))
    return without_cache(model, tree_map_only(Tensor, lambda x: x.to(device), Inputs.of(example_inputs)))


def training_step(model: nn.Module, inputs: Inputs) -> None:
    """Forward and backward, with a loss that suits any output."""
    main_output(inputs.feed(model)).float().square().mean().backward()
    model.zero_grad()


def clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def timings(
    steps: Mapping[str, Callable[[], Any]], device: torch.device, repeats: int, warm_up: int = 3
) -> dict[str, list[float]]:
    """The times of each step. They take turns, so that a drifting machine treats them alike."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(warm_up + repeats):
        for name, step in steps.items():
            start = clock(device)
            step()
            times[name].append(clock(device) - start)
    return {name: values[warm_up:] for name, values in times.items()}


def wall_seconds(
    steps: Mapping[str, Callable[[], Any]], device: torch.device, repeats: int, warm_up: int = 3
) -> dict[str, float]:
    return {name: median(times) for name, times in timings(steps, device, repeats, warm_up).items()}


@torch.no_grad()
def decoding_step(model: nn.Module, inputs: Inputs) -> None:
    """One token of one sequence, without a cache. That has all that mHC adds to a generated token."""
    tree_map_only(Tensor, lambda x: x[:1, :1] if x.ndim > 1 else x, inputs).feed(model)


def saved_bytes(model: nn.Module, forward: Callable[[], Any]) -> int:
    """The activations that `forward` keeps for its backward pass. Each storage counts once."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)


def peak_bytes(step: Callable[[], Any], device: torch.device) -> int | None:
    """How far a step raises the memory in use. None off a GPU."""
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    step()
    return torch.cuda.max_memory_allocated(device) - before
