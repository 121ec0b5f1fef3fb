"""The classes that transformers gets for a saved model. Each builds the plain model and applies the plan."""

import copy
import re
import warnings
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
import transformers
from torch import nn

from mhc_compile.integrations import example_inputs, transformers_entry, transformers_saving
from mhc_compile.integrations.transformers_config import PREFIX, auto_classes, loading, marked, marked_class, unmarked
from mhc_compile.integrations.transformers_config import without_marks as values_without_marks
from mhc_compile.integrations.transformers_entry import Entry, base_path, options_of, parts_of
from mhc_compile.runtime import plan, private_transformers
from mhc_compile.runtime.classes import with_extra
from mhc_compile.runtime.errors import CheckpointMismatch, PlanDoesNotFit, UnsupportedModel
from mhc_compile.runtime.record import records
from mhc_compile.runtime.routing import Routing
from mhc_compile.runtime.starting import enclosing, protect, spare_routing

HUB = ("revision", "token", "cache_dir", "subfolder", "local_files_only", "force_download", "proxies")


def architecture(name: str, config_class: type) -> Any:
    """The plain class of that name, in transformers or registered with it. None if there is none."""
    found = {cls.__name__: cls for cls in auto_classes(config_class).values()}.get(name) or getattr(
        transformers, name, 0
    )
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None


def _on_meta(cls: Any, config: Any) -> Any:
    with torch.device("meta"):
        return cls(private_transformers.with_default_kernels(copy.deepcopy(unmarked(config))))


def _moved(path: str, old_base: str, new_base: str) -> str | None:
    """The path of a module in a model with another head. None for the old head's modules."""
    if not old_base or path == old_base or path.startswith(f"{old_base}."):
        return plan.join(new_base, path.removeprefix(old_base).lstrip("."))
    return None


def _bases(entry: Entry, model: Any) -> tuple[str, str]:
    """Where what the saved model and this one have in common lies in each."""
    kinds = [(start, kind) for start, part in parts_of(entry).items() for kind in part["kinds"]]
    own = [plan.join(start, at) for start, kind in kinds if kind["class"] == type(model).__name__ for at in kind["at"]]
    return (own[0], "") if len(own) == 1 else (entry["base"], base_path(model))


def apply_entry(model: Any, entry: Entry) -> None:
    """Converts a plain model as the entry says. The model may have another head than the one that was saved."""
    modules, is_same = dict(model.named_modules(remove_duplicate=False)), type(model).__name__ == entry["architecture"]

    bases = _bases(entry, model)

    @cache
    def as_saved() -> Any:
        cls = architecture(entry["architecture"], type(unmarked(model.config)))
        return cls and dict(_on_meta(cls, model.config).named_modules(remove_duplicate=False))

    def locate(path: str) -> nn.Module | None:
        return modules.get(path if is_same else _moved(path, *bases))

    for start, part in parts_of(entry).items():
        paths = {path for kind in part["kinds"] for path in kind["at"]} | {site["block"] for site in part["sites"]}
        present = {path: module for path in paths if (module := locate(plan.join(start, path))) is not None}

        def may_differ(path: str, start: str = start) -> bool:
            path = plan.join(start, path)
            if is_same or _moved(path, *bases) is None:
                return not is_same
            return locate(path) is not None or not as_saved() or path in as_saved()

        root = locate(start) if start else model
        if root is None and not may_differ(""):
            raise PlanDoesNotFit(f"the model has no {start}")
        if root is not None:
            record = plan.apply(part, options_of(part), root, present, may_differ)
            transformers_saving.leave_notes(root, record, part["inputs"])
    if not any(record.sites for record in records(model).values()):
        raise CheckpointMismatch(f"{type(model).__name__} has none of the sites of the saved {entry['architecture']}.")
    protect(model)
    private_transformers.keep_in_fp32(model, {p for p, m in model.named_modules() if isinstance(m, Routing)})
    transformers_saving.mark(model, entry if is_same and _is_whole(model, entry) else None)


