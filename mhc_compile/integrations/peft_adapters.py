"""Makes PEFT train and save a routing that has not been trained yet, and ties an adapter to the routing it was made on.

PEFT has no hook for this, so a few of its methods are wrapped. They are unchanged where there is no routing.
"""

import copy
import inspect
import json
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mhc_compile.integrations import peft_base_routing, transformers_entry
from mhc_compile.integrations.peft_base_routing import is_in_adapter, own_routing
from mhc_compile.kernels.private_torch import own_children
from mhc_compile.runtime.errors import CheckpointMismatch
from mhc_compile.runtime.private_transformers import execution_device, saves_only_an_adapter
from mhc_compile.runtime.references import redirect
from mhc_compile.runtime.streams import Streams

_KEY = "mhc"
"""In `adapter_config.json`, and on a config: the base's entry and labels, and the fingerprint of its routing."""
_WAS_SAVED = "mhc_was_saved"


def _is_untrained(routing: Any) -> bool:
    """An offloaded routing was loaded from somewhere, and one on the meta device has no values yet."""
    if routing.bias.is_meta or routing.bias.shape != routing.start().shape:
        return execution_device(routing) is None and not routing.loaded
    bias = routing.bias.detach().float().cpu()
    return torch.allclose(bias, routing.start().float(), rtol=1e-6) and (routing.phi is None or not routing.phi.any())


def _check(model: nn.Module, config: Any, marks: Any) -> None:
    way_out = "Load it with mhc_compile.from_pretrained(adapter), or transform the base with the adapter's options."
    entry = transformers_entry.entry_of(model)
    with transformers_entry.reading():
        saved, wanted = transformers_entry.meaning(transformers_entry.check(marks["base"])), marks["routing"]
    if entry is None:
        raise CheckpointMismatch(f"This adapter was trained on an mHC model, and the base is plain. {way_out}")
    ours = transformers_entry.meaning(entry)
    for site in sorted(saved.keys() | ours.keys()):
        if site not in saved or site not in ours:
            raise CheckpointMismatch(f"Of this adapter and its base, only one has a site at {site}. {way_out}")
        if changes := [f"{k}={v!r}, not {ours[site][k]!r}" for k, v in saved[site].items() if v != ours[site][k]]:
            raise CheckpointMismatch(f"This adapter was saved with {'; '.join(changes)}. {way_out}")
    if wanted and peft_base_routing.fingerprint(peft_base_routing.weights(model, config)) not in (wanted, None):
        raise CheckpointMismatch(
            "This adapter was trained on another routing than its base has. "
            "Load it with mhc_compile.from_pretrained(adapter)."
        )


def _prepared(model: nn.Module, config: Any) -> Any:
    """The config with which an adapter goes onto `model`. The caller's own is left as it is."""
    routing, marks = own_routing(model), vars(config).get(_KEY)
    if vars(config).get(_WAS_SAVED):
        if marks is not None:
            _check(model, config, marks)
        return config
    entry = transformers_entry.entry_of(model) if routing else None
    if not routing and marks is None:
        return config
    config = copy.deepcopy(config)
    untrained = [name for name, module in routing.items() if _is_untrained(module) and not is_in_adapter(name, config)]
    if untrained and not hasattr(config, "modules_to_save"):
        raise ValueError(f"{type(config).__name__} would freeze a routing that has not been trained. Train it first.")
    if untrained:
        config.modules_to_save = [*(config.modules_to_save or ()), *untrained]
    vars(config)[_KEY] = entry and {"base": entry, "routing": None}
    return config


def _follow_wrappers(model: nn.Module) -> None:
    for module in list(model.modules()):
        if isinstance(streams := own_children(module).get("original_module"), Streams):
            redirect(model, streams, module)


def adopt_routing(model: nn.Module) -> None:
    """For adapters that were made without the routing, and are to be trained with it."""
    import peft

    holders = [m for m in model.modules() if "peft_config" in vars(m) and not isinstance(m, peft.PeftModel)]
    for holder in holders[-1:]:
        configs: Any = holder.peft_config
        for name, config in configs.items():
            if config.inference_mode or vars(config).get(_KEY) or not own_routing(holder):
                continue
            config = copy.deepcopy(config)
            vars(config).pop(_WAS_SAVED, None)
            configs[name] = config = _prepared(holder, config)
            peft.utils.set_additional_trainable_modules(holder, config, {}, name, name == next(iter(configs)))
    _follow_wrappers(model)


