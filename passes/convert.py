"""The conversion, as its passes in order. Set `MHC_COMPILE_DUMP` to a folder to see what each one leaves."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn

from mhc_compile.kernels.private_torch import tree_map_only
from mhc_compile.passes.capture import traced
from mhc_compile.passes.capture.facts import facts
from mhc_compile.passes.capture.inputs import Inputs, run_on_inputs, with_labels
from mhc_compile.passes.capture.offloaded import is_offloaded, without_weights
from mhc_compile.passes.capture.recorder import capture
from mhc_compile.passes.checks import graph, ops, original
from mhc_compile.passes.conversion import Conversion, dump
from mhc_compile.passes.detect.plan import detect, is_post_norm, record_of
from mhc_compile.passes.graph_rewrite import rewrite_graph
from mhc_compile.passes.source.attach import attach, attach_to_graph, rolled_back_on_error
from mhc_compile.passes.source.rewrite import SourcePlanner
from mhc_compile.passes.source.stashes import mark_stashed_operands
from mhc_compile.runtime.connection import Connection
from mhc_compile.runtime.errors import AlreadyConverted, UnsupportedModel
from mhc_compile.runtime.groups import set_groups
from mhc_compile.runtime.options import Options
from mhc_compile.runtime.record import keep

Result = TypeVar("Result")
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
        guard_unseen_code,
        observe_original,
        attach_modules,
        check_on_meta,
        rewrite_graphs,
        check_against_graph,
        check_against_original,
        keep_record,
    ]


def convert(model: nn.Module, inputs: Inputs | None, options: Options) -> Conversion:
    """Converts `model` in place, or raises and leaves it as it was."""
    _check_convertible(model)
    offloaded = is_offloaded(model)
    inputs = tree_map_only(Tensor, lambda x: x.to("meta"), inputs) if offloaded else inputs
    conversion, folder = Conversion(model, inputs, options), os.environ.get("MHC_COMPILE_DUMP")
    with (
        without_weights(model) if offloaded else nullcontext(),
        rolled_back_on_error(model),
        traced.facts_removed_after(model),
        torch.inference_mode(False),
    ):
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
    plans = [detect(each, c.options.layers) for each in c.graphs]
    stacks = [stack for plan in plans for stack in plan.stacks if c.options.spec().definition.needs_post_norm]
    if pre_norm := next((stack for stack in stacks if not is_post_norm(stack)), None):
        raise UnsupportedModel(
            f'variant="{c.options.variant}" is for post-norm stacks, and no norm follows this site.',
            "Choose another variant.",
            *facts(pre_norm[0].out).where or (),
        )
    return replace(c, plans=plans)


def separate_stashes(c: Conversion) -> Conversion:
    """Takes what comes back out of a list off the trunk, which changes the plan."""
    return detect_sites(c) if sum(map(mark_stashed_operands, c.plans)) else c


def plan_edits(c: Conversion) -> Conversion:
    return replace(c, source=SourcePlanner(c.model, c.options.spec()).plan(c.runs[0], c.plans[0]))


def _in_train_mode(c: Conversion, run: Callable[[Inputs], Result]) -> Result | str:
    """Runs on the first inputs that the model takes in train mode. If it takes none, says why."""
    failure = None
    for attempt in with_labels(c.model, c.runs[0].inputs):
        try:
            return run(attempt)
        except Exception as error:
            failure = failure or error
    return f"{type(failure).__name__}: {failure}".splitlines()[0].rstrip(".")


def add_training_paths(c: Conversion) -> Conversion:
    """Also edits the paths that run only in training, if they go through the same sites. Else they are guarded."""
    assert c.source is not None
    if not c.source.depends_on_training():
        return c
    run = _in_train_mode(c, lambda attempt: capture(c.model, attempt, training=True))
    if isinstance(run, str):  # `observe_original` meets the same failure, and reports it
        return c
    try:
        planner = SourcePlanner(c.model, c.options.spec())
        first, both = planner.plan(c.runs[0], c.plans[0]), planner.plan(run, detect(run.graph, c.options.layers))
    except (UnsupportedModel, ValueError) as error:
        return replace(
            c, checks=(*c.checks, f"with the paths of train mode guarded, not converted: {error}".rstrip("."))
        )
    is_same = both.agrees_with(first)
    return replace(c, source=replace(first, edits=both.edits)) if is_same else c


def guard_unseen_code(c: Conversion) -> Conversion:
    assert c.source is not None
    paths = {path for node in c.graphs[0].nodes for path, _ in facts(node).scope}
    ran = {module for path, module in c.model.named_modules() if path in paths}
    return replace(c, source=c.source.with_guards(c.model, ran)) if c.options.streams > 1 else c


def _is_on_meta(c: Conversion) -> bool:
    return any(parameter.is_meta for parameter in c.model.parameters())


def observe_original(c: Conversion) -> Conversion:
    if _is_on_meta(c):
        return c
    in_eval = run_on_inputs(c.model, c.runs[0].inputs, lambda attempt: original.observe(c.model, attempt, False))
    in_train = _in_train_mode(c, lambda attempt: original.observe(c.model, attempt, True))
    if isinstance(in_train, str):
        note = f"in eval mode only: in train mode the original raises {in_train}"
        return replace(c, originals=[in_eval], checks=(*c.checks, note))
    return replace(c, originals=[in_eval, in_train])


def attach_modules(c: Conversion) -> Conversion:
    model: Any = c.model
    plan = c.plans[0]
    connections, streams = (
        attach(model, plan, c.source, c.options) if c.source else attach_to_graph(model, plan, c.options)
    )
    return replace(c, connections=connections, streams=streams)


def rewrite_graphs(c: Conversion) -> Conversion:
    """For a traced model this is the result. Otherwise it is what the edits are checked against."""
    spec = c.options.spec()
    rewrite_graph(c.graphs[0], c.plans[0].stacks, c.connections, c.streams, spec.definition.trunk_streams(spec))
    return c


def recompile(c: Conversion) -> Conversion:
    assert isinstance(c.model, fx.GraphModule)
    c.model.recompile()
    return c


def _first_site(c: Conversion) -> tuple[Any, ...]:
    return facts(c.plans[0].sites[0].out).where or ()


def check_on_meta(c: Conversion) -> Conversion:
    if not _is_on_meta(c):
        return c
    return replace(c, checks=(*c.checks, ops.check(c.model, c.runs[0], c.plans[0], _first_site(c))))


def check_against_graph(c: Conversion) -> Conversion:
    if _is_on_meta(c) or not c.runs[0].can_replay:
        return c
    return replace(c, checks=(*c.checks, graph.check(c.model, c.runs[0], _first_site(c))))


def check_against_original(c: Conversion) -> Conversion:
    return replace(c, checks=(*c.checks, *(original.check(c.model, want, _first_site(c)) for want in c.originals)))


def keep_record(c: Conversion) -> Conversion:
    record = record_of(c.plans[0], c.connections, c.options)
    record.checks = c.checks
    record.left_alone += dict.fromkeys(c.source.guards.left_alone) if c.source else ()
    set_groups(c.model, record)
    keep(record, c.model)
    return c
