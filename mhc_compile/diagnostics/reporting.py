"""What a conversion did: its sites, what it left alone, and the groups for recomputation."""

import linecache
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mhc_compile.kernels import engine
from mhc_compile.runtime.connection import Connection
from mhc_compile.runtime.display import format_table, printable
from mhc_compile.runtime.fusion_notes import Fusion, by_bias
from mhc_compile.runtime.groups import kept_bytes
from mhc_compile.runtime.options import Options
from mhc_compile.runtime.record import LeftAlone, records
from mhc_compile.runtime.sites import LiveSite, sites_of, without_numbers
from mhc_compile.runtime.training import routing_parameters

_MOST_ROWS = 12


@dataclass
class ReportedSite(LiveSite):
    kept_bytes: int
    """Predicted: what it keeps for the backward pass, per token, beyond what the plain model keeps."""
    kernels: str = ""
    """What runs it where the model now is: its kernels, or PyTorch and the reason."""
    fusion: Fusion | None = None
    """Once the backend has compiled it: why it was not fused with the write before it, and with its norm."""

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip() if self.file and self.line else ""


@dataclass(repr=False)
class Report:
    options: Options
    sites: list[ReportedSite]
    """In execution order."""
    left_alone: list[LeftAlone]
    parameters: int
    """How many the conversion added."""
    checks: tuple[str, ...] = ()
    """How the conversion was checked."""

    @property
    def groups(self) -> list[list[ReportedSite]]:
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
            "checks": list(self.checks),
            "parameters": self.parameters,
            "predicted_bytes_per_token": self.predicted_bytes(),
        }

    def __repr__(self) -> str:
        rows = [
            (i, site.stack, site.layer, site.group, site.connection.width, site.name, _place(site), site.source)
            for i, site in enumerate(self.sites)
        ]
        headings = ["site", "stack", "layer", "group", "width", "connection", "add", "source"]
        lines = [
            f"{len(self.sites)} sites, {self.options.streams} streams, {self.options.variant}; "
            f"{self.parameters:,} new parameters.",
            f"{len(self.groups)} recompute groups; predicted {self.predicted_bytes():,} more bytes kept a token.",
            *(f"Kernels: {kernels}." for kernels in dict.fromkeys(site.kernels for site in self.sites)),
            *_fusion_lines(self.sites),
            *(f"Checked {check}." for check in self.checks),
            *(f"Left alone: {_place(entry)}: {entry.reason}." for entry in self.left_alone),
        ]
        return "\n".join(
            [format_table(headings, _folded(rows) if len(rows) > _MOST_ROWS else rows), *map(printable, lines)]
        )


def _fusion_lines(sites: list[ReportedSite]) -> list[str]:
    compiled = {number: site.fusion for number, site in enumerate(sites) if site.fusion}
    numbers: dict[tuple[str, str], list[int]] = {}
    for number, fusion in compiled.items():
        for what, reason in fusion._asdict().items():
            numbers.setdefault((what, reason), []).append(number)
    fused = [len(numbers.pop((what, ""), ())) for what in Fusion._fields]
    lines = [f"Of {len(compiled)} compiled sites, {fused[0]} are fused with the last write and {fused[1]} with a norm."]
    lines += [
        f"No fused {what} at site {', '.join(map(str, at))}: {why}." for (what, why), at in sorted(numbers.items())
    ]
    return lines if compiled else []


def _folded(rows: list[Any]) -> list[Any]:
    """One row for the sites that are the same line in different layers."""
    kinds: dict[Any, list[Any]] = {}
    for row in rows:
        kinds.setdefault((row[1], row[4], without_numbers(row[5]), row[6]), []).append(row)

    def span(values: tuple[Any, ...]) -> str:
        return str(values[0]) if values[0] == values[-1] else f"{values[0]}..{values[-1]}"

    return [
        (
            *map(span, list(zip(*same, strict=True))[:5]),
            f"{name} ({len(same)})" if len(same) > 1 else same[0][5],
            *same[0][6:],
        )
        for (_, _, name, _), same in kinds.items()
    ]


def _place(entry: ReportedSite | LeftAlone) -> str:
    return f"{Path(entry.file).name}:{entry.line}" if entry.file else "-"


def model_dtype(model: nn.Module) -> torch.dtype:
    """The dtype that the trunk is taken to have: that of the embedding, or else of the first weight."""
    tables = [p for module in model.modules() if isinstance(module, nn.Embedding) for p in module.parameters()]
    return next(p.dtype for p in (*tables, *model.parameters()) if p.is_floating_point())


def _kernels(connection: Connection, dtype: torch.dtype, device: torch.device) -> str:
    if connection.spec.streams == 1:
        return "none, because one stream is the plain residual"
    choice = engine.choose(
        connection.spec, connection.width, dtype, device if connection.bias is None else connection.bias.device
    )
    if choice.reason and connection.spec.kernels in ("triton", "cpu"):
        return f'none here, so kernels="{connection.spec.kernels}" will raise, because {choice.reason}'
    return (
        f"PyTorch, because {choice.reason}"
        if choice.reason
        else {"triton": "Triton", "cpu": "generated for this CPU"}[choice.engine]
    )


def report(model: nn.Module) -> Report:
    """Describes a converted model. Printing the result gives a table."""
    live, found, sites = sites_of(model), records(model), list[ReportedSite]()
    dtypes = {path: model_dtype(model.get_submodule(path)) for path in found}
    for site in live:
        own = next(dtypes[path] for path in reversed(dtypes) if not path or site.name.startswith(f"{path}."))
        dtype, starts_group = site.connection.options.stream_dtype or own, not sites or sites[-1].group != site.group
        kept = kept_bytes(site.connection, starts_group, dtype.itemsize)
        fusion = None if site.connection.bias is None else by_bias.get(site.connection.bias)
        sites.append(
            ReportedSite(
                **vars(site),
                kept_bytes=kept,
                kernels=_kernels(site.connection, dtype, next(model.parameters()).device),
                fusion=fusion,
            )
        )
    left_alone = [entry for record in found.values() for entry in record.left_alone]
    added = sum(parameter.numel() for _, parameter in routing_parameters(model))
    return Report(
        next(iter(found.values())).options,
        sites,
        left_alone,
        added,
        tuple(dict.fromkeys(c for r in found.values() for c in r.checks)),
    )
