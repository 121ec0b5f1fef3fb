"""Turns a template, a problem and a tile into the source of one Triton kernel."""

import hashlib
import linecache
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from mhc_compile.kernels.triton import maths, targets
from mhc_compile.kernels.triton.tiles import BLOCK_ROWS, Problem, Tile, power_of_two


class Operand(NamedTuple):
    name: str
    dtype: str | None
    """None if this kernel does without it."""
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


templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "forms"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
templates.filters["dedent_once"] = lambda text: "".join(line[4:] for line in text.splitlines(keepends=True))
_from_string = cache(templates.from_string)


def source(kernel: Kernel) -> str:
    spec, target = kernel.problem.spec, kernel.problem.target
    n, dtypes = spec.streams, {operand.name: operand.dtype for operand in kernel.operands if operand.dtype}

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
            arguments.append(f'input_precision="{"tf32x3" if target.tensor_cores else "ieee"}"')
        return f"tl.dot({', '.join(arguments)})"

    return templates.get_template(f"{kernel.name}.jinja").render(
        name=kernel.name,
        spec=spec,
        variant=spec.definition,
        variant_mix=_from_string(spec.definition.triton_mix or ""),
        target=target,
        tile=kernel.tile,
        n=n,
        m=spec.logits,
        k=spec.coefficients,
        C=kernel.problem.width,
        pitch=spec.row(kernel.problem.width),
        n_padded=power_of_two(n),
        m_padded=kernel.problem.padded_logits,
        phi_rows=kernel.problem.phi_rows,
        narrow_rows=max(16, power_of_two(BLOCK_ROWS // n)),
        tensors=list(dtypes),
        sizes=list(kernel.sizes),
        dtype=dtypes,
        has={operand.name: bool(operand.dtype) for operand in kernel.operands},
        maths=maths,
        power_of_two=power_of_two,
        cast=cast,
        dot=dot,
        each=lambda pattern, count=n: ", ".join(pattern.format(i) for i in range(count)),
        as_float={f"x{i}": f"x{i}.to(tl.float32)" for i in range(n)},
        **dict(kernel.settings),
    )


def filename(name: str, text: str) -> str:
    return f"{name}_{hashlib.sha256(text.encode()).hexdigest()[:10]}.py"


@cache
def function_of(name: str, text: str) -> Any:
    # Triton reads a kernel's source back through `inspect`, which looks in `linecache`.
    path = filename(name, text)
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(text, path, "exec"), namespace)
    return namespace[name]


@cache
def load(kernel: Kernel) -> Any:
    """The kernel as a Triton function."""
    return function_of(kernel.name, source(kernel))


targets.on_change += [load.cache_clear, function_of.cache_clear]  # Triton binds a function to its first GPU's kind
