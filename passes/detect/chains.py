"""Chooses the residual sites among the candidates, and links them into stacks."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from torch import fx
from torch.fx import Node

from mhc_compile.passes.capture.facts import ATTENTION, CONVOLUTIONS, PERMUTES, facts, readers
from mhc_compile.passes.detect.candidates import (
    Site,
    Stack,
    between,
    find_candidates,
    in_order,
    is_plain,
    reach,
    sources,
)
from mhc_compile.passes.detect.places import call_of, is_inside, module_of, number_layers
from mhc_compile.runtime.record import LeftAlone
from mhc_compile.runtime.sites import without_numbers


class Detector:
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
        import networkx as nx  # slow to import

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
        places = Counter((facts(site.out).where, without_numbers(module_of(site.out))) for site in chain)
        calls = Counter(call_of(site) for site in chain)

        def is_lone(site: Site) -> bool:
            call, where = call_of(site), facts(site.out).where
            if (where and places[where, without_numbers(module_of(site.out))] > 1) or (
                call and re.search(r"\d", call[-1][0])
            ):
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


def _split_after_submodels(chain: Stack) -> list[Stack]:
    """Ends the stack where a module has run its blocks and goes on to finish its output, as with a final norm."""
    number_layers(chain)
    blocks = defaultdict(set)
    for site in chain:
        for call in facts(site.out).scope:
            blocks[call].add(site.block)
    stacks = [[chain[0]]]
    for site, following in pairwise(chain):
        left = {call for call in facts(site.out).scope if len(blocks[call]) > 1} - set(facts(following.out).scope)
        ops = between(site.out, [following.x], is_plain) if left else ()
        if any(left & set(facts(op).scope) and not facts(op).idle and not is_inside(op, site.block) for op in ops):
            stacks.append([])
        stacks[-1].append(following)
    return stacks
