"""A conversion as JSON, read off the converted model, and put onto a new one without running it.

Modules that were treated alike share a *kind*: their class, the patches of their methods and what was added to them.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from mhc_compile.kernels.private_torch import own_children
from mhc_compile.runtime import extras, patches
from mhc_compile.runtime.callers import READY
from mhc_compile.runtime.classes import generated_class, recipe, swap_class
from mhc_compile.runtime.connection import Connection, Connections
from mhc_compile.runtime.errors import PlanDoesNotFit
from mhc_compile.runtime.groups import set_groups
from mhc_compile.runtime.options import Options
from mhc_compile.runtime.record import LeftAlone, Record, SiteRecord, keep
from mhc_compile.runtime.references import HOOKS, add_hook, hooks_of, itself, references_of
from mhc_compile.runtime.routing import Routing
from mhc_compile.runtime.sites import as_it_is_now
from mhc_compile.runtime.starting import enclosing, spare_routing
from mhc_compile.runtime.streams import Streams
from mhc_compile.runtime.vetting import CONNECTION_NAME, STREAMS_NAME

Plan = dict[str, Any]
_EXTRAS = {
    extra.__name__: extra
    for extra in (extras.explain_width_errors, extras.collapse_hidden_states, extras.hide_routing, spare_routing)
}


def join(*paths: str) -> str:
    return ".".join(filter(None, paths))


def _own_modules(root: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    yield path, root
    for name, child in own_children(root).items():
        if child is not None and not (CONNECTION_NAME.fullmatch(name) or STREAMS_NAME.fullmatch(name)):
            yield from _own_modules(child, join(path, name))


def _width_source(holder: nn.Module, width: int) -> list[Any]:
    """A parameter and its axis that have the trunk's width, so that a plan states no size of its own."""
    found = [(join(path, name), x) for path, m in _own_modules(holder) for name, x in m.named_parameters(recurse=False)]
    fitting = [(name, list(x.shape)) for name, x in found if width in x.shape]
    if not fitting:
        return [None, width]
    name, shape = min(fitting, key=lambda pair: (len(pair[1]), "bias" in pair[0]))
    return [name, len(shape) - 1 - shape[::-1].index(width)]


def _kind(module: nn.Module, paths: Mapping[nn.Module, str], tags: set[str], is_around: bool) -> dict[str, Any]:
    cls, rewrites, added = recipe(type(module))
    routing: dict[str, Any] = {}
    for name, child in own_children(module).items():
        if isinstance(child, Connections):
            routing[name] = {
                "width": _width_source(module, itself(child[0]).width),
                "count": len(child),
                "by_number": list(map(list, child.by_number.items())),
                "otherwise": child.otherwise and paths[child.otherwise.__self__],
            }
        elif isinstance(child := itself(child), Routing):
            routing[name] = {"width": _width_source(module, child.width)}
    references = {name: paths[streams] for name, streams in references_of(module).items() if streams in paths}
    methods = [patches.patch_of(*rewrite) for rewrite in rewrites]
    owner = next(owner for owner in cls.__mro__ if "forward" in vars(owner))
    is_unedited = "forward" not in {rewrite.name for rewrite in rewrites} and not owner.__module__.startswith("torch.")
    kind = {
        "methods": methods + ([patches.patch_of(owner, "forward")] if (routing or references) and is_unedited else []),
        "extras": [name for extra in added for name, known in _EXTRAS.items() if extra is known],
        "routing": routing,
        "references": references,
        "hooks": [[hook.name, paths[hook.streams], hook.at] for hook in hooks_of(module) if hook.streams in paths],
        "tags": {tag: vars(module)[tag] for tag in sorted(tags & vars(module).keys())},
        "length": len(module) if is_around and isinstance(module, nn.ModuleList | nn.Sequential) else 0,
    }
    kind = {key: value for key, value in kind.items() if value}
    kind |= {"ready": dict(sorted(vars(module)[READY].items()))} if READY in vars(module) else {}
    return kind and {"class": cls.__name__, **kind}


