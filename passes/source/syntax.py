"""Source files, the syntax behind a recorded step, and edits to the text that keep its comments."""

import ast
import linecache
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from enum import IntEnum, auto
from functools import cached_property, lru_cache
from itertools import accumulate
from types import CodeType
from typing import Any, NamedTuple

from mhc_compile.runtime.errors import UnsupportedModel

Span = tuple[int, int]
"""Offsets into a file's UTF-8 bytes."""

SYMBOLS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}


class Order(IntEnum):
    """Among edits of one span, a later member goes first, or outside."""

    REFUSAL = auto()
    SKIP_NAME = auto()
    SKIP_CHECK = auto()
    ALIAS = auto()
    COLLAPSE_AFTER = auto()
    SITE = auto()
    EACH_STREAM = auto()
    UNSEEN = auto()
    UNSEEN_ASIDE = auto()
    SIDE_CONSUMER = auto()
    END_OF_STACK = auto()
    IMPORT = auto()


class Edit(NamedTuple):
    """Replaces a span by text and by other spans, which bring their own edits along."""

    span: Span
    parts: tuple[str | Span, ...]
    order: Order = Order.SITE
    precedence: int = 0
    """Among edits of one order, a higher one goes first, or outside."""
    depth: int = 0
    """The indent of a new line. After a statement that ends several blocks, the deepest block's line goes first."""

    def sort_key(self) -> tuple[Any, ...]:
        start, end = self.span
        return start, start != end, -end, -self.depth, -self.order, -self.precedence, repr(self.parts)


