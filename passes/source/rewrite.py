"""Turns plans into edits of the model's methods, and says which module gets which new attribute."""

import ast
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

from torch import nn

from mhc_compile.kernels.spec import Spec
from mhc_compile.passes.capture.recorder import Capture
from mhc_compile.passes.detect.candidates import Site
from mhc_compile.passes.detect.plan import Plan
from mhc_compile.passes.source import sites
from mhc_compile.passes.source.context import Context, Home, Method, refusal
from mhc_compile.passes.source.coverage import Guards, guard_unseen
from mhc_compile.passes.source.sites import Placement
from mhc_compile.passes.source.syntax import Edit
from mhc_compile.passes.source.trunk import TrunkEditor
from mhc_compile.runtime.classes import Rewrite
from mhc_compile.runtime.record import STREAMS


class Slot(NamedTuple):
    """The home of a connection: an attribute of a module and, for a site inline in a loop, the layer it serves."""

    module: nn.Module
    name: str
    layer: nn.Module | int | None = None


@dataclass
class SourcePlan:
    edits: dict[Method, set[Edit]]
    slots: dict[Site, Slot]
    homes: list[Home]
    """One for each stack of the plan. Stacks that run the same blocks share one."""
    placements: dict[Site, Placement]
    context: Context
    guards: Guards = field(default_factory=Guards)

    def texts(self) -> dict[Method, str]:
        """Each method with its edits. Modules with the same edits share the work."""
        render = cache(lambda file, span, edits: file.render(span, edits))
        edits = {m: {*self.edits.get(m, ()), *self.guards.edits.get(m, ())} for m in [*self.edits, *self.guards.edits]}
        return {method: render(method.file, method.span, frozenset(found)) for method, found in edits.items()}

    def rewrites(self) -> dict[nn.Module, tuple[Rewrite, ...]]:
        found = defaultdict(list)
        for method, text in self.texts().items():
            found[method.module].append(Rewrite(method.owner, method.code.co_name, text))
        return {module: tuple(sorted(rewrites, key=lambda r: r.name)) for module, rewrites in found.items()}

    def agrees_with(self, other: "SourcePlan") -> bool:
        """Whether two runs can share one set of edits: each read is in the same place, or in another arm of an `if`."""
        if list(self.slots.values()) != list(other.slots.values()) or self.homes != other.homes:
            return False
        pairs = zip(self.placements.values(), other.placements.values(), strict=True)
        return all(
            a.statement is b.statement
            or a.method != b.method
            or a.method.file.are_alternatives(a.statement, b.statement)
            for a, b in pairs
        )

    def with_guards(self, model: nn.Module, ran: set[nn.Module]) -> "SourcePlan":
        return replace(self, guards=guard_unseen(self.context, model, self.homes, ran))

    def depends_on_training(self) -> bool:
        """Whether an edited method has an `if` on the training flag, and so may have paths that were not seen."""
        tests = [
            n.test for tree in {m.tree for m in self.edits} for n in ast.walk(tree) if isinstance(n, ast.If | ast.IfExp)
        ]
        return any(
            isinstance(node, ast.Attribute) and node.attr == "training" for test in tests for node in ast.walk(test)
        )


def _mark_overlaps(placements: list[Placement]) -> None:
    """Finds the sites that are open while another in the same call is, as where two trunks attend to each other."""
    by_call, crowded = defaultdict[Any, list[Placement]](list), set[ast.stmt]()
    for placement in sorted(placements, key=lambda placement: placement.times):
        still_open = [other for other in by_call[placement.call] if other.times[1] > placement.times[0]]
        crowded |= {each.statement for other in still_open for each in (other, placement)}
        by_call[placement.call] = still_open + [placement] * (placement.skip_step is not placement.call.last)
    for placement in placements:
        placement.lane = placement.source if placement.statement in crowded else ""


