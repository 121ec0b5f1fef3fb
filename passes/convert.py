"""The conversion, as its passes in order. Set `MHC_COMPILE_DUMP` to a folder to see what each one leaves."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn

from mhc_compile.passes import check
from mhc_compile.passes.capture import traced
from mhc_compile.passes.capture.facts import facts
from mhc_compile.passes.capture.probe import Inputs, run_on_inputs
from mhc_compile.passes.capture.recorder import capture
from mhc_compile.passes.conversion import Conversion, dump
from mhc_compile.passes.detect.plan import detect, record_of
from mhc_compile.passes.graph_rewrite import rewrite_graph
from mhc_compile.passes.source.attach import attach, attach_to_graph, rolled_back_on_error
from mhc_compile.passes.source.rewrite import SourcePlanner
from mhc_compile.passes.source.stashes import mark_stashed_operands
from mhc_compile.runtime.connection import Connection
from mhc_compile.runtime.errors import AlreadyConverted, UnsupportedModel
from mhc_compile.runtime.groups import set_groups
from mhc_compile.runtime.options import Options
from mhc_compile.runtime.record import keep

Pass = Callable[[Conversion], Conversion]


def passes_for(model: nn.Module) -> list[Pass]:
    if isinstance(model, fx.GraphModule):
        return [annotate_graph, detect_sites, attach_modules, keep_record, rewrite_graphs, recompile]
    return [
        capture_run,
        detect_sites,
        separate_stashes,
        plan_edits,
        add_training_paths,
        attach_modules,
        keep_record,
        rewrite_graphs,
        check_against_graph,
    ]


def convert(model: nn.Module, inputs: Inputs | None, options: Options) -> Conversion:
    """Converts `model` in place, or raises and leaves it as it was."""
    _check_convertible(model)
    conversion, folder = Conversion(model, inputs, options), os.environ.get("MHC_COMPILE_DUMP")
    with rolled_back_on_error(model), traced.facts_removed_after(model), torch.inference_mode(False):
        for number, step in enumerate(passes_for(model), 1):
            conversion = step(conversion)
            if folder:
                dump(conversion, Path(folder, f"{number:02}-{step.__name__}"))
    return conversion


def _check_convertible(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"Expected a torch.nn.Module, not {type(model).__name__}. For an ExportedProgram, pass its .module()."
        )
    if any(isinstance(module, Connection) for module in model.modules()):
        raise AlreadyConverted(
            "This model has already been transformed.", "Start from a fresh copy to use other options."
        )
    if any(isinstance(p, nn.UninitializedParameter) for p in model.parameters()):
        raise UnsupportedModel("The model has lazy modules that have not run yet.", "Run it once, then transform it.")
    if isinstance(model, nn.parallel.DistributedDataParallel) or any(
        hasattr(p, "full_tensor") for p in model.parameters()
    ):
        raise UnsupportedModel(
            "The model is already distributed, so new parameters would not be.", "Transform it first."
        )


def capture_run(c: Conversion) -> Conversion:
    return replace(c, runs=[run_on_inputs(c.model, c.inputs, lambda attempt: capture(c.model, attempt))])


def annotate_graph(c: Conversion) -> Conversion:
    model: Any = c.model
    if traced.has_values(model):
        traced.annotate(model, None)
    else:
        run_on_inputs(model, c.inputs, lambda attempt: traced.annotate(model, attempt))
    return c


def detect_sites(c: Conversion) -> Conversion:
    return replace(c, plans=[detect(graph, c.options.layers) for graph in c.graphs])


def separate_stashes(c: Conversion) -> Conversion:
    """Takes what comes back out of a list off the trunk, which changes the plan."""
    return detect_sites(c) if sum(map(mark_stashed_operands, c.plans)) else c


def plan_edits(c: Conversion) -> Conversion:
    return replace(c, source=SourcePlanner(c.model, c.options.spec()).plan(c.runs[0], c.plans[0]))


def add_training_paths(c: Conversion) -> Conversion:
    """Also edits the paths that run only in training, as long as they go through the same sites."""
    assert c.source is not None
    if c.source.depends_on_training() and c.options.layers is None:
        with suppress(Exception):  # many models need labels to train; a path that stays unseen is guarded at run time
            run, planner = capture(c.model, c.runs[0].inputs, training=True), SourcePlanner(c.model, c.options.spec())
            planner.plan(c.runs[0], c.plans[0])
            both = planner.plan(run, detect(run.graph))
            if list(both.slots.values()) == list(c.source.slots.values()):
                return replace(c, source=replace(c.source, edits=both.edits))
    return c


def attach_modules(c: Conversion) -> Conversion:
    model: Any = c.model
    plan = c.plans[0]
    connections, streams = (
        attach(model, plan, c.source, c.options) if c.source else attach_to_graph(model, plan, c.options)
    )
    return replace(c, connections=connections, streams=streams)


def keep_record(c: Conversion) -> Conversion:
    record = record_of(c.plans[0], c.connections, c.options)
    set_groups(c.model, record)
    keep(record, c.model)
    return c


def rewrite_graphs(c: Conversion) -> Conversion:
    """For a traced model this is the result. Otherwise it is what the edits are checked against."""
    spec = c.options.spec()
    rewrite_graph(c.graphs[0], c.plans[0].stacks, c.connections, c.streams, spec.definition.trunk_streams(spec))
    return c


def recompile(c: Conversion) -> Conversion:
    assert isinstance(c.model, fx.GraphModule)
    c.model.recompile()
    return c


def check_against_graph(c: Conversion) -> Conversion:
    if not any(parameter.is_meta for parameter in c.model.parameters()):
        check.check_against_graph(c.model, c.runs[0], facts(c.plans[0].sites[0].out).where or ())
    return c
