"""`totals`: adds up the partial sums that programs left, in a fixed order, so that no kernel needs atomics."""

from typing import NamedTuple

from mhc_compile.kernels.steps import Backward, Read
from mhc_compile.kernels.triton.plan import Buffer, LaunchPlan, like
from mhc_compile.kernels.triton.tiles import Tile, ceil_div


class Total(NamedTuple):
    """`result` is the sum of the rows of `parts`, from column `start` on."""

    result: Buffer | None
    parts: Buffer | None
    start: int = 0
    tall: bool = False
    """Whether `parts` has many short rows."""
    by_token: bool = False
    """Whether its size follows the number of tokens, and so must not be compiled in."""


class Wide(NamedTuple):
    """Partial sums for the gradients that are as wide as the streams: phi, then the norm's weight and bias."""

    parts: Buffer
    weight_at: int
    bias_at: int


def wide_parts(plan: LaunchPlan, lanes: int, norm: str) -> Wide:
    phi = plan.spec.dynamic * plan.spec.logits * plan.spec.streams * plan.width
    return Wide(plan.floats(lanes, phi + 2 * plan.width * bool(norm)), phi, phi + plan.width)


def launch(plan: LaunchPlan, **totals: Total) -> None:
    operands: dict[str, Buffer | None] = {}
    sizes, segments, programs = dict[str, int](), [], 0
    for name, (result, parts, start, tall, by_token) in totals.items():
        if result and parts:
            rows, columns = (512, 4) if tall else (16, 2048 if plan.problem.target.coarse else 128)
            operands |= {f"{name.upper()}_PARTS": parts, name.upper(): result}
            size, pitch = [f"{name}_size"] * 2 if by_token else (result.numel, parts.shape[1])
            sizes |= {f"{name}_rows": parts.shape[0], f"{name}_end": programs + ceil_div(result.numel, columns)}
            sizes |= {f"{name}_size": result.numel} if by_token else {}
            segments.append((name, start, size, pitch, rows, columns))
            programs = sizes[f"{name}_end"]
    plan.launch("totals", Tile(1, 0), (programs,), operands, sizes, segments=tuple(segments))


def of_parameters(
    plan: LaunchPlan, saved: Backward[Buffer], dx: Buffer, dy: Buffer | None, wide: Wide, d_gates: Buffer, **more: Total
) -> Read[Buffer]:
    """The gradients of a read's inputs, with those of its parameters added up."""
    grads = Read(dx, dy, None, *map(like, (saved.phi, saved.bias, saved.alpha, saved.norm_weight, saved.norm_bias)))
    launch(
        plan,
        d_bias=Total(grads.bias, d_gates, 0, tall=True),
        d_alpha=Total(grads.alpha, d_gates, plan.spec.logits, tall=True),
        d_phi=Total(grads.phi, wide.parts),
        d_norm_weight=Total(grads.norm_weight, wide.parts, wide.weight_at),
        d_norm_bias=Total(grads.norm_bias, wide.parts, wide.bias_at),
        **more,
    )
    return grads
