"""Chooses the residual sites among the candidates and links them into stacks: the plan for both rewrites."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby, pairwise, takewhile
from typing import Any

import networkx as nx
from torch import fx
from torch.fx import Node

from mhc_compile.errors import AlreadyConverted, UnsupportedModel
from mhc_compile.passes.candidates import Site, between, find_candidates, in_order, is_plain, reach, sources
from mhc_compile.passes.facts import ATTENTION, CONVOLUTIONS, NORMS, PERMUTES, facts, readers
from mhc_compile.record import LeftAlone

Stack = list[Site]


@dataclass
class Plan:
    stacks: list[Stack]
    left_alone: list[LeftAlone]
    unchosen: list[Site]
    """The sites of the layers that `layers` leaves out."""

    @property
    def sites(self) -> list[Site]:
        return [site for stack in self.stacks for site in stack]


class _Detector:
    def __init__(self, graph: fx.Graph) -> None:
        self.nodes = list(graph.nodes)
        self.left_alone: dict[LeftAlone, None] = {}

    def leave(self, sites: Iterable[Site], reason: str) -> None:
        for site in sites:
            file, line = facts(site.out).where or (None, None)
            self.left_alone[LeftAlone(file, line, reason)] = None

    def stacks(self) -> list[Stack]:
        candidates = find_candidates(self.nodes)
        outs = {site.out for site in candidates}
        injections = {site for site in candidates if _rejoins_trunk(site, outs)}
        self.leave(injections, "adds an earlier state to the trunk, so it is applied to each stream")
        chains = self.disjoint_chains([site for site in candidates if site not in injections])
        stacks = []
        for chain in sorted(chains, key=lambda chain: facts(chain[0].out).index):
            if not any(map(_has_channels_last, chain)):
                self.leave(chain, "its channels are not the last dimension")
            else:
                stacks += self.without_lone_sites(chain)
        return stacks

    def disjoint_chains(self, candidates: list[Site]) -> list[Stack]:
        """Takes the longest chain, drops what overlaps it, and repeats."""
        by_out = {site.out: site for site in candidates}
        links: Any = nx.DiGraph()
        links.add_nodes_from(candidates)
        links.add_edges_from((before, site) for site in candidates if (before := _predecessor(site, by_out)))
        for site in candidates:  # of two sites on one x, one inside the other, the outer one carries the trunk on
            rivals = [by_out[node] for node in readers(site.x) if node in by_out and node is not site.out]
            if not links[site] and any(between(site.out, rival.term_nodes()) for rival in rivals):
                links.remove_node(site)
                self.leave([site], "lies inside the branch of another site")
        queue = [nx.dag_longest_path(links.subgraph(part).copy()) for part in nx.weakly_connected_components(links)]
        chains, taken, inside = [], set[Node](), set[Node]()
        while queue:
            queue.sort(key=lambda chain: (len(chain), facts(chain[-1].out).index - facts(chain[0].x).index))
            chain = queue.pop()
            if chain[-1].out not in inside:
                for site in chain:
                    site.branch = between(site.x, site.term_nodes()) - set(site.path)
            if any(site.out in inside for site in chain):
                self.leave(chain, "lies inside the branch of another site")
            elif any(site.branch & taken for site in chain):
                self.leave(chain, "spans other sites")
            else:
                chains.append(chain)
                taken.update(site.out for site in chain)
                inside.update(*(site.branch for site in chain))
                forks = {after for site in chain for after in links[site]} - set(chain)
                queue += [nx.dag_longest_path(links.subgraph({f} | nx.descendants(links, f)).copy()) for f in forks]
        return chains

    def without_lone_sites(self, chain: Stack) -> list[Stack]:
        places = Counter((facts(site.out).where, _template(_scope(site.out))) for site in chain)
        calls = Counter(_call_of(site) for site in chain)

        def is_lone(site: Site) -> bool:
            call, where = _call_of(site), facts(site.out).where
            if (where and places[where, _template(_scope(site.out))] > 1) or (call and re.search(r"\d", call[-1][0])):
                return False
            if all(facts(node).name in CONVOLUTIONS for node in site.branch if facts(node).learned):
                return True
            attends = (facts(n).name in ATTENTION and facts(n).scope[: len(call)] == call for n in self.nodes)
            return calls[call] == 1 and not any(attends)

        while chain and is_lone(chain[0]):
            self.leave([chain.pop(0)], "a lone residual outside any repeated block")
        while chain and is_lone(chain[-1]):
            self.leave([chain.pop()], "a lone residual outside any repeated block")
        return _split_after_submodels(chain) if chain else []


def _rejoins_trunk(site: Site, outs: set[Node]) -> bool:
    """Whether the supposed branch is the trunk itself, as when the embedding is added again at depth."""
    start, stack = facts(site.x).index, [(term, False) for term in site.term_nodes()]
    seen = set(stack)
    while stack:
        node, passed_site = stack.pop()
        if node is site.x and passed_site:
            return True
        if facts(node).index > start and is_plain(node):
            following = {(source, passed_site or node in outs) for source in sources(node)} - seen
            seen |= following
            stack += following
    return False


def _predecessor(site: Site, by_out: dict[Node, Site]) -> Site | None:
    behind = reach([site.x], lambda node: () if node in by_out else sources(node), is_plain)
    earlier = in_order(behind & by_out.keys())
    return by_out[earlier[-1]] if earlier and by_out[earlier[-1]].width == site.width else None


def _has_channels_last(site: Site) -> bool:
    """Whether a linear layer of the branch works on the trunk's last dimension."""

    def keeps_axis(node: Node) -> bool:
        found = facts(node)
        moved = found.name in PERMUTES and not found.dense_rows
        return node in site.branch and not moved and found.name not in CONVOLUTIONS

    return any(facts(node).learned for node in reach(readers(site.x), readers, keeps_axis))


