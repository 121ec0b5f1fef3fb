"""A step of a site as a list of allocations and launches, worked out once for its shapes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch

from mhc_compile.kernels.spec import Spec
from mhc_compile.kernels.triton import tiles
from mhc_compile.kernels.triton.generate import Kernel, Operand
from mhc_compile.kernels.triton.targets import Target
from mhc_compile.kernels.triton.tiles import Problem, Tile


@dataclass(frozen=True, eq=False)
class Buffer:
    """Stands for a contiguous tensor. The last two members are what Triton asks of a tensor in order to compile."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def data_ptr(self) -> int:
        return 0

    def ptr_range(self) -> int:
        return self.nbytes


class Tiled(NamedTuple):
    """A buffer to pass as a tensor descriptor: a matrix of rows of one width."""

    buffer: Buffer
    width: int
    block: tuple[int, int]


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int, int]
    operands: dict[str, Buffer | Tiled]
    sizes: tuple[int, ...]

    @property
    def buffers(self) -> list[Buffer]:
        """A kernel reads or writes each of them once."""
        return [operand.buffer if isinstance(operand, Tiled) else operand for operand in self.operands.values()]


Chooser = Callable[[str, Tile, str], Tile]
"""Takes a form's name, its own tile and the fields that may vary. Gives the tile to use."""


class LaunchPlan:
    def __init__(self, spec: Spec, x: Buffer, target: Target, chooser: Chooser) -> None:
        """`x` is the streams, or anything else with their dtype and one last dimension for each token."""
        self.spec, self.lead, self.tokens = spec, x.shape[:-1], prod(x.shape[:-1])
        if self.tokens > tiles.MAX_TOKENS:
            raise ValueError(f"The Triton kernels take at most {tiles.MAX_TOKENS} tokens a call, not {self.tokens}.")
        self.width, self.dtype = spec.width(x), x.dtype
        self.problem = Problem(spec, self.width, x.dtype.itemsize, self.tokens <= tiles.FEW_TOKENS, target)
        self.chooser, self.launches = chooser, list[Launch]()

    def floats(self, *shape: int) -> Buffer:
        return Buffer(shape, torch.float32)

    def wide(self) -> Buffer:
        return Buffer((*self.lead, self.spec.row(self.width)), self.dtype)

    def narrow(self, dtype: torch.dtype | None = None) -> Buffer:
        return Buffer((*self.lead, self.width), dtype or self.dtype)

    def tile(self, form: str, tile: Tile, free: str) -> Tile:
        """The form's own tile, unless a tuned one or the interpreter's takes its place."""
        return tiles.coarsened(tile, free) if self.problem.target.coarse else self.chooser(form, tile, free)

    def tiled(self, tile: Tile, buffer: Buffer | None, rows: int) -> Buffer | Tiled | None:
        """`buffer`, as a descriptor of `rows` rows at a time if the tile wants that."""
        return Tiled(buffer, self.width, (rows, tile.columns)) if buffer and tile.blocks else buffer

    def launch(
        self,
        form: str,
        tile: Tile,
        grid: tuple[int, ...],
        operands: Mapping[str, Buffer | Tiled | None],
        sizes: dict[str, int],
        problem: Problem | None = None,
        **settings: Any,
    ) -> None:
        """An operand that is None is left out of the kernel, together with the code that uses it."""
        present = {name: operand for name, operand in operands.items() if operand is not None}
        signature = tuple(_described(name, operand) for name, operand in operands.items())
        kernel = Kernel(form, problem or self.problem, tile, signature, tuple(sizes), tuple(settings.items()))
        self.launches.append(Launch(kernel, (grid[0], prod(grid[1:]), 1), present, tuple(sizes.values())))


def like(buffer: Buffer | None) -> Any:
    return buffer and Buffer(buffer.shape, buffer.dtype)


def _described(name: str, operand: Buffer | Tiled | None) -> Operand:
    buffer, block = (operand.buffer, operand.block) if isinstance(operand, Tiled) else (operand, None)
    return Operand(name, str(buffer.dtype).removeprefix("torch.") if buffer else None, block)
