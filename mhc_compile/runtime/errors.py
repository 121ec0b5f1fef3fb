"""The errors that users are meant to catch."""

from mhc_compile.kernels.errors import UnsupportedModel
from mhc_compile.runtime.record import FORMAT_VERSION

__all__ = ["AlreadyConverted", "CheckpointMismatch", "PlanDoesNotFit", "UnsupportedModel", "check_format"]


class AlreadyConverted(UnsupportedModel):
    """The model has hyper-connections already, ours or its own."""


class CheckpointMismatch(ValueError):
    """Saved routing weights would mean something else in this model."""


class PlanDoesNotFit(CheckpointMismatch):
    """The model's code or sizes are not those that a saved plan was made for."""


def check_format(version: object) -> None:
    if type(version) is not int or version < 1:
        raise CheckpointMismatch(f"This checkpoint is damaged: its mHC format is {version!r}.")
    if version > FORMAT_VERSION:
        raise CheckpointMismatch(
            f"This checkpoint has mHC format {version}, and this release reads formats up to {FORMAT_VERSION}. "
            "Upgrade mhc-compile."
        )
