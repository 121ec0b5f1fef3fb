"""Turns a template, a problem and a tile into the source of one Triton kernel."""

import hashlib
import linecache
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from mhc_compile.kernels import maths
from mhc_compile.kernels.tiles import Problem, Tile, power_of_two


class Operand(NamedTuple):
    name: str
    dtype: str
    block: tuple[int, int] | None
    """The tile of its tensor descriptor, if it has one."""


class Kernel(NamedTuple):
    """Everything that decides a kernel's source."""

    name: str
    problem: Problem
    tile: Tile
    operands: tuple[Operand, ...]
    sizes: tuple[str, ...]
    """Integer arguments. They are never specialised on, so a new length compiles nothing."""
    settings: tuple[tuple[str, Any], ...]


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_templates.filters["dedent_once"] = lambda text: "".join(line[4:] for line in text.splitlines(keepends=True))


def source(kernel: Kernel) -> str:
    spec, target = kernel.problem.spec, kernel.problem.target
    n, dtypes = spec.streams, {operand.name: operand.dtype for operand in kernel.operands}

    def cast(value: str, to: str, of: str = "float32") -> str:
        if to == of:
            return value
        if target.interpreted and to == "bfloat16":
            return f"to_bfloat16(({value}).to(tl.float32))"
        return f"{value}.to(tl.{to})" if value.isidentifier() else f"({value}).to(tl.{to})"

    def dot(a: str, b: str, accumulator: str | None = None) -> str:
        if target.interpreted:  # its bf16 products are wrong
            a, b = f"{a}.to(tl.float32)", f"{b}.to(tl.float32)"
        arguments = [a, b] if accumulator is None else [a, b, accumulator]
        if target.backend == "cuda" and kernel.problem.itemsize == 4:
            arguments.append('input_precision="tf32x3"')
        return f"tl.dot({', '.join(arguments)})"

    return _templates.get_template(f"{kernel.name}.jinja").render(
        name=kernel.name,
        spec=spec,
        target=target,
        p=kernel.tile,
        n=n,
        m=spec.logits,
        C=kernel.problem.width,
        row=spec.row(kernel.problem.width),
        n_padded=power_of_two(n),
        m_padded=kernel.problem.padded_logits,
        narrow_rows=max(16, power_of_two(64 // n)),
        tensors=list(dtypes),
        sizes=list(kernel.sizes),
        dtype=dtypes,
        has=defaultdict(bool, dict.fromkeys(dtypes, True)),
        maths=maths,
        cast=cast,
        dot=dot,
        each=lambda pattern, count=n: ", ".join(pattern.format(i) for i in range(count)),
        as_float={f"x{i}": f"x{i}.to(tl.float32)" for i in range(n)},
        **dict(kernel.settings),
    )


def filename(name: str, text: str) -> str:
    return f"{name}_{hashlib.sha256(text.encode()).hexdigest()[:10]}.py"


@cache
def _execute(name: str, text: str) -> Any:
    # Triton reads a kernel's source back through `inspect`, which looks in `linecache`.
    path = filename(name, text)
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(text, path, "exec"), namespace)
    return namespace[name]


@cache
def load(kernel: Kernel) -> Any:
    """The kernel as a Triton function."""
    return _execute(kernel.name, source(kernel))