class File:
    def __init__(self, name: str, text: str) -> None:
        self.name, self.data, self.tree = name, text.encode(), ast.parse(text)
        self.line_starts = [0, *accumulate(map(len, self.data.splitlines(keepends=True)))]
        self.parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}
        self._found: dict[Any, ast.AST] = {}

    def span(self, node: Any) -> Span:
        return self.line_starts[node.lineno - 1] + node.col_offset, self.line_starts[
            node.end_lineno - 1
        ] + node.end_col_offset

    def text(self, node: ast.AST) -> str:
        start, end = self.span(node)
        return self.data[start:end].decode()

    @cached_property
    def _functions(self) -> dict[tuple[str, int], ast.FunctionDef]:
        found = [node for node in ast.walk(self.tree) if isinstance(node, ast.FunctionDef)]
        return {(f.name, min([f.lineno, *(decorator.lineno for decorator in f.decorator_list)])): f for f in found}

    def function(self, code: CodeType) -> ast.FunctionDef | None:
        return self._functions.get((code.co_name, code.co_firstlineno))

    def node_at(self, root: ast.AST, position: tuple[Any, ...]) -> ast.AST:
        """The smallest expression or statement under `root` that covers an instruction's position."""
        if (root, position) not in self._found:
            line, end_line, column, end_column = position
            if column is None:
                raise UnsupportedModel("Python has no column information.", "Run it without -X no_debug_ranges.")
            start, end = self.line_starts[line - 1] + column, self.line_starts[end_line - 1] + end_column
            nodes = [node for node in ast.walk(root) if isinstance(node, ast.expr | ast.stmt)]
            covering = [node for node in nodes if self.span(node)[0] <= start and end <= self.span(node)[1]]
            self._found[root, position] = covering[-1] if covering else root
        return self._found[root, position]

    def ancestry(self, node: ast.AST) -> Iterator[ast.AST]:
        while node is not self.tree:
            yield node
            node = self.parents[node]

    def contains(self, outer: ast.AST, inner: ast.AST) -> bool:
        return any(node is outer for node in self.ancestry(inner))

    def statements(self, node: ast.AST, function: ast.AST) -> list[ast.stmt]:
        """The statements of `function` around `node`, outermost first."""
        chain = list(self.ancestry(node))
        return [item for item in reversed(chain[: chain.index(function)]) if isinstance(item, ast.stmt)]

    def block(self, statement: ast.stmt) -> list[ast.stmt]:
        """The list of statements that `statement` is one of."""
        fields = (value for _, value in ast.iter_fields(self.parents[statement]))
        return next(value for value in fields if isinstance(value, list) and statement in value)

    def are_alternatives(self, one: ast.stmt, other: ast.stmt) -> bool:
        """Whether they lie in different arms of an `if`, or an arm that returns holds only one."""
        arms = [
            {node for node in self.ancestry(each) if isinstance(self.parents[node], ast.If)} for each in (one, other)
        ]
        blocks = [self.block(node) for node in arms[0] ^ arms[1] if isinstance(node, ast.stmt)]
        tests = [{self.parents[node] for node in own - theirs} for own, theirs in (arms, arms[::-1])]
        return bool(tests[0] & tests[1]) or any(isinstance(block[-1], ast.Return) for block in blocks)

    def indent(self, statement: ast.stmt) -> str | None:
        """None if the statement shares its line with what comes before it."""
        start = self.span(statement)[0]
        before = self.data[self.line_starts[statement.lineno - 1] : start].decode()
        return None if before.strip() else before

    def has_own_line(self, statement: ast.stmt) -> bool:
        rest = self.data[self.span(statement)[1] : self.line_starts[statement.end_lineno or 0]]
        return self.indent(statement) is not None and not rest.lstrip().startswith(b";")

    def insert_before(self, statement: ast.stmt, code: str, order: Order = Order.SITE, precedence: int = 0) -> Edit:
        indent, (start, _) = self.indent(statement), self.span(statement)
        return Edit((start, start), (code + ("; " if indent is None else "\n" + indent),), order, precedence)

    def insert_after(self, statement: ast.stmt, code: str, order: Order = Order.SITE, precedence: int = 0) -> Edit:
        indent, (_, end) = self.indent(statement), self.span(statement)
        line_end = self.line_starts[statement.end_lineno or 0]
        rest = self.data[end:line_end].rstrip(b"\n")
        if indent is None or rest.lstrip().startswith(b";"):
            return Edit((end, end), ("; " + code,), order, precedence)
        return Edit((end + len(rest),) * 2, ("\n" + indent + code,), order, precedence, len(indent))

    def wrap(
        self, node: ast.AST, before: str, after: str = ")", order: Order = Order.SITE, precedence: int = 0
    ) -> Edit:
        return Edit(self.span(node), (before, self.span(node), after), order, precedence)

    def render(self, span: Span, edits: Iterable[Edit]) -> str:
        """The text of `span` with the edits applied."""
        ordered = sorted(set(edits), key=Edit.sort_key)
        starts, used = [edit.span[0] for edit in ordered], set[Edit]()

        def text(span: Span, active: frozenset[Edit]) -> str:
            pieces, at = [], span[0]
            for edit in ordered[bisect_left(starts, at) :]:
                start, end = edit.span
                if start < at or end > span[1] or edit in active or (start == end and (active or edit in used)):
                    continue
                used.add(edit)
                pieces.append(self.data[at:start].decode())
                pieces += [part if isinstance(part, str) else text(part, active | {edit}) for part in edit.parts]
                at = end
            return "".join([*pieces, self.data[at : span[1]].decode()])

        return text(span, frozenset())


@lru_cache(maxsize=64)
def _parse(name: str, text: str) -> File:
    return File(name, text)


def load_file(name: str) -> File | None:
    text = "".join(linecache.getlines(name))
    try:
        return _parse(name, text) if text else None
    except SyntaxError:  # it has been edited since it was loaded
        return None


def names(node: ast.AST, context: type = ast.Load) -> set[str]:
    return {item.id for item in ast.walk(node) if isinstance(item, ast.Name) and isinstance(item.ctx, context)}


def asks_leading_size(file: File, holder: ast.expr) -> bool:
    """Whether the expression goes on as `.shape[0]`, `.size()[:2]` or the like."""
    node = file.parents[holder]
    if not (isinstance(node, ast.Attribute) and node.attr in ("shape", "size")):
        return False
    node = file.parents[node]
    if isinstance(node, ast.Call) and node.args:
        return ast.unparse(node.args[0]) in ("0", "-2")
    node = file.parents[node] if isinstance(node, ast.Call) else node
    return isinstance(node, ast.Subscript) and ast.unparse(node.slice) in ("0", ":-1", "-2", ":1")


def parameters_of(function: ast.FunctionDef | ast.Lambda) -> set[str]:
    return {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}


def called_name(call: ast.Call) -> str:
    """The `f` of `f(...)` or `a.b.f(...)`."""
    return call.func.attr if isinstance(call.func, ast.Attribute) else getattr(call.func, "id", "")
