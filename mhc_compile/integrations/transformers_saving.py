"""`save_pretrained` for converted transformers models: the marks that keep other loaders from dropping the routing."""

import json
import re
import sys
from functools import cache, wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from mhc_compile.runtime import private_transformers
from mhc_compile.runtime.classes import extend_class
from mhc_compile.runtime.options import Options
from mhc_compile.runtime.record import records
from mhc_compile.runtime.sites import sites_of
from mhc_compile.runtime.streams import FORMAT_VERSION, Streams

ENTRY = "mhc_entry"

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


def _current_entry(model: nn.Module) -> dict[str, Any]:
    """The entry that the conversion left, with the chosen layers numbered as they are now."""
    entry, recorded = vars(model)[ENTRY], [site.name for record in records(model).values() for site in record.sites]
    if entry["options"]["layers"] is None or not recorded:
        return entry
    sites = sites_of(model)
    if len(sites) == len(recorded) and all(
        site.name.endswith(name) for site, name in zip(sites, recorded, strict=True)
    ):
        return entry
    layers = sorted({int(number) for site in sites for number in re.findall(r"\d+", site.block)[-1:]})
    return entry | {"options": entry["options"] | {"layers": layers}}


def _marks(model: nn.Module) -> dict[str, Any] | None:
    """What `config.json` must say of the routing in `model`, which may be in parts that were converted on their own."""
    parts: dict[str, Any] = {}
    for path, module in model.named_modules():
        if ENTRY in vars(module) and not any(path.startswith(f"{outer}.") or not outer for outer in parts):
            parts[path] = _current_entry(module)
    entry = parts.get("") or {"format": FORMAT_VERSION, "parts": parts}
    return {"mhc": entry, private_transformers.WEIGHTS_FILE: REFUSAL} if parts else None


@cache
def _mark_saved_folders() -> None:
    """A module cannot know the models around it, so the one method through which they all save looks for routing."""
    from transformers import PreTrainedModel

    inner = PreTrainedModel.save_pretrained

    @wraps(inner)
    def save_pretrained(self: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        marks = _marks(self)
        if marks is None:
            return inner(self, save_directory, *args, **kwargs)
        if kwargs.get("push_to_hub"):
            raise ValueError("Save an mHC model first, then call its push_to_hub method.")
        # Renaming the weights to an older layout would catch the routing's names too.
        result = inner(self, save_directory, *args, **kwargs | {"save_original_format": False})
        path, is_main = Path(save_directory, "config.json"), args[0] if args else kwargs.get("is_main_process", True)
        if path.exists() and private_transformers.saves_on_this_rank(self, is_main):
            path.write_text(json.dumps(json.loads(path.read_bytes()) | marks, indent=2) + "\n", encoding="utf-8")
        return result

    PreTrainedModel.save_pretrained = save_pretrained


def marked_save_pretrained(cls: Any) -> dict[str, Any]:
    """An extra for a converted model's class, so that unpickling one has saves marked too. Pickles name this."""
    _mark_saved_folders()
    return {}


def mark_for_saving(model: nn.Module, options: Options, inputs: tuple[Any, Any] | None) -> None:
    """Leaves on `model`, and on each transformers model in it that holds routing, how to convert it again."""
    if "transformers.modeling_utils" not in sys.modules or isinstance(model, fx.GraphModule):
        return
    for module in dict.fromkeys([model, *filter(private_transformers.is_model, model.modules())]):
        if any(isinstance(part, Streams) for part in module.modules()):
            vars(module)[ENTRY] = _entry(options, inputs if module is model else None)
            if private_transformers.is_model(module):
                extend_class(module, marked_save_pretrained)
    _mark_saved_folders()
