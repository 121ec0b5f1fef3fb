"""`save_pretrained` for converted transformers models: the marks that keep other loaders from dropping the routing."""

import json
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mhc_compile.runtime import private_transformers
from mhc_compile.runtime.classes import extend_class
from mhc_compile.runtime.options import Options
from mhc_compile.runtime.private_transformers import READ_ONLY_KEY, WEIGHTS_FILE
from mhc_compile.runtime.streams import FORMAT_VERSION, Streams

# transformers refuses a config whose weights file has no known ending, and quotes the name in its error.
# So a loader that would drop the routing fails with this text, whether or not mhc_compile is installed.
REFUSAL = "this is an mHC model; load it with mhc_compile.from_pretrained(path)"


def _describe_inputs(args: Any, kwargs: Any) -> dict[str, Any]:
    """Example inputs as JSON. Float tensors keep only their shape, and other objects are left out."""

    def describe(value: Any, name: str = "input_ids") -> Any:
        if not isinstance(value, Tensor):
            return {"value": value if isinstance(value, bool | int | float | str) else None}
        if value.is_floating_point() or value.is_meta:
            return {"shape": list(value.shape), "float": value.is_floating_point()}
        # Placeholders for images and sizes matter to the conversion. The user's text stays out of the checkpoint.
        return {
            "shape": list(value.shape),
            "dtype": str(value.dtype),
            "runs": _runs(value, name.endswith(("input_ids", "labels"))),
        }

    return {"args": [describe(v) for v in args], "kwargs": {k: describe(v, k) for k, v in kwargs.items()}}


def _runs(value: Tensor, is_text: bool) -> list[list[int]]:
    """The tensor as (value, length) runs. In text or a long tensor, a value that is not in a run becomes 0 or 1."""
    values, lengths = value.flatten().long().unique_consecutive(return_counts=True)
    if is_text or value.numel() > 16:
        values = torch.where(lengths > 3, values, values.clamp(max=1))
    values, lengths = values.repeat_interleave(lengths).unique_consecutive(return_counts=True)
    return torch.stack([values, lengths], 1).tolist()


def _entry(settings: Options, inputs: tuple[Any, Any] | None) -> dict[str, Any]:
    options = settings.meaning() | {"recompute": settings.recompute}
    if settings.stream_dtype is not None:
        options["stream_dtype"] = settings.changed()["stream_dtype"]
    layers = settings.layers
    options["layers"] = {"slice": [layers.start, layers.stop, layers.step]} if isinstance(layers, slice) else layers
    return {"format": FORMAT_VERSION, "options": options, "inputs": inputs and _describe_inputs(*inputs)}


def _mark(folder: str | Path, entry: dict[str, Any]) -> None:
    path = Path(folder) / "config.json"
    config = {key: value for key, value in json.loads(path.read_bytes()).items() if key != READ_ONLY_KEY}
    path.write_text(json.dumps(config | {"mhc": entry, WEIGHTS_FILE: REFUSAL}, indent=2) + "\n", encoding="utf-8")


def marked_save_pretrained(cls: Any) -> dict[str, Any]:
    """Members for the generated class of a converted model. Pickles name this function."""
    inner = cls.save_pretrained

    @wraps(inner)
    def save_pretrained(self: Any, save_directory: Any, *args: Any, push_to_hub: bool = False, **kwargs: Any) -> Any:
        if push_to_hub:
            raise ValueError("Save an mHC model first, then call its push_to_hub method.")
        # Renaming the weights to an older layout would catch the routing's names too.
        result = inner(self, save_directory, *args, **kwargs | {"save_original_format": False})
        is_main = args[0] if args else kwargs.get("is_main_process", True)
        if Path(save_directory, "config.json").exists() and private_transformers.saves_on_this_rank(self, is_main):
            _mark(save_directory, self.mhc_entry)
        return result

    return {"save_pretrained": save_pretrained}


def marked_config(cls: Any) -> dict[str, Any]:
    """Members for the generated class of a config that a model around the converted one may save. Pickles name this."""
    inner_save, inner_to_dict = cls.save_pretrained, cls.to_dict

    def to_dict(self: Any) -> dict[str, Any]:
        """Saved as a part of another model's config, it is out of reach. Then no config can be built from it."""
        return inner_to_dict(self) | ({READ_ONLY_KEY: REFUSAL} if "mhc" in vars(self) else {})

    @wraps(inner_save)
    def save_pretrained(self: Any, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        inner_save(self, save_directory, *args, **kwargs)
        _mark(save_directory, self.mhc)

    return {"to_dict": to_dict, "save_pretrained": save_pretrained}


def mark_for_saving(model: nn.Module, options: Options, inputs: tuple[Any, Any] | None) -> None:
    """Every transformers model that holds the new routing must say so when it is saved, also one around `model`."""
    for module in filter(private_transformers.is_model, model.modules()):
        if any(isinstance(part, Streams) for part in module.modules()):
            vars(module)["mhc_entry"] = _entry(options, inputs if module is model else None)
            extend_class(module, marked_save_pretrained)
    if private_transformers.is_model(model) and model.base_model is model:  # a model with a head would share its config
        vars(model.config)["mhc"] = _entry(options, None)
        extend_class(model.config, marked_config)
