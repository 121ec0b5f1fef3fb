"""`write`: the streams after one site, or after each of several in a replay."""

from mhc_compile.kernels.triton.plan import Buffer, LaunchPlan
from mhc_compile.kernels.triton.tiles import BLOCK_ROWS, Tile, ceil_div, power_of_two, splits

MAX_STEPS = 8


def _tile(plan: LaunchPlan, steps: int) -> Tile:
    problem = plan.problem
    if problem.blocks:
        tile = Tile(BLOCK_ROWS // plan.spec.streams, 64, 4, 3 if steps <= 2 else 2, blocks=True)
        return plan.tile("write", tile, "columns warps stages")
    tile = Tile(1, min(2048 // problem.itemsize, max(128, power_of_two(problem.width))))
    return plan.tile("write", tile, "tokens columns warps")


def launch(plan: LaunchPlan, x: Buffer, ys: list[Buffer], hs: list[Buffer]) -> list[Buffer]:
    steps = min(len(ys), MAX_STEPS)
    tile, results = _tile(plan, steps), [plan.wide() for _ in range(steps)]
    count = splits(plan.problem, tile, plan.tokens, 7) if tile.blocks else ceil_div(plan.width, tile.columns)
    operands = {"X": plan.tiled(tile, x, BLOCK_ROWS)}
    for i, result in enumerate(results):
        operands[f"Y{i}"] = plan.tiled(tile, ys[i], tile.tokens)
        operands[f"H{i}"] = hs[i]
        operands[f"OUT{i}"] = plan.tiled(tile, result, BLOCK_ROWS)
    grid = (ceil_div(plan.tokens, tile.tokens) * count,)
    plan.launch("write", tile, grid, operands, {"T": plan.tokens, "splits": count}, steps=steps)
    return results + (launch(plan, results[-1], ys[steps:], hs[steps:]) if ys[steps:] else [])
