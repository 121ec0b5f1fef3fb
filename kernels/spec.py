"""What a site computes, in a form that can travel through a graph as one string."""

import zlib
from ast import literal_eval
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

MAX_STREAMS = 8
PENDING_COLUMNS = 2 * MAX_STREAMS

REVISION = f"{zlib.crc32(b''.join(path.read_bytes() for path in sorted(Path(__file__).parent.glob('*.py')))):x}"
"""Leads every encoded spec. torch caches a compiled graph by its ops' arguments, not by what the ops expand to."""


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

    @property
    def logits(self) -> int:
        return self.streams * (self.streams + 2)

    @property
    def single_pass(self) -> bool:
        return self.variant == "single-pass"

    @property
    def constrained(self) -> bool:
        """Whether the mix goes through Sinkhorn and the streams share one norm."""
        return self.variant != "hc"

    @property
    def tail(self) -> int:
        """Columns after the streams of each token, which hold the pending read weights."""
        return PENDING_COLUMNS if self.single_pass else 0

    def width(self, x: Tensor) -> int:
        return (x.shape[-1] - self.tail) // self.streams

    def row(self, width: int) -> int:
        return self.streams * width + self.tail

    def encode(self) -> str:
        return " ".join([REVISION, *(f"{field.name}={getattr(self, field.name)!r}" for field in fields(self))])


@cache
def decode(text: str) -> Spec:
    pairs = (item.split("=") for item in text.split()[1:])
    return Spec(**{name: literal_eval(value) for name, value in pairs})


class Norm(NamedTuple):
    """A branch's first norm, fused into the read."""

    kind: str
    """"rms" or "layer"."""
    eps: float
    weight: Tensor | None
    bias: Tensor | None
    dtype: torch.dtype


def routing_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the routing parameters and coefficients that go with streams of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32
