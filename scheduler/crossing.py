"""What crosses the cuts between layers, besides the streams.

A tensor that only the loss needs, such as a router's logits, is *carried*: it travels with the streams, and a later
stage hands it out where the skipped block would have. Any other tensor rules the cut out.
"""

from bisect import bisect_right
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn
from torch.fx import Node

from mhc_compile.kernels.private_torch import tree_flatten
from mhc_compile.passes.capture.facts import facts
from mhc_compile.passes.capture.recorder import Capture, Visit
from mhc_compile.passes.detect.candidates import reach, sources


class Outlet(NamedTuple):
    """Where a tensor leaves a block: as leaf `key` of a module's output, or as its attribute `key`."""

    path: str
    key: int | str
    structure: Any = None


class Carried(NamedTuple):
    node: Node
    outlets: list[Outlet]


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    return reach(nodes, sources, lambda node: True)


def outlets(node: Node, visits: list[Visit], paths: dict[nn.Module, str]) -> list[Outlet]:
    found = []
    for visit in sorted(visits, key=lambda visit: (visit.end, -visit.time)):
        leaves, structure = tree_flatten(visit.output)
        found += [Outlet(paths[visit.module], i, structure) for i, leaf in enumerate(leaves) if leaf is node]
        found += [Outlet(paths[visit.module], name) for name, value in visit.attributes.items() if value is node]
    return found


def stashed_losses(visits: list[Visit]) -> list[Node]:
    """Scalars that blocks leave in attributes, for a loss function to add up."""
    values = dict.fromkeys(value for visit in visits for value in visit.attributes.values())
    return [node for node in values if facts(node).floating and facts(node).shape == () and node.op != "placeholder"]


class Crossings:
    """Sets each layer's `obstacle` and `carried`, and says which ops a later layer makes again for itself."""

    def __init__(self, layers: list[Any], run: Capture, paths: dict[nn.Module, str]) -> None:
        self.layers, self.paths, self.starts = layers, paths, [layer.start for layer in layers]
        self.visits: list[list[Visit]] = [[] for _ in layers]
        for visit in run.visits:
            if visit.time >= self.starts[0] and visit.end <= layers[number := self._number(visit.time)].end:
                self.visits[number].append(visit)
        self.remade: list[set[Node]] = [set() for _ in layers]

    def _number(self, time: float) -> int:
        return max(0, bisect_right(self.starts, time) - 1)

    def position(self, node: Node) -> int:
        return self._number(facts(node).index)

    def carry(self, source: Node) -> bool:
        layer = self.layers[self.position(source)]
        if source not in (each.node for each in layer.carried):
            found = outlets(source, self.visits[self.position(source)], self.paths)
            if not found or source is layer.output or layer.returns is None:
                return False
            layer.carried.append(Carried(source, found))
        return True

    def _is_in_block(self, node: Node) -> bool:
        layer = self.layers[self.position(node)]
        return layer.output is None or facts(node).index < layer.end

    def follow(self, node: Node, may_carry: bool) -> None:
        number, waiting = self.position(node), list(sources(node))
        while waiting:
            source = waiting.pop()
            if source.op == "placeholder" or self.position(source) >= number or source in self.remade[number]:
                continue
            if facts(source).index < self.starts[0]:  # such as masks and rotary tables
                self.remade[number] |= ancestors([source])
            elif source is self.layers[number].trunk and self._is_in_block(node):
                continue
            elif may_carry and not self._is_in_block(source):  # such as a running sum in the loop over the blocks
                self.remade[number].add(source)
                waiting += sources(source)
            elif not (may_carry and self.carry(source)):
                file, line = facts(source).where or ("", 0)
                for later in self.layers[self.position(source) + 1 : number + 1]:
                    later.obstacle = f"a later layer also uses a tensor made at {file}:{line}"
