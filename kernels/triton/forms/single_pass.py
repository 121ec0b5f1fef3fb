"""`single_pass_backward` and `parameters_backward`: a boundary's backward pass where reads are pending.

The coefficients of such a site are all used by the next boundary. So that boundary's backward pass, which produces the
gradient of the streams, also takes the inner products that give the coefficients' gradients, and no pass is spent on
them alone. It reads the previous site's streams, and rebuilds its own on the way.
"""

import torch

from mhc_compile.kernels.spec import Spec
from mhc_compile.kernels.steps import Backward, Read, Settings
from mhc_compile.kernels.triton.forms import coefficients, project, streams_backward, totals
from mhc_compile.kernels.triton.forms.totals import Total
from mhc_compile.kernels.triton.plan import Buffer, LaunchPlan, like
from mhc_compile.kernels.triton.targets import Target
from mhc_compile.kernels.triton.tiles import BLOCK_ROWS, Tile, ceil_div, lanes, splits


def applies(spec: Spec, width: int, dtype: torch.dtype, target: Target) -> bool:
    fits = spec.streams in (2, 4) and width % 8 == 0 and dtype == torch.bfloat16
    return bool(spec.tail) and spec.dynamic and fits and target.hopper


def _parameters(plan: LaunchPlan, norm: str, saved: Backward[Buffer], dz: Buffer) -> tuple[totals.Wide, Buffer | None]:
    """The wide partial sums, and each token's sums for the gradient of the norm's input."""
    tile = plan.tile("parameters_backward", Tile(32, 128, 8, 3), "tokens columns stages")
    grid = ceil_div(plan.width, tile.columns), lanes(plan.problem, tile, plan.tokens)
    wide = totals.wide_parts(plan, grid[1], norm)
    if not norm:
        streams_backward.launch_phi_backward(plan, saved.x, dz, wide.parts)
        return wide, None
    parts, sums = plan.floats(grid[0], 2, plan.tokens), plan.floats(2, plan.tokens)
    operands = {
        "X": saved.x,
        "DZ": dz,
        "DU": saved.du,
        "READS": saved.h_before,
        "STATS": saved.stats,
        "WEIGHT": saved.norm_weight,
        "D_WIDE": wide.parts,
        "NORM_SUMS": parts,
    }
    settings = {"norm": norm, "stats": saved.stats.shape[1], "wide_size": wide.parts.shape[1]}
    plan.launch("parameters_backward", tile, grid, operands, {"T": plan.tokens}, None, **settings)
    totals.launch(plan, norm_sums=Total(sums, parts, by_token=True))
    return wide, sums


def launch(plan: LaunchPlan, settings: Settings, saved: Backward[Buffer]) -> Read[Buffer]:
    """`saved.dh` is the whole gradient of this site's coefficients. The tail of the result's `x` is left unset."""
    n, norm = plan.spec.streams, settings.norm
    # Small enough for two programs on a processor, which hide each other's chains of dots.
    tile = plan.tile("single_pass_backward", Tile(BLOCK_ROWS // n, 32, 16 // n, 2), "columns stages")
    gates = coefficients.launch_backward(plan, saved, None, "", tile.tokens)
    assert gates.dz and saved.phi and saved.h_before
    wide, norm_sums = _parameters(plan, norm, saved, gates.dz)

    count = splits(plan.problem, tile, plan.tokens, 7)
    dx, dy, dh, dh_parts = plan.wide(), like(saved.y_before), like(saved.h), plan.floats(count, *saved.h.shape)
    operands = {
        "X": saved.x_before,
        "Y": saved.y_before,
        "H_BEFORE": saved.h_before,
        "G": saved.g,
        "DU": saved.du,
        "H": saved.h,
        "DZ": gates.dz,
        "TABLE": gates.table,
        "PHI": project.rounded(plan, saved.phi),
        "DX": dx,
        "DY": dy,
        "DH_BEFORE": dh_parts,
        "STATS": norm_sums and saved.stats,
        "NORM_SUMS": norm_sums,
        "WEIGHT": saved.norm_weight,
    }
    plan.launch(
        "single_pass_backward",
        tile,
        (ceil_div(plan.tokens, tile.tokens) * count,),
        operands,
        {"T": plan.tokens, "splits": count},
        norm=norm,
        stats=saved.stats.shape[1],
        rows=coefficients.table_rows(n),
        block=tile.tokens,
    )
    grads = totals.of_parameters(plan, saved, dx, dy, wide, gates.d_gates, dh=Total(dh, dh_parts, by_token=True))
    return grads._replace(h_before=dh)
