"""The line of the user's own file at which a running model is, also inside an edited method."""

import difflib
import linecache
import sys
import traceback
from collections.abc import Iterable
from types import CodeType, FrameType

from mhc_compile.runtime.errors import UnsupportedModel

originals: dict[str, CodeType] = {}
"""The method that each edited one stands for, by the name of its made-up file."""

CONVERT_AGAIN = "Convert again, and pass transform example_inputs that take this path."


def _original_line(filename: str, line: int) -> tuple[str, int]:
    code, edited = originals[filename], linecache.getlines(filename)
    own = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :][: len(edited) + 8]
    for kind, start, end, own_start, own_end in difflib.SequenceMatcher(None, edited, own, False).get_opcodes():
        if start < line <= end:
            lines = [own_start + line - 1 - start] if kind == "equal" else range(own_start, min(own_end + 1, len(own)))
            best = max(lines, key=lambda i: difflib.SequenceMatcher(None, edited[line - 1], own[i]).ratio(), default=0)
            return code.co_filename, code.co_firstlineno + best
    return code.co_filename, code.co_firstlineno


def is_users(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return frame.f_code.co_filename in originals or package not in ("torch", "mhc_compile", "contextlib")


def innermost(frames: Iterable[tuple[FrameType, int]]) -> tuple[str | None, int | None]:
    """The first of `frames` that is the user's."""
    for frame, line in frames:
        if is_users(frame):
            filename = frame.f_code.co_filename
            return _original_line(filename, line) if filename in originals else (filename, line)
    return None, None


def refusal(cause: str, way_out: str = CONVERT_AGAIN, frames: Iterable[tuple[FrameType, int]] = ()) -> UnsupportedModel:
    """An error at the user's line, by default the one that is running. `{line}` in `cause` becomes its text."""
    file, line = innermost(frames or traceback.walk_stack(sys._getframe(1)))
    text = linecache.getline(file, line).strip() if file and line else ""
    return UnsupportedModel(cause.replace("{line}", text, 1), way_out, file, line)
