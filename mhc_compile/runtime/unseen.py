"""Runs a line that did not meet the streams during conversion. `passes/source/guards.py` chooses how."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mhc_compile.kernels.private_torch import tree_flatten, tree_leaves, tree_unflatten, version
from mhc_compile.runtime.draws import same_draws
from mhc_compile.runtime.places import refusal

if TYPE_CHECKING:
    from mhc_compile.runtime.streams import Streams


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


def aside(streams: "Streams", function: Callable[..., Any], xs: Sequence[Any], idle: bool) -> Any:
    """Calls `function` once, on the collapsed streams, which it must not change. If `idle`, it must return one."""
    plain = [_watchable(streams(x)) if streams.is_wide(x) else x for x in xs]
    before, result = _versions(plain), function(*plain)
    leaves, structure = tree_flatten(result)
    sources = [next((x for x, given in zip(xs, plain, strict=True) if leaf is given), leaf) for leaf in leaves]
    is_idle = all(
        source is not leaf or not isinstance(leaf, Tensor) for source, leaf in zip(sources, leaves, strict=True)
    )
    if _versions(plain) != before or (idle and not is_idle):
        refuse()
    return tree_unflatten(sources, structure) if idle else result


def in_place(streams: "Streams", x: Any) -> Iterator[Any]:
    """A copy of each stream to change. The changes then go into `x`."""
    if not streams.is_wide(x):
        yield x
        return
    parts = _copies(streams, x)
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
    if how in ("aside", "idle"):
        return aside(streams, function, xs, how == "idle")
    return each(streams, function, xs, how == "in place")
