"""Each step of a site as launches of the forms. These run once for a set of shapes, on buffers."""

from collections.abc import Sequence
from math import prod
from typing import Any

from mhc_compile.kernels.steps import Backward, Opened, Read, Settings, stats_columns
from mhc_compile.kernels.triton.forms import (
    coefficients,
    inner_products,
    project,
    read,
    single_pass,
    streams_backward,
    write,
)
from mhc_compile.kernels.triton.plan import Buffer, LaunchPlan


def _check(plan: LaunchPlan, **expected: tuple[Any, int]) -> None:
    """Kernels get bare addresses, so a tensor of another size must not reach them."""
    for name, (buffer, numel) in expected.items():
        if buffer and buffer.numel != numel:
            raise ValueError(
                f"{name} has the shape {list(buffer.shape)}, which does not fit {list(plan.wide().shape)}."
            )


def write_forward(plan: LaunchPlan, settings: Settings, x: Buffer, *ys_and_hs: Buffer) -> list[Buffer]:
    ys, hs = list(ys_and_hs[: len(ys_and_hs) // 2]), list(ys_and_hs[len(ys_and_hs) // 2 :])
    _check(plan, y=(ys[0], plan.tokens * plan.width), h=(hs[0], plan.tokens * plan.spec.coefficients))
    return write.launch(plan, x, ys, hs)


def read_forward(plan: LaunchPlan, settings: Settings, *buffers: Any) -> Opened[Buffer]:
    """Where reads are pending, they are the first rows of `h_before`, also without `y_before`."""
    spec, (x, y, h_before, phi, bias, alpha, *affine) = plan.spec, Read(*buffers)
    _check(
        plan,
        y=(y, plan.tokens * plan.width),
        phi=(phi, prod([spec.logits, spec.streams, plan.width])),
        bias=(bias, spec.logits),
        alpha=(alpha, 3),
    )
    pending, sums, u = h_before if spec.tail else None, None, None
    stats = plan.floats(plan.tokens, stats_columns(spec.streams, settings.norm))
    is_plain = not settings.norm and settings.dtype == plan.dtype
    if phi:
        x, sums, u = project.launch(plan, x, y, h_before, phi, pending if is_plain or settings.single_pass else None)
    elif y and h_before:
        [x] = write.launch(plan, x, [y], [h_before])
    h, z = coefficients.launch(plan, sums, bias, alpha)
    if not (u and is_plain):
        u = read.launch(plan, settings, u or x, None if u else pending or h, (affine[0], affine[1], stats))
    return Opened(y and x, u, h, z, stats)


def read_backward(plan: LaunchPlan, settings: Settings, *buffers: Any) -> Read[Buffer]:
    saved = Backward(*buffers)
    plan.lead = saved.du.shape[:-1]  # replayed streams have the shape of their group's first
    return (single_pass if settings.single_pass else streams_backward).launch(plan, settings, saved)


def branch_gradient(plan: LaunchPlan, settings: Settings, g: Buffer, h: Buffer) -> Sequence[Buffer]:
    return [read.launch(plan, settings, g, h, first_row=plan.spec.streams)]


def write_products(plan: LaunchPlan, settings: Settings, x: Buffer, g: Buffer, y: Buffer) -> Sequence[Buffer]:
    return [inner_products.launch(plan, x, g, y, None, "", None)]


def sinkhorn(plan: LaunchPlan, settings: Settings, logits: Buffer, grad: Buffer | None) -> Sequence[Buffer]:
    """`logits` is [T, n * n]."""
    return [coefficients.launch_sinkhorn(plan, logits, grad)]
