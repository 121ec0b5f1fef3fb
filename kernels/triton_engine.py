"""The steps of a site as launches of generated Triton kernels. `engine.Engine` documents each one."""

from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from mhc_compile.kernels import tiles
from mhc_compile.kernels.engine import Gradients, Saved
from mhc_compile.kernels.launch import Tiled, launch, target_for
from mhc_compile.kernels.spec import Norm, Spec
from mhc_compile.kernels.tiles import Problem, Tile, ceil_div


@cache
def _maths_only(spec: Spec) -> Spec:
    return replace(spec, kernels="triton", group=1)


def problem_for(spec: Spec, x: Tensor) -> Problem:
    tokens = x.shape[0]
    if tokens > tiles.MAX_TOKENS:
        raise ValueError(f"The Triton kernels take at most {tiles.MAX_TOKENS} tokens a call, not {tokens}.")
    return Problem(_maths_only(spec), spec.width(x), x.itemsize, tokens <= tiles.FEW_TOKENS, target_for(x))


def _operand(problem: Problem, tile: Tile, tensor: Tensor | None, rows: int) -> Tensor | Tiled | None:
    """`tensor`, as a descriptor of `rows` rows of one width each if the tile wants that."""
    if tensor is None or not tile.blocks:
        return tensor
    return Tiled(tensor.view(-1, problem.width), (rows, tile.columns))


def floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def write(spec: Spec, x: Tensor, ys: list[Tensor], hs: list[Tensor]) -> list[Tensor]:
    problem, tokens = problem_for(spec, x), x.shape[0]
    steps = min(len(ys), tiles.MAX_REPLAY_STEPS)
    tile = tiles.write(problem, steps)
    splits = tiles.splits(problem, tile, tokens, 7) if tile.blocks else ceil_div(problem.width, tile.columns)
    results = [torch.empty_like(x) for _ in range(steps)]
    operands = {"X": _operand(problem, tile, x, 64)}
    for k, result in enumerate(results):
        operands[f"Y{k}"] = _operand(problem, tile, ys[k], tile.tokens)
        operands[f"H{k}"] = hs[k]
        operands[f"OUT{k}"] = _operand(problem, tile, result, 64)
    grid = (ceil_div(tokens, tile.tokens) * splits,)
    launch("write", problem, tile, grid, operands, {"T": tokens, "splits": splits}, steps=steps)
    return results + (write(spec, results[-1], ys[steps:], hs[steps:]) if ys[steps:] else [])


