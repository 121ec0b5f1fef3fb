"""Every private name of transformers that this package uses. A test names any that a new release has dropped."""

from collections.abc import Callable
from typing import Any

NAMES = [
    "transformers.PreTrainedModel._init_weights",
    "transformers.AutoModel._model_mapping",
    "transformers.PreTrainedConfig._auto_class",
    "transformers.PreTrainedConfig._attn_implementation",
    "transformers.PreTrainedConfig._experts_implementation",
    "transformers.PreTrainedModel._adjust_missing_and_unexpected_keys",
    "transformers.PreTrainedModel._hf_peft_config_loaded",
    "transformers.PreTrainedModel._keep_in_fp32_modules_strict",
    "transformers.PreTrainedModel._keys_to_ignore_on_load_unexpected",
    "transformers.PreTrainedModel.barrier_after_gathered_checkpoint_save",
    "transformers.PreTrainedModel.can_record_outputs",
    "transformers.PreTrainedModel.should_save_on_this_rank",
]

WEIGHTS_FILE = "transformers_weights"
"""A key of `config.json` that names the file of the weights. `save_pretrained` drops it."""
AUTO_CLASS = "_auto_class"
"""Set on a class that came from a folder's own code."""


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


def wait_for_the_saving_rank(model: Any) -> None:
    model.barrier_after_gathered_checkpoint_save(getattr(model.config, "distributed_config", None))


def saves_only_an_adapter(model: Any) -> bool:
    return model._hf_peft_config_loaded


def is_remote_config(config: Any) -> bool:
    return config._auto_class is not None


def auto_models(config_class: type) -> dict[str, Any]:
    """The class that each `AutoModel...` has for a config class."""
    from transformers.models.auto import modeling_auto

    autos = {name: cls._model_mapping for name, cls in vars(modeling_auto).items() if name.startswith("AutoModel")}
    found = {name: mapping[config_class] for name, mapping in autos.items() if config_class in mapping}
    return {name: cls[0] if isinstance(cls, tuple) else cls for name, cls in found.items()}


def with_default_kernels(config: Any) -> Any:
    """A server may have chosen an attention that only it can run."""
    config._attn_implementation = config._experts_implementation = None
    return config


def keep_in_fp32(model: Any, paths: set[str]) -> None:
    """Tells loaders that these modules' weights stay fp32, and that their extra state is not a weight."""
    names = {part for path in paths for part in path.split(".") if "mhc" in part}
    model._keep_in_fp32_modules_strict = {*(model._keep_in_fp32_modules_strict or ()), *names}
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    model._keys_to_ignore_on_load_unexpected = {*ignored, r"mhc_streams\w*\._extra_state"}


def execution_device(module: Any) -> Any:
    """Where accelerate runs a module whose weights it has offloaded. None for any other."""
    hook = getattr(module, "_hf_hook", None)
    hooks = [each for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", False)]
    return hooks[0].execution_device if hooks else None


def is_dispatched(module: Any) -> bool:
    """Whether accelerate has put a `forward` of its own on the module."""
    return "_hf_hook" in vars(module) and "forward" in vars(module)


def on_unexpected_keys(check: Callable[[Any, Any], None]) -> None:
    """From now on, `check` sees each model that is loaded, and the keys for which it had no place."""
    from transformers.modeling_utils import PreTrainedModel

    inner = PreTrainedModel._adjust_missing_and_unexpected_keys

    def adjust(self: Any, loading_info: Any) -> Any:
        check(self, loading_info.unexpected_keys)
        return inner(self, loading_info)

    PreTrainedModel._adjust_missing_and_unexpected_keys = adjust
