"""Trunk values that come back out of a list, as in a U-Net's `x + skips.pop()`.

What the loop puts aside is collapsed. The last value put aside is the very tensor that is on the trunk, so
the graph alone cannot tell the two uses apart.
"""

import ast
from dataclasses import replace
from typing import Any

import torch

from mhc_compile.passes.capture.facts import facts
from mhc_compile.passes.capture.recorder import step_of
from mhc_compile.passes.detect.plan import Plan
from mhc_compile.passes.source.context import Context


def _is_taken_from_a_list(operand: ast.AST) -> bool:
    match operand:
        case ast.Call(func=ast.Attribute(attr="pop")):
            return True
        case ast.Subscript(value=ast.Name(), slice=index):
            return any(isinstance(node, ast.Name) for node in ast.walk(index))
    return False


def mark_stashed_operands(plan: Plan) -> bool:
    """Gives each such operand a node of its own, off the trunk. Returns whether there were any."""
    context, marked = Context(), False
    for site in plan.sites:
        for node in site.trunk:
            step = step_of(node)
            top = context.syntax(step) if context.tree(step.call.code) else None
            if not isinstance(top, ast.BinOp | ast.AugAssign):
                continue
            operands = (top.left, top.right) if isinstance(top, ast.BinOp) else (top.target, top.value)
            for i, (operand, arg) in enumerate(zip(operands, list[Any](node.args), strict=False)):
                if (
                    arg in (site.out, *site.trunk)
                    and _is_taken_from_a_list(operand)
                    and operand not in context.inner_steps(step)
                ):
                    with node.graph.inserting_before(node):
                        stashed = node.graph.call_function(torch.clone, (arg,))
                    own = replace(facts(arg), name="stashed", index=facts(node).index - 0.5, inputs=[arg], idle=False)
                    stashed.meta = {"step": step, "mhc": own}
                    node.update_arg(i, stashed)
                    facts(node).inputs, marked = node.all_input_nodes, True
    return marked
