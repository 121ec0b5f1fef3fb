"""The config of a converted model: the plain one's values, and the marks that keep loaders from dropping the routing.

It shares its attributes with the plain config, so an edit of either shows in both, and the plain one stays unmarked.
In memory it keeps the plain `model_type`, by which many libraries choose their defaults. In a file it has its own.
"""

import copy
import os
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import transformers
from transformers.dynamic_module_utils import custom_object_save

from mhc_compile.integrations import transformers_entry
from mhc_compile.integrations.transformers_entry import Entry
from mhc_compile.runtime import private_transformers
from mhc_compile.runtime.private_transformers import WEIGHTS_FILE

PREFIX = "Mhc"
MODULE = "modeling_mhc"

# transformers refuses a config whose weights file has no known ending, and quotes the name in its error.
# So a loader that would drop the routing fails with this text, whether or not mhc_compile is installed.
REFUSAL = (
    "this is an mHC model; load it with mhc_compile.from_pretrained(path), "
    "or with an Auto class and trust_remote_code=True"
)
loading: ContextVar[dict[str, Any] | None] = ContextVar("loading", default=None)
"""While one of our own classes loads a model, the options that it was given."""

_CODE = '''"""This model has Manifold-Constrained Hyper-Connections. The package mhc-compile supplies its classes."""

import mhc_compile
{imports}
__getattr__ = mhc_compile.transformers_classes(globals())
'''


@cache
def auto_classes(config_class: type) -> dict[str, Any]:
    """The model class that each Auto class gives for a plain config."""
    found = private_transformers.auto_models(config_class)
    return {auto: cls for auto, cls in found.items() if getattr(cls, "config_class", None) is config_class}


def _own_code(plain: Any) -> dict[str, list[str]]:
    """For a model with code of its own, the file and the class for each Auto class."""
    targets = {k: str(v).rpartition("--")[2].split(".") for k, v in (vars(plain).get("auto_map") or {}).items()}
    is_used = private_transformers.is_remote_config(plain)
    return {k: v for k, v in targets.items() if is_used and len(v) == 2 and all(map(str.isidentifier, v))}


def _set(name: str, change: Any) -> Any:
    return lambda self, value: setattr(self.plain, name, value and change(value))


def _plain_names(names: Any) -> Any:
    return names and [name.removeprefix(PREFIX) for name in names]


def without_marks(values: dict[str, Any]) -> dict[str, Any]:
    """The values of a config, and of those inside it, as the plain model has them."""
    plain = {
        key: without_marks(value) if isinstance(value, dict) and WEIGHTS_FILE in value else value
        for key, value in values.items()
        if key not in ("mhc", "mhc_auto_map", WEIGHTS_FILE)
    }
    if "mhc" in values:
        plain["architectures"] = _plain_names(plain.get("architectures"))
        if MODULE in str(plain.get("auto_map")):
            del plain["auto_map"]
        plain |= {"auto_map": values["mhc_auto_map"]} if "mhc_auto_map" in values else {}
        if str(plain.get("model_type")).startswith("mhc_"):
            del plain["model_type"]
    return plain


