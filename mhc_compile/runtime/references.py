"""The ways in which modules other than its owner reach a stack's `Streams`: attributes and hooks."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from mhc_compile.kernels.private_torch import forward_hooks
from mhc_compile.runtime.routing import Routing
from mhc_compile.runtime.streams import Streams
from mhc_compile.runtime.vetting import STREAMS_NAME

HOOKS = ("collapse_output", "collapse_input", "refuse_input")


class Hook(NamedTuple):
    name: str
    streams: Streams
    at: Sequence[Any] | None


def itself(module: Any) -> Any:
    """The routing that runs for `module`, which may be PEFT's wrapper around it. Any other module as it is."""
    runs = getattr(getattr(module, "exact", None), "__self__", None) if hasattr(module, "original_module") else None
    return runs if isinstance(runs, Routing) else module


def references_of(module: nn.Module) -> dict[str, Streams]:
    return {name: itself(value) for name, value in vars(module).items() if STREAMS_NAME.fullmatch(name)}


def _hook(name: str, streams: nn.Module, at: Sequence[Any] | None) -> Any:
    return partial(getattr(Streams, name), streams, **({"at": at} if name == "collapse_output" else {}))


def add_hook(module: nn.Module, name: str, streams: Streams, at: Sequence[Any] | None = None) -> None:
    register: Any = module.register_forward_hook if name == "collapse_output" else module.register_forward_pre_hook
    register(_hook(name, streams, at), prepend=True)


def _as_hook(hook: Any) -> Hook | None:
    function = getattr(hook, "func", hook)  # in older pickles it is a bound method
    streams = itself(getattr(function, "__self__", None) or next(iter(getattr(hook, "args", ())), None))
    if isinstance(streams, Streams) and function.__name__ in HOOKS:
        return Hook(function.__name__, streams, getattr(hook, "keywords", {}).get("at"))
    return None


def hooks_of(module: nn.Module) -> list[Hook]:
    return [found for table in forward_hooks(module) for hook in table.values() if (found := _as_hook(hook))]


def redirect(model: nn.Module, streams: Streams, wrapper: nn.Module) -> None:
    """Sends to `wrapper` whatever goes straight to `streams`."""
    for module in model.modules():
        vars(module).update({name: wrapper for name, found in references_of(module).items() if found is streams})
        for table in forward_hooks(module):
            for key, hook in table.items():
                if (found := _as_hook(hook)) and found.streams is streams:
                    table[key] = _hook(found.name, wrapper, found.at)
