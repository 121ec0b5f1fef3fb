"""What the backend has last done with each site, for the report."""

from typing import Any, NamedTuple

from torch.utils.weak import WeakIdKeyDictionary


class Fusion(NamedTuple):
    """For each, why it was not fused. An empty string if it was."""

    boundary: str
    norm: str


by_bias: Any = WeakIdKeyDictionary()
"""A graph knows a site only by its parameters."""
