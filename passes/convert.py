"""The conversion from end to end: capture, detect, rewrite, verify, group."""

import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import fx, nn

from mhc_compile.connection import Connection
from mhc_compile.errors import AlreadyConverted, UnsupportedModel
from mhc_compile.options import Options
from mhc_compile.passes import traced
from mhc_compile.passes.attach import attach, build, rolled_back_on_error
from mhc_compile.passes.candidates import Site
from mhc_compile.passes.capture import Capture, capture
from mhc_compile.passes.detect import Plan, detect
from mhc_compile.passes.facts import ADDS, facts
from mhc_compile.passes.graph_rewrite import rewrite_graph
from mhc_compile.passes.places import module_of
from mhc_compile.passes.probe import Inputs, guess_inputs
from mhc_compile.passes.recompute import set_groups
from mhc_compile.passes.source.rewrite import SourcePlan, SourcePlanner
from mhc_compile.passes.source.stashes import mark_stashed_operands
from mhc_compile.passes.verify import verify
from mhc_compile.record import STREAMS, Record, SiteRecord, keep
from mhc_compile.streams import Streams

Result = TypeVar("Result")


def convert(model: nn.Module, inputs: Inputs | None, options: Options) -> SourcePlan | None:
    """Converts `model` in place, or raises and leaves it as it was. Returns the edits, if it has source."""
    _check_convertible(model)
    source = None
    with rolled_back_on_error(model), torch.inference_mode(False):
        if isinstance(model, fx.GraphModule):
            record = _convert_graph(model, inputs, options)
        else:
            record, source = _convert_source(model, inputs, options)
        set_groups(model, record)
        keep(record, model)
    return source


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


def run_on_inputs(model: nn.Module, inputs: Inputs | None, run: Callable[[Inputs], Result]) -> Result:
    """Runs on the given inputs, or on the first guess that the model accepts."""
    failure = None
    for attempt in guess_inputs(model) if inputs is None else [inputs]:
        try:
            return run(attempt)
        except Exception as error:
            failure = failure or error
    frames = traceback.extract_tb(failure.__traceback__) if failure else []
    theirs = [frame for frame in frames if frame.name == "forward" and "/torch/" not in frame.filename]
    raise UnsupportedModel(
        f"The model did not run on {'guessed' if inputs is None else 'the example'} inputs"
        + (f" ({type(failure).__name__}: {failure})." if failure else "."),
        "Pass example_inputs that its forward accepts, as a tuple or a dict.",
        *((theirs[-1].filename, theirs[-1].lineno) if theirs else ()),
    ) from failure


def _record(plan: Plan, paths: dict[Site, str], options: Options) -> Record:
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


def _convert_source(model: nn.Module, inputs: Inputs | None, options: Options) -> tuple[Record, SourcePlan]:
    run: Capture = run_on_inputs(model, inputs, lambda attempt: capture(model, attempt))
    plan = detect(run.graph, options.layers)
    if mark_stashed_operands(plan):
        plan = detect(run.graph, options.layers)
    planner = SourcePlanner(model, options.spec())
    source = planner.plan(run, plan)
    if source.depends_on_training() and options.layers is None:
        _add_training_paths(model, run.inputs, planner, source)
    paths, streams = attach(model, plan, source, options)
    record = _record(plan, paths, options)
    if not any(parameter.is_meta for parameter in model.parameters()):
        where = facts(plan.sites[0].out).where or ()
        rewrite_graph(run.graph, plan.stacks, paths, streams, options.streams)
        verify(model, run, where)
    return record, source


def _add_training_paths(model: nn.Module, inputs: Inputs, planner: SourcePlanner, source: SourcePlan) -> None:
    """Also edits the paths that run only in training, as long as they go through the same sites."""
    with suppress(Exception):  # many models need labels to train; a path that stays unseen is guarded at run time
        run = capture(model, inputs, training=True)
        both = planner.plan(run, detect(run.graph))
        if list(both.slots.values()) == list(source.slots.values()):
            source.edits = both.edits


def _convert_graph(model: fx.GraphModule, inputs: Inputs | None, options: Options) -> Record:
    if traced.has_values(model):
        traced.annotate(model, None)
    else:
        run_on_inputs(model, inputs, lambda attempt: traced.annotate(model, attempt))
    try:
        plan = detect(model.graph, options.layers)
        paths, streams, names = {}, [], dict[Any, str]()
        for number, stack in enumerate(plan.stacks):
            for index, site in enumerate(stack):
                key = site.weight, module_of(site.out)
                if key not in names:  # a layer that runs again shares its connection
                    names[key] = f"mhc_sites.{len(names)}"
                    model.add_submodule(names[key], build(Connection, site.x, options, model.training, index=index))
                paths[site] = names[key]
            streams.append(STREAMS + (f"_{number}" if number else ""))
            build(Streams, stack[-1].end, options, model.training).add_to(model, streams[-1])
        record = _record(plan, paths, options)
        rewrite_graph(model.graph, plan.stacks, paths, streams, options.streams)
    finally:
        for node in model.graph.nodes:
            node.meta.pop("mhc", None)
    model.recompile()
    return record
