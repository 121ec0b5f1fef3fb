"""What a site computes, in a form that can travel through a graph as one string."""

import zlib
from ast import literal_eval
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from mhc_compile.kernels.variants import VARIANTS, Variant

MAX_STREAMS = 8

_SOURCES = sorted(path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".jinja"))
REVISION = f"{zlib.crc32(b''.join(path.read_bytes() for path in _SOURCES)):x}"
"""Leads every spec's text. torch caches a compiled graph by its ops' arguments, not by what the ops expand to."""


@dataclass(frozen=True)
class Spec:
    """The maths of one site, and how to run it."""

    streams: int = 4
    variant: str = "mhc"
    dynamic: bool = True
    sinkhorn_iters: int = 20
    eps: float = 0.0
    mix_tanh: bool = False
    mix_top_k: int | None = None
    kernels: str = "auto"
    group: int = 1
    """Sites that share one saved copy of the streams."""

    if TYPE_CHECKING:  # derived from the fields once, because every call of a site reads them

        @property
        def text(self) -> str: ...
        @property
        def definition(self) -> Variant: ...

    def __post_init__(self) -> None:
        text = " ".join([REVISION, *(f"{name}={value!r}" for name, value in self.__getstate__().items())])
        vars(self).update(text=text, definition=VARIANTS[self.variant])

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @property
    def logits(self) -> int:
        """Of a token: n for the read, n for the write, and those of the mix."""
        return self.streams * (2 + self.definition.mix_rows(self.streams))

    @property
    def coefficients(self) -> int:
        """Of a token: n read weights, n write weights and the n * n entries of the mix."""
        return self.streams * (2 + self.streams)

    @property
    def tail(self) -> int:
        """Columns after the streams of each token."""
        return self.definition.tail

    def width(self, x: Any) -> int:
        return (x.shape[-1] - self.definition.tail) // self.streams

    def row(self, width: int) -> int:
        """The last dimension of the trunk."""
        return self.streams * width + self.definition.tail


@cache
def decode(text: str) -> Spec:
    pairs = (item.split("=") for item in text.split()[1:])
    return Spec(**{name: literal_eval(value) for name, value in pairs})


def routing_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the routing parameters and coefficients that go with streams of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32
