"""Launch plans: a small table and a rule, in place of autotuning.

The entries for four bf16 streams on Hopper were timed in a fixed-size prototype. The others are chosen to
compile without spills; `benchmarks/tiles.py` times their neighbours.
"""

from functools import lru_cache
from typing import NamedTuple

from mhc_compile.kernels.spec import Spec

FEW_TOKENS = 256
"""Up to here a site is bound by latency, not traffic, and gets small tiles over many programs."""

MAX_TOKENS = 2**24
"""Keeps the offsets into the coefficient tables within 32 bits. Offsets into the streams are 64-bit."""

MAX_SPLITS = 32
MAX_REPLAY_STEPS = 8


class Target(NamedTuple):
    backend: str
    arch: int | str
    processors: int
    interpreted: bool = False

    @property
    def has_tma(self) -> bool:
        return self.backend == "cuda" and self.arch in (90, 100, 103)

    @property
    def roomy(self) -> bool:
        """Whether a program may take more than 100 KiB of shared memory."""
        return self.has_tma or self.arch == 80


TARGETS = {
    "sm_80": Target("cuda", 80, 108),
    "sm_90": Target("cuda", 90, 132),
    "gfx942": Target("hip", "gfx942", 304),
}


class Tile(NamedTuple):
    tokens: int
    columns: int
    warps: int = 4
    stages: int = 1
    blocks: bool = False
    """Whether rows are (token, stream) pairs, loaded through tensor descriptors."""


class Problem(NamedTuple):
    """Everything that a plan depends on. The token count enters only as `few`, so lengths share kernels."""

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
        fits = self.spec.streams in (2, 4) and self.itemsize == 2 and self.aligned and not self.spec.tail
        return fits and self.target.has_tma and not self.few

    @property
    def padded_logits(self) -> int:
        return max(16, power_of_two(self.spec.logits))


def power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def splits(problem: Problem, tile: Tile, tokens: int, waves: int) -> int:
    """Column splits that give each processor about `waves` programs."""
    wanted = power_of_two(ceil_div(waves * problem.target.processors, ceil_div(tokens, tile.tokens)))
    return min(wanted, MAX_SPLITS, ceil_div(problem.width, tile.columns))


def write(problem: Problem, steps: int) -> Tile:
    if problem.blocks:
        return Tile(64 // problem.spec.streams, 64, 4, 3 if steps <= 2 else 2, blocks=True)
    if problem.target.interpreted:
        return Tile(64, 1024)
    return Tile(1, min(2048 // problem.itemsize, max(128, power_of_two(problem.width))))


def project(problem: Problem) -> Tile:
    n, small = problem.spec.streams, problem.spec.streams <= 4
    if problem.blocks:
        return Tile(64 // n, 64, 4, 3, blocks=True)
    if problem.target.interpreted:
        return Tile(64, 256)
    columns = 64 // problem.itemsize
    if problem.target.backend == "hip":
        return Tile(16, 2 * columns if small else 16, 4)
    if problem.few and small:
        return Tile(16, 2 * columns, 4)
    if problem.few or not (small or problem.itemsize == 2) or not (small or problem.aligned):
        return Tile(16, columns, 8)
    if not (problem.aligned and problem.target.roomy):
        return Tile(32, columns, 8)
    return Tile(64, columns, 8, 3) if small else Tile(32, columns, 8, 2)


def gates(problem: Problem) -> Tile:
    """`columns` is how many splits are summed at a time."""
    if problem.target.interpreted:
        return Tile(256, 1, 1)
    cells = power_of_two(problem.spec.streams) ** 2
    per_thread = 4 if problem.spec.sinkhorn_iters <= 20 and not problem.few and problem.spec.streams <= 4 else 1
    tokens = max(1, 32 * per_thread // cells)
    return Tile(tokens, 8 if problem.few else 2, 1)


def fuses_norm(streams: int, width: int) -> bool:
    """A norm needs a token's streams in the registers of one program."""
    return streams * power_of_two(width) <= 32768


def read(problem: Problem, normed: bool) -> Tile:
    columns = power_of_two(problem.width)
    if not normed:
        return Tile(1, min(columns, 32768 if problem.target.interpreted else 2048), 4)
    return Tile(1, columns, min(16, max(2, columns * max(4, problem.spec.streams) // 4096)))


def inner_products(problem: Problem) -> Tile:
    tokens = 64 // problem.spec.streams
    if problem.target.interpreted and not problem.blocks:
        return Tile(tokens, 512)
    if problem.blocks:
        return Tile(tokens, 128, 4, 3, blocks=True)
    wide = problem.aligned and (problem.itemsize == 2 or problem.target.has_tma)
    return Tile(tokens, (128 if wide else 64) // problem.itemsize, 4, 3 if problem.target.roomy else 2)


def fuses_phi_gradient(problem: Problem, dz_itemsize: int) -> bool:
    return problem.spec.dynamic and problem.spec.streams <= 4 and dz_itemsize == 2 and problem.target.has_tma


def holds_phi(problem: Problem, dz_itemsize: int) -> bool:
    """Whether a program's columns of phi fit on chip for the whole walk over the tokens."""
    return problem.spec.streams <= 4 or dz_itemsize == 2


def streams_backward(problem: Problem, itemsize: int) -> Tile:
    """Each warp needs columns of its own in the dot, or the compiler repeats the other warps' work in it.

    `itemsize` is the larger of those of dz and du.
    """
    target, small = problem.target, problem.spec.streams <= 4
    if target.interpreted:
        return Tile(64, 256)
    if target.backend == "hip":
        return Tile(16, 64, 4)
    if not (target.roomy and problem.aligned and holds_phi(problem, itemsize)):
        return Tile(16, 64, 8) if small or target.roomy else Tile(16, 32, 4)
    return Tile(16, 128 if itemsize == 2 else 64, 8, 3) if small else Tile(16, 64, 8, 1)


def one_pass(spec: Spec, width: int, target: Target) -> bool:
    """Whether a bf16 boundary has the single-pass backward kernels."""
    return spec.single_pass and spec.dynamic and spec.streams in (2, 4) and width % 8 == 0 and target.has_tma


def single_pass_backward(problem: Problem) -> Tile:
    """Small enough for two programs on a processor, which hide each other's chains of dots."""
    return Tile(64 // problem.spec.streams, 128 if problem.target.interpreted else 32, 16 // problem.spec.streams, 2)


def parameters_backward(problem: Problem) -> Tile:
    return Tile(64, 256) if problem.target.interpreted else Tile(32, 128, 8, 3)


def phi_backward(problem: Problem) -> Tile:
    if problem.target.interpreted:
        return Tile(64, 1024)
    return Tile(32, 128 if problem.padded_logits <= 32 else 64, 4 if problem.padded_logits <= 64 else 8, 3)


@lru_cache(maxsize=1024)
def lanes(problem: Problem, tile: Tile, tokens: int) -> int:
    """Programs that share a column tile and divide the tokens. One runs on a processor at a time."""
    columns, tiles, processors = (
        ceil_div(problem.width, tile.columns),
        ceil_div(tokens, tile.tokens),
        problem.target.processors,
    )

    def time(count: int) -> float:
        """In token tiles. A program takes about three to start, and its partial sums cost about two."""
        return ceil_div(columns * count, processors) * (ceil_div(tiles, count) + 3) + 2 * columns * count / processors

    return min(range(1, min(tiles, ceil_div(4 * processors, columns)) + 1), key=time)
