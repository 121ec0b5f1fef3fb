"""`save_pretrained` and `from_pretrained` for converted transformers models."""

import json
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mhc_compile.errors import CheckpointMismatch
from mhc_compile.options import RUN_TIME, Options
from mhc_compile.passes.owners import with_ancestors
from mhc_compile.passes.probe import Inputs
from mhc_compile.passes.source.install import extend_class
from mhc_compile.streams import FORMAT_VERSION, Streams, check_format

# transformers refuses a config whose weights file has no known ending, and quotes the name in its error.
# So a loader that would drop the routing fails with this text, whether or not mhc_compile is installed.
REFUSAL = "this is an mHC model; load it with mhc_compile.from_pretrained(path)"


def _describe_inputs(inputs: Inputs) -> dict[str, Any]:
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

    return {"args": [describe(v) for v in inputs.args], "kwargs": {k: describe(v, k) for k, v in inputs.kwargs.items()}}


def _runs(value: Tensor, is_text: bool) -> list[list[int]]:
    """The tensor as (value, length) runs. In text or a long tensor, a value that is not in a run becomes 0 or 1."""
    values, lengths = value.flatten().long().unique_consecutive(return_counts=True)
    if is_text or value.numel() > 16:
        values = torch.where(lengths > 3, values, values.clamp(max=1))
    values, lengths = values.repeat_interleave(lengths).unique_consecutive(return_counts=True)
    return torch.stack([values, lengths], 1).tolist()


def _rebuild_inputs(described: dict[str, Any], model: Any) -> Inputs:
    def rebuild(item: dict[str, Any]) -> Any:
        if "value" in item:
            return item["value"]
        if "runs" not in item:
            return torch.ones(item["shape"], dtype=model.dtype if item["float"] else torch.long, device=model.device)
        values, lengths = torch.tensor(item["runs"], dtype=torch.long).view(-1, 2).T
        dtype = getattr(torch, item["dtype"].removeprefix("torch."))
        return values.repeat_interleave(lengths).view(item["shape"]).to(model.device, dtype)

    return Inputs(tuple(map(rebuild, described["args"])), {k: rebuild(v) for k, v in described["kwargs"].items()})


def _entry(settings: Options, inputs: Inputs | None) -> dict[str, Any]:
    options = settings.meaning() | {"recompute": settings.recompute}
    if settings.stream_dtype is not None:
        options["stream_dtype"] = settings.changed()["stream_dtype"]
    layers = settings.layers
    options["layers"] = {"slice": [layers.start, layers.stop, layers.step]} if isinstance(layers, slice) else layers
    return {"format": FORMAT_VERSION, "options": options, "inputs": inputs and _describe_inputs(inputs)}


def marked_save_pretrained(cls: Any) -> dict[str, Any]:
    """Members for the generated class of a converted model. Pickles name this function."""
    inner = cls.save_pretrained

    @wraps(inner)
    def save_pretrained(self: Any, save_directory: Any, *args: Any, push_to_hub: bool = False, **kwargs: Any) -> Any:
        if push_to_hub:
            raise ValueError("Save an mHC model first, then call its push_to_hub method.")
        # Renaming the weights to an older layout would catch the routing's names too.
        result = inner(self, save_directory, *args, **kwargs | {"save_original_format": False})
        path = Path(save_directory) / "config.json"
        if path.exists() and self.should_save_on_this_rank(args[0] if args else kwargs.get("is_main_process", True)):
            marks = {"mhc": self.mhc_entry, "transformers_weights": REFUSAL}
            path.write_text(json.dumps(json.loads(path.read_bytes()) | marks, indent=2) + "\n", encoding="utf-8")
        return result

    return {"save_pretrained": save_pretrained}