def describe(root: nn.Module, record: Record) -> Plan:
    """The plan of a converted model as it is now. The names in `record` are relative to `root`."""
    paths = {module: path for path, module in root.named_modules()}
    paths |= {itself(module): path for module, path in reversed(paths.items())}
    tags = {module.tag for module in paths if isinstance(module, Connections)}
    sites = as_it_is_now(root, record.sites)
    around = {path for site in sites for path in (*enclosing(site.name), *enclosing(site.block))}
    kinds: dict[str, dict[str, Any]] = {}
    for path, module in _own_modules(root):
        if kind := _kind(module, paths, tags, path in around):
            kinds.setdefault(json.dumps(kind), kind | {"at": []})["at"].append(path)

    def described(site: SiteRecord) -> dict[str, Any]:
        index = itself(root.get_submodule(site.name)).index
        return asdict(site) | {"file": site.file and Path(site.file).name, "index": index}

    return {
        "sites": [described(site) for site in sites],
        "left_alone": [[file and Path(file).name, line, reason] for file, line, reason in record.left_alone],
        "kinds": list(kinds.values()),
    }


def class_for(cls: type, kind: dict[str, Any]) -> type:
    """The generated class of a module of this kind."""
    rewrites = tuple(filter(None, (patches.rewrite_of(cls, patch) for patch in kind.get("methods", ()))))
    added = tuple(_EXTRAS[name] for name in kind.get("extras", ()))
    return generated_class(cls, rewrites, added) if rewrites or added else cls


def _is_cut_off(path: str, modules: Mapping[str, nn.Module]) -> bool:
    """Whether it lay in one of the last layers of a list that is shorter now."""
    present = [outer for outer in enclosing(path) if outer in modules]
    rest = path.removeprefix(present[-1]).lstrip(".") if present else ""
    return rest.partition(".")[0].isdigit() and isinstance(modules[present[-1]], nn.ModuleList)


def _match(plan: Plan, modules: Mapping[str, nn.Module], may_differ: Callable[[str], bool]) -> dict[str, Any]:
    """The kind and the new class of each module that is there. Changes nothing."""
    found, classes, seen = {}, dict[Any, type](), set[nn.Module]()
    for number, kind in enumerate(plan["kinds"]):
        for path in kind["at"]:
            if (module := modules.get(path)) is None:
                ends_a_stack = any(name == "collapse_output" for name, *_ in kind.get("hooks", ()))
                if not (may_differ(path) or (_is_cut_off(path, modules) and not ends_a_stack)):
                    raise PlanDoesNotFit(f"the model has no {path}")
                continue
            cls, own = recipe(type(module))[0], kind
            if cls.__name__ != kind["class"]:
                if not may_differ(path) or "ready" not in kind or "routing" in kind:
                    raise PlanDoesNotFit(f"{path or 'the model'} is a {cls.__name__}, not a {kind['class']}")
                own = {"extras": kind.get("extras", ()), "ready": {}}
            if "length" in own and len(module) > own["length"]:  # type: ignore[arg-type]
                raise PlanDoesNotFit(f"{path} has {len(module)} layers, not {own['length']}")  # type: ignore[arg-type]
            if (cls, number) not in classes:
                classes[cls, number] = class_for(cls, own)
            if module not in seen:  # one module may be at several paths
                found[path] = own, classes[cls, number]
            seen.add(module)
    return found


def _builder(holder: nn.Module, name: str, described: Any, options: Options) -> Callable[..., Any]:
    source, axis = described["width"]
    try:
        like = holder.get_parameter(source) if source else next(holder.parameters(), None)
    except AttributeError:
        raise PlanDoesNotFit(f"{type(holder).__name__} has no {source}") from None
    width = getattr(like, "ds_shape", like.shape)[axis] if source and like is not None else min(axis, 1 << 16)
    settings = {key: value for key, value in options.changed().items() if key != "layers"}
    settings |= {} if like is None else {"device": like.device, "dtype": like.dtype}
    if not (STREAMS_NAME.fullmatch(name) or CONNECTION_NAME.fullmatch(name)):
        raise ValueError(f"{name!r} is not a name for routing")
    return partial(Streams if STREAMS_NAME.fullmatch(name) else Connection, width, **settings)


