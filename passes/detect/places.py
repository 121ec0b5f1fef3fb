"""Where in the tree of modules a site lies: its call, its block and its layer."""

import re
from itertools import takewhile
from typing import Any

from torch.fx import Node

from mhc_compile.passes.capture.facts import facts, readers
from mhc_compile.passes.detect.candidates import Site, Stack, in_order


def module_of(node: Node) -> str:
    return facts(node).scope[-1][0] if facts(node).scope else ""


def _common_start(sequences: list[Any]) -> list[Any]:
    return [items[0] for items in takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False))]


def call_of(site: Site) -> tuple[tuple[str, int], ...]:
    """The module call that holds both the branch and the add."""
    scopes: list[Any] = [
        facts(node).scope for node in (site.out, *readers(site.x)) if node in site.branch or node is site.out
    ]
    return tuple(_common_start(scopes))


def _place(site: Site) -> str:
    """The path of the branch's first learned module. A tied weight's own name may be that of another layer."""
    scope = module_of(next(node for node in in_order(site.branch) if facts(node).learned))
    return scope if re.search(r"\d", scope) else site.weight.rpartition(".")[0]


def number_layers(stack: Stack) -> None:
    paths = [_place(site).split(".") for site in stack]
    shared = len(_common_start(paths))

    def block(path: list[str]) -> str:
        numbered = [i for i, part in enumerate(path) if part.isdigit()]
        if all(len(other) > shared and other[shared].isdigit() for other in paths):
            return ".".join(path[: shared + 1])
        before, later = [i for i in numbered if i < shared], [i for i in numbered if i >= shared]
        return ".".join(path[: (before[-1] if before else later[0] if later else shared) + 1])

    blocks = [block(path) for path in paths]
    numbers = {name: i for i, name in enumerate(dict.fromkeys(blocks))}
    for site, name in zip(stack, blocks, strict=True):
        site.block, site.layer = name, numbers[name]


def is_inside(node: Node, block: str) -> bool:
    return any(path == block for path, _ in facts(node).scope)