def project(
    spec: Spec, x: Tensor, y: Tensor | None, h: Tensor | None, phi: Tensor, reads: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    problem, tokens = problem_for(spec, x), x.shape[0]
    tile = tiles.project(problem)
    splits = tiles.splits(problem, tile, tokens, 7 if tile.blocks else 3)
    out = None if y is None else torch.empty_like(x)
    u = None if reads is None else x.new_empty(tokens, problem.width)
    sums = floats(x, splits, tokens, spec.logits + spec.streams)
    phi_rows = tiles.power_of_two(spec.logits * spec.streams)
    operands = {
        "X": _operand(problem, tile, x, 64),
        "Y": _operand(problem, tile, y, tile.tokens),
        "H": h,
        "READS": reads,
        # Every token tile reads all of phi, so with many of them it pays to round it once beforehand.
        "PHI": _operand(problem, tile, phi if problem.few else phi.to(x.dtype), phi_rows),
        "OUT": _operand(problem, tile, out, 64),
        "U": u,
        "SUMS": sums,
    }
    grid = (ceil_div(tokens, tile.tokens) * splits,)
    launch("project", problem, tile, grid, operands, {"T": tokens, "splits": splits}, phi_rows=phi_rows)
    return x if out is None else out, sums, u


def coefficients(
    spec: Spec, x: Tensor, sums: Tensor | None, bias: Tensor, alpha: Tensor | None
) -> tuple[Tensor, Tensor]:
    problem, tokens = problem_for(spec, x), x.shape[0]
    tile = tiles.gates(problem)
    h, z = floats(x, spec.logits, tokens), floats(x, tokens, 0 if sums is None else sums.shape[2])
    operands = {"BIAS": bias, "ALPHA": alpha, "SUMS": sums, "H": h, "Z": None if sums is None else z}
    sizes = {"T": tokens, "splits": 0 if sums is None else sums.shape[0]}
    launch("coefficients", problem, tile, (ceil_div(tokens, tile.tokens),), operands, sizes)
    return h, z


def sinkhorn(spec: Spec, logits: Tensor, grad: Tensor | None) -> Tensor:
    problem, tokens = problem_for(spec, logits), logits.shape[0]
    tile, out = tiles.gates(problem), torch.empty_like(logits)
    operands = {"LOGITS": logits, "GRAD": grad, "OUT": out}
    launch("sinkhorn", problem, tile, (ceil_div(tokens, tile.tokens),), operands, {"T": tokens})
    return out


def fuses_norm(spec: Spec, width: int) -> bool:
    return tiles.fuses_norm(spec.streams, width)


def stats_columns(spec: Spec, norm: Norm | None) -> int:
    """<u, stream> for each stream and 1/rms(u); for LayerNorm also each stream's mean and that of u."""
    return 0 if norm is None else (spec.streams + 1) * (2 if norm.kind == "layer" else 1)


def read(spec: Spec, x: Tensor, weights: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor]:
    problem, tokens = problem_for(spec, x), x.shape[0]
    tile = tiles.read(problem, norm is not None)
    splits = ceil_div(problem.width, tile.columns)
    u = x.new_empty(tokens, problem.width, dtype=norm.dtype if norm else x.dtype)
    stats = floats(x, tokens, stats_columns(spec, norm))
    operands: dict[str, Tensor | None] = {"X": x, "READS": weights, "U": u}
    if norm:
        operands |= {"WEIGHT": norm.weight, "BIAS": norm.bias, "STATS": stats}
    settings = {"norm": norm.kind, "norm_eps": norm.eps, "stats": stats.shape[1]} if norm else {"norm": ""}
    launch("read", problem, tile, (tokens * splits,), operands, {"T": tokens, "splits": splits}, **settings)
    return u, stats


def _inner_products(
    problem: Problem, x: Tensor, g: Tensor | None, y: Tensor | None, du: Tensor | None, norm: Norm | None
) -> Tensor:
    spec, tokens, tile = problem.spec, x.shape[0], tiles.inner_products(problem)
    splits = tiles.splits(problem, tile, tokens, 3)
    products = floats(x, splits, tokens, spec.logits + spec.streams)
    operands = {
        "X": _operand(problem, tile, x, 64),
        "G": _operand(problem, tile, g, 64),
        "Y": _operand(problem, tile, y, tile.tokens),
        "DU": _operand(problem, tile, du, tile.tokens),
        "WEIGHT": norm.weight if norm else None,
        "PRODUCTS": products,
    }
    grid, sizes = (ceil_div(tokens, tile.tokens) * splits,), {"T": tokens, "splits": splits}
    launch("inner_products", problem, tile, grid, operands, sizes, norm=norm.kind if norm else "")
    return products


def write_products(spec: Spec, g: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return _inner_products(problem_for(spec, x), x, g, y, None, None)[:, :, spec.streams : spec.logits].sum(0).T


class _Rows(NamedTuple):
    """Where each kind of per-token number starts in the table that `streams_backward` reads."""

    read: int
    write_before: int
    shrink: int
    mix: int
    scale: int
    along: int
    mean: int
    shift: int
    end: int


def table_rows(n: int) -> _Rows:
    return _Rows(*accumulate([0, n, n, n, n * n, 1, 1, 1, 1]))


def _dz_dtype(x: Tensor) -> torch.dtype:
    """fp16 lacks the range for the gradients of the logits, so its products with them run in tf32."""
    return torch.bfloat16 if x.dtype == torch.bfloat16 else torch.float32


def coefficients_backward(
    problem: Problem,
    saved: Saved,
    products: Tensor | None,
    dh: Tensor | None,
    block: int,
    *,
    linked: bool,
    summed: bool,
) -> tuple[Tensor | None, Tensor, Tensor, Tensor | None]:
    """dz, the table of `streams_backward`, and the gradients of the gates and the pending reads.

    `linked` puts the mix in the table. `summed` says that `products` has the write's and the mix's too.
    """
    spec, x, tile = problem.spec, saved.x, tiles.gates(problem)
    tokens, rows = x.shape[0], table_rows(spec.streams)
    programs = ceil_div(ceil_div(tokens, block) * block, tile.tokens)
    dz = x.new_empty(tokens, problem.padded_logits, dtype=_dz_dtype(x)) if spec.dynamic else None
    table, d_gates = floats(x, programs * tile.tokens * rows.end), floats(x, programs, spec.logits + 3)
    d_reads = floats(x, spec.streams, tokens) if spec.single_pass and products is not None else None
    operands = {
        "PRODUCTS": products,
        "DH": dh,
        "Z": saved.z if spec.dynamic else None,
        "STATS": saved.stats if saved.norm else None,
        "H": saved.h,
        "READS": saved.reads,
        "WRITES_BEFORE": saved.writes_before,
        "BIAS": saved.bias,
        "ALPHA": saved.alpha,
        "DZ": dz,
        "TABLE": table,
        "D_GATES": d_gates,
        "D_READS": d_reads,
    }
    sizes = {"T": tokens, "splits": 0 if products is None else products.shape[0]}
    settings = {
        "norm": saved.norm.kind if saved.norm else "",
        "stats": saved.stats.shape[1],
        "linked": linked,
        "summed": summed,
    }
    launch("coefficients_backward", problem, tile, (programs,), operands, sizes, rows=rows, block=block, **settings)
    return dz, table, d_gates.sum(0), d_reads


def phi_backward(problem: Problem, x: Tensor, dz: Tensor, d_wide: Tensor) -> None:
    """Fills the start of each lane's row of `d_wide`."""
    tile = tiles.phi_backward(problem)
    grid = (ceil_div(problem.spec.streams * problem.width, tile.columns), len(d_wide))
    operands = {"X": x, "DZ": dz, "D_WIDE": d_wide}
    launch("phi_backward", problem, tile, grid, operands, {"T": len(x)}, wide_size=d_wide.shape[1])


def backward(spec: Spec, saved: Saved, du: Tensor, dh: Tensor | None, g: Tensor | None, y: Tensor | None) -> Gradients:
    x, norm, problem = saved.x, saved.norm, problem_for(spec, saved.x)
    tokens, width = x.shape[0], problem.width
    products = _inner_products(problem, x, None if y is None else g, y, du, norm)
    dz_itemsize = _dz_dtype(x).itemsize
    tile = tiles.streams_backward(problem, max(dz_itemsize, du.itemsize))
    with_phi = tiles.fuses_phi_gradient(problem, dz_itemsize)
    dz, table, d_gates, d_reads = coefficients_backward(
        problem, saved, products, dh, tile.tokens, linked=g is not None, summed=y is not None
    )

    lanes = tiles.lanes(problem, tile, tokens)
    wide_size = (0 if saved.phi is None else saved.phi.numel()) + (2 * width if norm else 0)
    dx, d_wide = torch.empty_like(x), floats(x, lanes, wide_size)
    dy = None if saved.writes_before is None else x.new_empty(tokens, width)
    operands = {
        "X": x if spec.dynamic or norm else None,
        "G": g,
        "DU": du,
        "TABLE": table,
        "DZ": dz,
        "PHI": saved.phi,
        "WEIGHT": norm.weight if norm else None,
        "DX": dx,
        "DY": dy,
        "D_WIDE": d_wide if with_phi or norm else None,
    }
    grid = (ceil_div(width, tile.columns), lanes)
    settings = {
        "rows": table_rows(spec.streams),
        "norm": norm.kind if norm else "",
        "norm_bias": bool(norm and norm.bias is not None),
    }
    launch(
        "streams_backward",
        problem,
        tile,
        grid,
        operands,
        {"T": tokens},
        with_phi=with_phi,
        holds_phi=tiles.holds_phi(problem, dz_itemsize),
        wide_size=wide_size,
        **settings,
    )
    if dz is not None and not with_phi:
        phi_backward(problem, x, dz, d_wide)
    return Gradients(dx, dy, d_wide.sum(0), d_gates, d_reads)
