"""Marks a converted transformers model, so that however it is saved, the plan goes with it."""

import inspect
import sys
from functools import cache, wraps
from pathlib import Path
from typing import Any

from torch import fx, nn

from mhc_compile.integrations import example_inputs, transformers_entry
from mhc_compile.integrations.staging import staged
from mhc_compile.integrations.transformers_entry import Entry
from mhc_compile.runtime import private_transformers
from mhc_compile.runtime.classes import extend_class
from mhc_compile.runtime.record import Record, records
from mhc_compile.runtime.streams import Streams


def _holds_routing(module: nn.Module) -> bool:
    return any(isinstance(part, Streams) for part in module.modules())


def leave_notes(model: nn.Module, record: Record, inputs: Any) -> None:
    """On `model`, and on each transformers model in it that holds routing, since any of them may be saved alone."""
    for path, module in model.named_modules():
        if (module is model or private_transformers.is_model(module)) and _holds_routing(module):
            transformers_entry.leave_note(module, path, record, None if path else inputs)
            if private_transformers.is_model(module):
                extend_class(module, marked_save_pretrained)
    _wrap_save_pretrained()


def mark(model: Any, entry: Entry | None = None) -> None:
    """Gives a transformers model a config with its entry, or, if it has no routing, one without."""
    from mhc_compile.integrations.transformers_classes import register
    from mhc_compile.integrations.transformers_config import marked, unmarked

    plain, entry = unmarked(model.config), entry or transformers_entry.entry_of(model)
    config = marked(plain, entry) if entry else plain
    if entry:
        register(type(plain))
    for module in model.modules():
        if unmarked(vars(module).get("config")) is plain:
            vars(module)["config"] = config


def mark_for_saving(model: nn.Module, inputs: tuple[Any, Any] | None) -> None:
    """For a model that has just been converted."""
    if "transformers.modeling_utils" not in sys.modules or isinstance(model, fx.GraphModule):
        return
    leave_notes(model, records(model)[""], inputs and example_inputs.describe(*inputs))
    waiting = [model]
    while waiting:
        if not private_transformers.is_model(module := waiting.pop()):
            waiting += module.children()
        elif _holds_routing(module):
            mark(module)


@cache
def _wrap_save_pretrained() -> None:
    """A module cannot know the models around it, so the one method through which they all save looks for routing."""
    from transformers import PreTrainedModel

    inner = PreTrainedModel.save_pretrained

    @wraps(inner)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _holds_routing(self) or hasattr(self.config, "plain_class"):
            mark(self)
        if not hasattr(self.config, "plain_class") or private_transformers.saves_only_an_adapter(self):
            return inner(self, *args, **kwargs)
        given = inspect.signature(inner).bind(self, *args, **kwargs).arguments
        settings = given.pop("kwargs", {}) | {name: value for name, value in given.items() if name != "self"}
        # Renaming the weights to an older layout would catch the routing's names too.
        folder, settings["save_original_format"] = Path(settings.pop("save_directory")), False
        if settings.get("distributed_checkpoint") or folder.is_file():
            return inner(self, str(folder), **settings)
        if settings.get("push_to_hub"):
            settings.setdefault("repo_id", folder.name)
        if private_transformers.saves_on_this_rank(self, settings.get("is_main_process", True)):
            with staged(folder, settings.get("variant")) as draft:
                inner(self, str(draft), **settings)
        else:
            inner(self, str(folder), **settings)
        return private_transformers.wait_for_the_saving_rank(self)

    PreTrainedModel.save_pretrained = save_pretrained


def marked_save_pretrained(cls: Any) -> dict[str, Any]:
    """An extra for a converted model's class, so that unpickling one has saves marked too. Pickles name this."""
    _wrap_save_pretrained()
    return {}
