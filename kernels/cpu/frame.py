"""What all kernels share: their arguments, and how threads take groups of tokens."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import sympy
import torch

from mhc_compile.kernels import formulas
from mhc_compile.kernels.cpu import ir
from mhc_compile.kernels.cpu.ir import Array, Int, Mask, Vector
from mhc_compile.kernels.spec import Spec

_WORKERS, _TAKEN, _FINISHED, _TOKENS, _WIDTH, _GROUP, _GROUPS, _SCRATCH, _SCRATCH_SIZE, _SUMS, _SUMS_SIZE = range(11)
FIRST_TENSOR = 11
"""The arguments are 64-bit words: three counters, the sizes, each thread's scratch, each group's sums, the tensors."""


class Tile:
    """As many tokens as a vector has lanes, or the last few. Each table of it has a vector for each of its rows."""

    def __init__(self, first: Int, count: Int, tokens: Int) -> None:
        self.first, self.count, self.tokens, self.live = first, count, tokens, Mask.first(count)

    def __iter__(self) -> Iterator[Int]:
        return ir.loop(0, self.count)

    def load(self, table: Array, row: Any) -> Vector:
        """From a `[rows, T]` tensor."""
        return table.load(self.tokens * row + self.first, self.live)

    def store(self, table: Array, row: Any, value: Vector) -> None:
        table.store(self.tokens * row + self.first, value, self.live)

    def blocks(self, size: int) -> Iterator[list[Int]]:
        """A few tokens at a time. At the end the last one is repeated."""
        for start in ir.loop(0, self.count, size):
            yield [(start + i).at_most(self.count - 1) for i in range(size)]


class Frame:
    def __init__(self, spec: Spec, norm: str, norm_eps: float, registers: int) -> None:
        self.spec, self.n, self.norm, self.norm_eps = spec, spec.streams, norm, norm_eps
        self.accumulators = registers * 3 // 4
        """How many sums a loop can keep in registers."""
        self.tokens, self.width = ir.integer_argument(_TOKENS), ir.integer_argument(_WIDTH)
        self.body, self.row = self.width * self.n, self.width * self.n + spec.tail
        self.padded = (self.width + ir.lanes() - 1) & -ir.lanes()
        self.group_count, self._group_size = ir.integer_argument(_GROUPS), ir.integer_argument(_GROUP)
        own = ir.take_ticket(_WORKERS) * ir.integer_argument(_SCRATCH_SIZE)
        self.scratch = ir.array_argument(_SCRATCH, torch.float32) + own
        """`lanes + 1` rows of the padded width."""
        self.sums_size = ir.integer_argument(_SUMS_SIZE)

    def groups(self) -> Iterator[Int]:
        """The groups depend on the number of tokens alone, so a result does not depend on the threads."""
        top = ir.label()
        group = ir.take_ticket(_TAKEN)
        with ir.if_less(group, self.group_count, top):
            yield group

    def tiles(self, group: Int) -> Iterator[Tile]:
        start = group * self._group_size
        stop = (start + self._group_size).at_most(self.tokens)
        for first in ir.loop(start, stop, ir.lanes()):
            yield Tile(first, (stop - first).at_most(ir.lanes()), self.tokens)

    def all_tiles(self) -> Iterator[Tile]:
        for group in self.groups():
            yield from self.tiles(group)

    def sums(self, group: Any) -> Array:
        return ir.array_argument(_SUMS, torch.float32) + self.sums_size * group

    def if_last_to_finish(self) -> Any:
        return ir.if_less(self.group_count - 2, ir.take_ticket(_FINISHED))

    def streams(self, trunk: Array, token: Int) -> list[Array]:
        return [trunk + (token * self.row + self.width * i) for i in range(self.n)]

    def named(self, h: Array, token: Int) -> dict[str, Vector]:
        """A token's coefficients, under their names in the formulas."""
        names = formulas.coefficient_names(self.n)
        return {name: h.one(self.tokens * k + token) for k, name in enumerate(names)}


@cache
def _terms(formula: Any) -> list[list[str]]:
    return sorted(sorted(factor.name for factor in term.args) for term in sympy.Add.make_args(formula) if term)


def evaluate(formula: Any, values: dict[str, Vector], start: Vector | None = None) -> Vector:
    """A sum of products, as fused multiply-adds onto `start`."""
    for a, b in ((values[first], values[second]) for first, second in _terms(formula)):
        start = a * b if start is None else a.times_plus(b, start)
    return Vector.of(0.0) if start is None else start


def loaded(name: str, streams: list[Array], column: Int, mask: Mask | None) -> dict[str, Vector]:
    return {f"{name}{i}": stream.load(column, mask) for i, stream in enumerate(streams)}


def chunks(count: int, most: int) -> list[range]:
    """As few and as even as possible."""
    parts = -(-count // max(1, most))
    return [range(count * i // parts, count * (i + 1) // parts) for i in range(parts)]


def blocks(count: int, most: int) -> Iterator[tuple[Any, int]]:
    """A loop over equal blocks, and then the rest. Gives each one's start and size."""
    size = len(chunks(count, most)[-1])
    for start in ir.loop(0, count - count % size, size):
        yield start, size
    if count % size:
        yield Int.of(count - count % size), count % size
