"""Cuts a batch into microbatches."""

from typing import Any

from torch import Tensor

from mhc_compile.kernels.private_torch import tree_leaves, tree_map_only
from mhc_compile.passes.capture.inputs import Inputs


def size(inputs: Inputs) -> int:
    first = next((leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor) and leaf.ndim), None)
    if first is None:
        raise ValueError("The inputs hold no tensor with a batch dimension.")
    return len(first)


def split(inputs: Inputs, target: Any, parts: int) -> list[tuple[Inputs, Any]]:
    """Splits each tensor that is as long as the first along dimension 0. Others, such as positions, are shared."""
    batch = size(inputs)
    rows_each = batch // parts
    if batch % parts or not batch:
        raise ValueError(f"A batch of {batch} does not divide into {parts} microbatches, counted over all replicas.")
    if any(isinstance(leaf, Tensor) and leaf.shape[:1] != (batch,) for leaf in tree_leaves(target)):
        raise ValueError(f"The target must have the inputs' batch size, {batch}, as its first dimension.")

    def part(i: int) -> tuple[Inputs, Any]:
        def rows(x: Tensor) -> Tensor:
            return x[i * rows_each : (i + 1) * rows_each] if x.shape[:1] == (batch,) else x

        return tree_map_only(Tensor, rows, (inputs, target))

    return [part(i) for i in range(parts)]


def signature(microbatch: Any) -> str:
    return repr(tree_map_only(Tensor, lambda x: (x.shape, x.dtype), microbatch))
