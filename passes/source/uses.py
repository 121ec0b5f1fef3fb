"""Finds the expressions of a method that may hold the streams, and are not known to be right with them."""

import ast
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

from mhc_compile.passes.source.callees import Callees
from mhc_compile.passes.source.context import Method
from mhc_compile.passes.source.flow import STREAMS, Flow, item, wide
from mhc_compile.passes.source.seen import Path, Seen
from mhc_compile.passes.source.syntax import Edit, Order, Span, asks_leading_size, names, parameters_of

_ANY_WIDTH = {"dtype", "device", "ndim", "dim", "requires_grad", "is_cuda", "is_meta", "is_nested", "is_floating_point"}
_ANY_WIDTH |= {"retain_grad"}
CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)

Returns = Callable[[Any], set[Path] | None]
"""Where the streams lie in what a module or method returns. None if it does not take and give them."""


def _within(inner: Span, outer: Span) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


class Uses(Flow):
    def __init__(self, method: Method, seen: Seen, existing: set[Edit], returns: Returns) -> None:
        super().__init__(method, seen)
        self.file, self.callees, self.returns_of = method.file, Callees(method), returns
        self.replaced = [edit.span for edit in existing if edit.order == Order.EACH_STREAM]
        self.collapses = {edit.span for edit in existing if edit.order in (Order.SIDE_CONSUMER, Order.END_OF_STACK)}
        self.written = [edit.span for edit in existing if edit.order == Order.SITE and edit.span[0] < edit.span[1]]
        self.layers: list[nn.Module] = []
        """The modules that its calls may give the streams to."""
        self.calls_blocks = False

    def _held(self, node: ast.AST) -> set[Path]:
        """Of a variable or an item of one, a call of a block, or an expression that gave the streams when it ran."""
        if isinstance(node, ast.expr) and self.file.span(node) in self.collapses:
            return set()
        match node:
            case ast.Name(id=name, ctx=ast.Load()):
                return self.state.get(name, set())
            case ast.Call() if (paths := self._block_returns(node)) is not None:
                return paths
            case _ if node in self.seen.gives:
                return {STREAMS}
            case ast.Subscript(value=inner, slice=index) if any(paths := wide(self._held(inner))):
                if isinstance(index, ast.Slice):
                    start = ast.literal_eval(index.lower) if isinstance(index.lower, ast.Constant) else 0
                    return {
                        (path[0] - start, *path[1:])
                        for path in paths
                        if path and type(path[0]) is int and path[0] >= start
                    }
                is_literal = not names(index) and not isinstance(index, ast.Tuple)
                return item(paths, ast.literal_eval(index)) if is_literal else {path[1:] for path in paths if path}
            case ast.Attribute(value=inner, attr=name) if any(paths := wide(self._held(inner))):
                return item(paths, name)
        return set()

    def _block_returns(self, call: ast.Call) -> set[Path] | None:
        if call in self.seen.ran and call not in self.seen.descends:
            return None
        is_passed_on = call in self.seen.descends or self.callees.runs_its_argument(call)
        reached = self.callees.reached(call) if is_passed_on else self.callees.values(call.func)
        found = [paths for callee in reached if (paths := self.returns_of(callee)) is not None]
        if not found and call not in self.seen.descends:
            return None
        self.calls_blocks = True
        self.layers += [callee for callee in self.callees.values(call.func) if isinstance(callee, nn.Module)]
        return set().union(*found) if found else {STREAMS} if call in self.seen.gives else set()

    def _is_container(self, node: ast.AST) -> bool:
        return any(wide(self._held(node)))

    def _is_settled(self, node: ast.AST) -> bool:
        """Whether this use ran with the streams, so that the trunk's edits have dealt with it."""
        if any(_within(self.file.span(node), span) for span in self.replaced) or (
            self.file.span(node) in self.written and node not in self.seen.gives
        ):
            return True
        if isinstance(node, ast.Name) and node.id in self.seen.lookalikes.get(self.statement, ()):
            return True
        for outer in list(self.file.ancestry(node))[1:]:
            takes = self.seen.takes.get(outer)
            if takes is not None and (not isinstance(node, ast.Name) or node.id in takes):
                return True
            if isinstance(outer, (ast.stmt, *CONDITIONAL)) or outer in self.seen.ran:
                return False
        return False

    def _operands(self, node: ast.AST, hidden: frozenset[str] = frozenset()) -> Iterator[ast.expr]:
        """The largest parts of `node` that may be the streams, and whose use there is not known to be right."""
        if isinstance(node, ast.Lambda):
            hidden |= parameters_of(node)
        hidden |= {name for loop in getattr(node, "generators", ()) for name in names(loop.target, ast.Store)}
        for part in ast.iter_child_nodes(node):
            is_item = isinstance(part, ast.Subscript | ast.Attribute) and self._is_container(part.value)
            if isinstance(part, ast.Name) and part.id in hidden:
                continue
            if isinstance(part, ast.Call) and (self._block_returns(part) is not None):
                self._into_block(part)
            elif not (is_item or isinstance(part, ast.Name)) and (
                part in self.seen.gives or not wide(self._held(part))
            ):
                yield from self._operands(part, hidden)
            if isinstance(part, ast.expr) and wide(self._held(part)) and not self._is_settled(part):
                yield from [part] * (not self._ignores_width(part))

    def _ignores_width(self, node: ast.expr) -> bool:
        match self.file.parents[node]:
            case ast.Attribute(attr=name):
                return name in _ANY_WIDTH or name.startswith("new_") or asks_leading_size(self.file, node)
            case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
                return True
            case ast.Call(
                func=ast.Name(id="isinstance" | "len" | "type" | "hasattr") | ast.Attribute(attr="is_tensor")
            ):
                return True
        return False

    def _into_block(self, call: ast.Call) -> None:
        """Its first argument that comes from the trunk is the trunk. A block's own guards see to any others."""
        onward = True
        for argument in (*call.args, *(keyword.value for keyword in call.keywords)):
            value = argument.value if isinstance(argument, ast.Starred) else argument
            if isinstance(value, ast.Lambda):
                continue
            onward = not wide(self.carry(value, onward)) and onward

    def _has_run_with_streams(self, node: ast.AST, operands: Sequence[ast.expr] = ()) -> bool:
        """Leaving aside what made its `operands`."""
        edited = [
            span for span in (*self.written, *self.replaced, *self.collapses) if _within(span, self.file.span(node))
        ]
        is_edited = any(not any(_within(span, self.file.span(x)) for x in operands) for span in edited)
        return is_edited or node in self.seen.takes or node in self.seen.gives
