"""`read`: the weighted sum of a token's streams, with the branch's norm if that is fused."""

from dataclasses import replace

from mhc_compile.kernels.steps import Settings
from mhc_compile.kernels.triton.plan import Buffer, LaunchPlan
from mhc_compile.kernels.triton.tiles import Problem, Tile, ceil_div, power_of_two


def fuses_norm(streams: int, width: int) -> bool:
    """A norm needs a token's streams in the registers of one program."""
    return streams * power_of_two(width) <= 32768


def _tile(plan: LaunchPlan, problem: Problem, normed: bool) -> Tile:
    columns = power_of_two(problem.width)
    if not normed:
        return plan.tile("read", Tile(1, min(columns, 2048), 4), "columns warps")
    warps = min(16, max(2, columns * max(4, problem.spec.streams) // 4096))
    return plan.tile("read", Tile(1, columns, warps), "warps")


def launch(
    plan: LaunchPlan,
    settings: Settings,
    x: Buffer,
    h: Buffer | None,
    norm: tuple[Buffer | None, Buffer | None, Buffer | None] = (None, None, None),
    first_row: int = 0,
) -> Buffer:
    """The weights are n rows of `h`. Without them `x` is one stream, and only the norm is left.

    `norm` is the norm's weight and bias, and the buffer for its statistics.
    """
    problem, (weight, bias, stats) = plan.problem, norm
    if h is None:
        problem = problem._replace(spec=replace(plan.spec, streams=1, variant=type(plan.spec).variant))
    tile, u = _tile(plan, problem, bool(settings.norm)), plan.narrow(settings.dtype)
    count = ceil_div(plan.width, tile.columns)
    plan.launch(
        "read",
        tile,
        (plan.tokens * count,),
        {"X": x, "H": h, "U": u, "WEIGHT": weight, "BIAS": bias, "STATS": stats if settings.norm else None},
        {"T": plan.tokens, "splits": count},
        problem,
        first_row=first_row,
        norm=settings.norm,
        norm_eps=settings.norm_eps,
        stats=stats.shape[1] if stats else 0,
    )
    return u
