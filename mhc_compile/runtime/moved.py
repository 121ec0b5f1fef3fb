"""Pickles name modules. This table says where the names in older ones are now."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "connection": "runtime.connection",
    "errors": "runtime.errors",
    "options": "runtime.options",
    "passes.source.extras": "runtime.extras",
    "passes.source.install": "runtime.classes",
    "record": "runtime.record",
    "reporting": "diagnostics.reporting",
    "saving": "integrations.transformers_saving",
    "streams": "runtime.streams",
}
RENAMED = {"ReportedSite": "Site"}
"""The old name of each class that has a new one."""


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        return ModuleSpec(name, self) if package == "mhc_compile" and old in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        new = import_module(f"mhc_compile.{MOVED[module.__name__.partition('.')[2]]}")
        vars(module).update(
            {RENAMED.get(name, name): value for name, value in vars(new).items() if not name.startswith("_")}
        )


def install() -> None:
    sys.meta_path.append(_Finder())
