"""`project`: one pass over the streams that writes if given y, projects on phi, and reads if given weights."""

from typing import NamedTuple

from mhc_compile.kernels.triton.plan import Buffer, LaunchPlan
from mhc_compile.kernels.triton.tiles import BLOCK_ROWS, Problem, Tile, ceil_div, splits


class Projected(NamedTuple):
    x: Buffer
    sums: Buffer
    """[splits, T, m + n]: the projections, then each stream's sum of squares."""
    u: Buffer | None


def _tile(problem: Problem) -> Tile:
    n, small, columns = problem.spec.streams, problem.spec.streams <= 4, 64 // problem.itemsize
    if problem.blocks:
        return Tile(BLOCK_ROWS // n, 64, 4, 3, blocks=True)
    if problem.target.backend == "hip":
        return Tile(16, 2 * columns if small else 16, 4)
    if not problem.target.tensor_cores:
        return Tile(16, 16, 4)
    if problem.few and small:
        return Tile(16, 2 * columns, 4)
    if problem.few or not (small or problem.itemsize == 2) or not (small or problem.aligned):
        return Tile(16, columns, 8)
    if not (problem.aligned and problem.target.roomy):
        return Tile(32, columns, 8)
    if problem.target.blackwell:  # from 64 rows on, their products run on while x is fetched again
        return Tile(32, columns, 8, 3 if small else 1)
    return Tile(64, columns, 8, 3) if small else Tile(32, columns, 8, 2)


def rounded(plan: LaunchPlan, phi: Buffer) -> Buffer:
    """`phi` in the streams' dtype. Every tile of tokens reads all of it, so with many it pays to round it once."""
    if phi.dtype == plan.dtype:
        return phi
    tile, out = Tile(1, 2048), Buffer(phi.shape, plan.dtype)
    plan.launch("round_phi", tile, (ceil_div(phi.numel, tile.columns),), {"PHI": phi, "OUT": out}, {})
    return out


def launch(
    plan: LaunchPlan, x: Buffer, y: Buffer | None, h: Buffer | None, phi: Buffer, reads: Buffer | None
) -> Projected:
    problem = plan.problem
    tile = plan.tile("project", _tile(problem), "columns warps stages" + " tokens" * (not problem.blocks))
    count = splits(problem, tile, plan.tokens, 7 if tile.blocks else 3)
    out, u = y and plan.wide(), reads and plan.narrow()
    sums = plan.floats(count, plan.tokens, plan.spec.logits + plan.spec.streams)
    operands = {
        "X": plan.tiled(tile, x, BLOCK_ROWS),
        "Y": plan.tiled(tile, y, tile.tokens),
        "H": y and h,
        "READS": reads,
        "PHI": plan.tiled(tile, phi if problem.few else rounded(plan, phi), problem.phi_rows),
        "OUT": plan.tiled(tile, out, BLOCK_ROWS),
        "U": u,
        "SUMS": sums,
    }
    grid = (ceil_div(plan.tokens, tile.tokens) * count,)
    plan.launch("project", tile, grid, operands, {"T": plan.tokens, "splits": count})
    return Projected(out or x, sums, u)
