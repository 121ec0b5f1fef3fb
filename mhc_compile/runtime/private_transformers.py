"""Every private name of transformers that this package uses. A test names any that a new release has dropped."""

from collections.abc import Callable
from typing import Any

NAMES = [
    "transformers.PreTrainedModel._init_weights",
    "transformers.PreTrainedModel.can_record_outputs",
    "transformers.PreTrainedModel.should_save_on_this_rank",
]

WEIGHTS_FILE = "transformers_weights"
"""A key of `config.json` that names the file of the weights. `save_pretrained` drops it."""


def is_model(module: Any) -> bool:
    """Whether it is a `PreTrainedModel`, without importing transformers."""
    return hasattr(type(module), "can_record_outputs")


def initialiser(model: Any) -> Callable[[Any], Any] | None:
    """What gives one of the model's modules its first values."""
    return getattr(model, "_init_weights", None)


def saves_on_this_rank(model: Any, is_main_process: bool) -> bool:
    return model.should_save_on_this_rank(is_main_process)


def file_if_present(path: Any, name: str, **hub: Any) -> str | None:
    from transformers.utils import cached_file

    return cached_file(path, name, _raise_exceptions_for_missing_entries=False, **hub)


def was_loaded(parameter: Any) -> bool:
    """Whether `from_pretrained` found the parameter in the checkpoint."""
    return getattr(parameter, "_is_hf_initialized", False)
