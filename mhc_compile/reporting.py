"""What a conversion did: its sites, what it left alone, and the groups for recomputation."""

import linecache
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from rich import box, filesize
from rich.console import Console
from rich.table import Table
from rich.text import Text
from torch import nn

from mhc_compile.connection import Connection
from mhc_compile.kernels import engine
from mhc_compile.options import Options
from mhc_compile.passes import recompute
from mhc_compile.record import LeftAlone, SiteRecord, records
from mhc_compile.training import routing_parameters


@dataclass
class Site(SiteRecord):
    connection: Connection
    group: int
    kept_bytes: int
    """Predicted: what it keeps for the backward pass, per token, beyond what the plain model keeps."""
    kernels: str
    """What runs it where the model now is: "Triton", or PyTorch and the reason."""

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip() if self.file and self.line else ""


@dataclass(repr=False)
class Report:
    options: Options
    sites: list[Site]
    """In execution order."""
    left_alone: list[LeftAlone]
    parameters: int
    """How many the conversion added."""

    @property
    def groups(self) -> list[list[Site]]:
        """The sites that share one saved copy of the streams."""
        return [list(sites) for _, sites in groupby(sorted(self.sites, key=lambda s: s.group), lambda s: s.group)]

    def predicted_bytes(self, tokens: int = 1) -> int:
        """The activations kept for the backward pass beyond the plain model's."""
        return tokens * sum(site.kept_bytes for site in self.sites)

    def to_dict(self) -> dict[str, Any]:
        sites = [vars(site) | {"width": site.connection.width, "source": site.source} for site in self.sites]
        return {
            "options": self.options.meaning(),
            "sites": [{key: value for key, value in site.items() if key != "connection"} for site in sites],
            "left_alone": [entry._asdict() for entry in self.left_alone],
            "parameters": self.parameters,
            "predicted_bytes_per_token": self.predicted_bytes(),
        }

    def __repr__(self) -> str:
        rows = [
            (i, site.stack, site.layer, site.group, site.connection.width, site.name, _place(site), site.source)
            for i, site in enumerate(self.sites)
        ]
        lines = [
            format_table(["site", "stack", "layer", "group", "width", "connection", "add", "source"], rows),
            f"{len(self.sites)} sites, {self.options.streams} streams, {self.options.variant}; "
            f"{self.parameters:,} new parameters.",
            f"{len(self.groups)} recompute groups; predicted {self.predicted_bytes():,} more bytes kept a token.",
            *(f"Kernels: {kernels}." for kernels in dict.fromkeys(site.kernels for site in self.sites)),
            *(f"Left alone: {_place(entry)}: {entry.reason}." for entry in self.left_alone),
        ]
        return "\n".join(lines)


def _place(entry: Site | LeftAlone) -> str:
    return f"{Path(entry.file).name}:{entry.line}" if entry.file else "-"


def format_bytes(count: float) -> str:
    return filesize.decimal(int(count))


def format_table(headings: list[str], rows: list[Any]) -> str:
    table = Table(*headings, box=box.ASCII2, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    console = Console(width=1000, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        console.print(table)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def _connection(model: nn.Module, name: str) -> Connection:
    """The connection at `name`. PEFT may have put a trainable copy beside it, which comes last."""
    return [module for module in model.get_submodule(name).modules() if isinstance(module, Connection)][-1]


def model_dtype(model: nn.Module) -> torch.dtype:
    """The dtype that the trunk is taken to have: that of the embedding, or else of the first weight."""
    tables = [p for module in model.modules() if isinstance(module, nn.Embedding) for p in module.parameters()]
    return next(p.dtype for p in (*tables, *model.parameters()) if p.is_floating_point())


def _kernels(connection: Connection, dtype: torch.dtype) -> str:
    if connection.spec.streams == 1:
        return "none, because one stream is the plain residual"
    choice = engine.choose(connection.spec, connection.width, dtype, connection.bias.device)
    return f"PyTorch, because {choice.reason}" if choice.reason else "Triton"


def report(model: nn.Module) -> Report:
    """Describes a converted model. Printing the result gives a table."""
    found = records(model)
    if not found:
        raise ValueError("This model has not been transformed. Call mhc.transform(model) first.")
    sites: list[Site] = []
    for path, record in found.items():
        root, first_stack = model.get_submodule(path), max((site.stack + 1 for site in sites), default=0)
        dtype = record.options.stream_dtype or model_dtype(root)
        connections = [_connection(root, site.name) for site in record.sites]
        follows = [site.follows_write for site in record.sites]
        first_group = sites[-1].group + 1 if sites else 0
        for number, group in enumerate(recompute.groups(follows, [c.spec.group for c in connections]), first_group):
            for i in group:
                site, kept = record.sites[i], recompute.kept_bytes(connections[i], i == group.start, dtype.itemsize)
                name, block = (f"{path}.{part}".strip(".") for part in (site.name, site.block))
                site = replace(site, name=name, block=block, stack=first_stack + site.stack)
                sites.append(
                    Site(
                        **vars(site),
                        connection=connections[i],
                        group=number,
                        kept_bytes=kept,
                        kernels=_kernels(connections[i], dtype),
                    )
                )
    left_alone = [entry for record in found.values() for entry in record.left_alone]
    return Report(
        next(iter(found.values())).options, sites, left_alone, sum(p.numel() for _, p in routing_parameters(model))
    )
