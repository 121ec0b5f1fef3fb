"""The plan for both rewrites: the stacks of sites, and what lies on the trunk between them."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

from torch import fx
from torch.fx import Node

from mhc_compile.passes.capture.facts import ADDS, NORMS, facts, readers
from mhc_compile.passes.detect.candidates import Site, Stack, between, in_order, is_plain, reach, sources
from mhc_compile.passes.detect.chains import Detector
from mhc_compile.passes.detect.lookalikes import blends, free_learned_trunks
from mhc_compile.passes.detect.places import call_of, is_inside, module_of, number_layers
from mhc_compile.runtime.errors import AlreadyConverted, UnsupportedModel
from mhc_compile.runtime.options import Options
from mhc_compile.runtime.record import LeftAlone, Record, SiteRecord
from mhc_compile.runtime.sites import without_numbers


@dataclass
class Plan:
    stacks: list[Stack]
    left_alone: list[LeftAlone]
    unchosen: list[Site]
    """The sites of the layers that `layers` leaves out."""

    @property
    def sites(self) -> list[Site]:
        return [site for stack in self.stacks for site in stack]


def _signature(node: Node) -> tuple[Any, ...]:
    return facts(node).name, facts(node).where, without_numbers(module_of(node))


def _tail(site: Site, belongs: Any) -> list[Node]:
    """The ops after a stack's last site that are still on the trunk, such as a post-norm."""
    nearby = reach(readers(site.out), readers, lambda node: is_plain(node) and belongs(node))
    leaving = [n for n in in_order(nearby) if (facts(n).shape or ())[-1:] == (site.width,) and set(readers(n)) - nearby]
    return in_order(between(site.out, leaving[-1:], nearby.__contains__))


def _leave_out_what_all_layers_share(stack: Stack) -> None:
    """A mask that is made from the stack's input before the loop is no part of the first site's branch."""
    first, end = stack[0], facts(stack[0].out).index
    repeated = {(facts(node).name, facts(node).where) for site in stack[1:] for node in site.branch}

    def is_its_own(node: Node) -> bool:
        return node in first.branch and (facts(node).name, facts(node).where) not in repeated

    for user in list(filter(is_its_own, readers(first.x))):
        made = reach([user], readers, is_its_own)
        is_shared = any(facts(later).index > end for node in made for later in readers(node))
        if len(stack) > 1 and is_shared and not any(facts(node).learned for node in made):
            first.branch -= made


def _complete(stack: Stack) -> None:
    number_layers(stack)
    for site, following in pairwise(stack):
        site.trunk = in_order(between(site.out, [following.x], is_plain))
    last, known = stack[-1], {_signature(node) for site in stack for node in site.trunk}
    alone = len({facts(site.out).scope for site in stack}) < len(stack) and stack[0].block == last.block
    last.trunk = _tail(
        last, lambda n: _signature(n) in known or ((alone or len(stack) == 1) and is_inside(n, last.block))
    )
    _leave_out_what_all_layers_share(stack)
    for site in stack:
        ordered = in_order(site.branch)
        site.weight = next(facts(node).learned for node in ordered if facts(node).learned) or site.weight
        first, depth = facts(ordered[0]), len(call_of(site)) + 1

        def gets_read(user: Node, site: Site = site, first: Any = first, depth: int = depth) -> bool:
            found = facts(user)
            in_first_callee = len(first.scope) >= depth and found.scope[:depth] == first.scope[:depth]
            return user not in site.path and (in_first_callee or first.index <= found.index < facts(site.out).index)

        site.inputs = in_order(user for user in site.x.users if user in site.branch or gets_read(user))


def _select(stack: Stack, layers: Iterable[int] | slice, detector: Detector) -> list[Stack]:
    count = max(site.layer for site in stack) + 1
    chosen = set(range(count)[layers]) if isinstance(layers, slice) else {i + count * (i < 0) for i in layers}
    detector.leave((site for site in stack if site.layer not in chosen), "not among the chosen layers")
    runs = [list(run) for wanted, run in groupby(stack, lambda site: site.layer in chosen) if wanted]
    for *_, last in runs:
        if last is not stack[-1] and is_inside(last.out, last.block):
            last.trunk = _tail(last, lambda node, last=last: node in last.trunk and is_inside(node, last.block))
    return runs


def is_post_norm(stack: Stack) -> bool:
    """Whether a norm, as one op or written out, lies on its trunk."""
    names = {facts(node).name for site in stack[:-1] or stack for node in site.trunk}
    return bool(names & (NORMS | {"rsqrt", "sqrt", "std", "norm"}))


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


def _count_norms_as_layers(nodes: list[Node]) -> None:
    """For a model with no other sites: `x + norm(x)` is one too, as in a chain that times the connection alone."""
    for node in nodes:
        found, weights = facts(node), [facts(source).weight for source in sources(node) if facts(source).weight]
        recent = {facts(other).name for other in nodes[max(0, int(found.index) - 4) : int(found.index)]}
        if weights and (found.name in NORMS or (found.name == "mul" and "rsqrt" in recent)):
            found.matmul, found.learned = True, weights[0]


def detect(graph: fx.Graph, layers: Iterable[int] | slice | None = None) -> Plan:
    detector = Detector(graph)
    if own := next(filter(_writes_streams, detector.nodes), None):
        raise AlreadyConverted(
            "This model has hyper-connections of its own.", "Use it as it is.", *facts(own).where or ()
        )
    freed = free_learned_trunks(detector.nodes)
    stacks = detector.stacks()
    if not stacks and not detector.left_alone:
        _count_norms_as_layers(detector.nodes)
        stacks = detector.stacks()
    for stack in stacks:
        _complete(stack)
    found = [site for stack in stacks for site in stack]
    for site in found:
        site.on_weights = site.x in freed
    listed = {(entry.file, entry.line) for entry in detector.left_alone}
    for node in blends(detector.nodes, {node for site in found for node in site.path}):
        if (where := facts(node).where or (None, None)) not in listed:
            detector.left_alone[
                LeftAlone(where[0], where[1], "joins a value with its branch, but not as `x + F(x)`")
            ] = None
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


def record_of(plan: Plan, paths: dict[Site, str], options: Options) -> Record:
    """What the model remembers of the plan. `paths` are those of the sites' connections."""
    sites = []
    for number, stack in enumerate(plan.stacks):
        for before, site in zip([None, *stack], stack, strict=False):
            follows = before is not None and all(
                facts(n).idle
                for n in (*before.trunk, *before.path[:-1])
                if n in before.trunk or facts(n).name not in ADDS
            )
            file, line = facts(site.out).where or (None, None)
            sites.append(
                (facts(site.out).index, SiteRecord(paths[site], number, site.layer, site.block, file, line, follows))
            )
    return Record(options, [site for _, site in sorted(sites, key=lambda pair: pair[0])], plan.left_alone)