def _scope(node: Node) -> str:
    return facts(node).scope[-1][0] if facts(node).scope else ""


def _template(path: str) -> str:
    return re.sub(r"\d+", "*", path)


def _common_start(sequences: list[Any]) -> list[Any]:
    return [items[0] for items in takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False))]


def _call_of(site: Site) -> tuple[tuple[str, int], ...]:
    """The module call that holds both the branch and the add."""
    scopes: list[Any] = [
        facts(node).scope for node in (site.out, *readers(site.x)) if node in site.branch or node is site.out
    ]
    return tuple(_common_start(scopes))


def _place(site: Site) -> str:
    """The path of the branch's first learned module. A tied weight's own name may be that of another layer."""
    scope = _scope(next(node for node in in_order(site.branch) if facts(node).learned))
    return scope if re.search(r"\d", scope) else site.weight.rpartition(".")[0]


def _number_layers(stack: Stack) -> None:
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


def _is_inside(node: Node, block: str) -> bool:
    return any(path == block for path, _ in facts(node).scope)


def _signature(node: Node) -> tuple[Any, ...]:
    return facts(node).name, facts(node).where, _template(_scope(node))


def _tail(site: Site, belongs: Any) -> list[Node]:
    """The ops after a stack's last site that are still on the trunk, such as a post-norm."""
    nearby = reach(readers(site.out), readers, lambda node: is_plain(node) and belongs(node))
    leaving = [n for n in in_order(nearby) if (facts(n).shape or ())[-1:] == (site.width,) and set(readers(n)) - nearby]
    return in_order(between(site.out, leaving[-1:], nearby.__contains__))


def _complete(stack: Stack) -> None:
    _number_layers(stack)
    for site, following in pairwise(stack):
        site.trunk = in_order(between(site.out, [following.x], is_plain))
    last, known = stack[-1], {_signature(node) for site in stack for node in site.trunk}
    alone = len({facts(site.out).scope for site in stack}) < len(stack) and stack[0].block == last.block
    last.trunk = _tail(
        last, lambda n: _signature(n) in known or ((alone or len(stack) == 1) and _is_inside(n, last.block))
    )
    for site in stack:
        ordered = in_order(site.branch)
        site.weight = next(facts(node).learned for node in ordered if facts(node).learned) or site.weight
        first, depth = facts(ordered[0]), len(_call_of(site)) + 1

        def gets_read(user: Node, site: Site = site, first: Any = first, depth: int = depth) -> bool:
            found = facts(user)
            in_first_callee = len(first.scope) >= depth and found.scope[:depth] == first.scope[:depth]
            return user not in site.path and (in_first_callee or first.index <= found.index < facts(site.out).index)

        site.inputs = in_order(user for user in site.x.users if user in site.branch or gets_read(user))


