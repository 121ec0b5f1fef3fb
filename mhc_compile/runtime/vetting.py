"""Keeps a checkpoint from bringing code of its own.

An edited method is accepted if, with the calls of the routing taken out again, what remains is the installed method,
except that a variable that a site has set may stand for an operand. It has no new call, attribute or literal.
"""

import ast
import builtins
import copy
import re
from typing import Any

STREAMS_NAME = re.compile(r"mhc_streams\w*")
CONNECTION_NAME = re.compile(r"\w+_mhc")
IN_PLACE = {ast.Add: "iadd", ast.Sub: "isub", ast.Mult: "imul", ast.Div: "itruediv", ast.Pow: "ipow"}
_PASSES_ON = ("", "aside", "narrow", "hooked", "for_model")
_CHECKS = ("refuse", "settle", "check_holds", "check_written")


def _is_literal(node: ast.AST) -> bool:
    kinds = ast.Constant, ast.List, ast.UnaryOp, ast.USub, ast.Load
    return all(isinstance(part, kinds) for part in ast.walk(node))


def _are_names(nodes: list[Any]) -> bool:
    return all(isinstance(node, ast.Name) for node in nodes)


class _Substitute(ast.NodeTransformer):
    def __init__(self, values: dict[str, ast.expr]) -> None:
        self.values, self.used = values, set[str]()

    def visit_Name(self, node: ast.Name) -> ast.expr:
        self.used.add(node.id)
        return self.values.get(node.id, node)


def _substituted(body: Any, names: list[str], values: list[ast.expr]) -> Any:
    """`body` with each name replaced. None if that would hide one of the values from the comparison."""
    substitute = _Substitute(dict(zip(names, values, strict=False)))
    result = substitute.visit(copy.deepcopy(body))
    is_whole = len(set(names)) == len(values) == len(names) and all(
        name in substitute.used or isinstance(value, ast.Name) for name, value in substitute.values.items()
    )
    return result if is_whole else None


class _Unwrap(ast.NodeTransformer):
    """Takes out the calls of `Streams`. A call that has none of the known forms stays, and then matches nothing."""

    def __init__(self, owner: str) -> None:
        self.owner = owner

    def member(self, node: Any) -> str | None:
        """For a call of `self.mhc_streams.name`, the name. For one of the module itself, an empty string."""
        function, name = getattr(node, "func", None), ""
        if isinstance(function, ast.Attribute) and isinstance(function.value, ast.Attribute):
            function, name = function.value, function.attr
        match function:
            case ast.Attribute(value=ast.Name(id=self.owner), attr=attr) if STREAMS_NAME.fullmatch(attr):
                return name if all(k.arg == "shared" or _is_literal(k.value) for k in node.keywords) else None
        return None

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        member, shared = self.member(node), [k.value for k in node.keywords if k.arg == "shared"]
        if member in _PASSES_ON and len(node.args) == 1 and not shared:
            return node.args[0]
        if member in ("each", "unseen", "without_blocks") and node.args and all(type(s) is ast.List for s in shared):
            function, values = node.args[0], [*node.args[1:], *(item for each in shared for item in vars(each)["elts"])]
            if not isinstance(function, ast.Lambda):
                return ast.Call(function, values, [])
            if ast.unparse(function.args) == ", ".join(names := [each.arg for each in function.args.args]):
                return _substituted(function.body, names, values) or node
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        self.generic_visit(node)
        while len(node.values) > 1 and self.is_check(node.values[0]):
            node.values.pop(0)
        return node if len(node.values) > 1 else node.values[0]

    def is_check(self, node: Any) -> bool:
        return self.member(node) in _CHECKS and _are_names(node.args) and not node.keywords

    def _once(self, loop: Any, body: Any) -> Any:
        """The body of a loop over the streams, for the trunk itself."""
        if self.member(loop.iter) in ("split", "unseen_streams") and _are_names([loop.target]):
            return None if loop.iter.keywords else _substituted(body, [loop.target.id], loop.iter.args)
        return None

    def visit_For(self, node: ast.For) -> Any:
        self.generic_visit(node)
        return (len(node.body) == 1 and not node.orelse and self._once(node, node.body[0])) or node

    def visit_ListComp(self, node: ast.ListComp) -> Any:
        self.generic_visit(node)
        first, *others = node.generators
        return (not others and not first.ifs and self._once(first, node.elt)) or node


