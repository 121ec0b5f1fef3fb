"""`inner_products`: the gradients of each token's coefficients. `token_products` does that without tensor cores."""

from mhc_compile.kernels.triton.plan import Buffer, LaunchPlan
from mhc_compile.kernels.triton.tiles import BLOCK_ROWS, Problem, Tile, ceil_div, splits


def _gram_tile(problem: Problem) -> Tile:
    tokens = BLOCK_ROWS // problem.spec.streams
    if problem.blocks:
        return Tile(tokens, 128, 4, 3, blocks=True)
    wide = problem.aligned and (problem.itemsize == 2 or problem.target.hopper)
    return Tile(tokens, (128 if wide else 64) // problem.itemsize, 4, 3 if problem.target.roomy else 2)


def launch(
    plan: LaunchPlan, x: Buffer, g: Buffer | None, y: Buffer | None, du: Buffer | None, norm: str, weight: Buffer | None
) -> Buffer:
    """[splits, T, k + n]. `du` gives the read's part, and `g` with `y` the write's and the mix's."""
    if plan.problem.target.tensor_cores:
        form, tile = "inner_products", plan.tile("inner_products", _gram_tile(plan.problem), "columns warps stages")
    else:
        form, tile = "token_products", plan.tile("token_products", Tile(4, 128, 4), "tokens columns warps")
    count = splits(plan.problem, tile, plan.tokens, 3)
    products = plan.floats(count, plan.tokens, plan.spec.coefficients + plan.spec.streams)
    operands = {
        "X": plan.tiled(tile, x, BLOCK_ROWS),
        "G": plan.tiled(tile, g, BLOCK_ROWS),
        "Y": plan.tiled(tile, y, tile.tokens),
        "DU": plan.tiled(tile, du, tile.tokens),
        "WEIGHT": weight,
        "PRODUCTS": products,
    }
    grid = (ceil_div(plan.tokens, tile.tokens) * count,)
    plan.launch(form, tile, grid, operands, {"T": plan.tokens, "splits": count}, norm=norm)
    return products
