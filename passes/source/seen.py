"""What the recorded runs showed of each method that meets the streams, by the method's own syntax."""

import ast
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.fx import Node

from mhc_compile.passes.capture.frames import Call, Step

Path = tuple[Any, ...]
"""Where the streams lie in a value: `()` is the value itself, `(0,)` its first item, `("h",)` a key or a field."""
Variables = dict[str, set[Path]]


class Window(NamedTuple):
    """From a site's read to its write, these variables hold the branch's input."""

    variables: tuple[str, ...]
    skip: str
    closer: ast.stmt | None


@dataclass
class Seen:
    streams: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The plain and the wide width of each stack that passes through, by the expression for its `Streams`."""
    hands_on: bool = False
    """Whether it returns the streams to its caller. The method that loops over the blocks does not."""
    entry: dict[ast.AST, Variables] = field(default_factory=lambda: defaultdict(dict))
    """The parameters of the method, and of each function inside it."""
    after: dict[ast.stmt, Variables] = field(default_factory=lambda: defaultdict(dict))
    ran: set[ast.AST] = field(default_factory=set)
    """The expressions and statements during which ops ran."""
    gives: set[ast.AST] = field(default_factory=set)
    """Those whose value was the streams."""
    takes: dict[ast.AST, set[str]] = field(default_factory=lambda: defaultdict(set))
    """Those whose ops took the streams, with the variables that held them. The trunk's edits have made these right."""
    lookalikes: dict[ast.stmt, set[str]] = field(default_factory=lambda: defaultdict(set))
    """The variables that held something else of the streams' width there."""
    descends: set[ast.AST] = field(default_factory=set)
    """The calls of code that is edited for the streams in its turn."""
    windows: dict[ast.stmt, list[Window]] = field(default_factory=lambda: defaultdict(list))
    """By the statement that the read goes before."""
    collapsed: dict[ast.stmt, set[str]] = field(default_factory=lambda: defaultdict(set))
    """The variables that are collapsed after a statement."""


def split_key(key: str) -> tuple[str, Path]:
    """`out[0]` as the variable and the path."""
    name = key.split("[")[0].split(".")[0]
    rest = key[len(name) :]
    return name, () if not rest else (rest[1:],) if rest[0] == "." else (ast.literal_eval(rest[1:-1]),)


def add_holders(variables: Variables, step: Step, values: set[Node]) -> None:
    for key, value in step.held.items():
        if isinstance(value, Node) and value in values:
            name, path = split_key(key)
            variables.setdefault(name, set()).add(path)


def steps_of(call: Call) -> list[Step]:
    return [*call.steps, *([call.last] if call.last else [])]
