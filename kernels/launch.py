"""Runs generated kernels, or lists them without running: for their source, their traffic, or to compile them."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mhc_compile.kernels.generate import Kernel, Operand, load
from mhc_compile.kernels.tiles import Problem, Target, Tile


class Tiled(NamedTuple):
    """A matrix to pass as a tensor descriptor."""

    tensor: Tensor
    block: tuple[int, int]


class Launch(NamedTuple):
    kernel: Kernel
    nbytes: dict[str, int]
    """The size of each operand. A kernel reads or writes each of them once."""


dry_run_state: ContextVar[tuple[Target, list[Launch]] | None] = ContextVar("dry_run", default=None)


@contextmanager
def dry_run(target: Target) -> Iterator[list[Launch]]:
    """Plans for `target` and collects the launches instead of running them. Results are left unset."""
    launches: list[Launch] = []
    token = dry_run_state.set((target, launches))
    try:
        yield launches
    finally:
        dry_run_state.reset(token)


@cache
def _device_target(device: torch.device) -> Target:
    if os.environ.get("TRITON_INTERPRET") == "1":
        return Target("cuda", 90, 2, interpreted=True)
    if device.type != "cuda":
        raise RuntimeError(
            f'The Triton kernels need a GPU, and the streams are on {device}. Use kernels="auto", '
            "or set TRITON_INTERPRET=1 before Python starts."
        )
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Target("hip", gpu.gcnArchName.split(":")[0], gpu.multi_processor_count)
    return Target("cuda", 10 * gpu.major + gpu.minor, gpu.multi_processor_count)


def target_for(x: Tensor) -> Target:
    state = dry_run_state.get()
    return state[0] if state else _device_target(x.device)


def launch(
    name: str,
    problem: Problem,
    tile: Tile,
    grid: tuple[int, ...],
    operands: Mapping[str, Tensor | Tiled | None],
    sizes: dict[str, int],
    **settings: Any,
) -> None:
    """An operand that is None is left out of the kernel, together with the code that uses it."""
    given = {key: value if isinstance(value, Tiled) else (value, None) for key, value in operands.items()}
    present = [(key, tensor, block) for key, (tensor, block) in given.items() if tensor is not None]
    signature = tuple(Operand(key, str(tensor.dtype).removeprefix("torch."), block) for key, tensor, block in present)
    kernel = Kernel(name, problem, tile, signature, tuple(sizes), tuple(settings.items()))
    if state := dry_run_state.get():
        state[1].append(Launch(kernel, {key: tensor.nbytes for key, tensor, _ in present}))
        return
    arguments = [tensor if block is None else _descriptor(tensor, block) for _, tensor, block in present]
    with torch.cuda.device_of(present[0][1]):
        load(kernel)[grid](*arguments, *sizes.values(), **compiler_options(tile))


def compiler_options(tile: Tile) -> dict[str, Any]:
    return {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": True}  # Triton 3.10 turns it off


def _descriptor(tensor: Tensor, block: tuple[int, int]) -> Any:
    from triton.tools.tensor_descriptor import TensorDescriptor

    return TensorDescriptor.from_tensor(tensor, list(block))
