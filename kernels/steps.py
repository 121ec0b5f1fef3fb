"""The steps of a site that an engine implements, and what goes into and comes out of them.

For T tokens in any leading shape, n streams of width C, m logits and k = n*n + 2n coefficients:

    x, g   [..., n*C + tail]   the trunk and its gradient
    y, u   [..., C]            a branch's output and input
    h      [k, T]              n read weights, n write weights, the mix (row-major)
    z      [T, m + n]          the normalised projections, then each stream's 1/rms
"""

from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from mhc_compile.kernels.spec import Spec

Value = TypeVar("Value")
"""A tensor, or what stands for one while launches are planned."""


class Settings(NamedTuple):
    """What a step needs besides tensors."""

    text: str
    """The site's `Spec`."""
    dtype: torch.dtype | None = None
    """Of the `[..., C]` tensor that the step gives."""
    norm: str = ""
    """The branch's first norm, if it is fused into the read: "rms" or "layer"."""
    norm_eps: float = 0.0
    single_pass: bool = False
    """Whether this is a boundary whose backward pass starts from the previous site's streams."""


class Read(NamedTuple, Generic[Value]):
    """The inputs of a read, or their gradients. With `y_before` it is a boundary, which first writes the last site."""

    x: Value
    y_before: Value | None
    h_before: Value | None
    phi: Value | None
    bias: Value
    alpha: Value | None
    norm_weight: Value | None
    norm_bias: Value | None


class Opened(NamedTuple, Generic[Value]):
    x: Value | None
    """The streams that a boundary wrote."""
    u: Value
    h: Value
    z: Value
    stats: Value
    """[T, stats_columns]. Like `z`, it is for the engine's own backward pass."""


class Backward(NamedTuple, Generic[Value]):
    """The inputs of a read's backward pass, which also goes back through the write of the same site."""

    x: Value
    """The streams that the site read."""
    y_before: Value | None
    h_before: Value | None
    phi: Value | None
    bias: Value
    alpha: Value | None
    norm_weight: Value | None
    norm_bias: Value | None
    h: Value
    z: Value
    stats: Value
    du: Value
    dh: Value | None
    g: Value | None
    """The gradient of the streams after this site's write, if that is linked."""
    y: Value | None
    """This site's branch output. If `g` comes without it, `dh` has the write's and the mix's gradients already."""
    x_before: Value | None
    """The previous site's streams, under `Settings.single_pass`."""


def stats_columns(streams: int, norm: str) -> int:
    """<u, stream> for each stream and 1/rms(u); for LayerNorm also each stream's mean and that of u."""
    return (streams + 1) * {"": 0, "rms": 1, "layer": 2}[norm]


class DoesNotFit(RuntimeError):
    """An engine has no form of a step for this device."""


class Engine(Protocol):
    """Results are new contiguous tensors."""

    def read_forward(self, settings: Settings, inputs: Read[Tensor]) -> Opened[Tensor]: ...

    def read_backward(self, settings: Settings, saved: Backward[Tensor]) -> Read[Tensor]:
        """`x` is the gradient of the streams that the site read. `h_before` comes only under `single_pass`."""

    def write_forward(self, settings: Settings, x: Tensor, ys: list[Tensor], hs: list[Tensor]) -> list[Tensor]:
        """The streams after each of several consecutive writes."""

    def branch_gradient(self, settings: Settings, g: Tensor, h: Tensor) -> Tensor: ...

    def skip_gradients(self, settings: Settings, g: Tensor, x: Tensor, y: Tensor, h: Tensor) -> list[Tensor]:
        """The gradients of x and h, for a write that is not linked to its read."""

    def sinkhorn(self, settings: Settings, logits: Tensor, grad: Tensor | None) -> Tensor:
        """Sinkhorn of [T, n, n] logits or, given the gradient of that, the gradient of the logits."""

    def fuses_norm(self, spec: Spec, width: int) -> bool:
        """Whether a read takes a norm at this width."""

    def has_single_pass(self, spec: Spec, x: Tensor) -> bool:
        """Whether a boundary on `x` is faster under `Settings.single_pass`."""
