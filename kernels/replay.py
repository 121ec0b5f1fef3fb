"""Keeping the streams once per group of sites, and rebuilding the others by replaying the writes.

A write hangs a `History` on its result. The next read saves that history in place of the streams. If
the history is missing or stale, because something else touched the trunk, the read saves the streams
and starts a new group, so a lost history costs memory and never correctness. A compiler that traces
the backward pass traces the replay with it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mhc_compile.kernels import ops


@dataclass(frozen=True)
class History:
    """Streams, as the first streams of their group and the writes since."""

    anchor: Tensor
    ys: tuple[Tensor, ...] = ()
    hs: tuple[Tensor, ...] = ()
    slots: tuple[list[Tensor], ...] = ()
    """One for each write, shared with the histories that extend it: its replayed result, until its site takes it."""

    def then(self, y: Tensor, h: Tensor) -> "History":
        return History(self.anchor, (*self.ys, y.detach()), (*self.hs, h.detach()), (*self.slots, []))

    def replay(self, text: str, after: Tensor | None = None) -> None:
        if self.slots and not self.slots[-1]:
            results = ops.write_streams(self.anchor, list(self.ys), list(self.hs), after, text)
            for slot, streams in zip(self.slots, results, strict=True):
                slot[:] = [streams]

    def tensors(self) -> tuple[Tensor, ...]:
        return (self.anchor, *self.ys, *self.hs)

    @classmethod
    def of(cls, tensors: Sequence[Tensor], slots: tuple[list[Tensor], ...]) -> "History":
        """The inverse of `tensors`, which autograd saves."""
        return cls(tensors[0], tuple(tensors[1 : len(slots) + 1]), tuple(tensors[len(slots) + 1 :]), slots)

    def rebuild(self, text: str, after: Tensor | None, take: bool = False) -> Tensor:
        """The streams. The deepest site of a group replays for all of them, and each takes its own."""
        if not self.slots:
            return self.anchor
        self.replay(text, after)
        return self.slots[-1].pop() if take else self.slots[-1][0]


def _holder(x: Tensor) -> Any:
    """The storage outlives the views that module wrappers make. A traced tensor has none, and needs none."""
    return x.untyped_storage() if type(x) is Tensor and not torch._is_functional_tensor(x) else x


def _stamp(x: Tensor) -> tuple[Any, ...] | None:
    if type(x) is not Tensor:
        return (x._version,)
    return (x._version, x.storage_offset(), x.numel(), x.shape[-1]) if x.is_contiguous() else None


def _checkpointing() -> bool:
    """A checkpointed region drops what it saves, and must save the same tensors when it runs again."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def remember(x: Tensor, history: History) -> None:
    if not _checkpointing():
        _holder(x).mhc_history = _stamp(x), history


def forget(x: Tensor) -> None:
    """Makes `x` the start of a group."""
    _holder(x).mhc_history = None, None


def recall(x: Tensor) -> History:
    """How to get `x` back: its history if it has a valid one, else `x` itself as the start of a group."""
    stamp, history = getattr(_holder(x), "mhc_history", (None, None))
    if history is not None and stamp is not None and stamp == _stamp(x) and not _checkpointing():
        return history
    return History(x.detach().flatten(0, -2) if x.ndim > 1 else x.detach().unsqueeze(0))
