"""`streams_backward`: the gradients of the streams, the previous branch and the norm, and of phi where that fits.

Where it does not, `phi_backward` takes a pass of its own.
"""

from mhc_compile.kernels.steps import Backward, Read, Settings
from mhc_compile.kernels.triton.forms import coefficients, inner_products, totals
from mhc_compile.kernels.triton.plan import Buffer, LaunchPlan, like
from mhc_compile.kernels.triton.tiles import Problem, Tile, ceil_div, lanes


def _holds_phi(problem: Problem, itemsize: int) -> bool:
    """Whether a program's columns of phi fit on chip for the whole walk over the tokens."""
    return problem.target.tensor_cores and (problem.spec.streams <= 4 or itemsize == 2)


def _tile(problem: Problem, itemsize: int) -> Tile:
    """Each warp needs columns of its own in the dot, or the compiler repeats the other warps' work in it.

    `itemsize` is the larger of those of dz and du.
    """
    target, small = problem.target, problem.spec.streams <= 4
    if target.backend == "hip":
        return Tile(16, 64, 4)
    if not (target.roomy and problem.aligned and _holds_phi(problem, itemsize)):
        return Tile(16, 64, 8) if small or target.roomy else Tile(16, 32, 4)
    return Tile(16, 128 if itemsize == 2 else 64, 8, 3) if small else Tile(16, 64, 8, 1)


def launch_phi_backward(plan: LaunchPlan, x: Buffer, dz: Buffer, d_wide: Buffer) -> None:
    """Fills the start of each lane's row of `d_wide`."""
    logits = plan.problem.padded_logits
    tile = Tile(32, 128 if logits <= 32 else 64, 4 if logits <= 64 else 8, 3)
    tile = plan.tile(
        "phi_backward", tile if plan.problem.target.tensor_cores else Tile(16, 64), "tokens columns stages"
    )
    grid = ceil_div(plan.spec.streams * plan.width, tile.columns), d_wide.shape[0]
    operands = {"X": x, "DZ": dz, "D_WIDE": d_wide}
    plan.launch("phi_backward", tile, grid, operands, {"T": plan.tokens}, wide_size=d_wide.shape[1])


def launch(plan: LaunchPlan, settings: Settings, saved: Backward[Buffer]) -> Read[Buffer]:
    """The whole backward pass of a read. The gradient of pending read weights comes back as `h_before`."""
    spec, problem, norm, dz_itemsize = plan.spec, plan.problem, settings.norm, coefficients.dz_dtype(plan).itemsize
    tile = _tile(problem, max(dz_itemsize, saved.du.dtype.itemsize))
    tile = plan.tile("streams_backward", tile, "tokens columns warps stages")
    with_phi = spec.dynamic and spec.streams <= 4 and dz_itemsize == 2 and problem.target.hopper
    products = inner_products.launch(plan, saved.x, saved.y and saved.g, saved.y, saved.du, norm, saved.norm_weight)
    gates = coefficients.launch_backward(plan, saved, products, norm, tile.tokens)

    count = lanes(problem, tile, plan.tokens)
    dx, dy, wide = plan.wide(), like(saved.y_before), totals.wide_parts(plan, count, norm)
    operands = {
        "X": saved.x if spec.dynamic or norm else None,
        "G": saved.g,
        "DU": saved.du,
        "TABLE": gates.table,
        "DZ": gates.dz,
        "PHI": saved.phi,
        "WEIGHT": saved.norm_weight,
        "DX": dx,
        "DY": dy,
        "D_WIDE": wide.parts if with_phi or norm else None,
    }
    plan.launch(
        "streams_backward",
        tile,
        (ceil_div(plan.width, tile.columns), count),
        operands,
        {"T": plan.tokens},
        with_phi=with_phi,
        holds_phi=_holds_phi(problem, dz_itemsize),
        wide_size=wide.parts.shape[1],
        rows=coefficients.table_rows(spec.streams),
        norm=norm,
        norm_bias=bool(saved.norm_bias),
    )
    if gates.dz and not with_phi:
        launch_phi_backward(plan, saved.x, gates.dz, wide.parts)
    return totals.of_parameters(plan, saved, dx, dy, wide, gates.d_gates)._replace(h_before=gates.d_reads)
