"""What happens to the streams between sites and after the last one."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mhc_compile.kernels import autocast
from mhc_compile.kernels.private_torch import tree_map_only
from mhc_compile.runtime.errors import CheckpointMismatch
from mhc_compile.runtime.options import Options
from mhc_compile.runtime.routing import Routing
from mhc_compile.runtime.skip import Skip

FORMAT_VERSION = 1


def check_format(version: object) -> None:
    if version != FORMAT_VERSION:
        raise CheckpointMismatch(
            f"This checkpoint has mHC format {version}, and this release reads format {FORMAT_VERSION}. "
            "Upgrade mhc-compile."
        )


class _Parts(NamedTuple):
    """A value for each stream that does not have the streams' width, such as a norm's statistics."""

    parts: list[Tensor]
    before: Tensor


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

    def is_wide(self, x: Tensor) -> bool:
        return self.count > 1 and x.ndim > 0 and x.shape[-1] == self.row and x.is_floating_point()

    def unpack(self, x: Tensor, count: int | None = None) -> Tensor:
        """`[..., n, C]`, or the first `count` streams."""
        size = (count or self.count) * self.width
        return (x if self.row == size else x[..., :size]).unflatten(-1, (count or self.count, self.width))

    def forward(self, value: Any) -> Any:
        """Collapses a tensor of streams, or each one in a tuple, list or dict."""
        return self._collapse(value) if isinstance(value, Tensor) else tree_map_only(Tensor, self._collapse, value)

    def _collapse(self, x: Tensor) -> Tensor:
        if not self.is_wide(x):
            return x
        x = self.for_model(x)
        # A side consumer may be on another device than the end of the stack.
        parameters = (parameter if parameter is None else parameter.to(x.device) for parameter in self.exact(x))
        return self.spec.definition.collapse(self.spec, self.options.collapse, self.unpack(x), *parameters).to(x.dtype)

    def for_model(self, x: Tensor) -> Tensor:
        """Streams in the dtype that the model's own code expects."""
        return x.to(self.model_dtype) if x.dtype == self.options.stream_dtype else x

    def collapse_output(self, module: nn.Module, args: Any, output: Any) -> Any:
        """A forward hook for the last block of a stack."""
        return self(output)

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
        "reshape" if it only regroups tokens. "random" gives all streams the same dropout mask.
        """
        x = xs[0].before if isinstance(xs[0], _Parts) else xs[0]
        if not self.is_wide(x):
            return function(*xs, *shared)
        if how == "reshape":
            return x.reshape(*function(self.narrow(x), *shared).shape[:-1], self.row)
        xs = tuple(each if isinstance(each, _Parts) else self.for_model(each) for each in xs)
        if how == "rows":
            rows = [self.unpack(x, self.touched).flatten(max(-3, -1 - x.ndim), -2) for x in xs]
            return self.join([function(*rows, *shared).reshape(*x.shape[:-1], self.touched * self.width)], x)
        if how == "random":
            mapped = torch.vmap(lambda *streams: function(*streams, *shared), -2, -2, randomness="same")
            return self.join([mapped(*(self.unpack(x, self.touched) for x in xs)).flatten(-2)], x)
        by_stream = [
            each.parts if isinstance(each, _Parts) else [part.clone() for part in self.split(each)] for each in xs
        ]
        parts = [function(*inputs, *shared) for inputs in zip(*by_stream, strict=True)]
        return self.join(parts, x) if parts[0].shape[-1:] == (self.width,) else _Parts(parts, x)

    def get_extra_state(self) -> Tensor:
        """The format and options as JSON. Its bytes survive any cast of a state dict, and safetensors."""
        text = json.dumps({"format": FORMAT_VERSION, **self.options.meaning(), "eps": float(self.options.eps)})
        return torch.tensor(list(text.ljust(256).encode()), dtype=torch.uint8, device="cpu")

    def add_to(self, owner: nn.Module, name: str) -> None:
        """Makes it a child of `owner`, which then checks a state dict's options before it loads any weight."""
        owner.add_module(name, self)
        owner.register_load_state_dict_pre_hook(partial(self._check_first, name))

    def _check_first(self, name: str, owner: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        self.set_extra_state(state_dict.get(f"{prefix}{name}._extra_state"))

    def set_extra_state(self, state: Tensor | None) -> None:
        if state is None or state.is_meta:
            return
        saved = json.loads(bytes(state.to(torch.uint8).tolist()))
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
