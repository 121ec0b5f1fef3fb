"""The check for a model on the meta device, which has no values: the ops, shapes and constants that run."""

from collections import Counter
from typing import Any

from torch import nn
from torch.fx import Node

from mhc_compile.kernels.private_torch import tree_leaves
from mhc_compile.passes.capture.facts import CASTS, facts
from mhc_compile.passes.capture.recorder import Capture, capture
from mhc_compile.passes.checks.graph import WAY_OUT
from mhc_compile.passes.detect.plan import Plan
from mhc_compile.runtime.errors import UnsupportedModel


def _signature(node: Node, with_shape: bool) -> tuple[Any, ...]:
    constants = tuple(repr(x) for x in tree_leaves((tuple(node.args), dict(node.kwargs))) if type(x) is float)
    return facts(node).name, constants, facts(node).shape if with_shape else None


def _output_shapes(run: Capture) -> list[Any]:
    return [facts(node).shape for node in next(iter(reversed(run.graph.nodes))).args[0]]


def check(model: nn.Module, original: Capture, plan: Plan, where: tuple[Any, ...]) -> str:
    """Every op of the original must run again, but for the sites' own. An op on the trunk may have another shape."""
    try:
        again = capture(model, original.inputs)
    except Exception as error:
        raise UnsupportedModel(
            f"The converted model failed its check. {type(error).__name__}: {error}", WAY_OUT, *where
        ) from error
    replaced, on_trunk = {n for site in plan.sites for n in site.path}, {n for site in plan.sites for n in site.trunk}
    left = Counter(_signature(node, with_shape) for node in again.graph.nodes for with_shape in (True, False))
    for node in original.graph.nodes:
        found = facts(node)
        if (
            node.op == "call_function"
            and node not in replaced
            and found.name not in CASTS | {"after", "stashed", "item_of"}
        ):
            signature = _signature(node, node not in on_trunk)
            left[signature] -= 1
            if left[signature] < 0:
                cause = f"The converted model does not run this `{found.name}` with the original's shape and constants."
                raise UnsupportedModel(cause, WAY_OUT, *found.where or where)
    if _output_shapes(again) != _output_shapes(original):
        raise UnsupportedModel("The converted model's outputs have other shapes than the original's.", WAY_OUT, *where)
    return "without values, on the meta device: against the ops, shapes and constants of the original in eval mode"
