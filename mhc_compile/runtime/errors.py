"""The errors that users are meant to catch."""

from mhc_compile.kernels.errors import UnsupportedModel

__all__ = ["AlreadyConverted", "CheckpointMismatch", "UnsupportedModel"]


class AlreadyConverted(UnsupportedModel):
    """The model has hyper-connections already, ours or its own."""


class CheckpointMismatch(ValueError):
    """Saved routing weights would mean something else in this model."""
