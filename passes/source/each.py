"""Makes an expression on the trunk apply to each stream."""

import ast
from pathlib import Path

import torch
from torch.fx import Node

from mhc_compile.passes.capture.facts import NORMS, POINTWISE, RANDOM, REDUCTIONS, RESHAPES, facts
from mhc_compile.passes.capture.frames import Step
from mhc_compile.passes.capture.recorder import step_of
from mhc_compile.passes.source.context import Context, Method, refusal
from mhc_compile.passes.source.syntax import SYMBOLS, Edit, File, Order, Span

_TORCH = str(Path(torch.__file__).parent)
_CHOICES = (ast.If, ast.IfExp, ast.BoolOp, ast.For, ast.While, ast.Match, ast.Try)


def _shortcut(ops: list[Node], wide: set[Node]) -> str | None:
    """How `Streams.each` may run these ops. None if they are right on the wide tensor as they stand."""
    kinds = {facts(node).name for node in ops} - {"item_of"}
    others = [facts(source) for node in ops for source in facts(node).inputs if source not in wide]
    if kinds & RANDOM:
        return "random"
    if kinds <= POINTWISE | {"detach", "data", "after"} and all(other.scalar for other in others):
        return None
    if kinds <= RESHAPES | {"contiguous"}:
        return "reshape"
    reduces_rows = all(
        (facts(node).shape or ())[:-1] == (facts(facts(node).inputs[0]).shape or ())[:-1]
        and {-1, (-1,)}
        & {tuple(arg) if isinstance(arg, list) else arg for arg in (*node.args[1:], *node.kwargs.values())}
        for node in ops
        if facts(node).name in REDUCTIONS
    )
    by_channel = all(other.scalar or (len(other.shape or ()) == 1) for other in others)
    return "rows" if kinds <= POINTWISE | NORMS | REDUCTIONS and reduces_rows and by_channel else "loop"


def _may_differ(context: Context, step: Step, ops: list[Node]) -> bool:
    """Whether the expression may run other ops another time: it, or code that it calls, chooses or counts."""
    calls = {inner.call for node in ops for inner in step_of(node).ancestry() if step.call in inner.call.ancestry()}
    codes = {call.code for call in calls - {step.call} if not call.code.co_filename.startswith(_TORCH)}
    found = [context.tree(code) for code in codes]
    if not all(found):
        return True
    trees: list[ast.AST] = [each[1] for each in found if each]
    trees += [context.syntax(step)] if context.tree(step.call.code) else []
    nodes = [node for tree in trees for node in ast.walk(tree)]
    return any(isinstance(node, _CHOICES) or getattr(node, "attr", "") in ("numel", "nbytes") for node in nodes)


def mode(
    context: Context, step: Step, ops: list[Node], wide: set[Node], width: int, edit_everything: bool
) -> str | None:
    """The `how` of `Streams.each` for the ops of one expression, or None if it needs no edit."""
    if _may_differ(context, step, ops):
        return "random"
    inputs = {source for node in ops for source in facts(node).inputs if source in wide} - set(ops)
    if any((facts(node).shape or ())[-1:] != (width,) for node in (*inputs, ops[-1])):
        return "loop"
    return _shortcut(ops, wide) or ("rows" if edit_everything else None)


def edit(
    context: Context, method: Method, step: Step, ops: list[Node], wide: set[Node], streams: str, how: str
) -> Edit:
    """`streams` is the expression for the stack's `Streams`."""
    file, top, statement = method.file, context.syntax(step), context.statements(step)[-1]
    own, inner = set(ops), context.inner_steps(step)
    values = {source for node in ops for source in node.all_input_nodes if source in wide and source not in own}
    steps = [step, *(part for part in inner.values() if own & set(part.made))]
    holders: list[ast.AST] = [node for part in steps for value in values for node in context.holders(part, value)]
    if not holders:
        raise refusal(step, "This op on the residual trunk cannot be applied to each stream.", "Move it into a module.")
    option = "" if how == "loop" else f', how="{how}"'
    match top:
        case ast.Subscript(ctx=ast.Store()) | ast.AugAssign(target=ast.Subscript()):
            return _in_place(step, file, statement, holders[0], streams)
        case _ if isinstance(statement, ast.Expr):
            return _in_place(step, file, statement, holders[0], streams)
        case ast.Call(func=function, args=[argument], keywords=[]) if holders == [argument]:
            parts = (f"{streams}.each(", file.span(function), ", ", file.span(argument), f"{option})")
            return Edit(file.span(top), parts, Order.EACH_STREAM)
    # Operands that do not come from the trunk are computed once, outside the lambda.
    computed = [node for node in ast.walk(top) if isinstance(node, ast.Call) or (node in inner and inner[node].made)]
    fixed = [node for node in computed if not any(file.contains(node, holder) for holder in holders)]
    fixed = [
        node for node in fixed if not any(file.contains(other, node) for other in fixed + holders if other is not node)
    ]
    return _as_lambda(file, top, holders, sorted(fixed, key=file.span), streams, option)


def _as_lambda(
    file: File, top: ast.AST, holders: list[ast.AST], fixed: list[ast.AST], streams: str, option: str
) -> Edit:
    labels = {node: node.id if isinstance(node, ast.Name) else f"stream{i or ''}" for i, node in enumerate(holders)}
    arguments = {label: node for node, label in labels.items()}
    labels |= {node: f"operand{i or ''}" for i, node in enumerate(fixed)}

    def with_labels(root: ast.AST) -> str:
        return file.render(file.span(root), [Edit(file.span(node), (label,)) for node, label in labels.items()])

    lead, body = "", with_labels(top)
    if isinstance(top, ast.AugAssign):
        lead = f"{file.text(top.target)} = "
        body = f"{file.text(top.target)} {SYMBOLS[type(top.op)]} ({with_labels(top.value)})"
    parameters = ", ".join([*arguments, *(labels[node] for node in fixed)])
    pieces: list[str | Span] = [f"{lead}{streams}.each(lambda {parameters}: {body}"]
    for node in arguments.values():
        pieces += [", ", node.id if isinstance(node, ast.Name) else file.span(node)]
    for i, node in enumerate(fixed):
        pieces += [", " if i else ", shared=[", file.span(node), "]" if node is fixed[-1] else ""]
    return Edit(file.span(top), (*pieces, f"{option})"), Order.EACH_STREAM)


def _in_place(step: Step, file: File, statement: ast.stmt, holder: ast.AST, streams: str) -> Edit:
    """Runs a statement such as `x[mask] += y` on a view of each stream."""
    mentions = [n for n in ast.walk(statement) if isinstance(n, ast.expr) and ast.unparse(n) == ast.unparse(holder)]
    body = file.render(file.span(statement), [Edit(file.span(node), ("stream",)) for node in mentions])
    if not file.has_own_line(statement):
        if not isinstance(statement, ast.Expr):
            raise refusal(step, "This edit of the residual trunk needs a loop.", "Put it on a line of its own.")
        return Edit(
            file.span(statement), (f"[{body} for stream in {streams}.split({file.text(holder)})]",), Order.EACH_STREAM
        )
    indent = file.indent(statement) or ""
    deeper = indent + ("\t" if "\t" in indent else "    ")
    loop = f"for stream in {streams}.split({file.text(holder)}):\n{deeper}{body}"
    return Edit(file.span(statement), (loop,), Order.EACH_STREAM)
