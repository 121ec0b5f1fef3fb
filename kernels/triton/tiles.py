"""Tiles, the problems that they are chosen for, and the arithmetic that the forms share.

Each form has a small table and a rule in place of autotuning. The entries for four bf16 streams on Hopper were timed
in a fixed-size prototype; the others are chosen to compile without spills. `mhc-compile tune` times their neighbours.
"""

from functools import lru_cache
from typing import Any, NamedTuple

from mhc_compile.kernels.spec import Spec
from mhc_compile.kernels.triton.targets import Target

FEW_TOKENS = 256
"""Up to here a site is bound by latency, not traffic, and gets small tiles over many programs."""

MAX_TOKENS = 2**24
"""Keeps the offsets into the coefficient tables within 32 bits. Offsets into the streams are 64-bit."""

MAX_SPLITS = 32
BLOCK_ROWS = 64


class Tile(NamedTuple):
    tokens: int
    columns: int
    warps: int = 4
    stages: int = 1
    blocks: bool = False
    """Whether it has `BLOCK_ROWS` rows that are (token, stream) pairs, loaded through tensor descriptors."""


class Problem(NamedTuple):
    """Everything that a tile depends on. The token count enters only as `few`, so lengths share kernels."""

    spec: Spec
    width: int
    itemsize: int
    few: bool
    target: Target

    @property
    def aligned(self) -> bool:
        """Whether each stream starts on a 16-byte boundary, so that loads are vectors."""
        return self.width * self.itemsize % 16 == 0

    @property
    def blocks(self) -> bool:
        """Whether the forms apply that mix a tile of tokens with one block-diagonal product."""
        fits = self.spec.streams in (2, 4) and self.itemsize == 2 and self.aligned and not self.spec.tail
        return fits and self.target.hopper and not self.few

    @property
    def padded_logits(self) -> int:
        return max(16, power_of_two(self.spec.logits))

    @property
    def phi_rows(self) -> int:
        """Of `phi` as a matrix of one width, whose rows are (logit, stream) pairs."""
        return max(16, power_of_two(self.spec.logits * self.spec.streams))


def power_of_two(value: int) -> int:
    return 1 << max(0, value - 1).bit_length()


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def splits(problem: Problem, tile: Tile, tokens: int, waves: int) -> int:
    """Column splits that give each processor about `waves` programs."""
    wanted = power_of_two(ceil_div(waves * problem.target.processors, ceil_div(tokens, tile.tokens)))
    return min(wanted, MAX_SPLITS, ceil_div(problem.width, tile.columns))


@lru_cache(maxsize=1024)
def lanes(problem: Problem, tile: Tile, tokens: int) -> int:
    """Programs that share a column tile and divide the tokens. One runs on a processor at a time."""
    columns, tiles = ceil_div(problem.width, tile.columns), ceil_div(tokens, tile.tokens)
    processors = problem.target.processors

    def time(count: int) -> float:
        """In token tiles. A program takes about three to start, and its partial sums cost about two."""
        return ceil_div(columns * count, processors) * (ceil_div(tiles, count) + 3) + 2 * columns * count / processors

    return min(range(1, min(tiles, ceil_div(4 * processors, columns)) + 1), key=time)


def neighbours(tile: Tile, free: str) -> list[Tile]:
    """The tiles one step from `tile`, likeliest first. `free` names the fields that its form lets vary."""
    steps = [
        ("columns", 2 * tile.columns),
        ("stages", tile.stages + 1),
        ("warps", 2 * tile.warps if tile.warps < 8 else tile.warps // 2),
        ("tokens", 2 * tile.tokens),
        ("columns", max(16, tile.columns // 2)),
        ("stages", max(1, tile.stages - 1)),
    ]
    return [tile._replace(**{name: to}) for name, to in steps if name in free and to != getattr(tile, name)]  # type: ignore[arg-type]


def coarsened(tile: Tile, free: str) -> Tile:
    if tile.blocks:
        return tile
    least: dict[str, Any] = {
        name: max(getattr(tile, name), size) for name, size in [("tokens", 64), ("columns", 256)] if name in free
    }
    return tile._replace(**least)
