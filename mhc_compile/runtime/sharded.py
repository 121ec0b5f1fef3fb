"""A site whose tokens are spread over ranks. Each runs the kernels on its own, and the routing's gradient is a sum."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mhc_compile.kernels.private_torch import entries_to_dtensor
from mhc_compile.runtime.places import refusal


def is_dtensor(x: Any) -> bool:
    return type(x) is not Tensor and hasattr(x, "placements")


class Layout(NamedTuple):
    """How the tokens of a DTensor lie on its mesh."""

    mesh: Any
    placements: Sequence[Any]
    tokens: Sequence[int]

    @classmethod
    def of(cls, x: Any) -> "Layout":
        from torch.distributed.tensor import Replicate

        if any(place.is_shard() and place.dim % x.ndim == x.ndim - 1 for place in x.placements):
            raise refusal("The residual trunk is sharded along its channels: `{line}`.", "Shard it along its tokens.")
        return cls(x.device_mesh, [Replicate() if p.is_partial() else p for p in x.placements], x.shape[:-1])

    def local(self, x: Any) -> Tensor:
        return x.redistribute(self.mesh, self.placements).to_local() if is_dtensor(x) else x

    def spread(self, x: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor

        shape, strides = (*self.tokens, x.shape[-1]), [1]
        for size in shape[:0:-1]:
            strides.insert(0, strides[0] * size)
        return DTensor.from_local(x.contiguous(), self.mesh, self.placements, shape=shape, stride=tuple(strides))  # type: ignore[arg-type]


def local_parameter(parameter: Any, layout: Layout | None, is_split: bool) -> Tensor:
    """This rank's copy. Where ranks have different tokens, its gradient is one term of the parameter's."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    if layout is None:
        splits = [is_split] * parameter.device_mesh.ndim
    else:
        splits = [place.is_shard() for place in layout.placements]
        if not is_dtensor(parameter):
            parameter = DTensor.from_local(parameter, layout.mesh, [Replicate()] * len(splits))
    return parameter.to_local(grad_placements=[Partial() if split else Replicate() for split in splits])


def check_branch(u: Tensor, y: Tensor, is_split: bool) -> None:
    """A local trunk does not say whether it is a shard. The way in which its branch made a DTensor of it does."""
    for placements in entries_to_dtensor(u, y):
        if is_split != any(place.is_shard() and place.dim % u.ndim < u.ndim - 1 for place in placements):
            raise refusal(
                f"This site's branch takes its input as {'whole' if is_split else 'a shard of the tokens'}, "
                "and the routing's gradient would be wrong: `{line}`.",
                f"After parallelize_module, call mhc.replicate_routing(model, mesh, split_tokens={not is_split}).",
            )


def may_be_sharded() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
