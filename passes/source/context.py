"""Connects recorded steps to their syntax, and collects the edits for each module."""

import ast
import linecache
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from types import CodeType, FunctionType
from typing import NamedTuple

from torch import nn
from torch.fx import Node

from mhc_compile.passes.capture.frames import Call, Step
from mhc_compile.passes.source.loaded import is_loaded
from mhc_compile.passes.source.seen import Seen
from mhc_compile.passes.source.syntax import Edit, File, Span, load_file
from mhc_compile.runtime.classes import defining_class, functions_of
from mhc_compile.runtime.errors import UnsupportedModel

TRACE_IT = "Trace the model with torch.export or torch.fx.symbolic_trace, and transform the result."


class Method(NamedTuple):
    """A method of one module."""

    module: nn.Module
    owner: type
    code: CodeType
    file: File
    tree: ast.FunctionDef

    @property
    def self_name(self) -> str:
        return self.code.co_varnames[0]

    def functions(self) -> list[FunctionType]:
        return functions_of(self.owner, self.code.co_name)

    @property
    def span(self) -> Span:
        """Its whole lines, without the decorators."""
        end = self.file.span(self.tree)[1]
        return self.file.line_starts[self.tree.lineno - 1], max(end, self.file.data.find(b"\n", end))


@dataclass(eq=False)
class Home:
    """The home of a stack's `Streams`."""

    module: nn.Module
    name: str
    users: dict[nn.Module, str] = field(default_factory=dict)
    """The other modules that refer to it, each under a name."""
    exit: nn.Module | None = None
    exit_items: list[int] = field(default_factory=list)
    blocks: set[nn.Module] = field(default_factory=set)
    passers: set[tuple[nn.Module, str]] = field(default_factory=set)
    """The functions that ran between the loop and the sites, decorators too, each with its `self`."""
    widths: tuple[int, int] = (0, 0)
    """Plain, and with the streams."""


@dataclass
class Context:
    edits: dict[Method, set[Edit]] = field(default_factory=lambda: defaultdict(set))
    avoided: set[CodeType] = field(default_factory=set)
    """Helpers that cannot hold a read, because they cannot tell their callers' sites apart."""
    seen: dict[Method, Seen] = field(default_factory=lambda: defaultdict(Seen))
    stale: set[CodeType] = field(default_factory=set)
    """Code whose file has changed since it was loaded."""

    def __post_init__(self) -> None:
        self.file, self._trees = cache(load_file), dict[CodeType, tuple[File, ast.FunctionDef] | None]()
        self._defining_class: Callable[[type, CodeType], type | None] = cache(defining_class)
        self._unparse = cache(ast.unparse)

    def tree(self, code: CodeType) -> tuple[File, ast.FunctionDef] | None:
        """The syntax of a function, unless there is none that matches its code."""
        if code not in self._trees:
            self._trees[code] = self._matching(code)
            if self._trees[code] is None and self.file(code.co_filename) and code.co_name.isidentifier():
                linecache.checkcache(code.co_filename)  # its module may have been loaded again
                self.file.cache_clear()
                self._trees[code] = self._matching(code)
                self.stale |= set() if self._trees[code] else {code}
        return self._trees[code]

    def _matching(self, code: CodeType) -> tuple[File, ast.FunctionDef] | None:
        file = self.file(code.co_filename)
        tree = file.function(code) if file else None
        return (file, tree) if file and tree and is_loaded(file, tree, code) else None

    def check_current(self, step: Step) -> None:
        if not self.tree(step.call.code) and step.call.code in self.stale:
            cause = f"The source of `{step.call.code.co_qualname}` differs from the code that is loaded."
            raise refusal(step, cause, "If its file was edited, import it again. Otherwise: " + TRACE_IT)

    def method(self, call: Call) -> Method | None:
        """The method whose text holds this call's code, if it can be edited."""
        if call.code in self.avoided or not (found := self.tree(call.code)):
            return None
        if call.module is not None and (owner := self._defining_class(type(call.module), call.code)):
            return Method(call.module, owner, call.code, *found)
        for outer in list(call.ancestry())[1:]:  # a function defined inside a method
            if call.code in outer.code.co_consts:
                return self.method(outer)
        return None

    def syntax(self, step: Step) -> ast.AST:
        found = self.tree(step.call.code)
        if found is None:
            self.check_current(step)
            raise refusal(step, f"The source of `{step.call.code.co_name}` is not available.", TRACE_IT)
        return found[0].node_at(found[1], step.position)

    def statements(self, step: Step) -> list[ast.stmt]:
        node = self.syntax(step)
        file, tree = self.tree(step.call.code) or (None, None)
        return file.statements(node, tree) if file and tree else []

    def inner_steps(self, step: Step) -> dict[ast.AST, Step]:
        """The steps that computed parts of this step's expression."""
        root, inner, steps = self.syntax(step), dict[ast.AST, Step](), step.call.steps
        parts = set(ast.walk(root)) - {root}
        position = next((i for i in reversed(range(len(steps))) if steps[i] is step), len(steps))
        for earlier in reversed(steps[:position]):
            node = self.syntax(earlier)
            if node not in parts:
                break
            inner.setdefault(node, earlier)
        return inner

    def holders(self, step: Step, value: Node, root: ast.AST | None = None) -> list[ast.expr]:
        """The largest parts of the step's expression that give `value`, left to right."""
        inner, found = self.inner_steps(step), []

        def visit(node: ast.AST) -> None:
            is_variable = isinstance(node, ast.Name | ast.Subscript | ast.Attribute)
            if is_variable and step.held.get(self._unparse(node)) is value:
                found.append(node)
            elif node in inner and inner[node].made:
                if value in inner[node].made:
                    found.append(node)
            else:
                for child in ast.iter_child_nodes(node):
                    visit(child)

        top = root or self.syntax(step)
        for child in [top] if root else ast.iter_child_nodes(top):
            visit(child)
        return [node for node in found if isinstance(node, ast.expr)]

    def add(self, method: Method, *edits: Edit) -> None:
        self.edits[method].update(edits)


def refusal(step: Step, cause: str, way_out: str = TRACE_IT) -> UnsupportedModel:
    return UnsupportedModel(cause, way_out, step.call.code.co_filename, step.position[0])


def common_call(steps: list[Step]) -> Call:
    """The innermost call during which all the steps ran."""
    shared = set.intersection(*(set(step.call.ancestry()) for step in steps))
    return next(call for call in steps[0].call.ancestry() if call in shared)


def step_in(call: Call, step: Step) -> Step:
    found = step.within(call)
    assert found is not None
    return found