class _ModelType:
    """The class has the type under which it is registered, and an instance the plain one."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, config: Any, cls: type) -> str:
        return self.name if config is None else config.plain.model_type

    def __set__(self, config: Any, value: str) -> None:
        config.plain.model_type = value


class MarkedConfig:
    plain_class: Any
    model_type: Any
    plain: Any
    mhc: Any

    def __init__(self, **values: Any) -> None:
        entry = values.get("mhc") and transformers_entry.check(values["mhc"])
        self.share(self.plain_class(**without_marks(values)), entry)

    def share(self, plain: Any, entry: Entry | None) -> None:
        for name, value in {"__dict__": vars(plain), "plain": plain, "mhc": entry}.items():
            object.__setattr__(self, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return marked, (self.plain, self.mhc)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return marked(copy.deepcopy(self.plain, memo), self.mhc)

    def __copy__(self) -> Any:
        return marked(copy.copy(self.plain), self.mhc)

    def __eq__(self, other: object) -> bool:
        return self.plain == unmarked(other)

    def __repr__(self) -> str:
        return PREFIX + repr(self.plain)

    def _architectures(self) -> list[str]:
        return [PREFIX + name for name in ([self.mhc["architecture"]] if self.mhc else self.plain.architectures or ())]

    def _auto_map(self) -> dict[str, str]:
        names = {auto: cls.__name__ for auto, cls in auto_classes(self.plain_class).items()}
        names |= {auto: name for auto, (_, name) in _own_code(self.plain).items() if auto.startswith("AutoModel")}
        names["AutoConfig"] = self.plain_class.__name__
        return (vars(self).get("auto_map") or {}) | {auto: f"{MODULE}.{PREFIX}{name}" for auto, name in names.items()}

    architectures = property(_architectures, _set("architectures", _plain_names))
    auto_map = property(_auto_map, _set("auto_map", dict))

    def _marks(self) -> dict[str, Any]:
        own = {"mhc_auto_map": self.plain.auto_map} if vars(self).get("auto_map") else {}
        return own | {"mhc": self.mhc, "architectures": self.architectures, "auto_map": self.auto_map}

    def to_dict(self) -> dict[str, Any]:
        return self.plain.to_dict() | self._marks() | {WEIGHTS_FILE: REFUSAL}

    def to_diff_dict(self) -> dict[str, Any]:
        def refusing(values: dict[str, Any], config: Any) -> dict[str, Any]:  # a part's class reads only its own values
            inner = {key: getattr(config, key) for key in config.sub_configs if isinstance(values.get(key), dict)}
            return values | {key: refusing(values[key], each) for key, each in inner.items()} | {WEIGHTS_FILE: REFUSAL}

        values = refusing(without_marks(self.plain.to_diff_dict()), self.plain)
        return values | self._marks() | {"model_type": type(self).model_type}

    def to_json_file(self, json_file_path: Any, use_diff: bool = True) -> None:
        path, texts = Path(json_file_path), {}
        if path.name == transformers.CONFIG_NAME:
            if private_transformers.is_remote_config(self.plain):
                custom_object_save(self.plain, path.parent)
            own = sorted(
                {tuple(v) for k, v in _own_code(self.plain).items() if k.startswith(("AutoModel", "AutoConfig"))}
            )
            lines = [f"from .{file} import {name}\n" for file, name in own if path.with_name(f"{file}.py").exists()]
            texts[path.with_name(f"{MODULE}.py")] = _CODE.format(imports="".join(lines))
        texts[path] = self.plain_class.to_json_string(self, use_diff)
        for target, text in texts.items():
            draft = target.with_name(f".{target.name}.{os.getpid()}")
            try:
                draft.write_text(text, encoding="utf-8")
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """transformers would then copy this file into each saved folder."""


@cache
def marked_class(plain_class: Any) -> Any:
    name = f"mhc_{plain_class.model_type}"
    if plain_class.model_type in transformers.CONFIG_MAPPING:
        name += "" if transformers.CONFIG_MAPPING[plain_class.model_type] is plain_class else f"_{plain_class.__name__}"
    members = {
        "__module__": __name__,
        "__slots__": ("plain", "mhc"),
        "__init__": MarkedConfig.__init__,  # a config is a dataclass, which would otherwise get its own
        "__eq__": MarkedConfig.__eq__,
        "plain_class": plain_class,
        "model_type": _ModelType(name),
        WEIGHTS_FILE: property(lambda self: REFUSAL if loading.get() is None else None, lambda self, value: None),
        private_transformers.AUTO_CLASS: None,
    }
    return type(PREFIX + plain_class.__name__, (MarkedConfig, plain_class), members)


def unmarked(config: Any) -> Any:
    return config.plain if isinstance(config, MarkedConfig) else config


def marked(config: Any, entry: Entry | None) -> Any:
    """`config` with the marks for `entry`. Pickles name this function."""
    plain_class: Any = type(unmarked(config))
    view = object.__new__(marked_class(plain_class))
    view.share(unmarked(config), entry)
    return view
