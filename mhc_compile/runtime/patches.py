"""The edits of one method as data: the lines that change, and a fingerprint of the method that they were made for.

Both are taken from a normal form, so comments, docstrings, annotations and layout do not count.
"""

import ast
import difflib
import hashlib
import inspect
import textwrap
from functools import cache
from types import CodeType
from typing import Any

from mhc_compile.runtime.classes import Rewrite, functions_of
from mhc_compile.runtime.errors import PlanDoesNotFit
from mhc_compile.runtime.vetting import only_adds_routing

Patch = dict[str, Any]


def _normal_form(text: str) -> ast.FunctionDef:
    body = ast.parse(f"if True:\n{text}").body[0].body if text[0].isspace() else ast.parse(text).body  # type: ignore[attr-defined]
    if len(body) != 1 or not isinstance(body[0], ast.FunctionDef):
        raise SyntaxError("not one function")
    body[0].decorator_list = []
    for node in ast.walk(body[0]):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
            node.body = node.body[1:] or [ast.Pass()] if ast.get_docstring(node) is not None else node.body
    return body[0]


def _outline(node: Any) -> Any:
    """Unlike `ast.dump`, the same in every version of Python."""
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AST):
        return type(node).__name__, sorted((name, _outline(value)) for name, value in ast.iter_fields(node) if value)
    return [_outline(item) for item in node] if isinstance(node, list) else node


@cache
def _source(code: CodeType, filename: str) -> tuple[list[str], str] | None:
    """The lines of a function's normal form, and its fingerprint."""
    try:
        tree = _normal_form(inspect.getsource(code))
    except (OSError, SyntaxError):
        return None
    return ast.unparse(tree).split("\n"), hashlib.sha256(repr(_outline(tree)).encode()).hexdigest()[:16]


def _installed(owner: type, name: str) -> tuple[list[str], str] | None:
    found = functions_of(owner, name)
    return _source(found[0].__code__, found[0].__code__.co_filename) if found else None


def patch_of(owner: type, name: str, text: str | None = None) -> Patch:
    """What makes `text` of the method. Without a text, a patch that only holds the fingerprint."""
    before, fingerprint = _installed(owner, name) or ([], None)
    changes = _changes(tuple(before), text) if text else []
    return {"class": owner.__name__, "method": name, "fingerprint": fingerprint, "changes": changes}


@cache
def _changes(before: tuple[str, ...], text: str) -> list[Any]:
    after = ast.unparse(_normal_form(text)).split("\n")
    steps = difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    return [[start, end, "\n".join(after[first:last])] for kind, start, end, first, last in steps if kind != "equal"]


def rewrite_of(cls: type, patch: Patch) -> Rewrite | None:
    """The installed method of `cls` with the patch applied, if that changes it."""
    name = patch["method"]
    for owner in cls.__mro__:
        before, fingerprint = (owner.__name__ == patch["class"] and _installed(owner, name)) or ([], None)
        if fingerprint == patch["fingerprint"] and (before or not patch["changes"]):
            text = _patched(tuple(before), tuple(map(tuple, patch["changes"]))) if patch["changes"] else ""
            if text is None:
                raise PlanDoesNotFit(f"its edits of {patch['class']}.{name} do more than add routing")
            return Rewrite(owner, name, text) if text else None
    raise PlanDoesNotFit(f"{cls.__name__}.{name} is not the {patch['class']}.{name} that it was made for")


@cache
def _patched(before: tuple[str, ...], changes: tuple[Any, ...]) -> str | None:
    lines = list(before)
    for start, end, text in reversed(changes):
        lines[start:end] = [text]
    try:
        text = ast.unparse(_normal_form("\n".join(lines)))
    except SyntaxError:
        return None
    is_safe = only_adds_routing(_normal_form(text), _normal_form("\n".join(before)))
    return textwrap.indent(text, "    ") if is_safe else None
