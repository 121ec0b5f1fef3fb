"""Which modules and functions a call in a method may reach, read off its syntax and the module that it belongs to."""

import ast
import builtins
import inspect
from collections.abc import Iterable
from types import MethodType
from typing import Any

from torch import nn

from mhc_compile.kernels.private_torch import own_children
from mhc_compile.passes.source.context import Method
from mhc_compile.passes.source.syntax import called_name

_LISTS = (nn.ModuleList, nn.Sequential, nn.ModuleDict, list, tuple, dict)
_HOLDERS = {"enumerate", "zip", "reversed", "list", "tuple", "iter", "islice", "chain", "partial", "len", "range"}
_HOLDERS |= {"isinstance", "getattr", "hasattr", "setattr", "type", "id", "super", "next"}
_MISSING = object()


def _items(value: Any) -> list[Any]:
    if isinstance(value, nn.ModuleDict | dict):
        return list(value.values())
    return list(value) if isinstance(value, _LISTS) else [value]


def _attribute(value: Any, name: str) -> Any:
    if isinstance(value, nn.Module) and name in own_children(value):
        return own_children(value)[name]
    if isinstance(value, nn.Module) and name in (
        "forward",
        "__call__",
        "children",
        "named_children",
        "values",
        "items",
    ):
        return value if name in ("forward", "__call__") else list(value.children())
    if inspect.ismodule(value):
        return vars(value).get(name, _MISSING)
    found: Any = _MISSING if isinstance(value, list | tuple | dict) else inspect.getattr_static(value, name, _MISSING)
    is_method = inspect.isfunction(found) and not isinstance(value, type) and name not in getattr(value, "__dict__", ())
    return MethodType(found, value) if is_method else found


def _distinct(values: Iterable[Any]) -> list[Any]:
    return list({id(value): value for value in values if value is not _MISSING and value is not None}.values())


class Callees:
    """It ignores the order of statements: a variable may hold anything that is ever assigned to it."""

    def __init__(self, method: Method) -> None:
        self.method, self.sources = method, dict[str, list[tuple[ast.AST, bool]]]()
        self.known: dict[str, list[Any]] = {method.self_name: [method.module]}
        self.globals = next(iter(method.functions())).__globals__
        for node in ast.walk(method.tree):
            match node:
                case ast.Assign(targets=targets, value=value):
                    for target in targets:
                        self._bind(target, value, not isinstance(target, ast.Name))
                case (
                    ast.NamedExpr(target=target, value=value) | ast.AnnAssign(target=target, value=ast.expr() as value)
                ):
                    self._bind(target, value, False)
                case ast.For(target=target, iter=value) | ast.comprehension(target=target, iter=value):
                    self._bind(target, value, True)
                case ast.FunctionDef(name=name) if node is not method.tree:
                    self.sources.setdefault(name, []).append((node, False))
                case ast.arg(arg=name):
                    self.sources.setdefault(name, [])

    def _bind(self, target: ast.AST, value: Any, by_item: bool) -> None:
        match target, value:
            case ast.Name(id=name), _:
                self.sources.setdefault(name, []).append((value, by_item))
            case ast.Tuple(elts=[index, item]), ast.Call(func=ast.Name(id="enumerate"), args=[inner, *_]):
                self._bind(index, ast.Constant(0), False)
                self._bind(item, inner, True)
            case ast.Tuple(elts=targets), ast.Call(func=ast.Name(id="zip"), args=values) if len(targets) == len(values):
                for each, source in zip(targets, values, strict=True):
                    self._bind(each, source, True)
            case ast.Tuple(elts=targets), ast.Tuple(elts=values) if len(targets) == len(values):
                for each, source in zip(targets, values, strict=True):
                    self._bind(each, source, False)
            case ast.Tuple(elts=targets), _:
                for each in targets:
                    self._bind(each, ast.Subscript(value, ast.Name("")), by_item)

    def _named(self, name: str) -> list[Any]:
        if name not in self.known:
            self.known[name] = []  # which ends a cycle
            if name in self.sources:
                pairs = [(value, by_item) for node, by_item in self.sources[name] for value in self.values(node)]
                self.known[name] = _distinct(
                    x for value, by_item in pairs for x in (_items(value) if by_item else [value])
                )
            else:
                self.known[name] = _distinct([self.globals.get(name, getattr(builtins, name, None))])
        return self.known[name]

    def values(self, node: ast.AST) -> list[Any]:
        """What the expression may be. A function or a `partial` stands for the call whose value it returns."""
        match node:
            case ast.Name(id=name):
                return self._named(name)
            case ast.Attribute(value=ast.Call(func=ast.Name(id="super")), attr="__call__"):
                return [MethodType(type(self.method.module).forward, self.method.module)]
            case ast.Attribute(value=ast.Call(func=ast.Name(id="super")), attr=name):
                parent = getattr(super(self.method.owner, self.method.module), name, None)
                return _distinct([parent])
            case ast.Attribute(value=inner, attr=name):
                return _distinct(_attribute(value, name) for value in self.values(inner))
            case ast.Subscript(value=inner, slice=ast.Slice()) | ast.Starred(value=inner):
                return self.values(inner)
            case ast.Subscript(value=inner):
                return _distinct(item for value in self.values(inner) for item in _items(value))
            case ast.IfExp(body=one, orelse=other):
                return self.values(one) + self.values(other)
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                return [[value for part in parts for value in self.values(part)]]
            case ast.Lambda(body=ast.Call() as call) | ast.FunctionDef(body=[*_, ast.Return(value=ast.Call() as call)]):
                return self.values(call.func)
            case ast.Call(func=ast.Name(id="getattr"), args=[owner, name, *_]):
                if isinstance(name, ast.Constant) and isinstance(name.value, str):
                    return self.values(ast.Attribute(owner, name.value))
                return [c for value in self.values(owner) if isinstance(value, nn.Module) for c in value.children()]
            case ast.Call(func=function, args=arguments):
                called = self.values(function)
                if any(isinstance(value, nn.Module) for value in called):
                    return []
                passed = [value for argument in arguments for value in self.values(argument)]
                is_held = lambda value: isinstance(value, (nn.Module, MethodType, *_LISTS))  # noqa: E731
                is_plain_call = not any(
                    isinstance(value, MethodType) for value in called
                ) and not self.runs_its_argument(node)
                return [v for v in (*called, *passed) if is_held(v) and v is not self.method.module] * is_plain_call
        return []

    def runs_its_argument(self, call: ast.Call) -> bool:
        """Whether it is a call such as `checkpoint(block, x)`, whose value is the block's and not the block."""
        name = called_name(call)
        return any(word in name.lower() for word in ("checkpoint", "ckpt", "remat", "recompute"))

    def given(self, call: ast.Call) -> list[Any]:
        """The modules and methods among its arguments, unless it only holds them, as `zip` does."""
        called = self.values(call.func)
        if called and all(getattr(value, "__name__", "") in _HOLDERS for value in called):
            return []
        parts = [part.value if isinstance(part, ast.keyword) else part for part in (*call.args, *call.keywords)]
        inner = [
            x.func for part in parts if isinstance(part, ast.Lambda) for x in ast.walk(part) if isinstance(x, ast.Call)
        ]
        values = [
            item
            for part in (*parts, *inner)
            for value in self.values(part)
            for item in (value if isinstance(value, list) else [value])
        ]
        return [value for value in values if isinstance(value, nn.Module | MethodType)]

    def reached(self, call: ast.Call) -> list[Any]:
        return self.values(call.func) + self.given(call)
