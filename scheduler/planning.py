"""Plans a pipeline without a process group or real weights. Every time and size here is a prediction."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache
from itertools import pairwise
from math import isfinite
from pathlib import Path
from typing import Any

from torch import nn

from mhc_compile.passes.capture.inputs import Inputs, without_cache
from mhc_compile.passes.convert import convert
from mhc_compile.runtime.display import format_bytes, format_table
from mhc_compile.runtime.options import Options, check_count
from mhc_compile.runtime.record import records
from mhc_compile.scheduler import batches, timeline
from mhc_compile.scheduler.costs import Cost, Hardware, layer_cost
from mhc_compile.scheduler.layers import Chain, Layer, find_layers, on_meta, weightless
from mhc_compile.scheduler.memory import LayerBytes, StageBytes, fullest, stage_bytes
from mhc_compile.scheduler.partition import partition
from mhc_compile.scheduler.simulation import Event, in_flight, simulate, stage_ranks

MAX_COUNT = 4096
"""The most ranks, and the most microbatches."""
_SHAPES_KEPT = 8


@dataclass
class StagePlan:
    index: int
    rank: int
    layers: range
    parameters: int
    in_flight: int
    """The most microbatches whose activations it holds at once."""
    group: int
    """The size of its recompute groups."""
    peak_bytes: int
    """When its rank is fullest."""
    bytes_sent: int
    """To the next stage, for one microbatch; as much comes back. Zero if that stage is on the same rank."""
    forward_seconds: float
    backward_seconds: float


@dataclass(repr=False)
class PipelinePlan:
    schedule: str
    ranks: int
    microbatches: int
    stages: list[StagePlan]
    timeline: list[Event]

    @property
    def step_seconds(self) -> float:
        return max(event.end for event in self.timeline)

    @property
    def bubble(self) -> float:
        """The share of a step for which the average rank is idle."""
        return 1 - sum(event.end - event.start for event in self.timeline) / (self.ranks * self.step_seconds)

    def peak_bytes(self, rank: int) -> int:
        return sum(stage.peak_bytes for stage in self.stages if stage.rank == rank)

    def to_dict(self) -> dict[str, Any]:
        return {
            "schedule": self.schedule,
            "ranks": self.ranks,
            "microbatches": self.microbatches,
            "note": "Times and peak bytes are predicted, not measured.",
            "stages": [asdict(stage) | {"layers": list(stage.layers)} for stage in self.stages],
            "predicted_step_seconds": self.step_seconds,
            "predicted_bubble": self.bubble,
        }

    def plot(self, path: str | Path) -> None:
        timeline.draw(self.timeline, f"{self.schedule}, predicted: {self.bubble:.0%} bubble", Path(path))

    def __repr__(self) -> str:
        headings = [
            "stage",
            "rank",
            "layers",
            "parameters",
            "in flight",
            "group",
            "sent",
            "predicted peak",
            "predicted ms",
        ]
        rows = [
            (
                s.index,
                s.rank,
                f"{s.layers[0]}-{s.layers[-1]}",
                f"{s.parameters:,}",
                s.in_flight,
                s.group,
                format_bytes(s.bytes_sent),
                format_bytes(s.peak_bytes),
                f"{1e3 * (s.forward_seconds + s.backward_seconds):.3g}",
            )
            for s in self.stages
        ]
        summary = f"predicted step {1e3 * self.step_seconds:.4g} ms, predicted bubble {self.bubble:.1%}"
        return f"{format_table(headings, rows)}\n{self.schedule}, {self.microbatches} microbatches: {summary}."


class Planner:
    """Holds a weightless copy of the model, and its layers for one microbatch."""

    def __init__(self, model: nn.Module, example_inputs: Any, parts: int, all_outputs: bool = False) -> None:
        self.model, self.all_outputs = weightless(model), all_outputs
        whole = on_meta(without_cache(model, Inputs.of(example_inputs)))
        microbatch, _ = batches.split(whole, None, parts)[0]
        if not records(self.model):
            convert(self.model, microbatch, Options())
        self._chains: dict[str, dict[bool, Chain]] = {}
        self.chain = self.chains(microbatch)[True]
        self.layers, self.parameters = self.chain.layers, dict(self.model.named_parameters())
        self.sizes = [LayerBytes.of(layer) for layer in self.layers]
        self.shards, self.splits_backward = 1, True

    def chains(self, microbatch: Inputs) -> dict[bool, Chain]:
        """In eval and in train mode. The last few shapes are remembered."""
        key = batches.signature(microbatch)
        found = self._chains.pop(key, None) or find_layers(self.model, on_meta(microbatch), self.all_outputs)
        self._chains = dict([*self._chains.items(), (key, found)][-_SHAPES_KEPT:])
        return found

    def names(self, span: range) -> set[str]:
        return set().union(*(self.layers[i].parameters for i in span))

    def memory(self, span: range, in_flight: int) -> StageBytes:
        weights = [self.parameters[name] for name in self.names(span)]
        return stage_bytes(self.layers, self.sizes, span, weights, in_flight, self.shards)

    def plan(
        self,
        ranks: int,
        microbatches: int,
        schedule: str,
        memory_cap: float | None = None,
        costs: Sequence[Any] | None = None,
        cuts: Sequence[int] | None = None,
        hardware: Hardware = Hardware(),
    ) -> PipelinePlan:
        from mhc_compile.scheduler.private_pipelining import ONE_STREAM, action_order  # slow to import

        order = action_order(schedule, ranks, microbatches)
        owners, held, count = stage_ranks(order), in_flight(order), len(self.layers)
        if len(owners) > count:
            raise ValueError(
                f"{schedule} on {ranks} ranks makes {len(owners)} stages, and the model has only {count} layers."
            )
        times = [layer_cost(layer, hardware) for layer in self.layers] if costs is None else _measured(costs, count)
        memory = cache(self.memory)

        def build(starts: list[int]) -> PipelinePlan:
            spans = [range(*ends) for ends in pairwise([*starts, count])]
            totals = [Cost(*map(sum, zip(*(times[layer] for layer in span), strict=True))) for span in spans]
            sizes, stages = [memory(span, held[i]) for i, span in enumerate(spans)], []
            peaks = sum((fullest(actions, sizes, self.splits_backward) for actions in order), Counter[int]())
            for i, span in enumerate(spans):
                sent = sizes[i].sent if span.stop < count and owners[i + 1] != owners[i] else 0
                size, seconds = (
                    sum(self.parameters[n].numel() for n in self.names(span)),
                    (totals[i][0], sum(totals[i][1:])),
                )
                stages.append(StagePlan(i, owners[i], span, size, held[i], sizes[i].group, peaks[i], sent, *seconds))
            if not self.splits_backward:
                totals[1:] = [Cost(cost.forward, sum(cost[1:]), 0.0) for cost in totals[1:]]
            sends = [stage.bytes_sent / hardware.link_bytes for stage in stages]
            return PipelinePlan(schedule, ranks, microbatches, stages, simulate(order, totals, sends, ONE_STREAM))

        def fastest(stage_cap: float | None) -> list[int] | None:
            def allowed(stage: int, start: int, stop: int) -> bool:
                fits = stage_cap is None or memory(range(start, stop), held[stage]).at_most(held[stage]) <= stage_cap
                return fits and not self.layers[start].obstacle

            return partition([sum(cost) for cost in times], len(owners), allowed)

        starts = fastest(None) if cuts is None else _checked_cuts(cuts, len(owners), self.layers)
        if starts is None:
            blocked = next(i for i, layer in enumerate(self.layers) if layer.obstacle)
            raise ValueError(
                f"The model cannot be cut into {len(owners)} stages. "
                f"Before layer {blocked}, {self.layers[blocked].obstacle}."
            )
        plan = build(starts)
        peak = max(map(plan.peak_bytes, range(ranks)))
        if memory_cap is None or peak <= memory_cap:
            return plan
        share = memory_cap * ranks / len(owners)
        while cuts is None and (starts := fastest(share)):  # the search sees each stage alone, and not the buffers
            if max(map((plan := build(starts)).peak_bytes, range(ranks))) <= memory_cap:
                return plan
            share = max(memory(stage.layers, stage.in_flight).at_most(stage.in_flight) for stage in plan.stages) - 1
        raise ValueError(
            f"No partition meets the memory cap of {format_bytes(memory_cap)} a rank; the fastest is predicted to need "
            f"{format_bytes(peak)}. Use more ranks or smaller microbatches."
        )


def _measured(costs: Sequence[Any], count: int) -> list[Cost]:
    pairs = [tuple(cost) if isinstance(cost, Sequence) else (cost / 3, 2 * cost / 3) for cost in costs]
    if len(pairs) != count or not all(len(pair) == 2 and all(isfinite(x) and x > 0 for x in pair) for pair in pairs):
        raise ValueError(
            f"costs needs positive seconds, or (forward, backward) seconds, for each of the {count} layers."
        )
    return [Cost(forward, backward / 2, backward / 2) for forward, backward in pairs]


def _checked_cuts(cuts: Sequence[int], stages: int, layers: list[Layer]) -> list[int]:
    starts = [0, *cuts]
    if len(starts) != stages or any(a >= b for a, b in pairwise([*starts, len(layers)])):
        raise ValueError(f"cuts needs {stages - 1} rising layer numbers from 1 to {len(layers) - 1}, not {list(cuts)}.")
    for cut in cuts:
        if layers[cut].obstacle:
            raise ValueError(f"The model cannot be cut before layer {cut}: {layers[cut].obstacle}.")
    return starts


def plan_pipeline(
    model: nn.Module,
    example_inputs: Any,
    ranks: int = 4,
    microbatches: int = 8,
    schedule: str = "1f1b",
    **settings: Any,
) -> PipelinePlan:
    """Splits the layers into stages so that the slowest is as fast as possible. `model` is not changed.

    Args:
        model: a converted model, which may be on the meta device. A plain one is planned with the default options.
        example_inputs: one whole batch, as a tuple or dict.
        schedule: "1f1b", or one with two stages a rank: "interleaved", "zbv" or "dualpipev".
        memory_cap: bytes a rank may use.
        costs: measured seconds for each layer and one microbatch, as totals or (forward, backward) pairs.
        cuts: the first layer of each stage after the first, in place of the search.
        hardware: the rates behind the predicted costs.
    """
    check_count("ranks", ranks, 1, MAX_COUNT)
    check_count("microbatches", microbatches, 1, MAX_COUNT)
    return Planner(model, example_inputs, microbatches).plan(ranks, microbatches, schedule, **settings)
