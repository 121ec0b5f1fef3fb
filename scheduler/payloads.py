"""What one stage sends the next: the streams and, if the loss needs any, the carried tensors packed into one."""

from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from mhc_compile.kernels.private_torch import unsafe_view
from mhc_compile.passes.capture.facts import facts
from mhc_compile.runtime.sharded import is_dtensor


class Form(NamedTuple):
    """A tensor's local shape and dtype. For a DTensor, also how it is spread."""

    shape: tuple[int, ...]
    dtype: Any
    spread: dict[str, Any] | None = None

    @classmethod
    def of(cls, x: Any) -> "Form":
        if isinstance(x, Node):
            return cls(tuple(facts(x).shape or ()), facts(x).dtype)
        if not is_dtensor(x):
            return cls(tuple(x.shape), x.dtype)
        strides = torch.empty(x.shape, device="meta").stride()
        return cls(
            tuple(x.to_local().shape), x.dtype, {"placements": x.placements, "shape": x.shape, "stride": strides}
        )


class Payload(NamedTuple):
    streams: Form
    carried: list[Form]
    mesh: Any = None
    """The tensor-parallel one."""

    def _packed_dtype(self) -> torch.dtype:
        is_exact = all(form.dtype.is_floating_point and form.dtype.itemsize <= 4 for form in self.carried)
        return torch.float32 if is_exact else torch.float64

    def blanks(self, device: Any) -> tuple[Tensor, ...]:
        sizes = [(self.streams.shape, self.streams.dtype)]
        sizes += [((sum(prod(form.shape) for form in self.carried),), self._packed_dtype())] * bool(self.carried)
        return tuple(torch.zeros(shape, dtype=dtype, device=device, requires_grad=True) for shape, dtype in sizes)

    def pack(self, streams: Any, carried: list[Any]) -> tuple[Tensor, ...]:
        local = [x.to_local() if is_dtensor(x) else x for x in (streams, *carried)]
        if [tuple(x.shape) for x in local] != [form.shape for form in (self.streams, *self.carried)]:
            raise ValueError("The shape of a tensor that crosses a cut depends on the data.")
        sent = [local[0].to(self.streams.dtype).contiguous()]
        if is_dtensor(streams):  # a split backward pass cannot detach a view
            sent = [unsafe_view(sent[0], sent[0].shape)]
        if carried:
            sent.append(torch.cat([x.flatten().to(self._packed_dtype()) for x in local[1:]]))
        # With everything before it frozen, the engine still wants something to send a gradient to.
        return tuple(
            x.detach().requires_grad_() if torch.is_grad_enabled() and not x.requires_grad else x for x in sent
        )

    def unpack(self, streams: Tensor, packed: Tensor | None = None) -> tuple[Tensor, list[Tensor]]:
        def restored(x: Tensor, form: Form) -> Tensor:
            if form.spread is None:
                return x
            from torch.distributed.tensor import DTensor

            return DTensor.from_local(x, self.mesh, **form.spread)

        parts = () if packed is None else packed.split([prod(form.shape) for form in self.carried])
        pairs = zip(parts, self.carried, strict=True)
        carried = [restored(x.view(form.shape).to(form.dtype, copy=True), form) for x, form in pairs]
        return restored(streams, self.streams), carried
