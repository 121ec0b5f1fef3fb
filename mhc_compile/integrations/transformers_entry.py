"""The `"mhc"` entry of a config: for each converted part of the model its options and its plan."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import nn

from mhc_compile.integrations import example_inputs
from mhc_compile.kernels.variants import VARIANTS
from mhc_compile.runtime import plan
from mhc_compile.runtime.connection import Connection
from mhc_compile.runtime.errors import CheckpointMismatch, check_format
from mhc_compile.runtime.options import RUN_TIME, Options
from mhc_compile.runtime.record import FORMAT_VERSION, Record, SiteRecord, records
from mhc_compile.runtime.sites import as_it_is_now, without_numbers

Entry = dict[str, Any]
NOTE = "mhc_entry"
"""On a converted module, and on each transformers model in it with routing: what its part of an entry is made from."""


def _stored(settings: Options) -> dict[str, Any]:
    options = settings.meaning() | {"recompute": settings.recompute}
    if settings.stream_dtype is not None:
        options["stream_dtype"] = settings.changed()["stream_dtype"]
    layers: Any = settings.layers
    is_slice = isinstance(layers, slice)
    return options | {"layers": {"slice": [layers.start, layers.stop, layers.step]} if is_slice else layers}


def options_of(part: Entry) -> Options:
    layers = part["options"]["layers"]
    return Options(**part["options"] | {"layers": slice(*layers["slice"]) if isinstance(layers, dict) else layers})


def take_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Takes ours out of a loader's arguments. A `variant` that is no connection names a file of weights."""
    names = [name for name in (*Options().meaning(), "layers", *RUN_TIME) if name in kwargs]
    return {name: kwargs.pop(name) for name in names if name != "variant" or kwargs[name] in VARIANTS}


def leave_note(module: nn.Module, path: str, record: Record, inputs: Any) -> None:
    """`path` is where the module lies in the model that `record` is of. `inputs` are described already."""
    start = f"{path}." if path else ""
    sites = [
        replace(site, name=site.name.removeprefix(start), block=site.block.removeprefix(start))
        for site in record.sites
        if site.name.startswith(start)
    ]
    vars(module)[NOTE] = {"options": _stored(record.options), "inputs": inputs, "record": replace(record, sites=sites)}


def _record(module: nn.Module) -> Record:
    """In a pickle of format 1 only the outermost module has a record."""
    note = vars(module)[NOTE]
    if found := note.get("record") or records(module).get(""):
        return found
    names = [name for name, child in module.named_modules() if isinstance(child, Connection)]
    return Record(
        options_of(note), [SiteRecord(name, 0, 0, name.rpartition(".")[0], None, None, False) for name in names]
    )


def _part(module: nn.Module) -> Entry:
    note, record = vars(module)[NOTE], _record(module)
    options, sites = note["options"], as_it_is_now(module, record.sites)
    if options["layers"] is not None and sites is not record.sites:  # the chosen layers have other numbers now
        options = options | {"layers": sorted({int(n) for site in sites for n in re.findall(r"\d+", site.block)[-1:]})}
    return {"options": options, "inputs": note["inputs"], **plan.describe(module, record)}


def base_path(model: Any) -> str:
    """Where the model without its head lies."""
    return "" if getattr(model, "base_model", model) is model else model.base_model_prefix


def _checksum(entry: Entry) -> str:
    def counted(part: Entry) -> Entry:
        options = {name: value for name, value in part["options"].items() if name not in RUN_TIME}
        return {name: part[name] for name in ("inputs", "sites", "left_alone", "kinds")} | options

    whole = [entry[key] for key in ("architecture", "plain_type", "base")], _with_parts(entry, counted).get("parts")
    text = json.dumps([whole, None if "parts" in entry else counted(entry)], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def parts_of(entry: Entry) -> dict[str, Entry]:
    return entry.get("parts") or {"": entry}


def _with_parts(entry: Entry, change: Any) -> Entry:
    if "parts" in entry:
        return entry | {"parts": {path: change(part) for path, part in entry["parts"].items()}}
    return entry | change(entry)


def entry_of(model: Any) -> Entry | None:
    """The entry of a model as it is now, if it holds anything that was converted."""
    parts: dict[str, Entry] = {}
    for path, module in model.named_modules():
        if NOTE in vars(module) and not any(path.startswith(f"{outer}.") or not outer for outer in parts):
            parts[path] = _part(module)
    if not parts:
        return None
    entry = {
        "format": FORMAT_VERSION,
        "architecture": type(model).__name__.removeprefix("FSDP"),
        "plain_type": getattr(getattr(model, "config", None), "model_type", None),
        "base": base_path(model),
        **(parts.get("") or {"parts": parts}),
    }
    return json.loads(json.dumps(entry | {"checksum": _checksum(entry)}))


@contextmanager
def reading() -> Iterator[None]:
    """Reports whatever goes wrong with the values of an entry as damage."""
    try:
        yield
    except CheckpointMismatch:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise CheckpointMismatch(f'The "mhc" entry of the config is damaged: {cause}.') from error


def check(entry: Any) -> Entry:
    with reading():
        check_format(entry["format"])
        for part in parts_of(entry).values():
            options_of(part)
            example_inputs.size(part["inputs"])
        if entry["format"] > 1 and entry["checksum"] != _checksum(entry):
            raise ValueError(f"it does not match its checksum. Of its values only {', '.join(RUN_TIME)} may be edited")
    return entry


def with_options(entry: Entry, overrides: dict[str, Any]) -> Entry:
    """The entry with other values for the options that say how to run the model. Any other must stay as it is."""

    def changed(part: Entry) -> Entry:
        before = options_of(part)
        wanted = replace(before, **overrides)
        if (before.meaning(), before.layers) != (wanted.meaning(), wanted.layers):
            raise CheckpointMismatch(
                f"The model was saved with the options {before.changed()}, and cannot be loaded with {overrides}."
            )
        return part | {"options": part["options"] | {name: overrides[name] for name in RUN_TIME if name in overrides}}

    return _with_parts(entry, changed)


def meaning(entry: Entry) -> dict[str, Any]:
    """The options of each kind of site, by its path in the model without its head."""
    return {
        without_numbers(plan.join(path, site["name"])).removeprefix(f"{entry['base']}."): options_of(part).meaning()
        for path, part in parts_of(entry).items()
        for site in part["sites"]
    }
