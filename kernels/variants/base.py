"""What a variant decides. The defaults are those that most variants share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mhc_compile.kernels import autocast

if TYPE_CHECKING:
    from mhc_compile.kernels.spec import Spec

GROUPS = ("read", "write", "mix")
NORM_EPS = 1e-6
START_ALPHA = 0.01

VARIANTS: dict[str, "Variant"] = {}


class Variant(ABC):
    name: str
    """What users pass as `variant=`."""
    shared_norm = True
    """Whether one norm spans all streams. Otherwise logit l is normalised by stream l mod n."""
    sinkhorn = False
    """Whether Sinkhorn's options apply."""
    tail = 0
    """Columns after a token's streams. They hold the previous site's read weights, with which a site then reads."""
    stream_counts = range(1, 9)
    collapses: tuple[str, ...] = ("mean", "sum", "learned")
    is_fixed = False
    """Whether a site has no parameters, and runs on `fixed_bias`."""
    needs_post_norm = False
    """Whether a stack without norms on its trunk is refused."""
    triton_mix: str | None = None
    """`mix` for the Triton kernels, as the Jinja macros `forward` and `backward`; None leaves the variant to PyTorch.

    `forward` turns the tile `mix` from logits into the matrix. `backward` gets the logits in `mix` and the matrix's
    gradient in `d_mix`, and leaves the logits' gradient there.
    """

    def __init_subclass__(cls) -> None:
        if vars(cls).get("name") in (None, *VARIANTS):
            raise TypeError(f"The variant {cls.__name__} needs a `name` of its own.")
        if "mix" in vars(cls) and "triton_mix" not in vars(cls):  # its parent's kernels would compute another mix
            cls.triton_mix = None
        VARIANTS[cls.name] = cls()

    # Parameters

    def mix_rows(self, streams: int) -> int:
        """The mix has this many rows of n logits."""
        return streams

    def shapes(self, spec: "Spec", width: int) -> dict[str, tuple[int, ...]]:
        return {"phi": (spec.logits, spec.streams * width), "bias": (spec.logits,), "alpha": (len(GROUPS),)}

    @abstractmethod
    def start(self, spec: "Spec", index: int) -> Tensor:
        """The fp64 `bias` with which site `index` of a stack computes exactly `x + F(x)`, while `phi` is zero."""

    def fixed_bias(self, spec: "Spec", device: torch.device, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    def shaken(self, bias: Tensor, noise: Tensor) -> Tensor:
        """A `bias` that separates the streams and keeps them bounded, from the starting one and unit noise."""
        return noise

    # Coefficients

    def projection(self, spec: "Spec", phi: Tensor) -> Tensor:
        """`phi` as a `[logits, n * C]` matrix."""
        return phi

    @abstractmethod
    def gate(self, spec: "Spec", group: str, f: Any, z: Any, alpha: Any, bias: Any) -> Any:
        """A read weight, a write weight or a mix logit. `f` has `sigmoid` and `tanh`, for tensors or for symbols."""

    @abstractmethod
    def mix(self, spec: "Spec", logits: Tensor) -> Tensor:
        """`[mix_rows, n, T]` logits as `[n, n, T]` matrices. Tokens come last so that each step vectorises.

        The CPU kernels are traced from this, with `cpu.tracing.Table` in place of a tensor.
        """

    # The trunk

    def expand(self, spec: "Spec", x: Tensor) -> Tensor:
        """The trunk at the start of a stack."""
        return autocast.concat([x] * spec.streams)

    def trunk_streams(self, spec: "Spec") -> int:
        """An op on the trunk applies to each of the first so many streams. The rest of the row passes by."""
        return spec.streams

    def collapse_shapes(self, spec: "Spec", how: str, width: int) -> dict[str, tuple[int, ...]]:
        n = spec.streams
        return {"phi": (n, n * width), "bias": (n,), "alpha": (1,)} if how == "learned" else {}

    def collapse_start(self, spec: "Spec", width: int) -> Tensor:
        """The fp64 `bias` of a collapse that has one."""
        return torch.full((spec.streams,), 1 / spec.streams - spec.eps, dtype=torch.float64, device="cpu").logit()

    def collapse(
        self, spec: "Spec", how: str, streams: Tensor, phi: Tensor | None, bias: Tensor | None, alpha: Tensor | None
    ) -> Tensor:
        """`[..., n, C]` streams as one `[..., C]` trunk."""
        if bias is None:
            return streams.sum(-2) if how == "sum" else streams.mean(-2)
        streams, logits = streams.to(bias.dtype), bias
        if phi is not None:
            normed = torch.nn.functional.rms_norm(streams.flatten(-2), phi.shape[1:], eps=NORM_EPS)
            with autocast.off_for(streams):
                logits = alpha * (normed @ phi.T) + bias  # type: ignore[operator]
        return ((logits.sigmoid() + spec.eps).unsqueeze(-1) * streams).sum(-2)


def repeated(step: Callable[[Tensor], Tensor], value: Any, count: int) -> Tensor:
    """Applies `step`, which uses no other tensor, `count` times. In a CPU kernel this stays a loop."""
    if not isinstance(value, Tensor):
        return value.repeated(step, count)
    for _ in range(count):
        value = step(value)
    return value


def for_each_token(matrix: Tensor, logits: Any) -> Tensor:
    """A constant as a mix."""
    return (
        matrix.unsqueeze(-1).expand(-1, -1, logits.shape[-1]) if isinstance(logits, Tensor) else logits.constant(matrix)
    )


def one_hot(streams: int, index: int) -> Tensor:
    return identity(streams)[index % streams]


def identity(streams: int) -> Tensor:
    return torch.eye(streams, dtype=torch.float64, device="cpu")
