"""Two things that the search for sites passes over: a trunk that starts as a weight, and blends that look residual."""

from collections.abc import Iterable, Iterator

from torch.fx import Node

from mhc_compile.passes.capture.facts import ADDS, MATMULS, NORMS, POINTWISE, classify, facts, readers
from mhc_compile.passes.detect.candidates import between, in_order, is_plain, reach, sources, weight_between

_BLENDS = ADDS | {"lerp", "where", "maximum", "minimum"}
_ON_A_SKIP = (POINTWISE | NORMS) - ADDS


def _goes_through_a_layer(start: Node, term: Node) -> bool:
    inside = between(start, [term])
    return any(
        facts(node).name in MATMULS
        and any(facts(s).weight and s not in inside and s is not start for s in sources(node))
        for node in inside
    )


def free_learned_trunks(nodes: list[Node]) -> set[Node]:
    """Makes an activation of each learned query that is the `x` of some `x + F(x)`. Returns what had been weights."""
    freed: set[Node] = set()
    for node in nodes:
        found = facts(node)
        if found.name in ADDS and len(found.shape or ()) > 2:
            for x in sources(node):
                is_query = facts(x).weight and facts(x).shape == found.shape
                if is_query and any(_goes_through_a_layer(x, term) for term in sources(node) if term is not x):
                    later = reach(readers(x), readers, lambda user: True)
                    freed |= {x, *(user for user in later if facts(user).weight)}
                    facts(x).weight = None
                    for user in in_order(later):
                        classify(user)
    return freed


def blends(nodes: Iterable[Node], known: set[Node]) -> Iterator[Node]:
    """The ops, besides the `known` ones, that join a value with what a learned layer made of it."""
    for node in nodes:
        found = facts(node)
        if found.name in _BLENDS and node not in known and is_plain(node) and len(found.shape or ()) > 1:
            operands = sources(node)
            for skip in operands:
                near = reach([skip], lambda x: sources(x) if facts(x).name in _ON_A_SKIP else [], is_plain)
                origins = [x for x in near if (facts(x).shape or ())[-1:] == (found.shape or ())[-1:]]
                if any(weight_between(x, term) for x in origins for term in operands if term is not skip):
                    yield node
                    break
