"""Works out how to build the model that a file defines."""

import ast
import dataclasses
import inspect
from typing import Any

from torch import nn


def _is_module_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)


def _required(function: Any) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _mentions(node: ast.AST) -> set[str]:
    return {item.id for item in ast.walk(node) if isinstance(item, ast.Name)}


def instances(namespace: dict[str, Any]) -> list[str]:
    """The variables that hold a model and not a part of one."""
    modules = {v: name for name, v in reversed(namespace.items()) if isinstance(v, nn.Module) and list(v.parameters())}
    parts = {part for module in modules for part in module.modules() if part is not module}
    return sorted(name for module, name in modules.items() if module not in parts)


def factories(tree: ast.Module, namespace: dict[str, Any], parts: set[str], evident: bool = True) -> list[str]:
    """Functions without required arguments that construct a module and return it. Nothing that trains is called.

    Unless `evident`, a function counts if it returns what another one gives, which may be a model.
    """
    found = []
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and node.name not in parts and callable(namespace.get(node.name)):
            inside = list(ast.walk(node))
            classes = {name for name in _mentions(node) if _is_module_class(namespace.get(name))}
            attributes = {item.attr for item in inside if isinstance(item, ast.Attribute)}
            builds = classes or attributes & {
                "Sequential",
                "from_pretrained",
                "from_config",
                "Transformer",
                "TransformerEncoder",
            }
            returns = [item.value for item in inside if isinstance(item, ast.Return)]
            returns_one = returns and all(isinstance(value, ast.Call | ast.Name) for value in returns)
            if (
                (builds or not evident)
                and returns_one
                and not attributes & {"backward", "step", "fit"}
                and not _required(namespace[node.name])
            ):
                found.append(f"{node.name}()")
    return found


def _config_for(parameter: inspect.Parameter, cls: type, namespace: dict[str, Any]) -> str | None:
    """The class whose defaults can fill a constructor's one argument."""
    configs = [
        name
        for name, value in namespace.items()
        if isinstance(value, type)
        and (dataclasses.is_dataclass(value) or name.endswith(("Config", "Args")))
        and not _required(value)
    ]
    annotation = getattr(parameter.annotation, "__name__", parameter.annotation)
    if parameter.annotation is not parameter.empty:
        return annotation if annotation in configs else None
    named = [name for name in configs if name in (f"{cls.__name__}Config", f"{cls.__name__}Args")]
    return (named or configs)[0] if len(named or configs) == 1 else None


def construction(name: str, namespace: dict[str, Any]) -> str:
    """An expression that builds the class, with `...` for each argument that has no default."""
    required = _required(namespace[name])
    if len(required) == 1 and (config := _config_for(required[0], namespace[name], namespace)):
        return (
            f"{name}({required[0].name}={config}())"
            if required[0].kind is required[0].KEYWORD_ONLY
            else f"{name}({config}())"
        )
    return f"{name}({', '.join(f'{parameter.name}=...' for parameter in required)})"


def candidates(tree: ast.Module, namespace: dict[str, Any]) -> list[list[str]]:
    """Expressions for the instances, the factories and the root classes, in that order of preference."""
    classes = [n for n in tree.body if isinstance(n, ast.ClassDef) and _is_module_class(namespace.get(n.name))]
    parts = {name for node in classes for name in _mentions(node) if name != node.name}
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name in parts]
    parts |= {name for node in functions for name in _mentions(node)}
    roots = [construction(node.name, namespace) for node in classes if node.name not in parts]
    return [
        instances(namespace),
        factories(tree, namespace, parts),
        roots,
        [] if classes else factories(tree, namespace, parts, False),
    ]
