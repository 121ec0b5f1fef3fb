"""Gives one module a generated subclass whose methods are the edited ones. Other instances do not change."""

import __future__

import ast
import hashlib
import linecache
from collections.abc import Iterator
from functools import cache
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn

from mhc_compile.runtime.places import originals


class Rewrite(NamedTuple):
    """The new text of a method that `owner` defines."""

    owner: type
    name: str
    text: str


_recipes: dict[type, tuple[type, tuple[Rewrite, ...], tuple[Any, ...]]] = {}


def _layers(function: Any, seen: frozenset[Any] = frozenset()) -> Iterator[list[FunctionType]]:
    """Each way from a decorated function, through closures, down to a function that it wraps."""
    if isinstance(function, FunctionType) and function not in seen:
        yield [function]
        for cell in function.__closure__ or ():
            if cell != CellType():
                yield from ([function, *rest] for rest in _layers(cell.cell_contents, seen | {function}))


def _attribute(owner: type, name: str) -> str:
    return f"_{owner.__name__.lstrip('_')}{name}" if name.startswith("__") and not name.endswith("__") else name


def defining_class(cls: type, code: CodeType) -> type | None:
    """The class among `cls` and its bases that has `code` as a method, perhaps under decorators."""
    for owner in cls.__mro__:
        if any(way[-1].__code__ is code for way in _layers(vars(owner).get(_attribute(owner, code.co_name)))):
            return owner
    return None


def functions_of(owner: type, name: str) -> list[FunctionType]:
    """The functions of that name under the method's decorators."""
    return [way[-1] for way in _layers(vars(owner).get(_attribute(owner, name))) if way[-1].__code__.co_name == name]


@cache
def methods_of(cls: type) -> list[tuple[type, CodeType]]:
    """The methods that the class and its bases define outside torch, with the class that defines each."""
    owners = [owner for owner in cls.__mro__ if owner.__module__.partition(".")[0] not in ("torch", "builtins")]
    plain = [(owner, name.replace(f"_{owner.__name__}__", "__")) for owner in owners for name in vars(owner)]
    return [(owner, f.__code__) for owner, name in plain if name != "__init__" for f in functions_of(owner, name)[:1]]


def _with_code(function: FunctionType, code: CodeType, cells: dict[str, CellType]) -> FunctionType:
    closure = tuple(cells[name] for name in code.co_freevars)
    new = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    for name in ("__kwdefaults__", "__annotations__", "__doc__", "__qualname__", "__module__"):
        setattr(new, name, getattr(function, name))
    vars(new).update(vars(function))
    return new


def _cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _compile(rewrite: Rewrite, old: CodeType) -> CodeType:
    """Compiles the text inside a class and a function, so that private names and free variables work as before."""
    text = f"{'if True:' if rewrite.text[0].isspace() else ''}  # {old.co_filename!r}, with mHC\n{rewrite.text}\n"
    filename = f"mhc/{rewrite.owner.__name__}.{rewrite.name}.{hashlib.sha256(text.encode()).hexdigest()[:8]}.py"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    originals[filename] = old
    free = ", ".join(name for name in old.co_freevars if name != "__class__")
    shell: Any = ast.parse(f"def outer({free}):\n class Owner: pass")
    shell.body[0].body[0].name, shell.body[0].body[0].body = f"_{rewrite.owner.__name__}", ast.parse(text).body
    code = compile(shell, filename, "exec", old.co_flags & __future__.annotations.compiler_flag, dont_inherit=True)
    for name in ("outer", f"_{rewrite.owner.__name__}", rewrite.name):
        code = next(item for item in code.co_consts if isinstance(item, CodeType) and item.co_name == name)
    return code


def _rebuild(rewrite: Rewrite) -> FunctionType:
    """The edited method under copies of its decorators' wrappers."""
    ways = _layers(vars(rewrite.owner)[_attribute(rewrite.owner, rewrite.name)])
    *wrappers, old = next(way for way in ways if way[-1].__code__.co_name == rewrite.name)
    new = _with_code(old, _compile(rewrite, old.__code__), _cells(old))
    for wrapper in reversed(wrappers):
        cells = _cells(wrapper)
        cells |= {
            name: CellType(new) for name, cell in cells.items() if cell != CellType() and cell.cell_contents is old
        }
        inner, old, new = new, wrapper, _with_code(wrapper, wrapper.__code__, cells)
        if hasattr(wrapper, "__wrapped__"):
            vars(new)["__wrapped__"] = inner
    return new


def _subclass(bases: tuple[type, ...], members: dict[str, Any]) -> type:
    # transformers keys registries by a class's module and name, so those stay.
    like = bases[0]
    return type(like.__name__, bases, {"__module__": like.__module__, "__qualname__": like.__qualname__, **members})


@cache
def generated_class(cls: type, rewrites: tuple[Rewrite, ...], extras: tuple[Any, ...]) -> type:
    """`extras` are functions that take the class so far and return more members for it."""
    members: dict[type, dict[str, Any]] = {owner: {} for owner in cls.__mro__}
    for rewrite in rewrites:
        members[rewrite.owner][_attribute(rewrite.owner, rewrite.name)] = _rebuild(rewrite)
    own = members.pop(cls)
    # An edited base goes after `cls`, where `super()` will find it.
    result = _subclass((cls, *(_subclass((owner,), found) for owner, found in members.items() if found)), own)
    for extra in extras:
        for name, member in extra(result).items():
            setattr(result, name, member)

    def reduce(self: nn.Module, protocol: int) -> Any:
        if type(self) is not result:
            return object.__reduce_ex__(self, protocol)
        return restore, (cls, rewrites, extras), self.__getstate__()

    _recipes[result] = cls, rewrites, extras
    result.__reduce_ex__ = reduce  # type: ignore[method-assign, assignment]
    return result


def restore(cls: type, rewrites: tuple[Rewrite, ...], extras: tuple[Any, ...]) -> Any:
    """Pickles name this function: it must keep its path and its arguments."""
    return object.__new__(generated_class(cls, rewrites, extras))


def swap_class(module: Any, cls: type) -> None:
    old, module.__class__ = type(module), cls
    for name, value in vars(module).items():  # such as the forward that an offloading hook has put aside
        if (
            isinstance(value, MethodType)
            and value.__self__ is module
            and value.__func__ is getattr(old, value.__name__, None)
        ):
            vars(module)[name] = getattr(cls, value.__name__).__get__(module)


def recipe(cls: type) -> tuple[type, tuple[Rewrite, ...], tuple[Any, ...]]:
    """The arguments of `generated_class` that give `cls`. FSDP2 puts a class of its own in front of it."""
    is_sharded = cls.__name__.startswith("FSDP") and len(cls.__bases__) == 2
    return _recipes.get(cls) or (recipe(cls.__bases__[1]) if is_sharded else (cls, (), ()))


def own_class(module: nn.Module) -> type:
    """The user's class, behind the generated one."""
    return _recipes.get(type(module), (type(module),))[0]


def with_extra(cls: type, extra: Any) -> type:
    own, rewrites, extras = _recipes.get(cls, (cls, (), ()))
    return generated_class(own, rewrites, tuple(dict.fromkeys([*extras, extra])))


def extend_class(module: Any, extra: Any) -> None:
    swap_class(module, with_extra(type(module), extra))
