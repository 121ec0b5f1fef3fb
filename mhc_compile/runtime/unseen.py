"""Runs a line that did not meet the streams during conversion. `passes/source/guards.py` chooses how."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from mhc_compile.kernels.private_torch import in_torch_func, tree_flatten, tree_leaves, tree_unflatten, version
from mhc_compile.runtime.draws import can_rewind, same_draws
from mhc_compile.runtime.places import refusal

if TYPE_CHECKING:
    from mhc_compile.runtime.streams import Streams


_ASIDE = "mhc_aside"


def refuse() -> None:
    raise refusal("Code that did not run during conversion met the streams, and cannot be applied to each: `{line}`.")


def _versions(values: Sequence[Any]) -> list[int]:
    return [version(x) for x in values if isinstance(x, Tensor) and not x.is_inference()]


def _watchable(x: Tensor) -> Tensor:
    """A contiguous copy that counts its changes, which a tensor made in inference mode does not."""
    with torch.inference_mode(False) if x.is_inference() else nullcontext():
        return x.clone(memory_format=torch.contiguous_format)


def _copies(streams: "Streams", x: Any) -> list[Any]:
    if not streams.is_wide(x):
        return [x] * streams.touched
    return [_watchable(streams.for_model(part)) for part in streams.split(x)]


def aside(streams: "Streams", x: Any) -> Any:
    """A collapsed copy. If the code then edits it in place, `settled` carries the edit over to the streams."""
    x = settled(x)
    if not streams.is_wide(x) or not can_rewind(x.device) or in_torch_func() or x.is_meta:
        return streams(x)
    copy = streams(x)
    vars(x)[_ASIDE] = streams, copy
    return copy


def settled(x: Any) -> Any:
    if torch.compiler.is_compiling() or _ASIDE not in getattr(x, "__dict__", ()):
        return x
    streams, copy = vars(x).pop(_ASIDE)
    with torch.no_grad():  # a checkpointed block looks only the first time, and must save the same tensors again
        before = streams(x)
        is_same = _versions([copy]) == _versions([before]) and torch.equal(copy.nan_to_num(), before.nan_to_num())
    return x if is_same else x.copy_(streams.add(x, copy - streams(x)))


def idle(streams: "Streams", function: Callable[..., Any], xs: Sequence[Any]) -> Any:
    """Calls `function` once, on the collapsed streams, which it must hand back untouched."""
    plain = [_watchable(streams(x)) if streams.is_wide(x) else x for x in xs]
    before, (leaves, structure) = _versions(plain), tree_flatten(function(*plain))
    sources = [next((x for x, given in zip(xs, plain, strict=True) if leaf is given), leaf) for leaf in leaves]
    if _versions(plain) != before or any(
        a is b and isinstance(a, Tensor) for a, b in zip(sources, leaves, strict=True)
    ):
        refuse()
    return tree_unflatten(sources, structure)


class Hooked(NamedTuple):
    """Stands for the streams where a gradient hook is put on the trunk. The hook sees the plain trunk's gradient."""

    streams: "Streams"
    x: Tensor

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> Any:
        streams = self.streams

        def on_streams(grad: Tensor) -> Tensor | None:
            total = streams.unpack(grad, streams.touched).sum(-2)
            changed = hook(total.clone())
            return None if changed is None else streams.add(grad, (changed - total) / streams.touched)

        return self.x.register_hook(on_streams)


def in_place(streams: "Streams", x: Any) -> Iterator[Any]:
    """A copy of each stream to change. The changes then go into `x`."""
    if not streams.is_wide(x):
        yield x
        return
    parts = _copies(streams, settled(x))
    yield from same_draws(parts, x.device)
    x.copy_(streams.join(parts, x))


def each(streams: "Streams", function: Callable[..., Any], xs: Sequence[Any], changes: bool) -> Any:
    """What has the trunk's width is computed for each stream, and anything else from the collapsed streams.

    `changes` says that the function edits its first input in place, perhaps out of autograd's sight.
    """
    first = next(x for x in xs if streams.is_wide(x))
    by_input = [_copies(streams, x) for x in xs]
    before, results, plain = [_versions(parts) for parts in by_input], [], list[Any]()
    for inputs in same_draws([*zip(*by_input, strict=True), None], first.device):
        if inputs is not None:
            results.append(tree_flatten(function(*inputs)))
        elif any(isinstance(leaf, Tensor) and leaf.shape[-1:] != (streams.width,) for leaf in results[0][0]):
            plain = tree_leaves(function(*map(streams, xs)))
    for x, parts, versions in zip(xs, by_input, before, strict=True):
        if streams.is_wide(x) and (_versions(parts) != versions or (changes and x is xs[0])):
            x.copy_(streams.join(parts, x))

    def joined(i: int) -> Any:
        parts = [leaves[i] for leaves, _ in results]
        for x, given in zip(xs, by_input, strict=True):
            if all(part is copy for part, copy in zip(parts, given, strict=True)):
                return x
        if not isinstance(parts[0], Tensor):
            return parts[0]
        if parts[0].shape[-1:] == (streams.row,):  # the line has run sites on each stream
            refuse()
        return streams.join(parts, first) if parts[0].shape[-1:] == (streams.width,) else plain[i]

    return tree_unflatten([joined(i) for i in range(len(results[0][0]))], results[0][1])


def run(streams: "Streams", function: Callable[..., Any], xs: Sequence[Any], how: str) -> Any:
    if torch.compiler.is_compiling():  # a graph can neither rewind generators nor watch for changes
        return torch.compiler.disable(run)(streams, function, xs, how)
    xs = [settled(x) for x in xs]
    if how == "idle":
        return idle(streams, function, xs)
    return each(streams, function, xs, how == "in place")
