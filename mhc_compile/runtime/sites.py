"""The sites of a converted model, each with its connection and its recompute group."""

import re
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from torch import nn

from mhc_compile.runtime.connection import Connection, Connections
from mhc_compile.runtime.groups import groups
from mhc_compile.runtime.record import SiteRecord, records


@dataclass
class LiveSite(SiteRecord):
    connection: Connection
    group: int


def _connection(model: nn.Module, name: str) -> Connection:
    """The connection at `name`. PEFT may have put a trainable copy beside it, which comes last."""
    return [module for module in model.get_submodule(name).modules() if isinstance(module, Connection)][-1]


def without_numbers(path: str) -> str:
    return re.sub(r"\d+", "*", path)


def _served(connections: Connections, owner: str, modules: dict[str, nn.Module]) -> dict[nn.Module, list[str]]:
    """The paths of the layers that each connection of an inline site serves now."""
    served: dict[nn.Module, list[str]] = {}
    for path, layer in modules.items():
        if connections.tag in vars(layer) and (not owner or path.startswith(f"{owner}.")):
            served.setdefault(connections.of(layer), []).append(path)
    return served


def _is_unchanged(found: list[tuple[str, str]], recorded: list[SiteRecord], order: dict[str, int]) -> bool:
    """Whether the same connections are there, and those of a site that is inline in a loop serve its layers in turn."""
    in_turn = all(
        order.get(a, 0) <= order.get(b, 0)
        for (a, one), (b, other) in pairwise(found)
        if one.rpartition(".")[0] == other.rpartition(".")[0]
    )
    return in_turn and sorted(name for _, name in found) == sorted({site.name for site in recorded})


def as_it_is_now(root: nn.Module, recorded: list[SiteRecord]) -> list[SiteRecord]:
    """The recorded sites or, once layers have been deleted, copied or moved, the present ones in the modules' order."""
    modules = dict(root.named_modules(remove_duplicate=False))
    order, kinds = {path: i for i, path in enumerate(modules)}, dict[str, list[SiteRecord]]()
    for site in recorded:
        kinds.setdefault(without_numbers(site.name), []).append(site)
    found, served_by = [], dict[str, Any]()  # the block and the name of each present site
    for path, module in modules.items():
        if like := kinds.get(without_numbers(path)):
            holder, layers = path.rpartition(".")[0], [path]
            if isinstance(members := modules[holder], Connections):
                served = served_by.get(holder) or _served(members, holder.rpartition(".")[0], modules)
                served_by[holder], layers = served, served.get(module, []) if served else layers
            found += [(".".join(layer.split(".")[: like[0].block.count(".") + 1]), path) for layer in layers]
    if _is_unchanged(found, recorded, order):
        return recorded

    def template(name: str) -> SiteRecord:
        like = kinds[without_numbers(name)]
        return next((site for site in like if site.name == name), like[-1])

    rank = {kind: i for i, kind in enumerate(kinds)}
    found.sort(key=lambda pair: (template(pair[1]).stack, order.get(pair[0], 0), rank[without_numbers(pair[1])]))
    sites, numbered = list[SiteRecord](), dict[int, dict[str, int]]()
    for block, name in found:
        site = template(name)
        numbers = numbered.setdefault(site.stack, {})
        follows = bool(numbers) and kinds[without_numbers(name)][-1].follows_write
        layer = numbers.setdefault(block, len(numbers))
        sites.append(replace(site, name=name, block=block, layer=layer, follows_write=follows))
    return sites


def sites_of(model: nn.Module) -> list[LiveSite]:
    """In execution order, under the paths of `model`, which may hold several converted models."""
    found = records(model)
    if not found:
        raise ValueError("This model has not been transformed. Call mhc.transform(model) first.")
    sites: list[LiveSite] = []
    for path, record in found.items():
        root, first_stack = model.get_submodule(path), max((site.stack + 1 for site in sites), default=0)
        present = as_it_is_now(root, record.sites)
        connections = [_connection(root, site.name) for site in present]
        spans = groups([site.follows_write for site in present], [c.spec.group for c in connections])
        for number, span in enumerate(spans, sites[-1].group + 1 if sites else 0):
            for i in span:
                site = present[i]
                name, block = (f"{path}.{part}".strip(".") for part in (site.name, site.block))
                site = replace(site, name=name, block=block, stack=first_stack + site.stack)
                sites.append(LiveSite(**vars(site), connection=connections[i], group=number))
    return sites