def _is_whole(model: nn.Module, entry: Entry) -> bool:
    return sum(len(r.sites) for r in records(model).values()) == sum(len(p["sites"]) for p in parts_of(entry).values())


def convert_again(model: Any, entry: Entry) -> None:
    """Converts a plain model of the saved class with the saved options, by running it."""
    from mhc_compile.passes.capture.inputs import DidNotRun, Inputs
    from mhc_compile.passes.convert import convert

    for path, part in parts_of(entry).items():
        root, failure = model.get_submodule(path), None
        for inputs in example_inputs.attempts(part["inputs"], model.dtype, model.device):
            try:
                convert(root, inputs and Inputs(*inputs), options_of(part))
                transformers_saving.leave_notes(root, records(root)[""], part["inputs"])
                break
            except DidNotRun as error:
                failure = error
        else:
            assert failure is not None
            raise failure


def _site_names(entry: Entry) -> list[Any]:
    parts = parts_of(entry).items()
    return [(plan.join(path, site["name"]), site["index"]) for path, part in parts for site in part["sites"]]


def refitted(entry: Entry, config: Any, misfit: PlanDoesNotFit) -> Entry:
    """The entry for the installed code, provided that converting it finds the very same sites."""
    cause = f"The saved plan does not fit this config under transformers {transformers.__version__}: {misfit}."
    cls, new, outcome = architecture(entry["architecture"], type(unmarked(config))), None, "finds other sites"
    try:
        with torch.device("cpu"):
            convert_again(twin := _on_meta(cls, config), entry) if cls else None
        new = transformers_entry.entry_of(twin) if cls else None
    except (UnsupportedModel, AttributeError, ValueError) as error:
        outcome = f"fails ({error})"
    if new is None or _site_names(new) != _site_names(entry):
        raise CheckpointMismatch(
            f"{cause} Converting again {outcome if cls else 'needs the class ' + entry['architecture']}. "
            "Load it with the sizes and the version of transformers that its config.json names."
        ) from misfit
    warnings.warn(f"{cause} Converting again found the same sites. Save the model to keep the new plan.", stacklevel=2)
    return new


def _root_class(cls: type, entry: Entry) -> type:
    """The class that the model will end with. vLLM learns it from one instance, and decorates its `__init__`."""
    for start, part in parts_of(entry).items():
        for kind in part["kinds"]:
            if kind["class"] == cls.__name__ and {"", entry["base"]} & {plan.join(start, at) for at in kind["at"]}:
                cls = plan.class_for(cls, kind)
                return with_extra(with_extra(cls, spare_routing), transformers_saving.marked_save_pretrained)
    return cls


def _build(cls: type, config: Any, args: Any, kwargs: Any) -> Any:
    def attempt(entry: Entry) -> Any:
        with transformers_entry.reading():
            root = _root_class(cls, entry)
        model = root(unmarked(config), *args, **kwargs)
        with transformers_entry.reading():
            apply_entry(model, entry)
        return model

    if not getattr(config, "mhc", None):
        raise CheckpointMismatch("This is not an mHC checkpoint. Load it with transformers, then call transform.")
    entry = transformers_entry.with_options(transformers_entry.check(config.mhc), loading.get() or {})
    if entry["format"] == 1:
        raise CheckpointMismatch("This checkpoint has mHC format 1. Load it with mhc_compile.from_pretrained(path).")
    try:
        return attempt(entry)
    except PlanDoesNotFit as misfit:
        return attempt(transformers_entry.with_options(refitted(entry, config, misfit), loading.get() or {}))


def given_config(config: Any, config_class: Any, hub: dict[str, Any]) -> Any:
    """A plain copy of what a caller passed as `config=`."""
    if not isinstance(config, transformers.PreTrainedConfig):
        return config_class.from_dict(values_without_marks(config_class.get_config_dict(config, **hub)[0]))
    config = copy.deepcopy(unmarked(config))
    values = values_without_marks(vars(config))
    vars(config).clear()
    vars(config).update(values)
    return config