class SourcePlanner:
    def __init__(self, model: nn.Module, spec: Spec) -> None:
        self.paths = {module: name for name, module in model.named_modules()}
        self.context, self.spec = Context(), spec
        self.names: dict[Any, str] = {}
        self.taken: dict[Any, set[str]] = defaultdict(set)
        self.homes: dict[tuple[nn.Module, str], Home] = {}

    def plan(self, capture: Capture, plan: Plan) -> SourcePlan:
        """A second call, for another run of the model, adds to the edits of the first."""
        placements, keys = self._place(plan.sites + plan.unchosen)
        placements = {site: placements[site] for site in plan.sites}
        slots = {site: self._slot(placement, keys[site]) for site, placement in placements.items()}
        for site, placement in placements.items():
            lookup = f".of({keys[site]})" if keys[site] else ""
            sites.edit(self.context, placement, f"{placement.method.self_name}.{slots[site].name}{lookup}")
        homes = []
        editors = [TrunkEditor(self.context, capture, [placements[site] for site in stack]) for stack in plan.stacks]
        for stack, editor in zip(plan.stacks, editors, strict=True):
            assert editor.loop.module is not None
            attributes = [slots[site][:2] for site in stack]
            home = next((self.homes[attribute] for attribute in attributes if attribute in self.homes), None)
            if home is None:
                others = {id(other) for other in self.homes.values() if other.module is editor.loop.module}
                home = Home(editor.loop.module, STREAMS + (f"_{len(others)}" if others else ""))
            self.homes |= dict.fromkeys(attributes, home)
            homes.append(home)
        for editor, home in zip(editors, homes, strict=True):
            editor.edit(
                partial(self._reference, home),
                self.spec,
                {other.sites[0].width for other in editors if other.loop is editor.loop},
            )
            for block in editor.blocks:
                self._reference(home, block)
            home.passers |= editor.passers
            home.blocks |= editor.blocks
            home.widths = editor.width, self.spec.row(editor.width) if self.spec.streams > 1 else editor.width
            home.exit, home.exit_items = (home.exit, home.exit_items) if home.exit else (editor.exit, editor.exit_items)
        return SourcePlan(
            {m: set(edits) for m, edits in self.context.edits.items()}, slots, homes, placements, self.context
        )

    def _reference(self, home: Home, module: nn.Module) -> str:
        """The attribute under which a module knows a stack's `Streams`. It may know those of several."""
        if module is not home.module and module not in home.users:
            others = set(self.homes.values())
            taken = {other.name if other.module is module else other.users.get(module) for other in others}
            names = (home.name, *(f"{home.name}_ref{i or ''}" for i in range(len(others))))
            home.users[module] = next(name for name in names if name not in taken)
        return home.users.get(module, home.name)

    def _place(self, all_sites: list[Site]) -> tuple[dict[Site, Placement], dict[Site, str | None]]:
        """Also finds, where one line of one module serves several layers, the variable that tells them apart."""
        placements = {site: sites.place(self.context, site) for site in all_sites}
        _mark_overlaps(list(placements.values()))
        groups, keys = defaultdict(list), dict[Site, str | None]()
        for placement in placements.values():
            groups[placement.method.module, placement.statement, placement.lane].append(placement)
        for group in groups.values():
            key, weights = None, {placement.site.weight for placement in group}
            if len(weights) > 1:
                options = [placement.loop_keys() for placement in group]
                pairs = {
                    k: {(o.get(k), p.site.weight) for o, p in zip(options, group, strict=True)} for k in options[0]
                }
                telling = [k for k, seen in pairs.items() if len(seen) == len({value for value, _ in seen} - {None})]
                key = min(telling, key=lambda k: len(pairs[k]), default=None)
                if key is None:
                    if len({placement.call for placement in group}) == 1 or group[0].call.code in self.context.avoided:
                        raise refusal(
                            group[0].uses[0],
                            "No local variable tells which layer this residual site is in.",
                            "Loop over the layers, or over their numbers.",
                        )
                    self.context.avoided.add(group[0].call.code)
                    return self._place(all_sites)
            reused = any(placement.uses_x_later() for placement in group)
            for placement in group:
                placement.reused = reused
            keys |= dict.fromkeys((placement.site for placement in group), key)
        return placements, keys

    def _slot(self, placement: Placement, key: str | None) -> Slot:
        module, site = placement.method.module, placement.site
        by_weight, by_line = (module, site.weight, placement.lane), (placement.statement, placement.lane)
        name = (not key and self.names.get(by_weight)) or self.names.get(by_line)
        if not name:
            path = site.weight.removeprefix(f"{site.block if key else self.paths[module]}.")
            stem = next((part for part in path.split(".")[:-1] if part.isidentifier()), "branch")
            options = (f"{stem}{i or ''}_mhc" for i in range(len(self.names) + 2))
            name = next(o for o in options if o not in self.taken[type(module)] and not hasattr(module, o))
        self.taken[type(module)].add(name)
        self.names[by_weight] = self.names[by_line] = name
        return Slot(module, name, placement.loop_keys()[key] if key else None)
