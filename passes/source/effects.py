"""What a piece of source may do to a tensor: keep its width, view it, edit it, or run a layer on it."""

import ast
from types import MethodType
from typing import Any

from torch import Tensor, nn

from mhc_compile.passes.source.syntax import called_name

SAME_ON_STREAMS = {"to", "float", "half", "bfloat16", "double", "type_as", "contiguous", "clone", "detach", "data"}
SAME_ON_STREAMS |= {"cpu", "cuda", "requires_grad_"}
VIEWS = SAME_ON_STREAMS - {"clone"} | {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "narrow"}
VIEWS |= {"transpose", "permute", "T", "mT", "select", "chunk", "split", "unbind", "view_as", "expand", "numpy"}


def has_layers(value: Any) -> bool:
    """Whether calling it may run a learned layer, or code that cannot be judged."""
    if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
        used = [getattr(value.__self__, name, None) for name in value.__code__.co_names if name in dir(value.__self__)]
        return any(isinstance(part, MethodType) or has_layers(part) for part in used)
    return isinstance(value, nn.Module) and any(sum(size > 1 for size in p.shape) > 1 for p in value.parameters())


def root_of(node: ast.AST, through: set[str] | None = None) -> ast.AST:
    """The `x` of `x[0].view(...).data`."""
    while True:
        match node:
            case ast.Subscript(value=inner):
                node = inner
            case ast.Attribute(value=inner, attr=name) | ast.Call(func=ast.Attribute(value=inner, attr=name)) if (
                through is None or name in through
            ):
                node = inner
            case _:
                return node


def edited_by(call: ast.Call) -> ast.AST | None:
    """What an in-place call changes."""
    name = called_name(call)
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    if "out" in keywords:
        return keywords["out"]
    if name.endswith("_") and not name.endswith("__") and name != "requires_grad_":
        is_method = isinstance(call.func, ast.Attribute) and hasattr(Tensor, name)
        is_function = ast.unparse(root_of(call.func)) in ("torch", "nn", "F", "init")
        return call.func.value if is_method and not is_function else next(iter(call.args), None)  # type: ignore[attr-defined]
    return next(iter(call.args), None) if "inplace" in keywords else None