def _base_of(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _finish_saving(model: Any, folder: Path) -> None:
    """Adds the marks to each adapter that has just been saved."""
    for name, config in model.peft_config.items():
        own = folder / name if name != "default" and hasattr(model, "get_base_model") else folder
        path, base = own / "adapter_config.json", _base_of(model)
        is_current = hasattr(model, "get_base_model") or name in model.active_adapters()
        if (marks := vars(config).get(_KEY)) and is_current and path.exists():
            left, values = peft_base_routing.weights(base, config), json.loads(path.read_bytes())
            peft_base_routing.save(left, values.get("base_model_name_or_path"), own)
            labels = getattr(getattr(base, "config", None), "id2label", None)
            marks = marks | {"routing": peft_base_routing.fingerprint(left), "id2label": labels}
            path.write_text(json.dumps(values | {_KEY: marks}, indent=2), encoding="utf-8")


def _load_own_routing(model: Any, name: str, state: dict[str, Any]) -> set[str]:
    """transformers leaves an adapter's `modules_to_save` unread. Returns the keys that are no longer missing."""
    copies = {path: f"{path}.modules_to_save.{name}" for path in own_routing(model)}
    pairs = [(key.removeprefix("base_model.model.").rpartition("."), values) for key, values in state.items()]
    found = {f"{copies[path]}.{key}": values for (path, _, key), values in pairs if path in copies}
    model.load_state_dict(found, strict=False)
    return set(found)


def _wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    def install(around: Callable[..., Any]) -> None:
        inner = vars(owner)[name]
        function = getattr(inner, "__func__", inner)
        wrapper = wraps(function)(lambda *args, **kwargs: around(function, *args, **kwargs))
        setattr(owner, name, classmethod(wrapper) if isinstance(inner, classmethod) else wrapper)

    return install


@cache
def install() -> None:
    from peft import LoraModel, PeftModel, load_peft_weights
    from peft.config import PeftConfigMixin
    from peft.tuners.tuners_utils import BaseTuner
    from transformers import PreTrainedModel
    from transformers.integrations.peft import PeftAdapterMixin

    @_wrap(BaseTuner, "inject_adapter")
    def inject(inner: Any, self: Any, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        self.peft_config[adapter_name] = _prepared(model, self.peft_config[adapter_name])
        inner(self, model, adapter_name, *args, **kwargs)
        _follow_wrappers(model)

    @_wrap(PeftModel, "add_adapter")
    def add(inner: Any, self: Any, adapter_name: str, peft_config: Any, *args: Any, **kwargs: Any) -> None:
        if not peft_config.is_prompt_learning:  # the others come through `inject`
            return inner(self, adapter_name, peft_config, *args, **kwargs)
        inner(self, adapter_name, _prepared(self.base_model, peft_config), *args, **kwargs)
        return _follow_wrappers(self)

    @_wrap(PeftModel, "load_adapter")
    def load(inner: Any, self: Any, model_id: Any, *args: Any, **kwargs: Any) -> Any:
        result = inner(self, model_id, *args, **kwargs)
        if Path(model_id, peft_base_routing.FILE).exists():  # a run that resumes has passed no check
            peft_base_routing.restore(_base_of(self), model_id, {})
        adopt_routing(self)
        return result

    @_wrap(PeftAdapterMixin, "load_adapter")
    def load_into(inner: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        info, given = inner(self, *args, **kwargs), inspect.signature(inner).bind(self, *args, **kwargs).arguments
        name = given.get("adapter_name") or "default"
        if any(is_in_adapter(path, self.peft_config[name]) for path in own_routing(self)):
            hub = getattr(given.get("load_config"), "download_kwargs", None) or given.get("adapter_kwargs") or {}
            hub = {key: hub[key] for key in ("subfolder", "revision", "token", "cache_dir") if hub.get(key)}
            state = given.get("adapter_state_dict") or load_peft_weights(str(given["peft_model_id"]), **hub)
            info.missing_keys = set(info.missing_keys) - _load_own_routing(self, name, state)
        adopt_routing(self)
        return info

    def save(inner: Any, self: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        result = inner(self, save_directory, *args, **kwargs)
        has_adapter = isinstance(self, PeftModel) or saves_only_an_adapter(self)
        if has_adapter and kwargs.get("is_main_process", True):
            _finish_saving(self, Path(save_directory))
        return result

    _wrap(PeftModel, "save_pretrained")(save)
    _wrap(PreTrainedModel, "save_pretrained")(save)

    @_wrap(LoraModel, "add_weighted_adapter")
    def combine(
        inner: Any, self: Any, adapters: list[str], weights: Any, adapter_name: str, *args: Any, **kwargs: Any
    ) -> None:
        inner(self, adapters, weights, adapter_name, *args, **kwargs)
        for path in own_routing(self.model):  # PEFT has made sure that at most one of them has a copy
            copies: Any = own_children(self.model.get_submodule(path)).get("modules_to_save", {})
            for source in (name for name in adapters if name in copies and adapter_name in copies):
                copies[adapter_name].load_state_dict(copies[source].state_dict())

    @_wrap(PeftConfigMixin, "from_peft_type")
    def read(inner: Any, cls: type, **values: Any) -> Any:
        marks = values.pop(_KEY, None)
        config = inner(cls, **values)
        vars(config).update({_WAS_SAVED: True} | ({} if marks is None else {_KEY: marks}))
        return config

    @_wrap(PeftConfigMixin, "save_pretrained")
    def write(inner: Any, self: Any, save_directory: str, **kwargs: Any) -> None:
        inner(self, save_directory, **kwargs)
        if marks := vars(self).get(_KEY):
            path = Path(save_directory, "adapter_config.json")
            path.write_text(json.dumps(json.loads(path.read_bytes()) | {_KEY: marks}, indent=2), encoding="utf-8")
