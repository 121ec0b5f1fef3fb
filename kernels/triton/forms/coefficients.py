"""`coefficients`, `coefficients_backward` and `sinkhorn`: the small maths of each token."""

from itertools import accumulate
from typing import NamedTuple

import torch

from mhc_compile.kernels.steps import Backward
from mhc_compile.kernels.triton.plan import Buffer, LaunchPlan, like
from mhc_compile.kernels.triton.tiles import Tile, ceil_div, power_of_two


def _tile(plan: LaunchPlan, form: str) -> Tile:
    """It has no columns."""
    spec = plan.spec
    per_thread = 4 if spec.sinkhorn_iters <= 20 and not plan.problem.few and spec.streams <= 4 else 1
    return plan.tile(form, Tile(max(1, 32 * per_thread // power_of_two(spec.streams) ** 2), 0, 1), "tokens")


def _splits_at_once(plan: LaunchPlan) -> int:
    return 1 if plan.problem.target.coarse else 8 if plan.problem.few else 2


def launch(plan: LaunchPlan, sums: Buffer | None, bias: Buffer, alpha: Buffer | None) -> tuple[Buffer, Buffer]:
    """h and z."""
    tile, tokens = _tile(plan, "coefficients"), plan.tokens
    h, z = plan.floats(plan.spec.coefficients, tokens), plan.floats(tokens, sums.shape[2] if sums else 0)
    operands = {"BIAS": bias, "ALPHA": alpha, "SUMS": sums, "H": h, "Z": sums and z}
    sizes, grid = {"T": tokens, "splits": sums.shape[0] if sums else 0}, (ceil_div(tokens, tile.tokens),)
    plan.launch("coefficients", tile, grid, operands, sizes, splits_at_once=_splits_at_once(plan))
    return h, z


def launch_sinkhorn(plan: LaunchPlan, logits: Buffer, grad: Buffer | None) -> Buffer:
    tile, out = _tile(plan, "sinkhorn"), like(logits)
    operands = {"LOGITS": logits, "GRAD": grad, "OUT": out}
    plan.launch("sinkhorn", tile, (ceil_div(plan.tokens, tile.tokens),), operands, {"T": plan.tokens})
    return out


class TableRows(NamedTuple):
    """Where each kind of per-token number starts in the table that the streams' backward kernel reads."""

    read: int
    write_before: int
    shrink: int
    mix: int
    scale: int
    along: int
    mean: int
    shift: int
    end: int


def table_rows(n: int) -> TableRows:
    return TableRows(*accumulate([0, n, n, n, n * n, 1, 1, 1, 1]))


def dz_dtype(plan: LaunchPlan) -> torch.dtype:
    """fp16 lacks the range for the gradients of the logits, so its products with them run in tf32."""
    return torch.bfloat16 if plan.dtype == torch.bfloat16 else torch.float32


class GateGradients(NamedTuple):
    dz: Buffer | None
    table: Buffer
    d_gates: Buffer
    """[programs, m + 3]: partial sums for bias, then alpha."""
    d_reads: Buffer | None
    """[n, T], if the site read with pending weights."""


def launch_backward(
    plan: LaunchPlan, saved: Backward[Buffer], products: Buffer | None, norm: str, block: int
) -> GateGradients:
    """The table is laid out in blocks of `block` tokens. Without `products`, `dh` is the whole gradient."""
    spec, tile, tokens = plan.spec, _tile(plan, "coefficients_backward"), plan.tokens
    rows, programs = table_rows(spec.streams), ceil_div(ceil_div(tokens, block) * block, tile.tokens)
    results = GateGradients(
        dz=Buffer((tokens, plan.problem.padded_logits), dz_dtype(plan)) if spec.dynamic else None,
        table=plan.floats(ceil_div(programs * tile.tokens, block) * block * rows.end),
        d_gates=plan.floats(programs, spec.logits + 3),
        d_reads=plan.floats(spec.streams, tokens) if spec.tail and products else None,
    )
    operands = {
        "PRODUCTS": products,
        "DH": saved.dh,
        "Z": saved.z if spec.dynamic else None,
        "STATS": saved.stats if norm else None,
        "H": saved.h,
        "READS": saved.h_before if spec.tail else saved.h,
        "H_BEFORE": products and saved.y_before and saved.h_before,
        "BIAS": saved.bias,
        "ALPHA": saved.alpha,
        "DZ": results.dz,
        "TABLE": results.table,
        "D_GATES": results.d_gates,
        "D_READS": results.d_reads,
    }
    plan.launch(
        "coefficients_backward",
        tile,
        (programs,),
        operands,
        {"T": tokens, "splits": products.shape[0] if products else 0},
        rows=rows,
        block=block,
        norm=norm,
        stats=saved.stats.shape[1],
        linked=bool(products and saved.g),
        summed=bool(products and saved.y),
        splits_at_once=_splits_at_once(plan),
    )
    return results
