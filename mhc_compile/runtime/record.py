"""What a converted model remembers of its conversion."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import fx, nn

from mhc_compile.runtime.options import Options

FORMAT_VERSION = 2
ATTRIBUTE = "mhc_record"
STREAMS = "mhc_streams"
"""The attribute that holds a stack's `Streams`."""


@dataclass
class SiteRecord:
    name: str
    """The path of its connection."""
    stack: int
    layer: int
    block: str
    """The path of the repeated module that it belongs to."""
    file: str | None
    line: int | None
    follows_write: bool
    """Whether its input is the previous site's output, untouched, which a replay can rebuild."""


class LeftAlone(NamedTuple):
    """An add that looks residual and is not converted."""

    file: str | None
    line: int | None
    reason: str


@dataclass
class Record:
    options: Options
    sites: list[SiteRecord]
    """In execution order. A connection that is used at several depths appears once for each."""
    left_alone: list[LeftAlone] = field(default_factory=list)
    checks: tuple[str, ...] = ()
    """How the conversion was checked, and what could not be."""


def keep(record: Record, model: nn.Module) -> None:
    """A `GraphModule` loses its own attributes when it is copied, so one of its children holds the record."""
    is_graph = isinstance(model, fx.GraphModule)
    vars(model.get_submodule(STREAMS) if is_graph else model)[ATTRIBUTE] = record


def records(model: nn.Module) -> dict[str, Record]:
    """The record of each converted model in `model`, which may be a wrapper such as DDP, by its path."""
    holders = {path: module for path, module in model.named_modules() if ATTRIBUTE in vars(module)}
    return {path.removesuffix(STREAMS).rstrip("."): vars(module)[ATTRIBUTE] for path, module in holders.items()}