def mark_for_saving(model: nn.Module, options: Options, inputs: Inputs | None) -> None:
    """Every transformers model that holds the new routing must say so when it is saved, also one around `model`."""
    is_inner = hasattr(model, "can_record_outputs") and model.base_model is model
    for module in {*model.modules(), *(with_ancestors(lambda other: other is model) if is_inner else ())}:
        if hasattr(type(module), "can_record_outputs") and any(isinstance(part, Streams) for part in module.modules()):
            vars(module)["mhc_entry"] = _entry(options, inputs if module is model else None)
            extend_class(module, marked_save_pretrained)


def from_pretrained(path: str | Path, **kwargs: Any) -> Any:
    """Loads what `save_pretrained` wrote for a converted model, from a folder or a hub id.

    `kernels`, `recompute` and `stream_dtype` may be changed. Other keyword arguments go to transformers.
    """
    import transformers

    from mhc_compile.api import transform

    hub: dict[str, Any] = {
        key: kwargs[key] for key in ("revision", "token", "cache_dir", "subfolder", "local_files_only") if key in kwargs
    }
    overrides = {key: kwargs.pop(key) for key in [*Options().meaning(), "layers", *RUN_TIME] if key in kwargs}
    config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=kwargs.get("trust_remote_code"), **hub)
    entry = vars(config).pop("mhc", None)
    if entry is None:
        raise CheckpointMismatch(f"{path} is not an mHC checkpoint. Load it with transformers, then call transform.")
    check_format(entry["format"])
    vars(config).pop("transformers_weights", None)
    options = entry["options"]
    if isinstance(options["layers"], dict):
        options["layers"] = slice(*options["layers"]["slice"])
    saved, wanted = Options(**options), Options(**(options | overrides))
    if (saved.meaning(), saved.layers) != (wanted.meaning(), wanted.layers):
        raise CheckpointMismatch(
            f"{path} was saved with the options {saved.changed()}, and cannot be loaded with {overrides}."
        )

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would report the routing as unused
    try:
        model, info = model_class(config).from_pretrained(path, config=config, output_loading_info=True, **kwargs)
    finally:
        transformers.logging.set_verbosity(verbosity)
    plain = set(model.state_dict())
    transform(model, entry["inputs"] and _rebuild_inputs(entry["inputs"], model), **(options | overrides))
    added = set(model.state_dict()) - plain
    if len(info["unexpected_keys"]) > len(added) or info["missing_keys"]:
        wrong = min(info["missing_keys"] or set(info["unexpected_keys"]) - added)
        raise CheckpointMismatch(f"The weights in {path} do not match the converted model, starting at {wrong}.")
    model.load_state_dict(_read_weights(path, added, hub), strict=False)
    return model


def model_class(config: Any) -> Any:
    """The class that a config was saved from."""
    import transformers

    name = (config.architectures or ["AutoModel"])[0].removeprefix("FSDP")
    remote = [auto for auto, target in getattr(config, "auto_map", {}).items() if target.endswith(f".{name}")]
    if not remote and not hasattr(transformers, name):
        raise CheckpointMismatch(
            f"transformers has no class {name}. Build the model, transform it, and load its state dict."
        )
    return getattr(transformers, remote[0] if remote else name)


def _read_weights(path: str | Path, keys: set[str], hub: dict[str, Any]) -> dict[str, Tensor]:
    from safetensors import safe_open
    from transformers.utils import cached_file

    index = cached_file(path, "model.safetensors.index.json", _raise_exceptions_for_missing_entries=False, **hub)
    single = cached_file(path, "model.safetensors", _raise_exceptions_for_missing_entries=False, **hub)
    files = (
        [single]
        if single
        else [
            cached_file(path, name, **hub) for name in set(json.loads(Path(index).read_bytes())["weight_map"].values())
        ]
    )
    weights: dict[str, Tensor] = {}
    for file in files:
        with safe_open(file, "pt") as tensors:
            weights |= {key: tensors.get_tensor(key) for key in keys & set(tensors.keys())}
    if missing := sorted(keys - weights.keys()):
        raise CheckpointMismatch(f"{path} has no weight {missing[0]}.")
    return weights
