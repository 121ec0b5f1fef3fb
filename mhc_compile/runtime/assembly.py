"""Finishes a model whose connections were placed in its source, by `mhc-compile` or by hand."""

import re
from itertools import zip_longest
from typing import Any

from torch import nn

from mhc_compile.kernels.private_torch import own_children
from mhc_compile.runtime.classes import extend_class
from mhc_compile.runtime.connection import Connection, Connections
from mhc_compile.runtime.extras import explain_width_errors
from mhc_compile.runtime.groups import set_groups
from mhc_compile.runtime.record import STREAMS, Record, SiteRecord, keep
from mhc_compile.runtime.routing import Routing
from mhc_compile.runtime.starting import protect
from mhc_compile.runtime.streams import Streams


def _layers(module: nn.Module) -> list[list[Connection]]:
    """The connections of each block, in the order in which they are taken to run."""
    children = list(module.children())
    inline = zip_longest(*(child for child in children if isinstance(child, Connections)))
    own: list[Any] = [
        [child for child in children if isinstance(child, Connection)],
        *([c for c in row if c] for row in inline),
    ]
    blocks = [
        child
        for child in children
        if not isinstance(child, Routing | Connections) and STREAMS not in own_children(child)
    ]
    return [layer for layer in own if layer] + [layer for block in blocks for layer in _layers(block)]


def _block(path: str) -> str:
    """The path of the numbered module around a connection."""
    found = re.match(r"(.*?\b\d+)\.", path)
    return found[1] if found else path.rpartition(".")[0]


def start_stack(module: nn.Module, *, trunk_ops: bool = False) -> None:
    """Makes one stack of the connections in `module`. Call it at the end of `__init__`.

    It numbers them, sets their starting values and recompute groups, and adds `module.mhc_streams`, which
    collapses the streams. `trunk_ops` tells the report that ops between the sites rule out replaying.
    """
    layers = _layers(module)
    if not layers:
        raise ValueError(f"{type(module).__name__} holds no Connection.")
    routing = {parameter for layer in layers for connection in layer for parameter in connection.parameters()}
    like = next(p for p in module.parameters() if p not in routing and p.is_floating_point())
    paths, sites = {child: path for path, child in module.named_modules()}, list[SiteRecord]()
    for number, layer in enumerate(layers):
        for connection in layer:
            connection.index = len(sites)
            connection.to(like.device, like.dtype).reset_parameters()
            sites.append(
                SiteRecord(
                    paths[connection], 0, number, _block(paths[connection]), None, None, bool(sites) and not trunk_ops
                )
            )
    first = layers[0][0]
    streams = Streams(first.width, device=like.device, dtype=like.dtype, **first.options.changed())
    for child in paths:
        if (
            child is not module
            and not type(child).__module__.startswith(("torch.", "mhc_compile."))
            and STREAMS not in own_children(child)
        ):
            vars(child).setdefault(STREAMS, streams)  # a reference, not a child: the state dict lists it once
    streams.add_to(module, STREAMS)
    record = Record(first.options, sites, checks=("by the command that wrote its file, if one did",))
    keep(record, module)
    set_groups(module, record)
    protect(module)
    if type(module).forward is not nn.Module.forward:
        extend_class(module, explain_width_errors)
