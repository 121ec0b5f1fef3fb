"""Finds the adds that look like `x + F(x)`, by dataflow alone."""

import heapq
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from torch.fx import Node

from mhc_compile.passes.capture.facts import ADDS, CASTS, FACTORS, facts, readers

_LONGEST_SKIP_PATH = 8


@dataclass(eq=False)
class Site:
    x: Node
    path: list[Node]
    """The skip path: casts, factors and adds, from the first use of x to the last add."""
    weight: str
    """The path of the branch's first weight."""
    branch: set[Node] = field(default_factory=set)
    inputs: list[Node] = field(default_factory=list)
    """The users of x that get the read in its place, in order."""
    trunk: list[Node] = field(default_factory=list)
    """The ops on the trunk after it, which apply to each stream."""
    layer: int = 0
    block: str = ""
    """The path of the repeated module that it belongs to."""
    on_weights: bool = False
    """Whether its input derives from a learned query and no activation."""

    @property
    def out(self) -> Node:
        return self.path[-1]

    @property
    def end(self) -> Node:
        return self.trunk[-1] if self.trunk else self.out

    @property
    def terms(self) -> int:
        return sum(facts(node).name in ADDS for node in self.path)

    @property
    def width(self) -> int:
        return (facts(self.x).shape or (0,))[-1]

    def term_nodes(self) -> list[Node]:
        steps = zip([self.x, *self.path], self.path, strict=False)
        return [
            term
            for before, node in steps
            if facts(node).name in ADDS
            for term in facts(node).inputs
            if term is not before
        ]


Stack = list[Site]


def reach(
    starts: Iterable[Node], following: Callable[[Node], Iterable[Node]], allowed: Callable[[Node], bool]
) -> set[Node]:
    """The allowed nodes among `starts` and those that can be reached from them through allowed nodes."""
    seen = {node for node in starts if allowed(node)}
    stack = list(seen)
    while stack:
        for node in following(stack.pop()):
            if node not in seen and allowed(node):
                seen.add(node)
                stack.append(node)
    return seen


def sources(node: Node) -> list[Node]:
    return facts(node).inputs


def in_order(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: facts(node).index)


def is_plain(node: Node) -> bool:
    """Whether the node can lie on a trunk: a float activation that no matmul made."""
    found = facts(node)
    return found.floating and not found.matmul and not found.weight and found.name != "stashed"


def between(first: Node, lasts: Iterable[Node], allowed: Callable[[Node], bool] = lambda node: True) -> set[Node]:
    """The nodes after `first` on its paths to `lasts`."""
    start = facts(first).index
    behind = reach(lasts, sources, lambda node: facts(node).index > start and allowed(node))
    return reach(readers(first), readers, behind.__contains__)


def weight_between(x: Node, term: Node) -> str | None:
    """The weight of a learned matmul on some path from `x` to `term`."""
    start, seen = facts(x).index, set()
    stack: list[tuple[Node, str | None]] = [(term, None)]
    while stack:
        node, weight = stack.pop()
        if node is x and weight:
            return weight
        if facts(node).index > start and (node, bool(weight)) not in seen:
            seen.add((node, bool(weight)))
            # The earliest source goes on top: along a trunk that is the shortest way back.
            stack += [(source, facts(node).learned or weight) for source in reversed(in_order(sources(node)))]
    return None


def _is_fixed(node: Node) -> bool:
    found = facts(node)
    return bool(found.weight) or found.scalar or (not found.inputs and len(found.shape or ()) < 2)


def _skip_sources(node: Node) -> list[Node]:
    """The inputs through which `node` could be passing a skip along."""
    found = facts(node)
    if found.name in ADDS:
        operands = found.inputs if found.name == "add" else [arg for arg in found.inputs if arg is node.args[0]]
    elif found.name in FACTORS:
        moving = [source for source in found.inputs if not _is_fixed(source)]
        operands = moving if len(moving) == 1 and (found.name == "mul" or moving[0] is node.args[0]) else []
    else:
        operands = found.inputs[:1] if found.name in CASTS or found.name in ("view", "reshape") else []
    shapes = [(source, facts(source).shape or (0,)) for source in operands]
    regroups = found.name in ("view", "reshape")
    return [s for s, shape in shapes if shape == found.shape or (regroups and shape[-1:] == (found.shape or ())[-1:])]


def _site_ending_at(add: Node) -> Site | None:
    """Walks back along possible skip paths, latest node first, to an x that feeds the add's other term."""
    queue = [(-facts(source).index, i, source, [add]) for i, source in enumerate(_skip_sources(add))]
    heapq.heapify(queue)
    count = len(queue)
    while queue:
        *_, x, path = heapq.heappop(queue)
        if facts(x).weight or not facts(x).floating:
            continue
        skip = path[-2] if len(path) > 1 else x
        if len(readers(x)) > 1:
            for term in sources(add):
                if term is not skip and (weight := weight_between(x, term)):
                    return Site(x, path, weight)
        elif len(path) < _LONGEST_SKIP_PATH:
            for source in _skip_sources(x):
                count += 1
                heapq.heappush(queue, (-facts(source).index, count, source, [x, *path]))
    return None


def find_candidates(nodes: Iterable[Node]) -> list[Site]:
    adds = [node for node in nodes if facts(node).name in ADDS and is_plain(node) and len(facts(node).shape or ()) > 1]
    found = [site for add in adds if (site := _site_ending_at(add))]
    # In `x + attention + mlp` the first add is only a part of the site.
    inner = {node for site in found for node in site.path[:-1]}
    return [site for site in found if site.out not in inner]
