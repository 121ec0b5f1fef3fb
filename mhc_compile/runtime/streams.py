"""What happens to the streams between sites and after the last one."""

import json
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import is_dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mhc_compile.kernels import autocast
from mhc_compile.kernels.private_torch import (
    assigns,
    in_torch_func,
    is_jit_tracing,
    tree_flatten,
    tree_map_only,
    tree_unflatten,
)
from mhc_compile.runtime import callers, unseen
from mhc_compile.runtime.draws import can_rewind, same_draws
from mhc_compile.runtime.errors import CheckpointMismatch, check_format
from mhc_compile.runtime.options import Options
from mhc_compile.runtime.record import FORMAT_VERSION, STREAMS
from mhc_compile.runtime.routing import Routing
from mhc_compile.runtime.sharded import Layout, is_dtensor
from mhc_compile.runtime.skip import Skip


class _Parts(NamedTuple):
    """A value for each stream that does not have the streams' width, such as a norm's statistics."""

    parts: list[Tensor]
    before: Tensor


def _item(container: Any, key: Any) -> Any:
    if isinstance(container, dict):
        return container.get(key)
    if isinstance(key, str):
        return getattr(container, key, None)
    return container[key] if isinstance(container, tuple | list) and -len(container) <= key < len(container) else None


class Streams(Routing):
    """The streams of one stack. Calling it collapses them.

    Each method passes a tensor of the plain width through as the original model would, so the same code
    serves before the first site, after the last and where layers are skipped.
    """

    def __init__(
        self, width: int, *, device: torch.device | str | None = None, dtype: torch.dtype | None = None, **options: Any
    ) -> None:
        super().__init__(width, Options(**options), dtype)
        spec = self.spec
        self.count, self.row = spec.streams, spec.row(width) if spec.streams > 1 else width
        self.add_parameters(spec.definition.collapse_shapes(spec, self.options.collapse, width), device, dtype)

    def start(self) -> Tensor:
        return self.spec.definition.collapse_start(self.spec, self.width)

    @property
    def touched(self) -> int:
        """The streams that an op on the trunk applies to."""
        return self.spec.definition.trunk_streams(self.spec)

    def is_wide(self, x: Any) -> bool:
        return self.count > 1 and isinstance(x, Tensor) and x.shape[-1:] == (self.row,) and x.is_floating_point()

    def unpack(self, x: Tensor, count: int | None = None) -> Tensor:
        """`[..., n, C]`, or the first `count` streams."""
        size = (count or self.count) * self.width
        return (x if self.row == size else x[..., :size]).unflatten(-1, (count or self.count, self.width))

    def forward(self, value: Any, at: Sequence[Any] | None = None) -> Any:
        """Collapses a tensor of streams. In a tuple, list or dict it collapses the items `at`, or else all that fit."""
        if isinstance(value, Tensor):
            return self._collapse_with_gradient(unseen.settled(value)) if self.is_wide(value) else value
        if isinstance(value, _Parts):
            return torch.stack(value.parts).mean(0)
        if at is None:
            return tree_map_only(Tensor, self.forward, value)
        trunks = [x for key in at if isinstance(x := _item(value, key), Tensor)]
        if is_dataclass(value) and not isinstance(value, dict | type):
            return replace(value, **{key: self(_item(value, key)) for key in at if self.is_wide(_item(value, key))})
        return tree_map_only(Tensor, lambda x: self(x) if any(x is trunk for trunk in trunks) else x, value)

    def _collapse_with_gradient(self, x: Tensor) -> Tensor:
        """A hidden state that is put aside is not on the way to the loss. Under `retain_grad` it gets the trunk's."""
        is_traced = torch.compiler.is_compiling() or in_torch_func() or is_jit_tracing()
        if is_traced or is_dtensor(x) or not (torch.is_grad_enabled() and x.grad_fn):
            return self._collapse(x)
        tap, own = x.view_as(x), list[Tensor]()
        result = self._collapse(tap)
        reference = weakref.ref(result)

        def note(grad: Tensor) -> None:
            own[:] = [grad] if (state := reference()) is not None and state.retains_grad else []

        def add_the_rest(grad: Tensor) -> None:
            if (state := reference()) is not None and state.retains_grad and grad is not None:
                rest = self.unpack(grad - own.pop() if own else grad).sum(-2).to(state.dtype)
                state.grad = rest if state.grad is None else state.grad + rest

        tap.register_hook(note)
        x.register_hook(add_the_rest)
        return result

    def _collapse(self, x: Tensor) -> Tensor:
        if not self.is_wide(x):
            return x
        layout = Layout.of(x) if is_dtensor(x) else None
        x = self.for_model(x if layout is None else layout.local(x))
        # A side consumer may be on another device than the end of the stack.
        parameters = (each if each is None else each.to(x.device) for each in self.exact(x, layout))
        x = self.spec.definition.collapse(self.spec, self.options.collapse, self.unpack(x), *parameters).to(x.dtype)
        return x if layout is None else layout.spread(x)

    def for_model(self, x: Tensor) -> Tensor:
        """Streams in the dtype that the model's own code expects."""
        return x.to(self.model_dtype) if x.dtype == self.options.stream_dtype else x

    def add(self, x: Tensor, value: Tensor) -> Tensor:
        """The trunk `x` with `value`, which has the plain width, added to every stream."""
        return self.each(torch.add, x, shared=[value])

    def collapse_output(self, module: nn.Module, args: Any, output: Any, at: Sequence[Any] | None = None) -> Any:
        """A forward hook for the last block of a stack."""
        return self(output, at)

    def collapse_input(self, module: nn.Module, args: Any) -> Any:
        """A forward pre-hook for a block that was left plain."""
        return (self(args[0]), *args[1:]) if args and self.is_wide(args[0]) else None

    def refuse_input(self, module: nn.Module, args: Any) -> None:
        """A forward pre-hook for a layer that never ran during conversion."""
        if args and self.is_wide(args[0]):
            unseen.refuse()

    def unseen(self, function: Callable[..., Any], *xs: Any, shared: Sequence[Any] = (), how: str = "each") -> Any:
        """`function(*xs, *shared)`, for code that did not meet the streams during conversion.

        `how` is "each" stream, each stream "in place", or "idle" for code that must hand the trunk back untouched.
        """
        if not any(self.is_wide(x) for x in xs):
            return function(*xs, *shared)
        return unseen.run(self, lambda *streams: function(*streams, *shared), xs, how)

    def aside(self, x: Any) -> Any:
        """The collapsed trunk, for such code to look at."""
        return unseen.aside(self, x)

    def settle(self, x: Any) -> None:
        """Carries over to the streams what has been done in place to their copy from `aside`."""
        unseen.settled(x)

    def hooked(self, x: Any) -> Any:
        return unseen.Hooked(self, x) if self.is_wide(x) else x

    without_blocks = staticmethod(callers.without_blocks)

    def unseen_streams(self, x: Any) -> Iterator[Any]:
        """Each stream in turn, for such code to change in place."""
        return unseen.in_place(self, x)

    def refuse(self, *xs: Any) -> None:
        """Stands before such code where it cannot be made right. With `xs`, only if one of them is the streams."""
        if self.count > 1 and (not xs or any(self.is_wide(x) for x in xs)):
            unseen.refuse()

    def plain_site(self, x: Tensor, terms: int = 1) -> tuple[Tensor, Skip]:
        """Stands in for a connection where the stack has ended and the loop goes on."""
        x = self._collapse(x)
        return x, Skip(x, x, x, terms)

    def narrow(self, x: Tensor) -> Tensor:
        """A view with the plain shape, for code that only asks for that."""
        return self.for_model(x[..., : self.width]) if self.is_wide(x) else x

    def split(self, x: Tensor) -> list[Tensor]:
        """A view of each stream."""
        return [x.narrow(-1, i * self.width, self.width) for i in range(self.touched)] if self.is_wide(x) else [x]

    def join(self, parts: Sequence[Tensor], before: Tensor) -> Tensor:
        """The streams `parts`, which were computed from the streams `before`."""
        tail = before[..., self.touched * self.width :]
        if tail.shape[-1]:
            parts = [*parts, tail.reshape(*parts[0].shape[:-1], -1).to(parts[0].dtype)]
        return parts[0] if len(parts) == 1 else autocast.concat(parts)

    def each(self, function: Callable[..., Tensor], *xs: Any, shared: Sequence[Any] = (), how: str = "loop") -> Any:
        """Applies `function(*streams, *shared)` to each stream.

        `how` names a shortcut that holds for the function: "rows" if it treats every token alike and alone,
        "reshape" if it only regroups tokens. All streams draw the same numbers; "random" keeps that so in a graph.
        """
        x = unseen.settled(xs[0].before if isinstance(xs[0], _Parts) else xs[0])
        if not self.is_wide(x):
            xs = tuple(map(self, xs))
            return function(*xs, *shared)
        if how == "reshape" and isinstance(like := function(self.narrow(x), *shared), Tensor):
            return x.reshape(*like.shape[:-1], self.row)
        xs = tuple(each if isinstance(each, _Parts) else self.for_model(each) for each in xs)
        if how == "rows":
            rows = [self.unpack(x, self.touched).flatten(max(-3, -1 - x.ndim), -2) for x in xs]
            if isinstance(result := function(*rows, *shared), Tensor):
                return self.join([result.reshape(*x.shape[:-1], self.touched * self.width)], x)
        if how == "random" and not can_rewind(x.device):
            mapped = torch.vmap(lambda *streams: function(*streams, *shared), -2, -2, randomness="same")
            return self.join([mapped(*(self.unpack(x, self.touched) for x in xs)).flatten(-2)], x)
        by_stream = [
            each.parts
            if isinstance(each, _Parts)
            else [part.clone() for part in self.split(each)] * (1 if self.is_wide(each) else self.touched)
            for each in xs
        ]
        inputs: Any = zip(*by_stream, strict=True)
        results = [
            function(*one, *shared) for one in (same_draws(inputs, x.device) if can_rewind(x.device) else inputs)
        ]
        if isinstance(results[0], Tensor):
            return self._joined(results, x)
        leaves = zip(*(tree_flatten(result)[0] for result in results), strict=True)  # such as the trunk and its sizes
        joined = [self._joined(list(parts), x) if isinstance(parts[0], Tensor) else parts[0] for parts in leaves]
        return tree_unflatten(joined, tree_flatten(results[0])[1])

    def _joined(self, parts: list[Tensor], before: Tensor) -> Any:
        return self.join(parts, before) if parts[0].shape[-1:] == (self.width,) else _Parts(parts, before)

    def get_extra_state(self) -> Tensor:
        """The format and options as JSON. As floats, its bytes survive casting and averaging state dicts."""
        text = json.dumps({"format": FORMAT_VERSION, **self.options.meaning(), "eps": float(self.options.eps)})
        return torch.tensor(list(text.ljust(256).encode()), dtype=torch.float32, device="cpu")

    def add_to(self, owner: nn.Module, name: str) -> None:
        """Makes it a child of `owner`, which then checks a state dict's options before it loads any weight."""
        owner.add_module(name, self)
        owner.register_load_state_dict_pre_hook(partial(self._check_first, name))

    def _check_first(
        self, name: str, owner: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: Any, *_: Any
    ) -> None:
        self.set_extra_state(state_dict.get(f"{prefix}{name}._extra_state"))
        loaded = [x for key, x in state_dict.items() if key.startswith(prefix) and torch.is_tensor(x) and not x.is_meta]
        if loaded and assigns(metadata):  # routing that the checkpoint lacks must not stay on the meta device
            for module in owner.modules():
                if isinstance(module, Routing) and module.bias is not None and module.bias.is_meta:
                    module.to_empty(device=loaded[0].device)

    def set_extra_state(self, state: Tensor | None) -> None:
        if state is None or state.is_meta:
            return
        saved = json.loads(bytes(state.float().round().to(torch.uint8).tolist()))
        check_format(saved.pop("format"))
        ours = self.options.meaning()
        if changes := [f"{name}={value!r}, not {ours[name]!r}" for name, value in saved.items() if value != ours[name]]:
            raise CheckpointMismatch(
                f"This checkpoint was saved with {'; '.join(changes)}. Convert the model with the saved options."
            )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        state_dict.setdefault(prefix + "_extra_state", self.get_extra_state())  # bare parameters load too
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        return f"{self.count} x {self.width}, collapse={self.options.collapse!r}"


def streams_of(module: nn.Module) -> Streams:
    """The streams that a block of a converted model takes and gives, for use in a hook on that block."""
    found = getattr(module, STREAMS, None) or next((m for m in module.modules() if isinstance(m, Streams)), None)
    if found is None:
        raise ValueError(f"This {type(module).__name__} is not a block of a converted model.")
    return found
