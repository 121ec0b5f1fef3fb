"""Keeps the routing out of the hands of a model's own initialisers."""

import re
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial, wraps
from inspect import getattr_static, isfunction
from typing import Any

from torch import nn

from mhc_compile.runtime.classes import extend_class
from mhc_compile.runtime.routing import Routing

_INITIALISER = re.compile(r"(?i)(^|_)(re)?init(iali[sz]e)?(_|$)|(reset|set_?up)_?(param|weight)|^_reset$")


@cache
def initialisers(cls: type) -> list[str]:
    """The methods that, by their names, give weights their first values."""
    names = [name for name in dir(cls) if _INITIALISER.search(name) and not name.startswith("__")]
    return [name for name in names if isfunction(getattr_static(cls, name))]


_keeping: ContextVar[tuple[set[nn.Module], int]] = ContextVar("keeping")
"""The modules whose routing an initialiser further out will restore, and `Routing.loads` when it began."""


def _sparing(module: nn.Module, initialise: Callable[[], Any]) -> Any:
    covered, loads = _keeping.get((set(), 0))
    if module in covered and loads == Routing.loads:
        return initialise()
    covered = set(module.modules())
    restorers = [part.keep() for part in covered if isinstance(part, Routing)]
    token = _keeping.set((covered, Routing.loads))
    try:
        return initialise()
    finally:
        _keeping.reset(token)
        for restore in restorers:
            restore()


def spare_routing(cls: Any) -> dict[str, Any]:
    """Members for the generated class of a module that holds routing. Pickles name this function."""

    def sparing(inner: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(inner)
        def initialise(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            subject = args[0] if args and isinstance(args[0], nn.Module) else self
            return _sparing(subject, partial(inner, self, *args, **kwargs))

        return initialise

    return {name: sparing(getattr(cls, name)) for name in initialisers(cls)}


def enclosing(path: str) -> list[str]:
    """The paths of the modules around the one at `path`."""
    parts = path.split(".") if path else []
    return [".".join(parts[:depth]) for depth in range(len(parts))]


def protect(model: nn.Module) -> None:
    """From now on, no initialiser of `model` or of a module in it changes the routing."""
    paths = [path for path, module in model.named_modules() if isinstance(module, Routing)]
    for path in {outer for inner in paths for outer in enclosing(inner)}:
        holder = model.get_submodule(path)
        cls: Any = type(holder)
        if initialisers(cls):
            extend_class(holder, spare_routing)


def start_routing(model: nn.Module) -> None:
    """Undoes what an init loop has done to new routing. Call it at the end of `__init__` of a module around a stack."""
    for module in model.modules():
        if isinstance(module, Routing) and not module.loaded:
            module.reset_parameters()
    protect(model)