def apply(
    plan: Plan,
    options: Options,
    root: nn.Module,
    modules: Mapping[str, nn.Module],
    may_differ: Callable[[str], bool] = lambda path: False,
) -> Record:
    """Converts `root` as the plan says, and returns the record that it keeps.

    `modules` has its modules under the plan's paths. Where `may_differ`, one may be absent or of another class.
    """
    found, added = _match(plan, modules, may_differ), dict[str, Any]()
    builders = {
        (path, name): (described, _builder(modules[path], name, described, options))
        for path, (kind, _) in found.items()
        for name, described in kind.get("routing", {}).items()
    }
    if sum(abs(described.get("count", 1)) for described, _ in builders.values()) > 2 * len(modules):
        raise ValueError("it has more sites than the model has modules")
    for kind, _ in found.values():
        for target in [*kind.get("references", {}).values(), *(hook[1] for hook in kind.get("hooks", ()))]:
            if target.rpartition(".")[::2] not in builders:
                raise PlanDoesNotFit(f"the model has no place for {target}")

    indices = {site["name"]: site["index"] for site in plan["sites"]}
    for (path, name), (described, build) in builders.items():
        holder, full = modules[path], join(path, name)
        if STREAMS_NAME.fullmatch(name):
            added[full] = build()
            added[full].add_to(holder, name)
        elif "count" in described:
            members = {f"{full}.{i}": build(index=indices.get(f"{full}.{i}", 0)) for i in range(described["count"])}
            added |= members | {full: Connections((), members.values(), name)}
            holder.add_module(name, added[full])
        else:
            added[full] = build(index=indices.get(full, 0))
            holder.add_module(name, added[full])
        added[full].train(holder.training)
    for (path, name), (described, _) in builders.items():
        if "count" in described:
            added[join(path, name)].by_number = dict(described["by_number"])
            added[join(path, name)].otherwise = described["otherwise"] and added[described["otherwise"]].plain_site
    for path, (kind, cls) in found.items():
        _finish(modules[path], kind, cls, added)
    return _keep_record(plan, options, root, {**modules, **added})


def _finish(module: nn.Module, kind: dict[str, Any], cls: type, added: dict[str, Any]) -> None:
    references, tags = kind.get("references", {}), kind.get("tags", {})
    if not all(STREAMS_NAME.fullmatch(name) for name in references) or not all(t.endswith("_mhc_index") for t in tags):
        raise ValueError("it sets an attribute that is not the routing's")
    vars(module).update({name: added[target] for name, target in references.items()} | tags)
    vars(module).update({READY: dict(kind["ready"])} if "ready" in kind else {})
    for name, target, at in reversed(kind.get("hooks", ())):
        add_hook(module, HOOKS[HOOKS.index(name)], added[target], at)
    if "methods" in kind or "extras" in kind:
        extras.leave_fast_paths(module)
        swap_class(module, cls)


def _keep_record(plan: Plan, options: Options, root: nn.Module, modules: dict[str, nn.Module]) -> Record:
    paths, sites = {module: path for path, module in root.named_modules()}, []
    for described in plan["sites"]:
        site = SiteRecord(**{key: value for key, value in described.items() if key != "index"})
        if site.name in modules and site.block in modules:
            sites.append(replace(site, name=paths[modules[site.name]], block=paths[modules[site.block]]))
    record = Record(options, sites, [LeftAlone(*each) for each in plan["left_alone"]], ("before it was saved",))
    set_groups(root, record)
    keep(record, root)
    return record
