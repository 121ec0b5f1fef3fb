"""The single-pass boundary's own kernels, for bf16 on Hopper.

A single-pass site's coefficients are all used by the next boundary. So that boundary's backward pass, which
produces the gradient of the streams, also takes the inner products that give the coefficients' gradients, and no
pass is spent on them alone. It reads the previous site's streams, and rebuilds its own on the way.
"""

from dataclasses import replace

import torch
from torch import Tensor

from mhc_compile.kernels import tiles, triton_engine
from mhc_compile.kernels.engine import Saved, engine_for
from mhc_compile.kernels.launch import launch, target_for
from mhc_compile.kernels.spec import Norm, Spec
from mhc_compile.kernels.tiles import ceil_div
from mhc_compile.kernels.triton_engine import floats, problem_for


def applies(spec: Spec, x: Tensor) -> bool:
    on_triton = spec.single_pass and x.dtype == torch.bfloat16 and engine_for(spec, x) is triton_engine
    return on_triton and tiles.one_pass(spec, spec.width(x), target_for(x))


def one_stream(spec: Spec) -> Spec:
    return replace(spec, streams=1, variant="mhc")


def normalise(spec: Spec, u: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """The norm alone is a read of one stream."""
    return triton_engine.read(one_stream(spec), u, u.new_ones(1, len(u), dtype=torch.float32), norm)


def _parameter_gradients(spec: Spec, saved: Saved, dz: Tensor, du: Tensor) -> tuple[Tensor, Tensor | None]:
    """`Gradients.wide`, and each token's sums for the gradient of the norm's input."""
    x, norm, problem = saved.x, saved.norm, problem_for(spec, saved.x)
    tile, tokens = tiles.parameters_backward(problem), len(x)
    grid = ceil_div(problem.width, tile.columns), tiles.lanes(problem, tile, tokens)
    d_wide = floats(x, grid[1], (spec.logits * spec.streams + 2 * bool(norm)) * problem.width)
    if norm is None:
        triton_engine.phi_backward(problem, x, dz, d_wide)
        return d_wide.sum(0), None
    sums = floats(x, grid[0], 2, tokens)
    operands = {"X": x, "DZ": dz, "DU": du, "READS": saved.reads, "STATS": saved.stats, "WEIGHT": norm.weight}
    settings = {"norm": norm.kind, "stats": saved.stats.shape[1], "wide_size": d_wide.shape[1]}
    launch(
        "parameters_backward",
        problem,
        tile,
        grid,
        operands | {"D_WIDE": d_wide, "NORM_SUMS": sums},
        {"T": tokens},
        **settings,
    )
    return d_wide.sum(0), sums.sum(0)


def backward(
    spec: Spec, saved: Saved, before: tuple[Tensor, Tensor, Tensor], du: Tensor, dh: Tensor, g: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`before` is the previous site's x, y and h, and `dh` is this site's whole gradient.

    Returns the gradients of this site's streams, of that y and h, and `Gradients.wide` and `.gates`.
    """
    (x, y, h), norm, problem = before, saved.norm, problem_for(spec, saved.x)
    tile, tokens = tiles.single_pass_backward(problem), len(x)
    plain = saved._replace(norm=None, writes_before=None)
    dz, table, d_gates, _ = triton_engine.coefficients_backward(
        problem, plain, None, dh, tile.tokens, linked=False, summed=False
    )
    assert dz is not None and saved.phi is not None
    d_wide, norm_sums = _parameter_gradients(spec, saved, dz, du)

    splits = tiles.splits(problem, tile, tokens, 7)
    dx, dy, dh_before = torch.empty_like(x), torch.empty_like(y), floats(x, splits, *h.shape)
    dx[:, -spec.tail :] = 0
    operands = {"X": x, "Y": y, "H_BEFORE": h, "G": g, "DU": du, "H": saved.h, "DZ": dz, "TABLE": table}
    results = {"PHI": saved.phi.to(x.dtype), "DX": dx, "DY": dy, "DH_BEFORE": dh_before}
    for_norm = {"STATS": saved.stats, "NORM_SUMS": norm_sums, "WEIGHT": norm.weight} if norm else {}
    launch(
        "single_pass_backward",
        problem,
        tile,
        (ceil_div(tokens, tile.tokens) * splits,),
        {**operands, **results, **for_norm},
        {"T": tokens, "splits": splits},
        norm=norm.kind if norm else "",
        stats=saved.stats.shape[1],
        rows=triton_engine.table_rows(spec.streams),
        block=tile.tokens,
        phi_rows=tiles.power_of_two(spec.logits * spec.streams),
    )
    return dx, dy, dh_before.sum(0), d_wide, d_gates
