"""Adds connections, streams and generated classes to a model, in a way that can be undone."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import fx, nn
from torch.fx import Node

from mhc_compile.passes.capture.facts import facts
from mhc_compile.passes.capture.untouched import snapshot
from mhc_compile.passes.detect.candidates import Site
from mhc_compile.passes.detect.places import module_of
from mhc_compile.passes.detect.plan import Plan
from mhc_compile.passes.source.rewrite import Slot, SourcePlan
from mhc_compile.runtime import extras, private_transformers
from mhc_compile.runtime.callers import READY
from mhc_compile.runtime.classes import generated_class, swap_class
from mhc_compile.runtime.connection import Connection, Connections
from mhc_compile.runtime.options import Options
from mhc_compile.runtime.record import STREAMS
from mhc_compile.runtime.references import add_hook
from mhc_compile.runtime.starting import protect
from mhc_compile.runtime.streams import Streams


@contextmanager
def rolled_back_on_error(model: nn.Module) -> Iterator[None]:
    classes, restore = {module: type(module) for module in model.modules()}, snapshot(model)
    try:
        yield
    except BaseException:
        restore()
        for module, cls in classes.items():
            module.__class__ = cls
        raise


def build(kind: Any, trunk: Node, options: Options, training: bool, **extra: Any) -> Any:
    """A `Connection` or `Streams` for the value `trunk`, on its device."""
    found = facts(trunk)
    settings = {name: value for name, value in options.changed().items() if name != "layers"}
    return kind((found.shape or (0,))[-1], device=found.device, dtype=found.dtype, **settings, **extra).train(training)


def attach(model: nn.Module, plan: Plan, source: SourcePlan, options: Options) -> tuple[dict[Site, str], list[str]]:
    """Returns the paths of each site's connection and of each stack's streams."""
    connections: dict[Slot, Connection] = {}
    streams: dict[int, Streams] = {}
    more: dict[nn.Module, dict[Any, None]] = defaultdict(dict)
    for stack, home in zip(plan.stacks, source.homes, strict=True):
        for index, site in enumerate(stack):
            if (slot := source.slots[site]) not in connections:
                connections[slot] = build(Connection, site.x, options, slot.module.training, index=index)
                connections[slot].may_be_absent = site.on_weights
        if id(home) not in streams:
            streams[id(home)] = build(Streams, stack[-1].end, options, home.module.training)
            streams[id(home)].add_to(home.module, home.name)
            for user, name in home.users.items():
                vars(user)[name] = streams[id(home)]  # a reference, not a child: the state dict lists it once
            if home.exit is not None:
                returned = [path[0] for path in source.guards.returns.get(home.exit, ()) if len(path) == 1]
                keys = home.exit_items or returned or None
                add_hook(home.exit, "collapse_output", streams[id(home)], keys)
            hooks = dict.fromkeys(source.guards.never_ran.items(), "refuse_input")
            hooks |= dict.fromkeys(source.guards.left_plain.items(), "collapse_input")
            for (layer, caller), hook in hooks.items():
                if caller is home.module or caller in home.blocks:
                    add_hook(layer, hook, streams[id(home)])
            if type(home.module).forward is not nn.Module.forward:
                more[home.module][extras.explain_width_errors] = None

    by_attribute = defaultdict(list)
    for slot in connections:
        by_attribute[slot.module, slot.name].append(slot)
    for (module, name), slots in by_attribute.items():
        layers = [slot.layer for slot in slots if slot.layer is not None]
        members = [connections[slot] for slot in slots]
        module.add_module(name, Connections(layers, members, name) if layers else members[0])
        if layers and options.layers is not None:
            home = next(
                h
                for stack, h in zip(plan.stacks, source.homes, strict=True)
                if slots[0] in map(source.slots.get, stack)
            )
            getattr(module, name).otherwise = streams[id(home)].plain_site

    paths = {module: name for name, module in model.named_modules()}
    for home in source.homes:
        around = [m for m in _ancestors(model, paths[home.module]) if private_transformers.is_model(m)]
        if around:
            more[around[-1]][extras.collapse_hidden_states] = None
    blocks = set[nn.Module]().union(*(home.blocks for home in source.homes))
    for module in {m for home in source.homes for m in _ancestors(model, paths[home.module])} - blocks:
        passing = {name: True for home in source.homes for owner, name in home.passers if owner is module}
        vars(module)[READY] = passing | source.guards.ready.get(module, {})
    for module in {home.module for home in source.homes} | {slot.module for slot in connections}:
        if isinstance(module, nn.Sequential):
            more[module][extras.hide_routing] = None
    rewrites = source.rewrites()
    for module in rewrites.keys() | more.keys():
        extras.leave_fast_paths(module)
        cls: Any = type(module)
        swap_class(module, generated_class(cls, rewrites.get(module, ()), tuple(more.get(module, ()))))
    protect(model)
    site_paths = {site: paths[connections[source.slots[site]]] for site in plan.sites}
    return site_paths, [paths[streams[id(home)]] for home in source.homes]


def _ancestors(model: nn.Module, path: str) -> list[nn.Module]:
    parts = path.split(".") if path else []
    return [model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts) + 1)]


def attach_to_graph(model: fx.GraphModule, plan: Plan, options: Options) -> tuple[dict[Site, str], list[str]]:
    """Like `attach`, for a traced model, whose modules have no code of their own to edit."""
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
    return paths, streams
