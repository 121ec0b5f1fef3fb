"""Keeping the streams once per group of sites, and rebuilding the others by replaying the writes.

A write hangs a `History` on its result. The next read saves that history in place of the streams. If
the history is missing or stale, because something else touched the trunk, the read saves the streams
and starts a new group, so a lost history costs memory and never correctness. A compiler that traces
the backward pass traces the replay with it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from mhc_compile.kernels import ops
from mhc_compile.kernels.private_torch import (
    has_storage,
    in_checkpoint,
    is_plain,
    is_unwritten,
    version,
    watch_for_writes,
)


class History(NamedTuple):
    """Streams, as the first streams of their group and the writes since."""

    tensors: tuple[Tensor, ...]
    """The first streams, then `y` and `h` of each write. These are what autograd saves."""
    slots: tuple[list[Tensor], ...] = ()
    """One for each write, shared with the histories that extend it: its replayed result, until its site takes it."""

    def then(self, y: Tensor, h: Tensor) -> "History":
        return History((*self.tensors, y.detach(), h.detach()), (*self.slots, []))

    def replay(self, text: str, after: Tensor | None = None) -> None:
        if self.slots and not self.slots[-1]:
            first, *writes = self.tensors
            results = ops.write_forward(first, writes[::2], writes[1::2], after, text)
            for slot, streams in zip(self.slots, results, strict=True):
                slot[:] = [streams]


def rebuild(saved: Sequence[Tensor], slots: tuple[list[Tensor], ...], text: str, after: Tensor, take: bool) -> Tensor:
    """The streams of a saved history. The deepest site of a group replays for all of them, and each takes its own."""
    if not slots:
        return saved[0]
    if not slots[-1]:
        History(tuple(saved), slots).replay(text, after)
    return slots[-1].pop() if take else slots[-1][0]


def _holder(x: Tensor) -> Any:
    """The storage outlives the views that module wrappers make. A traced tensor has none, and needs none."""
    return x.untyped_storage() if has_storage(x) else x


def _stamp(x: Tensor) -> tuple[Any, ...] | None:
    if type(x) is not Tensor:
        return (version(x),)
    return (version(x), x.storage_offset(), x.numel(), x.shape[-1]) if x.is_contiguous() else None


def remember(x: Tensor, history: History) -> None:
    if not in_checkpoint():  # such a region drops what it saves, and must save the same tensors when it runs again
        _holder(x).mhc_history = _stamp(x), history
        if is_plain(x):  # an edit through `.data` leaves the version as it is
            watch_for_writes(x)


def forget(x: Tensor) -> None:
    """Makes `x` the start of a group."""
    _holder(x).mhc_history = None, None


def recall_if_unedited(x: Tensor) -> History:
    """For a read, whose own kernels then count as a write."""
    if is_plain(x) and not is_unwritten(x):
        forget(x)
    return recall(x)


def recall(x: Tensor) -> History:
    """How to get `x` back: its history if it has a valid one, else `x` itself as the start of a group."""
    stamp, history = getattr(_holder(x), "mhc_history", (None, None))
    if history is not None and stamp is not None and stamp == _stamp(x) and not in_checkpoint():
        return history
    return History((x.detach(),))