def check_routing_was_read(model: nn.Module, info: dict[str, Any], path: Any) -> None:
    routing = {name for name, module in model.named_modules() if isinstance(module, Routing)}
    for key in sorted([*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])]):
        if key.rpartition(".")[0] in routing and not key.endswith("_extra_state"):
            raise CheckpointMismatch(f"{path} has no weight {key} of the right shape.")


def _with_routing(device_map: dict[str, Any], entry: Entry, base: str) -> dict[str, Any]:
    """A map that was written for the plain model. Routing that it leaves out joins the last module beside it."""
    kinds = [(start, kind) for start, part in parts_of(entry).items() for kind in part["kinds"]]
    saved = [plan.join(start, at, name) for start, k in kinds for at in k["at"] for name in k.get("routing", ())]
    added = {}
    for path in {
        moved for path in saved for to in (entry["base"], base, "") if (moved := _moved(path, entry["base"], to))
    }:
        beside = [device for key, device in device_map.items() if key.rpartition(".")[0] == path.rpartition(".")[0]]
        if beside and not {path, *enclosing(path)} & device_map.keys():
            added[path] = "cpu" if beside[-1] == "disk" else beside[-1]
    return device_map | added


@cache
def model_class(plain: Any) -> Any:
    """Calling it gives what `transform` would: an instance of a generated subclass of `plain`."""

    def new(cls: type, config: Any, *args: Any, **kwargs: Any) -> Any:
        return _build(plain, config, args, kwargs)

    def from_pretrained(cls: Any, path: Any, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        token = loading.set(transformers_entry.take_options(kwargs))
        try:
            config: Any = kwargs.get("config")
            hub = {name: kwargs[name] for name in HUB if name in kwargs}
            is_marked = isinstance(config, cls.config_class)
            entry = config.mhc if is_marked else cls.config_class.get_config_dict(path, **hub)[0].get("mhc")
            if config is not None and not is_marked:
                kwargs["config"] = marked(given_config(config, plain.config_class, hub), entry)
            old, new = isinstance(entry, dict) and entry.get("base"), plain.base_model_prefix
            if old and new and old != new:  # heads of one architecture can differ in what they call the rest
                kwargs.setdefault("key_mapping", {f"^{re.escape(str(old))}[.]": f"{new}."})
            if entry and isinstance(kwargs.get("device_map"), dict):
                with transformers_entry.reading():
                    kwargs["device_map"] = _with_routing(kwargs["device_map"], transformers_entry.check(entry), new)
            model, info = plain.from_pretrained.__func__(cls, path, *args, output_loading_info=True, **kwargs)
        finally:
            loading.reset(token)
        check_routing_was_read(model, info, path)
        return (model, info) if output_loading_info else model

    members = {
        "__module__": __name__,
        "__new__": new,
        "from_pretrained": classmethod(from_pretrained),
        "register_for_auto_class": classmethod(lambda cls, auto_class=None: None),
        "config_class": marked_class(plain.config_class),
        private_transformers.AUTO_CLASS: None,
    }
    register(plain.config_class)
    return type(PREFIX + plain.__name__, (plain,), members)


_registered: set[type] = set()


def register(config_class: Any) -> None:
    """From now on, this process's Auto classes load that architecture with its routing, and need no flag."""
    if config_class not in _registered:
        _registered.add(config_class)
        ours = marked_class(config_class)
        transformers.AutoConfig.register(ours.model_type, ours, exist_ok=True)
        for auto, cls in auto_classes(config_class).items():
            getattr(transformers, auto).register(ours, model_class(cls), exist_ok=True)


def transformers_classes(own: Mapping[str, Any]) -> Callable[[str], Any]:
    """The `__getattr__` of a saved folder's module. `own` has the classes of a model that brings its own code."""

    def find(name: str) -> Any:
        plain = name.removeprefix(PREFIX)
        found = (own.get(plain) or getattr(transformers, plain, None)) if name.startswith(PREFIX) else None
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return model_class(found)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedConfig):
            register(found)
            return marked_class(found)
        raise AttributeError(f"transformers {transformers.__version__} has no class {plain}")

    return find
