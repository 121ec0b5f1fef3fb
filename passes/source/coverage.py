"""Finds every method that may meet the streams, and guards what the recorded runs did not show of it."""

import ast
import inspect
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from types import CodeType, MethodType
from typing import Any

from torch import nn

from mhc_compile.passes.source.context import Context, Home, Method
from mhc_compile.passes.source.flow import STREAMS, merged
from mhc_compile.passes.source.guards import Guard
from mhc_compile.passes.source.loaded import with_inner
from mhc_compile.passes.source.seen import Path, Seen, Variables
from mhc_compile.passes.source.syntax import Edit
from mhc_compile.runtime.classes import methods_of
from mhc_compile.runtime.errors import UnsupportedModel
from mhc_compile.runtime.record import LeftAlone


@dataclass
class Guards:
    edits: dict[Method, set[Edit]] = field(default_factory=dict)
    returns: dict[nn.Module, set[Path]] = field(default_factory=dict)
    """Where the streams lie in each block's output."""
    never_ran: dict[nn.Module, nn.Module] = field(default_factory=dict)
    """The layers that may be given the streams and were never called, each with the module that would call it."""
    left_plain: dict[nn.Module, nn.Module] = field(default_factory=dict)
    """Likewise the blocks that `layers` leaves out, which get the streams if the block before them is skipped."""
    ready: dict[nn.Module, dict[str, bool]] = field(default_factory=dict)
    """The methods of each module that meet the streams, and whether each hands them on."""
    left_alone: list[LeftAlone] = field(default_factory=list)


@cache
def _names_in(code: CodeType) -> frozenset[str]:
    return frozenset(name for part in with_inner(code) for name in part.co_names)


def _expression(path: list[str]) -> str:
    return "".join(
        f"[{part}]" if part.isdigit() else f".{part}" if part.isidentifier() else f"[{part!r}]" for part in path
    )


class _Coverage:
    def __init__(self, context: Context, model: nn.Module, blocks: dict[nn.Module, list[Home]]) -> None:
        self.context, self.blocks, self.result = context, blocks, Guards()
        self.paths: dict[nn.Module, list[str]] = {
            module: path.split(".") if path else [] for path, module in model.named_modules()
        }
        self.model, self.by_function = model, {(m.module, m.code): m for m in context.seen}
        self.summaries: dict[Method, set[Path]] = {}
        self.called: dict[nn.Module, nn.Module] = {}

    def returns_of(self, callee: Any) -> set[Path] | None:
        if isinstance(callee, nn.Module):
            if callee not in self.blocks:
                parts = list(callee) if isinstance(callee, nn.ModuleList | nn.Sequential) else []
                found = [paths for part in parts if (paths := self.returns_of(part)) is not None]
                is_whole = isinstance(callee, nn.Sequential) and any(m.module is callee for m in self.context.seen)
                return found[-1] if found and not is_whole else None
            callee, default = MethodType(type(callee).forward, callee), {STREAMS}
        else:
            default = None
        if not (isinstance(callee, MethodType) and isinstance(callee.__self__, nn.Module)):
            return None
        method = self.by_function.get((callee.__self__, getattr(inspect.unwrap(callee.__func__), "__code__", None)))  # type: ignore[arg-type]
        return (
            self.guard(method, self.context.seen[method]) if method and self.context.seen[method].hands_on else default
        )

    def guard(self, method: Method, seen: Seen) -> set[Path]:
        if method not in self.summaries:
            self.summaries[method] = {STREAMS}  # for a method that calls itself
            guard = Guard(method, seen, self.context.edits.get(method, set()), self.returns_of)
            guard.run(method.tree)
            self.summaries[method] = guard.returns
            if edits := guard.edits:
                self.result.edits[method] = edits
            if guard.calls_blocks or method in self.context.seen:
                self.result.ready.setdefault(method.module, {})[method.code.co_name] = seen.hands_on
            self.called |= dict.fromkeys(guard.layers, method.module)
            reason = "did not run during conversion, and raises if it meets the streams"
            self.result.left_alone += [LeftAlone(method.file.name, line, reason) for line in sorted(guard.unconverted)]
        return self.summaries[method]

    def other_methods(self) -> Iterator[tuple[Method, Seen]]:
        """The methods, of any module around a block, that name the child on the way to it."""
        towards: dict[nn.Module, dict[str, set[Home]]] = defaultdict(lambda: defaultdict(set))
        for block, homes in self.blocks.items():
            path = self.paths[block]
            for depth, name in enumerate(path):
                towards[self.model.get_submodule(".".join(path[:depth]))][name].update(homes)
        for module, children in towards.items():
            cls: Any = type(module)
            for owner, code in methods_of(cls):
                reached = {home for name in _names_in(code) & children.keys() for home in children[name]}
                if reached and (module, code) not in self.by_function and self._calls_something(code):
                    found = self.context.tree(code)
                    if found is None and code in self.context.stale:
                        cause = f"The source of `{code.co_qualname}` differs from the code that is loaded."
                        raise UnsupportedModel(cause, "Import it again.", code.co_filename, code.co_firstlineno)
                    if found and found[1].args.args:
                        method = Method(module, owner, code, *found)
                        yield method, Seen({self._streams(method, home): home.widths for home in reached})

    def _calls_something(self, code: CodeType) -> bool:
        found = self.context.tree(code)
        return not found or any(isinstance(node, ast.Call) for node in ast.walk(found[1]))

    def _streams(self, method: Method, home: Home) -> str:
        """The expression for a stack's `Streams`, which a module inside the stack's owner has a reference to."""
        if method.module in home.users:
            return f"{method.self_name}.{home.users[method.module]}"
        return f"{method.self_name}{_expression(self.paths[home.module][len(self.paths[method.module]) :])}.{home.name}"


def guard_unseen(context: Context, model: nn.Module, homes: list[Home], ran: set[nn.Module]) -> Guards:
    """`ran` are the modules that were called at all."""
    blocks: dict[nn.Module, list[Home]] = {}
    for home in homes:
        for block in home.blocks:
            blocks.setdefault(block, []).append(home)
    entries: dict[ast.AST, Variables] = {}  # a first block may be given the streams too, once it is moved or repeated
    for seen in context.seen.values():
        entries |= {function: merged(entries.get(function), own) or {} for function, own in seen.entry.items()}
    for seen in context.seen.values():
        seen.entry |= {function: entries[function] for function in seen.entry}
    coverage = _Coverage(context, model, blocks)
    for method, seen in [*context.seen.items(), *coverage.other_methods()]:
        coverage.guard(method, seen)
    coverage.result.returns = {block: coverage.returns_of(block) or set() for block in blocks}
    coverage.result.never_ran = {
        layer: caller for layer, caller in coverage.called.items() if layer not in ran and list(layer.parameters())
    }
    kinds = {type(block) for block in blocks}
    coverage.result.left_plain = {
        layer: caller
        for layer, caller in coverage.called.items()
        if layer in ran and layer not in blocks and type(layer) in kinds
    }
    return coverage.result
