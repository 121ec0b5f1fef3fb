"""The Python calls around each recorded op, and what their local variables held."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from types import CodeType, FrameType
from typing import Any

from torch import Tensor, nn
from torch.fx import Node

_PLUMBING = ("_call_impl", "_wrapped_call_impl", "__call__", "__torch_function__", "handle_torch_function", "inner")
_LONGEST_CONTAINER = 12


@dataclass(eq=False)
class Call:
    """One run of a Python function."""

    code: CodeType
    caller: "Step | None"
    module: nn.Module | None
    """Its `self`, if that is a module of the model."""
    scope: tuple[tuple[str, int], ...]
    steps: list["Step"] = field(default_factory=list)
    last: "Step | None" = None
    """Where it returned."""

    def ancestry(self) -> Iterator["Call"]:
        call: Call | None = self
        while call:
            yield call
            call = call.caller.call if call.caller else None


@dataclass(eq=False)
class Step:
    """One instruction of a call, during which ops ran."""

    call: Call
    offset: int
    time: int
    """The number of nodes recorded before it."""
    held: dict[str, Any]
    """Nodes, modules and integers by the expression that gave them: `x`, `out[0]`, `out.hidden`."""
    made: list[Node] = field(default_factory=list)
    """The nodes recorded during it, in callees too."""

    @property
    def position(self) -> tuple[Any, ...]:
        """First line, last line, first column, last column."""
        return _positions(self.call.code)[self.offset // 2]

    def ancestry(self) -> Iterator["Step"]:
        step: Step | None = self
        while step:
            yield step
            step = step.call.caller

    def within(self, call: Call) -> "Step | None":
        """The step of `call` during which this one ran."""
        return next((step for step in self.ancestry() if step.call is call), None)


@cache
def _positions(code: CodeType) -> list[tuple[Any, ...]]:
    return list(code.co_positions())


class CallStack:
    """Follows the interpreter's stack from one op to the next."""

    def __init__(self, base: FrameType, paths: dict[nn.Module, str], node_of: Callable[[Tensor], Node | None]) -> None:
        self.base, self.paths, self.node_of = base, paths, node_of
        self.open: list[tuple[FrameType, Call]] = []
        self.count = 0

    def step(self, frame: FrameType | None, time: int) -> Step | None:
        """The innermost step of an op that is called from `frame`."""
        frames = []
        while frame and frame is not self.base:
            frames.append(frame)
            frame = frame.f_back
        frames.reverse()
        same = 0
        while same < min(len(frames), len(self.open)) and frames[same] is self.open[same][0]:
            same += 1
        self.close(same, time)
        step = None
        for depth, frame in enumerate(frames):
            if depth >= same:
                self.open.append((frame, self._enter(frame, step)))
            if frame.f_code.co_name in _PLUMBING and frame.f_globals.get("__name__", "").startswith("torch."):
                continue
            call = self.open[depth][1]
            # The innermost frame that was already open has started something new.
            if not call.steps or call.steps[-1].offset != frame.f_lasti or depth == same - 1:
                call.steps.append(Step(call, frame.f_lasti, time, self._held(frame)))
            step = call.steps[-1]
        return step

    def close(self, keep: int, time: int) -> None:
        for frame, call in self.open[keep:]:
            if call.steps:
                call.last = Step(call, frame.f_lasti, time, self._held(frame))
        del self.open[keep:]

    def _enter(self, frame: FrameType, caller: Step | None) -> Call:
        code, scope = frame.f_code, caller.call.scope if caller else ()
        first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        module = first if isinstance(first, nn.Module) and first in self.paths else None
        if module is not None and not (scope and scope[-1][0] == self.paths[module]):
            self.count += 1
            scope = (*scope, (self.paths[module], self.count))
        return Call(code, caller, module, scope)

    def _held(self, frame: FrameType) -> dict[str, Any]:
        held: dict[str, Any] = {}
        for name, value in frame.f_locals.items():
            if isinstance(value, Tensor):
                held[name] = self.node_of(value)
            elif isinstance(value, nn.Module) or type(value) is int:
                held[name] = value
            elif isinstance(value, tuple | list | dict) and len(value) <= _LONGEST_CONTAINER:
                for suffix, item in _items(value):
                    held[name + suffix] = self.node_of(item)
        return held


def _items(container: tuple[Any, ...] | list[Any] | dict[Any, Any]) -> Iterator[tuple[str, Tensor]]:
    """Each tensor in the container, under every usual spelling."""
    keys = list(container) if isinstance(container, dict) else getattr(container, "_fields", ())
    values = list(container.values()) if isinstance(container, dict) else container
    for i, value in enumerate(values):
        if isinstance(value, Tensor):
            yield f"[{i}]", value
            yield f"[{i - len(values)}]", value
            if keys:
                yield f"[{keys[i]!r}]", value
                yield f".{keys[i]}", value
