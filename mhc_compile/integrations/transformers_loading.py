"""`mhc.from_pretrained`: opens a folder of any format, or an adapter, and runs none of its code unless told to."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from safetensors import safe_open
from torch import Tensor
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.utils import cached_file

from mhc_compile.integrations import peft_base_routing, transformers_entry, transformers_saving
from mhc_compile.integrations import transformers_classes as classes
from mhc_compile.integrations.transformers_config import loading, without_marks
from mhc_compile.integrations.transformers_entry import Entry
from mhc_compile.runtime import private_transformers
from mhc_compile.runtime.errors import CheckpointMismatch, PlanDoesNotFit
from mhc_compile.runtime.routing import Routing


def _hub(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: kwargs[name] for name in classes.HUB if name in kwargs}


def _config_values(path: str | Path, kwargs: dict[str, Any]) -> dict[str, Any]:
    return transformers.PreTrainedConfig.get_config_dict(path, **_hub(kwargs))[0]


def _plain_class(path: str | Path, values: dict[str, Any], entry: Entry | None, kwargs: dict[str, Any]) -> Any:
    """The class that was saved, or that an adapter was made for."""
    plain, entry = without_marks(values), entry or {}
    name = entry.get("architecture") or (plain.get("architectures") or [""])[0].removeprefix("FSDP")
    remote = [target for target in (plain.get("auto_map") or {}).values() if str(target).endswith(f".{name}")]
    if remote and kwargs.get("trust_remote_code"):
        return get_class_from_dynamic_module(remote[0], path, **_hub(kwargs))
    kind = entry.get("plain_type") or plain.get("model_type")
    is_known = kind in transformers.CONFIG_MAPPING
    if found := classes.architecture(name, transformers.CONFIG_MAPPING[kind] if is_known else object):
        return found
    raise CheckpointMismatch(
        f"transformers has no class {name}. "
        + ("Pass trust_remote_code=True." if remote else "Build the model, transform it, and load its state dict.")
    )


def load(path: str | Path, *args: Any, **kwargs: Any) -> Any:
    if adapter := private_transformers.file_if_present(path, "adapter_config.json", **_hub(kwargs)):
        return _load_adapter(path, json.loads(Path(adapter).read_bytes()), args, kwargs)
    return _load_model(path, None, args, kwargs)


def _load_model(path: str | Path, wanted: Entry | None, args: Any, kwargs: dict[str, Any]) -> Any:
    """`wanted` is an adapter's entry. It says which head to build, and how to convert a plain base."""
    values = _config_values(path, kwargs)
    if "mhc" not in values and wanted is None:
        raise CheckpointMismatch(f"{path} is not an mHC checkpoint. Load it with transformers, then call transform.")
    entry = transformers_entry.check(values.get("mhc", wanted))
    cls = _plain_class(path, values, wanted or entry, kwargs)
    if "mhc" in values and entry["format"] > 1:
        return classes.model_class(cls).from_pretrained(path, *args, **kwargs)

    entry = transformers_entry.with_options(entry, transformers_entry.take_options(kwargs))
    wants_info = kwargs.pop("output_loading_info", False)
    if kwargs.get("config") is None:
        kwargs.pop("config", None)
        own = {name: kwargs.pop(name) for name in ("dtype", "torch_dtype", "quantization_config") if name in kwargs}
        values = without_marks(values) | {"name_or_path": str(path)}
        config, kwargs = cls.config_class.from_dict(values, return_unused_kwargs=True, **kwargs)
        kwargs |= own | {"config": config}
    kwargs["config"] = classes.given_config(kwargs["config"], cls.config_class, _hub(kwargs))
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(verbosity if entry["format"] > 1 else transformers.logging.ERROR)
    token = loading.set({})
    try:  # in format 1 it would report the routing as unused
        model, info = cls.from_pretrained(path, *args, output_loading_info=True, **kwargs)
    finally:
        transformers.logging.set_verbosity(verbosity)
        loading.reset(token)
    if entry["format"] == 1:
        _finish_format_1(model, entry, info, path, kwargs)
    else:
        try:
            with transformers_entry.reading():
                classes.apply_entry(model, entry)
        except PlanDoesNotFit as misfit:
            classes.apply_entry(model, classes.refitted(entry, model.config, misfit))
    return (model, info) if wants_info else model


def _finish_format_1(model: Any, entry: Entry, info: dict[str, Any], path: str | Path, kwargs: dict[str, Any]) -> None:
    """Format 1 has no plan, so the loaded model is converted, and then given the routing's weights."""
    plain = set(model.state_dict())
    with transformers_entry.reading():
        for name in transformers_entry.parts_of(entry):
            model.get_submodule(name)
    classes.convert_again(model, entry)
    transformers_saving.mark(model)
    routing = {name: module for name, module in model.named_modules() if isinstance(module, Routing)}
    optional = {f"{name}.{key}" for name, m in routing.items() if m.may_be_absent for key in m.state_dict()}
    added = set(model.state_dict()) - plain
    if len(info["unexpected_keys"]) > len(added) or info["missing_keys"]:
        wrong = min(info["missing_keys"] or set(info["unexpected_keys"]) - added)
        raise CheckpointMismatch(f"The weights in {path} do not match the converted model, starting at {wrong}.")
    weights = read_weights(path, added.__contains__, kwargs)
    if missing := sorted(added - optional - weights.keys()):
        raise CheckpointMismatch(f"{path} has no weight {missing[0]}.")
    model.load_state_dict(weights, strict=False)
    info["unexpected_keys"] = set()


def read_weights(path: str | Path, is_wanted: Callable[[str], bool], kwargs: dict[str, Any]) -> dict[str, Tensor]:
    hub, tag = _hub(kwargs), f".{kwargs['variant']}" if kwargs.get("variant") else ""
    files = [private_transformers.file_if_present(path, f"model{tag}.safetensors", **hub)]
    if not files[0]:
        index = json.loads(Path(cached_file(path, f"model.safetensors.index{tag}.json", **hub)).read_bytes())
        files = [cached_file(path, name, **hub) for name in set(index["weight_map"].values())]
    weights: dict[str, Tensor] = {}
    for file in files:
        with safe_open(file, "pt") as tensors:
            weights |= {key: tensors.get_tensor(key) for key in filter(is_wanted, tensors.keys())}
    return weights


def _load_adapter(path: str | Path, adapter: dict[str, Any], args: Any, kwargs: dict[str, Any]) -> Any:
    import peft

    hub, base = _hub(kwargs), adapter.get("base_model_name_or_path")
    if not base:
        raise CheckpointMismatch(
            f"The adapter {path} names no base model. Build and transform it, then call PeftModel.from_pretrained."
        )
    own = {name: kwargs.pop(name) for name in ("adapter_name", "is_trainable") if name in kwargs}
    for_base = {k: v for k, v in kwargs.items() if k not in ("revision", "subfolder")}
    for_base |= {"revision": adapter["revision"]} if adapter.get("revision") else {}
    with transformers_entry.reading():
        wanted = adapter["mhc"]["base"] if "mhc" in adapter else None
        if wanted and "Classification" in wanted["architecture"] and not {"num_labels", "config"} & kwargs.keys():
            for_base.setdefault("id2label", {int(key): name for key, name in adapter["mhc"]["id2label"].items()})
    model = _load_model(base, wanted and transformers_entry.check(wanted), args, for_base)
    peft_base_routing.restore(model, path, hub)
    return peft.PeftModel.from_pretrained(model, path, **own, **hub)