def _select(stack: Stack, layers: Iterable[int] | slice, detector: _Detector) -> list[Stack]:
    count = max(site.layer for site in stack) + 1
    chosen = set(range(count)[layers]) if isinstance(layers, slice) else {i + count * (i < 0) for i in layers}
    detector.leave((site for site in stack if site.layer not in chosen), "not among the chosen layers")
    runs = [list(run) for wanted, run in groupby(stack, lambda site: site.layer in chosen) if wanted]
    for *_, last in runs:
        if last is not stack[-1] and _is_inside(last.out, last.block):
            last.trunk = _tail(last, lambda node, last=last: node in last.trunk and _is_inside(node, last.block))
    return runs


def _writes_streams(node: Node) -> bool:
    """Whether the node adds `outer(write, y)` to streams that were just made by copying one tensor."""
    shape, operands = facts(node).shape or (), sources(node)
    if facts(node).name != "add" or len(shape) < 3 or len(operands) != 2 or not 1 < shape[-2] <= 16:
        return False

    def takes(node: Node) -> set[tuple[int, ...]]:
        return {(facts(source).shape or ())[-2:] for source in sources(node)}

    one_stream = 1, shape[-1]
    for outer, skip in operands, operands[::-1]:
        if facts(outer).name == "mul" and takes(outer) == {(shape[-2], 1), one_stream}:
            wide = reach([skip], sources, lambda source: (facts(source).shape or ())[-2:] == shape[-2:])
            return any(facts(source).name in ("expand", "repeat") and takes(source) == {one_stream} for source in wide)
    return False


def _split_after_submodels(chain: Stack) -> list[Stack]:
    """Ends the stack where a module has run its blocks and goes on to finish its output, as with a final norm."""
    _number_layers(chain)
    blocks = defaultdict(set)
    for site in chain:
        for call in facts(site.out).scope:
            blocks[call].add(site.block)
    stacks = [[chain[0]]]
    for site, following in pairwise(chain):
        left = {call for call in facts(site.out).scope if len(blocks[call]) > 1} - set(facts(following.out).scope)
        ops = between(site.out, [following.x], is_plain) if left else ()
        if any(left & set(facts(op).scope) and not facts(op).idle and not _is_inside(op, site.block) for op in ops):
            stacks.append([])
        stacks[-1].append(following)
    return stacks


def _count_norms_as_layers(nodes: list[Node]) -> None:
    """For a model with no other sites: `x + norm(x)` is one too, as in a chain that times the connection alone."""
    for node in nodes:
        found, weights = facts(node), [facts(source).weight for source in sources(node) if facts(source).weight]
        recent = {facts(other).name for other in nodes[max(0, int(found.index) - 4) : int(found.index)]}
        if weights and (found.name in NORMS or (found.name == "mul" and "rsqrt" in recent)):
            found.matmul, found.learned = True, weights[0]


def detect(graph: fx.Graph, layers: Iterable[int] | slice | None = None) -> Plan:
    detector = _Detector(graph)
    if own := next(filter(_writes_streams, detector.nodes), None):
        raise AlreadyConverted(
            "This model has hyper-connections of its own.", "Use it as it is.", *facts(own).where or ()
        )
    stacks = detector.stacks()
    if not stacks and not detector.left_alone:
        _count_norms_as_layers(detector.nodes)
        stacks = detector.stacks()
    for stack in stacks:
        _complete(stack)
    found = [site for stack in stacks for site in stack]
    if layers is not None and stacks:
        count = max(site.layer for stack in stacks for site in stack) + 1
        stacks = [run for stack in stacks for run in _select(stack, layers, detector)]
        if not stacks or not (isinstance(layers, slice) or all(-count <= layer < count for layer in layers)):
            raise ValueError(f"layers={layers!r} does not fit this model, whose layers are 0 to {count - 1}.")
    if not stacks:
        file, line, reason = next(iter(detector.left_alone), (None, None, ""))
        raise UnsupportedModel(
            "Found no residual site" + (f"; this add was left alone: {reason}." if reason else "."),
            "A site is `x + F(x)` in a repeated block, where F has a learned linear layer over the last dimension. "
            "If the model has such blocks, pass example_inputs that run them.",
            file,
            line,
        )
    chosen = {site for stack in stacks for site in stack}
    return Plan(stacks, list(detector.left_alone), [site for site in found if site not in chosen])
