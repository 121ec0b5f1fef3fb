"""Predicted memory: what a stage keeps, and the fullest moment of a rank as it goes through the engine's actions."""

from collections import Counter
from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from torch import nn

from mhc_compile.passes.capture.facts import facts
from mhc_compile.runtime.groups import group_size, groups, kept_bytes
from mhc_compile.scheduler.costs import branch_bytes, nbytes
from mhc_compile.scheduler.layers import Layer

if TYPE_CHECKING:
    from mhc_compile.scheduler.private_pipelining import Action

OPTIMIZER_BYTES = 8
"""Per trainable parameter: Adam's two fp32 moments."""


class LayerBytes(NamedTuple):
    saved: int
    """By its own ops and the loss, for the backward pass."""
    put_off: int
    """The gradients that a split backward pass keeps for its second half."""
    scores: int
    """One copy of the model's output in the loss's precision, in the last layer."""
    sent_along: int
    """What it adds to the tensors that travel with the streams."""

    @classmethod
    def of(cls, layer: Layer) -> "LayerBytes":
        found = layer.scores and facts(layer.scores)
        scores = prod(found.shape or ()) * max(4, found.dtype.itemsize) if found and found.dtype else 0
        before_loss = [node for node in layer.nodes if not found or facts(node).index <= found.index]
        weighted = [n for n in before_loss if facts(n).name != "read" and any(facts(s).weight for s in facts(n).inputs)]
        carried = sum(nbytes(each.node) for each in layer.carried)
        return cls(branch_bytes(before_loss) + scores, sum(map(nbytes, weighted)), scores, carried)


class StageBytes(NamedTuple):
    fixed: int
    """Weights, gradients and the optimizer's state."""
    kept: int
    """For each microbatch in flight, without what it receives and sends."""
    put_off: int
    backward: int
    """What a backward pass needs for a moment."""
    update: int
    """What the optimizer needs for a moment."""
    received: int
    sent: int
    group: int

    def at_most(self, microbatches: int) -> int:
        return self.fixed + microbatches * (self.kept + self.received + self.sent) + self.backward


def stage_bytes(
    layers: list[Layer], sizes: list[LayerBytes], span: range, weights: list[nn.Parameter], in_flight: int, shards: int
) -> StageBytes:
    """Under FSDP2, with several `shards`, whole weights and gradients are there throughout a step as well."""
    sites = [(site, layers[i]) for i in span for site in layers[i].sites]
    size = group_size(sites[0][0].connection.options, len(sites), in_flight)
    spans = groups([site.follows_write for site, _ in sites], [size] * len(sites))
    starts, kept = {group.start for group in spans} - ({0} if span.start else set()), sum(sizes[i].saved for i in span)
    for i, (site, layer) in enumerate(sites):
        trunk = facts(layer.trunk)
        assert trunk.shape and trunk.dtype
        kept += prod(trunk.shape[:-1]) * kept_bytes(site.connection, i in starts, trunk.dtype.itemsize)

    def crossing(cut: int) -> int:
        return nbytes(layers[cut].trunk) + sum(each.sent_along for each in sizes[:cut]) if 0 < cut < len(layers) else 0

    last, trained = sizes[span[-1]], [p for p in weights if p.requires_grad]
    largest = max((p.nbytes for p in trained), default=0)
    streams = (max(map(len, spans)) + 1) * nbytes(layers[span[-1]].trunk)  # a replayed group, and two gradients
    backward = max(streams - last.scores, 2 * last.scores, largest - kept * (not last.scores))
    whole = sum(p.nbytes for p in (*weights, *trained))
    fixed = (whole + OPTIMIZER_BYTES * sum(p.numel() for p in trained)) // shards + whole * (shards > 1)
    put_off = sum(sizes[i].put_off for i in span) if span.start else 0
    return StageBytes(
        fixed, kept, put_off, backward, 2 * largest // shards, crossing(span.start), crossing(span.stop), size
    )


def fullest(actions: "Sequence[Action]", stages: Sequence[StageBytes], splits: bool) -> Counter[int]:
    """The bytes of each of a rank's stages at the moment when their sum is largest."""
    own = sorted({action.stage for action in actions})
    now = Counter({stage: stages[stage].fixed for stage in own})
    most = now + Counter({(stage := max(own, key=lambda s: stages[s].update)): stages[stage].update})
    sending = set[int]()
    for stage, kind, _ in actions:
        sizes, extra = stages[stage], 0
        is_whole = kind == "B" or kind == ("I" if stage and not splits else "W" if not stage else "")
        if kind in ("RF", "RB"):
            now[stage] += sizes.received if kind == "RF" else sizes.sent
        elif kind == "F":
            now[stage] += sizes.kept + sizes.sent
        elif is_whole or (kind == "I" and stage):
            extra = sizes.backward
        elif kind == "SB":  # the one before it has been delivered by now
            now[stage] -= sizes.received * (stage in sending)
            sending.add(stage)
        if now.total() + extra > most.total():
            most = now + Counter({stage: extra})
        if is_whole or (kind == "I" and stage):  # the gradient of what it received
            now[stage - (stage - 1 in own)] += sizes.received
            now[stage] += 0 if is_whole else sizes.put_off
        if is_whole or (kind == "W" and stage and splits):
            now[stage] -= sizes.kept + 2 * sizes.sent + sizes.received * (stage - 1 not in own)
            now[stage] -= 0 if is_whole else sizes.put_off
    return most
