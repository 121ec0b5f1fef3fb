"""Runs a function once another library has been imported, without importing it."""

import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


class _Watcher(MetaPathFinder, Loader):
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self.name, self.action, self.is_searching = name, action, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec = find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None:
            self.loader: Any = spec.loader
            spec.loader = self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        spec: Any = module.__spec__
        module.__loader__ = spec.loader = self.loader
        self.loader.exec_module(module)
        self.action()


def after_import(name: str, action: Callable[[], None]) -> None:
    action() if name in sys.modules else sys.meta_path.insert(0, _Watcher(name, action))
