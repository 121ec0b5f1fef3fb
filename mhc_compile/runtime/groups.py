"""Chooses the groups of sites that share one saved copy of the streams. `kernels.replay` does the replaying."""

from collections.abc import Sequence
from itertools import groupby

from torch import nn

from mhc_compile.runtime.connection import Connection
from mhc_compile.runtime.options import Options
from mhc_compile.runtime.record import Record


def group_size(options: Options, sites: int, in_flight: int = 1) -> int:
    """Minimises the paper's peak: n for each group and microbatch in flight, and n + 2 for each site being replayed."""
    if options.recompute != "auto":
        return int(options.recompute) or 1
    n = options.streams
    return min(range(1, sites + 1), key=lambda g: (in_flight * n * -(-sites // g) + (n + 2) * g, -g), default=1)


def groups(follows_write: Sequence[bool], sizes: Sequence[int]) -> list[range]:
    """The groups of consecutive sites. A site whose input is not a write's own output starts one."""
    found: list[range] = []
    for i, follows in enumerate(follows_write):
        if follows and found and len(found[-1]) < sizes[i]:
            found[-1] = range(found[-1].start, i + 1)
        else:
            found.append(range(i, i + 1))
    return found


def kept_bytes(connection: Connection, starts_group: bool, itemsize: int) -> int:
    """What a site keeps for the backward pass, per token, beyond what the plain model keeps."""
    spec = connection.spec
    if spec.streams == 1:
        return 0
    tables = spec.logits + spec.dynamic * (spec.logits + spec.streams)
    return itemsize * (connection.width + starts_group * spec.row(connection.width)) + max(4, itemsize) * tables


def set_groups(model: nn.Module, record: Record) -> None:
    for _, members in groupby(sorted(record.sites, key=lambda site: site.stack), lambda site: site.stack):
        connections = [model.get_submodule(site.name) for site in members]
        size = group_size(record.options, len(connections))
        for connection in connections:
            assert isinstance(connection, Connection)
            connection.configure(size)