class _Comparison:
    def __init__(self, edited: ast.FunctionDef, original: ast.FunctionDef) -> None:
        self.owner = [*original.args.posonlyargs, *original.args.args][0].arg
        self.unwrap, self.operands = _Unwrap(self.owner), [n for n in ast.walk(original) if isinstance(n, ast.expr)]
        self.edited = self.unwrap.visit(edited)
        self.free = set[str]()
        """The variables that a site sets."""
        for node in ast.walk(self.edited):
            if isinstance(node, ast.Assign) and self._is_read(node):
                self.free |= {name.id for name in vars(node.targets[0])["elts"]}
        for node in ast.walk(self.edited):
            if isinstance(node, ast.Assign) and _are_names(node.targets) and self._is_free(node.value):
                self.free |= {vars(target)["id"] for target in node.targets}
        self.free -= {self.owner}

    def _is_read(self, node: ast.Assign) -> bool:
        match node:
            case ast.Assign([ast.Tuple([ast.Name(), ast.Name()] as targets)], ast.Call(function, [x], keywords)):
                called = re.fullmatch(rf"{self.owner}\.{CONNECTION_NAME.pattern}(\.of\(\w+\))?", ast.unparse(function))
                is_known = isinstance(x, ast.Name) or any(self.same(x, operand, True) for operand in self.operands)
                keeps_owner = all(vars(target)["id"] != self.owner for target in targets)
                return bool(called) and is_known and keeps_owner and all(_is_literal(k.value) for k in keywords)
        return False

    def _is_free(self, node: Any) -> bool:
        match node:
            case ast.Name(id=name) | ast.Attribute(value=ast.Name(id=name), attr="source" | "u"):
                return name in self.free
            case ast.IfExp(ast.Compare(ast.Name(), [ast.Is()], [source]), value, ast.Name()):
                return self._is_free(source) and self._is_free(value)
        return False

    def _is_added(self, node: Any) -> bool:
        """Whether a statement only concerns the routing."""
        match node:
            case ast.Assign([ast.Name(id=name)], value):
                return name != self.owner and (self._is_free(value) or getattr(value, "id", "") == name)
            case ast.Assign():
                return self._is_read(node)
            case ast.Expr(ast.Call(ast.Attribute(ast.Name() as skip, name), args, [])) if name in _CHECKS:
                return self._is_free(skip) and _are_names(args)
        return isinstance(node, ast.Expr) and self.unwrap.is_check(node.value)

    def same(self, new: Any, old: Any, exact: bool = False) -> bool:
        """`exact` is for what is called, and for the arguments of builtins such as `getattr`."""
        if isinstance(new, list) and new and isinstance(new[0], ast.stmt):
            remaining = iter(old)
            return all(self._is_added(one) or any(self.same(one, other) for other in remaining) for one in new)
        if isinstance(new, list):
            return len(new) == len(old) and all(self.same(a, b, exact) for a, b in zip(new, old, strict=True))
        if not isinstance(new, ast.AST) or not isinstance(old, ast.AST):
            return type(new) is type(old) and new == old
        if not exact and isinstance(old, ast.expr) and self._is_free(new):
            return True
        match new, old:
            case ast.Call(ast.Attribute(skip, "write"), [y], []), ast.expr() if self._is_free(skip) and not exact:
                if isinstance(y, ast.BinOp) and self._is_free(y.right) and self.same(y.left, old):
                    return True
                return isinstance(old, ast.BinOp) and (self.same(y, old.left) or self.same(y, old.right))
            case ast.Assign([target], value), ast.AugAssign(old_target, op, operand):
                return self.same(target, old_target) and self.same(value, ast.BinOp(old_target, op, operand))
            case ast.Expr(ast.Call(ast.Attribute(target, name), [value], [])), ast.AugAssign(old_target, op, operand):
                return name == f"__{IN_PLACE.get(type(op))}__" and self.same([target, value], [old_target, operand])
            case ast.Assign([ast.Name(id=name)], value), ast.Expr(call):
                return name != self.owner and self.same(value, call)
            case ast.Call(), ast.Call():
                exact = exact or (isinstance(old.func, ast.Name) and hasattr(builtins, old.func.id))
                is_method = isinstance(new.func, ast.Attribute) and not self._is_free(new.func)
                parts = [new.args, new.keywords], [old.args, old.keywords]
                return self.same(new.func, old.func, exact or not is_method) and self.same(*parts, exact)
        fields = (name for name in new._fields if name != "ctx")
        return type(new) is type(old) and all(
            self.same(getattr(new, name, None), getattr(old, name, None), exact) for name in fields
        )


def only_adds_routing(edited: ast.FunctionDef, original: ast.FunctionDef) -> bool:
    comparison = _Comparison(edited, original)
    return comparison.same(comparison.edited, original)
