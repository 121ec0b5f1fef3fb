"""The skip path of a site, between its read and its write."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mhc_compile.kernels import autocast, site
from mhc_compile.kernels.private_torch import version
from mhc_compile.runtime.places import refusal
from mhc_compile.runtime.sharded import Layout, check_branch

Number = int | float
_UNLINKED = site.Links()
_ADDS = (torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__radd__, Tensor.__iadd__)
_MULS = (torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__)
_TAKE_SHAPE_OR_DTYPE = (Tensor.view_as, Tensor.reshape_as, Tensor.expand_as, Tensor.type_as, Tensor.to)


def _edits(u: Tensor) -> int:
    return 0 if torch.compiler.is_compiling() or u.is_inference() else version(u)


class Skip:
    """Stands where the model used `x` on the skip path. Adding the branch's output to it is the write.

    It takes casts, reshapes and factors on the way, as `x` did, so code that does the add need not change.
    """

    local_streams: Tensor | None = None
    """This rank's share, where `streams` is a DTensor."""
    scaled = 0
    """If a factor applies only to the first streams, how many those are."""
    direct: Any = None
    """The short way that the read took, if it did."""
    unchecked: Any = None
    """The connection, if it has yet to learn how its branch takes the tokens."""

    def __init__(
        self,
        source: Tensor,
        streams: Tensor,
        u: Tensor,
        terms: int,
        h: Tensor | None = None,
        links: site.Links = _UNLINKED,
        spec_text: str = "",
        pinned: bool = False,
    ) -> None:
        self.source = source
        """The connection's input."""
        self.streams, self.terms, self.h, self.spec_text = streams, terms, h, spec_text
        self.links, self.u, self.shape, self.pinned = links, u, u.shape, pinned
        """Whether the streams keep a dtype of their own."""
        self.branch: Tensor | None = None
        self.origin: Skip | None = None
        self.writer: Callable[..., Tensor] | None = None
        """Runs in place of the write op, for a pipeline that wants it on another CUDA stream."""
        self.written, self.edits = False, _edits(u)
        self.read_with_grad = torch.is_grad_enabled()

    @property
    def dtype(self) -> torch.dtype:
        return (self.u if self.pinned else self.streams).dtype

    @property
    def device(self) -> torch.device:
        return self.streams.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def write(self, y: Tensor) -> Tensor:
        """The streams after the site, given the branch's output."""
        origin = self.origin or self
        first, origin.written = not origin.written, True
        if self.h is None:
            return self.streams + y
        if origin.read_with_grad != torch.is_grad_enabled():
            raise refusal(
                "A residual site was opened on one side of a reentrant checkpoint and closed on the other.",
                "Checkpoint with use_reentrant=False.",
            )
        if _edits(origin.u) != origin.edits:
            raise refusal("The branch of this residual site has changed its input in place: `{line}`.")
        is_simple = self.direct and not self.writer and site.is_bare_inference(y) and y.shape == self.shape
        if is_simple and (result := self.direct.write(self.streams, y, self.h)) is not None:
            return result
        y = y if isinstance(y, Tensor) else torch.full_like(self.u, y)
        x, h, links = self.streams, self.h, self.links if first else _UNLINKED
        if y.dtype != x.dtype:
            dtype = x.dtype if self.pinned else torch.promote_types(x.dtype, y.dtype)
            if dtype != x.dtype:
                x, links = x.to(dtype), _UNLINKED
            if dtype != torch.float32 or y.dtype.itemsize != 2:  # a 16-bit branch goes into fp32 streams as it is
                y = y.to(dtype)
        if y.shape != self.shape:
            y = y.expand(self.shape)
        h = h.to(x.dtype) if x.dtype == torch.float64 else h
        write = origin.writer or site.write
        if origin.local_streams is not None:
            layout = Layout.of(x)
            x, y = origin.local_streams if x is origin.streams else layout.local(x), layout.local(y)
            return layout.spread(write(x, y, h, *links.for_branch(y), self.spec_text))
        if origin.unchecked is not None:
            check_branch(origin.u, y, origin.unchecked.split_tokens)
            origin.unchecked.is_checked = True
        return write(x, y, h, *links.for_branch(y), self.spec_text)

    def check_written(self) -> None:
        """Guards a write that is under a condition: without it the other streams would be lost."""
        if not self.written:
            raise refusal(
                "The model took a path on which a residual site is not closed as it was during conversion.",
                "Pass transform example_inputs that take this path, or move the whole branch under the condition.",
            )

    def check_holds(self, value: Any) -> None:
        """Guards a variable that held the site's input during conversion, and that other paths may assign."""
        if value is not self.source and value is not self.u and value is not self:
            raise refusal("On this path the residual site adds to another tensor than its branch's input: `{line}`.")

    def _derive(self, streams: Tensor, u: Tensor | None = None) -> "Skip":
        links = self.links if streams is self.streams else _UNLINKED
        u = self.u if u is None else u
        skip = Skip(self.source, streams, u, self.terms, self.h, links, self.spec_text, self.pinned)
        skip.origin, skip.branch = self.origin or self, self.branch
        return skip

    def _linear(self, function: Callable[[Tensor], Tensor]) -> "Skip":
        skip = self._derive(function(self.streams))
        skip.branch = None if self.branch is None else function(self.branch)
        return skip

    def add(self, other: Tensor, *, alpha: Number = 1) -> Any:
        term = other if alpha == 1 else other * alpha
        total = term if self.branch is None else self.branch + term
        if self.terms == 1:
            return self.write(total)
        skip = self._derive(self.streams)
        skip.branch, skip.terms = total, self.terms - 1
        return skip

    def sub(self, other: Tensor, *, alpha: Number = 1) -> Any:
        return self.add(other, alpha=-alpha)

    def addcmul(self, first: Tensor, second: Tensor, *, value: Number = 1) -> Any:
        return self.add(first * second, alpha=value)

    def mul(self, factor: Tensor | Number) -> "Skip":
        if not isinstance(factor, Tensor) and factor == 1:
            return self
        if count := (self.origin or self).scaled:
            first, rest = self.streams.tensor_split([count * self.shape[-1]], -1)
            skip = self._derive(autocast.concat([*(x * factor for x in first.chunk(count, -1)), rest]))
            skip.branch = None if self.branch is None else self.branch * factor
            return skip
        if not isinstance(factor, Tensor):
            return self._linear(lambda x: x * factor)
        if factor.ndim == 0 or factor.shape[-1] == 1:
            return self._linear(lambda x: x * factor)
        # The factor is per channel. Repeat it along the row, whose last columns may not be a stream.
        row = self.streams.shape[-1]
        skip = self._derive(self.streams * factor.tile(-(-row // self.shape[-1]))[..., :row])
        skip.branch = None if self.branch is None else self.branch * factor
        return skip

    def div(self, divisor: Tensor | Number) -> "Skip":
        return self.mul(1 / divisor)

    __add__ = __radd__ = add_ = add
    __sub__ = sub_ = sub
    __mul__ = __rmul__ = mul_ = mul
    __truediv__ = div_ = div

    def to(self, *args: Any, **kwargs: Any) -> "Skip":
        target = self.streams.new_empty(0).to(*args, **kwargs)
        target = target.to(self.streams.dtype) if self.pinned else target
        if target.dtype == self.streams.dtype and target.device == self.device:
            return self
        skip = self._linear(lambda x: x.to(target))
        skip.h = None if self.h is None else self.h.to(target.device)
        return skip

    def float(self) -> "Skip":
        return self.to(torch.float32)

    def type_as(self, other: Tensor) -> "Skip":
        return self.to(other.dtype)

    def clone(self) -> "Skip":
        return self

    contiguous = clone

    def reshape(self, *shape: Any) -> "Skip":
        u = self.u.reshape(*shape)
        skip = self._derive(self.streams.reshape(*u.shape[:-1], self.streams.shape[-1]), u)
        skip.branch = None if self.branch is None else self.branch.reshape(u.shape)
        return skip

    view = reshape

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def _unsupported(self, *_: Any) -> Any:
        raise refusal("The skip path of a residual site is used as it was not during conversion: `{line}`.")

    __neg__ = __pow__ = __getitem__ = __setitem__ = __matmul__ = __rsub__ = __rtruediv__ = _unsupported

    def __getattr__(self, name: str) -> Any:
        if hasattr(Tensor, name) and not name.startswith("_"):
            return self._unsupported()
        raise AttributeError(name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (first, *rest) = kwargs or {}, args or [None]
        if func in _ADDS:
            if isinstance(first, Skip):
                return first.add(*rest, **kwargs)
            return rest[0].mul(kwargs.get("alpha", 1)).add(first)
        if func in _MULS:
            return first.mul(*rest) if isinstance(first, Skip) else rest[0].mul(first)
        if func in (torch.sub, torch.div, torch.addcmul) and isinstance(first, Skip):
            return (first.sub if func is torch.sub else first.div if func is torch.div else first.addcmul)(
                *rest, **kwargs
            )
        if func in _TAKE_SHAPE_OR_DTYPE:
            return func(first, rest[0].u.to(rest[0].dtype))
        raise refusal(
            f"The skip path of a residual site reached `{func.__name__}`, which it did not during conversion.",
            "Pass transform example_inputs that take this path.",
        )
