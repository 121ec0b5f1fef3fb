"""The options of a conversion."""

from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, fields
from functools import lru_cache
from typing import Any

import torch

from mhc_compile.kernels.spec import MAX_STREAMS, Spec
from mhc_compile.kernels.variants import VARIANTS

CHOICES: dict[str, Collection[str]] = {
    "variant": VARIANTS,
    "collapse": ("mean", "sum", "learned"),
    "kernels": ("auto", "triton", "cpu", "torch"),
}
MAX_SINKHORN_ITERS = 200
STREAM_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
RUN_TIME = ("kernels", "recompute", "stream_dtype")
"""The options that say how to run a model, and may change when it is loaded."""


def check_count(name: str, value: object, low: int, high: int) -> None:
    if type(value) is not int or not low <= value <= high:
        raise ValueError(f"{name} must be a whole number from {low} to {high}, not {value!r}.")


def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


_spec = lru_cache(maxsize=None, typed=True)(Spec)


class _Unless(int):
    """A default that gives way to the variant."""


@dataclass(frozen=True)
class Options:
    streams: int = _Unless(Spec.streams)
    """Residual streams, 1 to 8. One is the plain residual."""
    variant: str = Spec.variant
    dynamic: bool = Spec.dynamic
    """Whether the coefficients depend on the token."""
    sinkhorn_iters: int = Spec.sinkhorn_iters
    collapse: str = "mean"
    eps: float = Spec.eps
    """Added where DeepSeek-V4 adds its 1e-6: to the reads, the first softmax and each Sinkhorn denominator."""
    mix_tanh: bool = Spec.mix_tanh
    mix_top_k: int | None = Spec.mix_top_k
    layers: Iterable[int] | slice | None = None
    """The layers to convert, counted from 0 in each stack."""
    kernels: str = Spec.kernels
    recompute: str | int | bool = "auto"
    stream_dtype: torch.dtype | None = None
    """The dtype of the streams, or its name. By default they have that of the model's own trunk."""

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in tuple(choices):
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}.")
        for name in ("dynamic", "mix_tanh"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        variant = VARIANTS[self.variant]
        if type(self.streams) is _Unless:
            object.__setattr__(self, "streams", min(int(self.streams), variant.stream_counts[-1]))
        check_count("streams", self.streams, 1, MAX_STREAMS)
        check_count(
            f'With variant="{self.variant}", streams', self.streams, variant.stream_counts[0], variant.stream_counts[-1]
        )
        if self.collapse not in variant.collapses:
            raise ValueError(f'variant="{self.variant}" ends its stacks in a way of its own, and takes no collapse.')
        object.__setattr__(self, "dynamic", self.dynamic and not variant.is_fixed)
        check_count("sinkhorn_iters", self.sinkhorn_iters, 1, MAX_SINKHORN_ITERS)
        if self.mix_top_k is not None:
            check_count("mix_top_k", self.mix_top_k, 1, self.streams)
        if not 0 <= self.eps < 0.005:
            raise ValueError(f"eps must be at least 0 and below 0.005, not {self.eps!r}.")
        if not VARIANTS[self.variant].sinkhorn and (self.eps or self.mix_tanh or self.mix_top_k):
            raise ValueError(
                f'eps, mix_tanh and mix_top_k act on Sinkhorn, which variant="{self.variant}" does not have.'
            )
        if self.stream_dtype is not None:
            if _dtype_name(self.stream_dtype) not in STREAM_DTYPES:
                raise ValueError(f"stream_dtype must be one of {', '.join(STREAM_DTYPES)}, not {self.stream_dtype!r}.")
            object.__setattr__(self, "stream_dtype", STREAM_DTYPES[_dtype_name(self.stream_dtype)])
        if self.recompute is True:
            object.__setattr__(self, "recompute", "auto")
        is_size = type(self.recompute) is int and self.recompute > 0
        if not (is_size or self.recompute == "auto" or self.recompute is False):
            raise ValueError(f'recompute must be "auto", False or a group size from 1 up, not {self.recompute!r}.')
        if not (self.layers is None or isinstance(self.layers, slice)):
            layers = tuple(self.layers) if isinstance(self.layers, Iterable) else ()
            if not layers or any(type(layer) is not int for layer in layers):
                raise ValueError(f"layers must be a range, slice or list of layer numbers, not {self.layers!r}.")
            object.__setattr__(self, "layers", layers)

    def spec(self, group: int = 1) -> Spec:
        return _spec(*(group if field.name == "group" else getattr(self, field.name) for field in fields(Spec)))

    def meaning(self) -> dict[str, Any]:
        """The options that decide what a set of routing weights computes."""
        return {name: value for name, value in asdict(self).items() if name not in ("layers", *RUN_TIME)}

    def changed(self) -> dict[str, Any]:
        """The options that differ from their defaults, as plain values."""
        changed = {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}
        return changed | ({"stream_dtype": _dtype_name(self.stream_dtype)} if self.stream_dtype else {})
