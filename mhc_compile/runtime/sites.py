"""The sites of a converted model, each with its connection and its recompute group."""

from dataclasses import dataclass, replace

from torch import nn

from mhc_compile.runtime.connection import Connection
from mhc_compile.runtime.groups import groups
from mhc_compile.runtime.record import SiteRecord, records


@dataclass
class LiveSite(SiteRecord):
    connection: Connection
    group: int


def _connection(model: nn.Module, name: str) -> Connection:
    """The connection at `name`. PEFT may have put a trainable copy beside it, which comes last."""
    return [module for module in model.get_submodule(name).modules() if isinstance(module, Connection)][-1]


def sites_of(model: nn.Module) -> list[LiveSite]:
    """In execution order, under the paths of `model`, which may hold several converted models."""
    found = records(model)
    if not found:
        raise ValueError("This model has not been transformed. Call mhc.transform(model) first.")
    sites: list[LiveSite] = []
    for path, record in found.items():
        root, first_stack = model.get_submodule(path), max((site.stack + 1 for site in sites), default=0)
        connections = [_connection(root, site.name) for site in record.sites]
        spans = groups([site.follows_write for site in record.sites], [c.spec.group for c in connections])
        for number, span in enumerate(spans, sites[-1].group + 1 if sites else 0):
            for i in span:
                site = record.sites[i]
                name, block = (f"{path}.{part}".strip(".") for part in (site.name, site.block))
                site = replace(site, name=name, block=block, stack=first_stack + site.stack)
                sites.append(LiveSite(**vars(site), connection=connections[i], group=number))
    return sites
