"""Cuts a batch into microbatches."""

from typing import Any

from torch import Tensor

from mhc_compile.kernels.private_torch import tree_leaves, tree_map_only
from mhc_compile.passes.capture.inputs import Inputs


def split(inputs: Inputs, target: Any, parts: int) -> list[tuple[Inputs, Any]]:
    """Splits each tensor that is as long as the first along dimension 0. Others, such as positions, are shared."""
    first = next((leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor) and leaf.ndim), None)
    if first is None:
        raise ValueError("The inputs hold no tensor with a batch dimension.")
    batch, size = len(first), len(first) // parts
    if batch % parts or not batch:
        raise ValueError(f"A batch of {batch} does not divide into {parts} microbatches, counted over all replicas.")
    if any(isinstance(leaf, Tensor) and leaf.shape[:1] != (batch,) for leaf in tree_leaves(target)):
        raise ValueError(f"The target must have the inputs' batch size, {batch}, as its first dimension.")

    def part(i: int) -> tuple[Inputs, Any]:
        def rows(x: Tensor) -> Tensor:
            return x[i * size : (i + 1) * size] if x.shape[:1] == (batch,) else x

        return tree_map_only(Tensor, rows, (inputs, target))

    return [part(i) for i in range(parts)]


def signature(microbatch: Any) -> str:
    return repr(tree_map_only(Tensor, lambda x: (x.shape, x.dtype), microbatch))
