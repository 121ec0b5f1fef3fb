"""Makes PEFT train and save a routing that has not been trained yet, and ties an adapter to the routing it was made on.

PEFT has no hook for this, so a few of its methods are wrapped. They are unchanged where there is no routing.
"""

import copy
import json
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mhc_compile.integrations import transformers_entry
from mhc_compile.kernels.private_torch import own_children
from mhc_compile.runtime.errors import CheckpointMismatch
from mhc_compile.runtime.private_transformers import execution_device
from mhc_compile.runtime.references import redirect
from mhc_compile.runtime.routing import Routing
from mhc_compile.runtime.streams import Streams

_KEY = "mhc"
"""In `adapter_config.json`, and on a config: the base's entry, and whether the adapter relies on the base's routing."""
_WAS_SAVED = "mhc_was_saved"


def _routing(module: nn.Module, path: str = "") -> dict[str, Any]:
    """The base's own routing modules, also where PEFT has wrapped them."""
    own = getattr(module, "original_module", module)
    if isinstance(own, Routing):
        return {path: own} if own.bias is not None else {}
    children = (
        (f"{path}.{name}".lstrip("."), child) for name, child in own_children(module).items() if child is not None
    )
    return {name: found for inner, child in children for name, found in _routing(child, inner).items()}


def _is_untrained(routing: Any) -> bool:
    """An offloaded routing was loaded from somewhere, and one on the meta device has no values yet."""
    if routing.bias.is_meta or routing.bias.shape != routing.start().shape:
        return execution_device(routing) is None and not routing.loaded
    bias = routing.bias.detach().float().cpu()
    return torch.allclose(bias, routing.start().float(), rtol=1e-6) and (routing.phi is None or not routing.phi.any())


def _is_saved(name: str, config: Any) -> bool:
    """Whether the module, or one around it, is among those that the adapter keeps."""
    return any(f".{target}." in f".{name}." for target in getattr(config, "modules_to_save", None) or ())


def _check(model: nn.Module, marks: Any, routing: dict[str, Any]) -> None:
    way_out = "Load it with mhc_compile.from_pretrained(adapter), or transform the base with the adapter's options."
    entry = transformers_entry.entry_of(model)
    with transformers_entry.reading():
        saved, needs_base = transformers_entry.meaning(transformers_entry.check(marks["base"])), marks["trained_base"]
    if entry is None:
        raise CheckpointMismatch(f"This adapter was trained on an mHC model, and the base is plain. {way_out}")
    ours = transformers_entry.meaning(entry)
    for site in sorted(saved.keys() | ours.keys()):
        if site not in saved or site not in ours:
            raise CheckpointMismatch(f"Of this adapter and its base, only one has a site at {site}. {way_out}")
        if changes := [f"{k}={v!r}, not {ours[site][k]!r}" for k, v in saved[site].items() if v != ours[site][k]]:
            raise CheckpointMismatch(f"This adapter was saved with {'; '.join(changes)}. {way_out}")
    if needs_base and all(map(_is_untrained, routing.values())):
        raise CheckpointMismatch(
            "This adapter relies on a trained routing that it does not hold, and the base's is untrained. "
            "Load it onto the base that it was trained on."
        )


def _prepared(model: nn.Module, config: Any) -> Any:
    """The config with which an adapter goes onto `model`. The caller's own is left as it is."""
    routing, marks = _routing(model), vars(config).get(_KEY)
    if vars(config).get(_WAS_SAVED):
        if marks is not None:
            _check(model, marks, routing)
        return config
    entry = transformers_entry.entry_of(model) if routing else None
    if not routing and marks is None:
        return config
    config = copy.deepcopy(config)
    untrained = [name for name, module in routing.items() if _is_untrained(module) and not _is_saved(name, config)]
    if untrained and not hasattr(config, "modules_to_save"):
        raise ValueError(f"{type(config).__name__} would freeze a routing that has not been trained. Train it first.")
    if untrained:
        config.modules_to_save = [*(config.modules_to_save or ()), *untrained]
    needs_base = not all(_is_saved(name, config) for name in routing)
    vars(config)[_KEY] = entry and {"base": entry, "trained_base": needs_base}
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
            if config.inference_mode or vars(config).get(_KEY) or not _routing(holder):
                continue
            config = copy.deepcopy(config)
            vars(config).pop(_WAS_SAVED, None)
            configs[name] = config = _prepared(holder, config)
            peft.utils.set_additional_trainable_modules(holder, config, {}, name, name == next(iter(configs)))
    _follow_wrappers(model)


def _wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    def install(around: Callable[..., Any]) -> None:
        inner = vars(owner)[name]
        function = getattr(inner, "__func__", inner)
        wrapper = wraps(function)(lambda *args, **kwargs: around(function, *args, **kwargs))
        setattr(owner, name, classmethod(wrapper) if isinstance(inner, classmethod) else wrapper)

    return install


@cache
def install() -> None:
    from peft import PeftModel
    from peft.config import PeftConfigMixin
    from peft.tuners.tuners_utils import BaseTuner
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

    def load(inner: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        result = inner(self, *args, **kwargs)
        adopt_routing(self)
        return result

    _wrap(PeftModel, "load_adapter")(load)
    _wrap(PeftAdapterMixin, "load_adapter")(load)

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
