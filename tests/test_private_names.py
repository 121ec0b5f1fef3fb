"""Private names of other libraries stay in one file each, and a release that drops one is named here."""

import ast
import inspect
import pkgutil
from pathlib import Path

import pytest
import torch
import transformers

from mhc_compile.kernels import private_torch
from mhc_compile.runtime import private_transformers
from mhc_compile.scheduler import private_pipelining

ROOT = Path(__file__).parent.parent
SOURCES = [
    path for top in ("mhc_compile", "kernels", "passes", "scheduler", "cli") for path in (ROOT / top).rglob("*.py")
]
PYTHONS_OWN = {"_asdict", "_fields", "_getframe", "_make", "_replace"}


@pytest.mark.parametrize("name", private_torch.NAMES + private_pipelining.NAMES + private_transformers.NAMES)
def test_the_name_is_still_there(name):
    owner, _, member = name.rpartition(".")
    assert hasattr(pkgutil.resolve_name(owner), member)


def test_the_private_fields_and_arguments_are_still_there():
    layer = torch.nn.Linear(1, 1)
    tables = private_torch.own_parameters(layer), private_torch.own_buffers(layer), private_torch.own_children(layer)
    assert [list(table) for table in tables] == [["weight", "bias"], [], []]
    assert private_torch.packet_name(torch.ops.mhc.read) == "mhc::read"
    assert "_raise_exceptions_for_missing_entries" in inspect.signature(transformers.utils.hub.cached_files).parameters


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def test_no_other_file_uses_a_private_name():
    found = []
    for path in SOURCES:
        nodes = [] if path.name.startswith("private_") else list(ast.walk(ast.parse(path.read_text())))
        own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)} | PYTHONS_OWN
        for node in nodes:
            if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in own:
                is_ours = ast.unparse(node.value) == "self" and node.attr not in vars(torch.nn.Module())
                found += [] if is_ours else [f"{path.name}: {ast.unparse(node)}"]
            elif isinstance(node, ast.ImportFrom) and any(map(is_private, node.module.split("."))):
                found.append(f"{path.name}: {node.module}")
    assert not found
