"""Example inputs as JSON, for when a saved model has to be converted again. The user's text stays out of it."""

import math
from typing import Any

import torch
from torch import Tensor

_SMALL = 1 << 13
"""Above this many tokens, guessed inputs are tried first."""
_LARGEST = 1 << 22
_FLOATS_A_TOKEN = 1 << 6


def describe(args: Any, kwargs: Any) -> dict[str, Any]:
    """Float tensors keep only their shape, and other objects are left out."""

    def one(value: Any, name: str = "input_ids") -> Any:
        if not isinstance(value, Tensor):
            return {"value": value if isinstance(value, bool | int | float | str) else None}
        if value.is_floating_point() or value.is_meta:
            return {"shape": list(value.shape), "float": value.is_floating_point()}
        # Placeholders for images and sizes matter to the conversion.
        runs = _runs(value, name.endswith(("input_ids", "labels")))
        return {"shape": list(value.shape), "dtype": str(value.dtype), "runs": runs}

    described = {"args": [one(v) for v in args], "kwargs": {k: one(v, k) for k, v in kwargs.items()}}
    return described if _tokens(described) <= _LARGEST else {}


def _runs(value: Tensor, is_text: bool) -> list[list[int]]:
    """The tensor as (value, length) runs. In text or a long tensor, a value that is not in a run becomes 0 or 1."""
    values, lengths = value.flatten().long().unique_consecutive(return_counts=True)
    if is_text or value.numel() > 16:
        values = torch.where(lengths > 3, values, values.clamp(max=1))
    values, lengths = values.repeat_interleave(lengths).unique_consecutive(return_counts=True)
    return torch.stack([values, lengths], 1).tolist()


def _tokens(described: dict[str, Any]) -> int:
    total = 0
    for item in (item for item in (*described["args"], *described["kwargs"].values()) if "value" not in item):
        lengths = [length for _, length in item.get("runs", ())]
        if any(type(size) is not int or size < 0 for size in (*item["shape"], *lengths)):
            raise ValueError("an example input has no valid shape")
        count = math.prod(item["shape"])
        if "runs" in item and (sum(lengths) != count or not isinstance(_dtype(item), torch.dtype)):
            raise ValueError("an example input does not fill its shape")
        total += count // _FLOATS_A_TOKEN if "runs" not in item and item["float"] else count
    return total


def size(described: dict[str, Any] | None) -> int:
    """Roughly in tokens. Raises if no model could have been given such inputs."""
    total = _tokens(described) if described else 0
    if total > _LARGEST:
        raise ValueError(f"its example inputs are as large as {total:,} tokens, and the limit is {_LARGEST:,}")
    return total


def _dtype(item: dict[str, Any]) -> Any:
    return vars(torch).get(item["dtype"].removeprefix("torch."))


def attempts(described: dict[str, Any] | None, dtype: torch.dtype, device: torch.device) -> Any:
    """Yields the inputs to try in turn, as (args, kwargs). None asks for guessed ones."""

    def rebuild(item: dict[str, Any]) -> Any:
        if "value" in item:
            return item["value"]
        if "runs" not in item:
            return torch.ones(item["shape"], dtype=dtype if item["float"] else torch.long, device=device)
        values, lengths = torch.tensor(item["runs"], dtype=torch.long).view(-1, 2).T
        return values.repeat_interleave(lengths).view(item["shape"]).to(device, _dtype(item))

    if not described or size(described) > _SMALL:
        yield None
    if described:
        yield tuple(map(rebuild, described["args"])), {k: rebuild(v) for k, v in described["kwargs"].items()}
