"""Follows the streams through the statements of a method, those that ran and those that did not."""

import ast
from abc import ABC, abstractmethod
from collections.abc import Iterable

from mhc_compile.passes.source.context import Method
from mhc_compile.passes.source.seen import Path, Seen, Variables, Window
from mhc_compile.passes.source.syntax import parameters_of

STREAMS: Path = ()
COPY: Path = (..., "copy")
"""Marks a variable that was the trunk or a view of it, and is now a copy, which an in-place edit would not get past."""
READ: Path = (..., "read")
"""Marks one that holds a branch's input, between the read and the write."""
_MARKS = {COPY, READ}


def wide(paths: Iterable[Path]) -> set[Path]:
    return set(paths) - _MARKS


def merged(*states: Variables | None) -> Variables | None:
    """None is a point that cannot be reached."""
    live = [state for state in states if state is not None]
    return {name: set().union(*(s.get(name, ()) for s in live)) for state in live for name in state} if live else None


class Flow(ABC):
    """Knows the statements. A subclass knows the expressions."""

    def __init__(self, method: Method, seen: Seen) -> None:
        self.method, self.seen = method, seen
        self.state: Variables = {}
        self.returns: set[Path] = set()
        self.windows: list[Window] = []
        self.function: ast.AST = method.tree
        self.statement: ast.stmt = method.tree
        self.trunk_names = {name for found in (*seen.entry.values(), *seen.after.values()) for name in found}
        self._leaving: list[dict[type, list[Variables]]] = []

    @abstractmethod
    def carry(self, node: ast.expr, onward: bool) -> set[Path]:
        """Where the value may hold the streams. Unless it goes `onward` as the trunk, a computed value holds none."""

    @abstractmethod
    def aside(self, node: ast.AST) -> None:
        """Makes the value what it was in the plain model."""

    @abstractmethod
    def change(self, statement: ast.stmt) -> None:
        """An expression statement, an augmented assignment or a store into a subscript, which may edit in place."""

    @abstractmethod
    def leave_window(self, statement: ast.stmt) -> None:
        """A statement that jumps out from between a read and its write."""

    def run(self, function: ast.FunctionDef) -> None:
        outer = self.state, self.function, self.returns
        parameters = parameters_of(function)
        inherited = {name: paths for name, paths in self.state.items() if name not in parameters}
        self.state, self.function, self.returns = (
            merged(inherited, self.seen.entry.get(function, {})) or {},
            function,
            set(),
        )
        self._block(function.body)
        if function is not self.method.tree:
            self.state, self.function, self.returns = outer

    def _from(self, state: Variables | None, statements: list[ast.stmt]) -> Variables | None:
        if state is None:
            return None
        self.state = dict(state)
        return self.state if self._block(statements) else None

    def _go_on(self, state: Variables | None) -> bool:
        self.state = state or {}
        return state is not None

    def _block(self, statements: list[ast.stmt]) -> bool:
        """Returns whether its end can be reached."""
        open_before = len(self.windows)
        try:
            for statement in statements:
                for window in self.seen.windows.get(statement, ()):
                    self.windows.append(window)
                    self.state |= {name: {READ} for name in window.variables} | {window.skip: set()}
                self.statement = statement
                if not self._statement(statement):
                    return False
                for window in [window for window in self.windows if window.closer is statement]:
                    self.windows.remove(window)
                    self.state |= {name: self.state[name] - {READ} for name in window.variables if name in self.state}
                self.state |= {name: set() for name in self.seen.collapsed.get(statement, ())}
            return True
        finally:
            del self.windows[open_before:]

    def _statement(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.Assign(targets=targets, value=value):
                self._assign(statement, targets, value)
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                self._assign(statement, [target], value)
            case ast.AugAssign() | ast.Expr():
                self.change(statement)
            case ast.Return(value=value):
                self.leave_window(statement)
                hands_on = self.seen.hands_on if self.function is self.method.tree else self.function in self.seen.entry
                if value and hands_on:
                    self.returns |= wide(self.carry(value, True))
                elif value:
                    self.aside(value)
                return False
            case ast.Break() | ast.Continue():
                self.leave_window(statement)
                self._leaving[-1][type(statement)].append(dict(self.state))
                return False
            case ast.If(test=test, body=body, orelse=other):
                self.aside(test)
                start = self.state
                return self._go_on(merged(self._from(start, body), self._from(start, other)))
            case ast.For() | ast.While():
                return self._loop(statement)
            case ast.With(items=items, body=body):
                for item in items:
                    self.aside(item.context_expr)
                return self._block(body)
            case ast.Try(body=body, handlers=handlers, orelse=other, finalbody=last):
                start = self.state
                tried = self._from(start, body)
                ends = [self._from(tried, other), *(self._from(merged(start, tried), h.body) for h in handlers)]
                return self._go_on(self._from(merged(*ends), last))
            case ast.Match(subject=subject, cases=cases):
                self.aside(subject)
                start = self.state
                return self._go_on(merged(start, *(self._from(start, case.body) for case in cases)))
            case ast.FunctionDef():
                self.run(statement)
            case _:
                self.aside(statement)
                return not isinstance(statement, ast.Raise)
        for name, paths in self.seen.after.get(statement, {}).items():
            self.state[name] = self.state.get(name, set()) | paths
        return True

    def _loop(self, loop: ast.For | ast.While) -> bool:
        start, before = merged(self.state), None
        self._leaving.append({ast.Break: [], ast.Continue: []})
        if isinstance(loop, ast.For):
            self.aside(loop.iter)
        while start != before:
            before, self.state, self.statement = start, dict(start or {}), loop
            self._store(loop.target, set()) if isinstance(loop, ast.For) else self.aside(loop.test)
            start = merged(start, self._from(self.state, loop.body), *self._leaving[-1][ast.Continue])
        breaks = self._leaving.pop()[ast.Break]
        return self._go_on(merged(self._from(start, loop.orelse), *breaks))

    def _assign(self, statement: ast.stmt, targets: list[ast.expr], value: ast.expr) -> None:
        match targets, value:
            case [ast.Tuple(elts=names)], ast.Tuple(elts=parts) if len(names) == len(parts):
                found = [self._value_for([name], part) for name, part in zip(names, parts, strict=True)]
                for name, paths in zip(names, found, strict=True):
                    self._store(name, paths)
            case [ast.Subscript() | ast.Attribute() as stored], _ if not self._is_tracked(stored):
                self.change(statement)
            case _:
                paths = self._value_for(targets, value)
                for target in targets:
                    self._store(target, paths)

    def _value_for(self, targets: list[ast.expr], value: ast.expr) -> set[Path]:
        if not all(map(self._is_tracked, targets)):
            self.aside(value)
            return set()
        names = {node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)}
        return self.carry(value, any(name in self.trunk_names or wide(self.state.get(name, ())) for name in names))

    def _is_tracked(self, target: ast.expr) -> bool:
        """Whether what is stored there can be followed: in a variable, or in an item that has held the streams."""
        match target:
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                return all(map(self._is_tracked, parts))
            case ast.Starred(value=inner):
                return self._is_tracked(inner)
            case ast.Subscript(value=ast.Name(id=name), slice=ast.Constant(value=key)):
                return (key,) in self.state.get(name, set()) | self.seen.after.get(self.statement, {}).get(name, set())
        return isinstance(target, ast.Name)

    def _store(self, target: ast.expr, paths: set[Path]) -> None:
        match target:
            case ast.Name(id=name):
                self.state[name] = set(paths)
            case ast.Subscript(value=ast.Name(id=name), slice=ast.Constant(value=key)):
                self.state[name] = self.state.get(name, set()) | {(key, *path) for path in wide(paths)}
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                for i, part in enumerate(parts):
                    self._store(part, item(paths, i) if not isinstance(part, ast.Starred) else set())
            case ast.Starred(value=inner):
                self._store(inner, paths)


def item(paths: set[Path], key: object) -> set[Path]:
    """Of a container if it may be one. Otherwise of the streams, whose items are streams too."""
    inner = {path for path in wide(paths) if path}
    return {path[1:] for path in inner if path[0] == key} if inner else wide(paths)
