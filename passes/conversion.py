"""The value that goes from pass to pass, and its dump for debugging."""

import difflib
from dataclasses import dataclass, field
from pathlib import Path

from torch import fx, nn

from mhc_compile.passes.capture.facts import facts
from mhc_compile.passes.capture.inputs import Inputs, InputsLike
from mhc_compile.passes.capture.recorder import Capture
from mhc_compile.passes.checks.original import Behaviour
from mhc_compile.passes.detect.candidates import Site
from mhc_compile.passes.detect.plan import Plan
from mhc_compile.passes.source.rewrite import SourcePlan
from mhc_compile.runtime.options import Options


@dataclass(frozen=True)
class Conversion:
    """Each pass fills in a field or two. Only the passes from `attach` on change the model."""

    model: nn.Module
    inputs: Inputs | InputsLike | None
    options: Options
    runs: list[Capture] = field(default_factory=list)
    """The run in eval mode. A traced model has none."""
    plans: list[Plan] = field(default_factory=list)
    """One for each graph."""
    source: SourcePlan | None = None
    connections: dict[Site, str] = field(default_factory=dict)
    """The path of each site's connection."""
    streams: list[str] = field(default_factory=list)
    """The path of each stack's `Streams`."""
    originals: list[Behaviour] = field(default_factory=list)
    """What the model did before, in eval and in train mode."""
    checks: tuple[str, ...] = ()
    """How the conversion has been checked, and what could not be."""

    @property
    def graphs(self) -> list[fx.Graph]:
        return [self.model.graph] if isinstance(self.model, fx.GraphModule) else [run.graph for run in self.runs]


def _describe_graph(graph: fx.Graph) -> str:
    def line(node: fx.Node) -> str:
        inputs = ", ".join(source.name for source in node.all_input_nodes)
        if "mhc" not in node.meta:
            return f"{node.name} = {getattr(node.target, '__name__', node.target)}({inputs})"
        found = facts(node)
        place = f"{Path(found.where[0]).name}:{found.where[1]}" if found.where else ""
        return f"{node.name} = {found.name}({inputs})  # {found.shape} {found.weight or ''} {place}"

    return "\n".join(map(line, graph.nodes))


def _describe_plan(plan: Plan) -> str:
    sites = [
        f"stack {number}, layer {site.layer}: {site.out} = {site.x} + F({site.weight}), then on the trunk {site.trunk}"
        for number, stack in enumerate(plan.stacks)
        for site in stack
    ]
    return "\n".join([*sites, *(f"left alone: {entry}" for entry in plan.left_alone)])


def _describe_edits(source: SourcePlan) -> str:
    diffs = dict[str, None]()
    for method, text in source.texts().items():
        before, name = method.file.render(method.span, []), method.code.co_qualname
        diffs["\n".join(difflib.unified_diff(before.split("\n"), text.split("\n"), name, name, lineterm=""))] = None
    return "\n\n".join(diffs)


def dump(conversion: Conversion, stem: Path) -> None:
    """Writes whichever of the graphs, the plans and the edits there are by now."""
    texts = {
        ".graph": "\n\n".join(map(_describe_graph, conversion.graphs)),
        ".plan": "\n\n".join(map(_describe_plan, conversion.plans)),
        ".diff": _describe_edits(conversion.source) if conversion.source else "",
    }
    stem.parent.mkdir(parents=True, exist_ok=True)
    for suffix, text in texts.items():
        if text:
            stem.with_suffix(suffix).write_text(text + "\n", encoding="utf-8")
