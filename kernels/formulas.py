"""The read and the write for one channel of one token, as symbols. Both generators derive their code from these."""

from functools import cache

import sympy
from sympy import Expr, Symbol


def coefficient_names(n: int) -> list[str]:
    """In the order of a site's coefficients."""
    return [f"{group}{i}" for group in ("read", "write", *(f"mix{row}" for row in range(n))) for i in range(n)]


def _each(name: str, n: int) -> list[Symbol]:
    return [Symbol(f"{name}{i}") for i in range(n)]


@cache
def read(n: int, stream: str = "x") -> Expr:
    """The branch's input."""
    return sum(weight * x for weight, x in zip(_each("read", n), _each(stream, n), strict=True))


@cache
def write(n: int, i: int) -> Expr:
    """Stream i after the site."""
    mixed = sum(weight * x for weight, x in zip(_each(f"mix{i}", n), _each("x", n), strict=True))
    return mixed + Symbol(f"write{i}") * Symbol("y")


@cache
def pullback(n: int, name: str, *, through_read: bool, through_write: bool) -> Expr:
    """The gradient of the input called `name`, given `du` for the read and `g0`, `g1`, ... for the write."""
    written = sum(g * write(n, i) for i, g in enumerate(_each("g", n)))
    return sympy.diff(int(through_read) * Symbol("du") * read(n) + int(through_write) * written, Symbol(name))
