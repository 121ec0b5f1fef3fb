"""Loads a folder that a converted transformers model saved."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mhc_compile.passes.capture.inputs import Inputs
from mhc_compile.runtime import private_transformers
from mhc_compile.runtime.errors import CheckpointMismatch
from mhc_compile.runtime.options import RUN_TIME, Options
from mhc_compile.runtime.routing import Routing
from mhc_compile.runtime.streams import check_format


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


def _options(saved: dict[str, Any], overrides: dict[str, Any], path: str | Path) -> dict[str, Any]:
    if isinstance(saved["layers"], dict):
        saved = saved | {"layers": slice(*saved["layers"]["slice"])}
    before, wanted = Options(**saved), Options(**(saved | overrides))
    if (before.meaning(), before.layers) != (wanted.meaning(), wanted.layers):
        raise CheckpointMismatch(
            f"{path} was saved with the options {before.changed()}, and cannot be loaded with {overrides}."
        )
    return saved | overrides


def load(transform: Callable[..., Any], path: str | Path, **kwargs: Any) -> Any:
    """Loads the plain model, converts it with `transform` as it was before, and adds the routing's weights."""
    import transformers

    hub: dict[str, Any] = {
        key: kwargs[key] for key in ("revision", "token", "cache_dir", "subfolder", "local_files_only") if key in kwargs
    }
    overrides = {key: kwargs.pop(key) for key in [*Options().meaning(), "layers", *RUN_TIME] if key in kwargs}
    config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=kwargs.get("trust_remote_code"), **hub)
    entry = vars(config).pop("mhc", None)
    if entry is None:
        raise CheckpointMismatch(f"{path} is not an mHC checkpoint. Load it with transformers, then call transform.")
    check_format(entry["format"])
    vars(config).pop(private_transformers.WEIGHTS_FILE, None)
    parts = entry.get("parts") or {"": entry}
    options = {name: _options(part["options"], overrides, path) for name, part in parts.items()}

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would report the routing as unused
    try:
        model, info = model_class(config).from_pretrained(path, config=config, output_loading_info=True, **kwargs)
    finally:
        transformers.logging.set_verbosity(verbosity)
    plain = set(model.state_dict())
    for name, part in parts.items():
        transform(model.get_submodule(name), part["inputs"] and _rebuild_inputs(part["inputs"], model), **options[name])
    routing = {name: module for name, module in model.named_modules() if isinstance(module, Routing)}
    optional = {f"{name}.{key}" for name, m in routing.items() if m.may_be_absent for key in m.state_dict()}
    added = set(model.state_dict()) - plain
    if len(info["unexpected_keys"]) > len(added) or info["missing_keys"]:
        wrong = min(info["missing_keys"] or set(info["unexpected_keys"]) - added)
        raise CheckpointMismatch(f"The weights in {path} do not match the converted model, starting at {wrong}.")
    model.load_state_dict(_read_weights(path, added, optional, hub), strict=False)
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


def _read_weights(path: str | Path, keys: set[str], optional: set[str], hub: dict[str, Any]) -> dict[str, Tensor]:
    from safetensors import safe_open
    from transformers.utils import cached_file

    index: Any = private_transformers.file_if_present(path, "model.safetensors.index.json", **hub)
    single = private_transformers.file_if_present(path, "model.safetensors", **hub)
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
    if missing := sorted(keys - optional - weights.keys()):
        raise CheckpointMismatch(f"{path} has no weight {missing[0]}.")
    return weights
