"""Whether a file's text is still that of the code that Python has loaded from it."""

import ast
import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType

from mhc_compile.passes.source.syntax import File

_NAMING = {*dis.hasconst, *dis.hasname, *dis.haslocal, *dis.hasfree}
_OPERATORS = ("BINARY_", "COMPARE_", "CONTAINS_", "IS_OP", "UNARY_")


def with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner(constant)


def _meaning(code: CodeType, ignored: set[int]) -> list[tuple[object, ...]]:
    """The names, constants and operators of each line, which do not depend on how the file was compiled."""
    found: list[tuple[object, ...]] = []
    for part in with_inner(code):
        for instruction in dis.get_instructions(part):
            line, value = instruction.positions and instruction.positions.lineno, instruction.argval
            if not line or line in ignored or value is None or isinstance(value, CodeType):
                continue
            if instruction.opcode in _NAMING:
                found.append((line, value if isinstance(value, frozenset) else repr(value)))
            elif instruction.opname.startswith(_OPERATORS):
                found.append((line, instruction.opname, instruction.argrepr))
            elif "JUMP" in instruction.opname and "_IF_" in instruction.opname:
                found.append((line, instruction.opname.partition("_IF_")[2]))
    return found


@lru_cache(maxsize=64)
def _compiled(file: File) -> dict[tuple[str, int], CodeType]:
    module = compile(file.tree, file.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    return {(code.co_name, code.co_firstlineno): code for code in with_inner(module)}


@lru_cache(maxsize=1024)
def is_loaded(file: File, tree: ast.FunctionDef, code: CodeType) -> bool:
    """Assertions are left out, because test runners rewrite them as they import."""
    again = _compiled(file).get((code.co_name, code.co_firstlineno))
    asserts = [node for node in ast.walk(tree) if isinstance(node, ast.Assert)]
    ignored = {line for node in asserts for line in range(node.lineno, (node.end_lineno or 0) + 1)}
    return again is not None and _meaning(again, ignored) == _meaning(code, ignored)
