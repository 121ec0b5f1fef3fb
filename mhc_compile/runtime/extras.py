"""Members that some generated classes need besides their edited methods. Pickles name these functions."""

import re
import traceback
from collections.abc import Iterator
from functools import wraps
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from mhc_compile.kernels.private_torch import calls_hook, own_children
from mhc_compile.runtime.connection import Connections
from mhc_compile.runtime.places import is_users, originals, refusal
from mhc_compile.runtime.references import itself
from mhc_compile.runtime.routing import Routing
from mhc_compile.runtime.streams import Streams
from mhc_compile.runtime.vetting import STREAMS_NAME

_IN_A_HOOK = "With `streams = mhc.streams_of(module)`, `streams(x)` reads the trunk and `streams.add(x, v)` adds to it."


def leave_fast_paths(module: nn.Module) -> None:
    """torch's own encoder has fused paths that bypass the Python code that was edited."""
    if isinstance(module, nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0
    elif isinstance(module, nn.TransformerEncoder):
        module.use_nested_tensor = False


def hide_routing(cls: type) -> dict[str, Any]:
    """Keeps an `nn.Sequential` from running the modules that were added to it."""

    def iterate(self: nn.Sequential) -> Iterator[Any]:
        return iter([child for child in own_children(self).values() if not isinstance(child, Routing | Connections)])

    return {"__iter__": iterate, "__len__": lambda self: len(list(iterate(self)))}


def _stacks(module: nn.Module) -> list[Streams]:
    children = (itself(child) for path, child in module.named_modules() if STREAMS_NAME.fullmatch(path.split(".")[-1]))
    return [child for child in children if isinstance(child, Streams)]


def explain_width_errors(cls: Any) -> dict[str, Any]:
    """Code that the conversion never saw run meets the wide tensor, and fails on its shape. Says why."""
    inner = cls.forward

    @wraps(inner)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return inner(self, *args, **kwargs)
        try:
            return inner(self, *args, **kwargs)
        except (RuntimeError, ValueError) as error:
            numbers = set(re.findall(r"\d+", str(error))) if type(error) in (RuntimeError, ValueError) else ()
            if not any(s.count > 1 and {str(s.row), str(s.width)} <= set(numbers) for s in _stacks(self)):
                raise
            frames = list(traceback.walk_tb(error.__traceback__))
            if hook := [
                pair for caller, pair in pairwise(frames) if calls_hook(caller[0], pair[0]) and is_users(pair[0])
            ]:
                raise refusal(f"A hook met the streams: `{{line}}` ({error}).", _IN_A_HOOK, hook) from error
            edited = [pair for pair in frames if pair[0].f_code.co_filename in originals] or frames
            cause = f"Code that did not run during conversion met the streams: `{{line}}` ({error})."
            raise refusal(cause, frames=edited[::-1]) from error

    return {"forward": forward}


def collapse_hidden_states(cls: Any) -> dict[str, Any]:
    """transformers gathers hidden states with hooks on the blocks, which see the streams."""
    inner = cls.forward

    def collapse(self: Any, states: Any) -> Any:
        if not isinstance(states, tuple):
            return states
        stacks, collapsed, stage, tokens = _stacks(self), [], -1, None
        for x in states:
            if isinstance(x, Tensor) and x.ndim == 3:
                # In a pyramid one stage's streams can be as wide as a later stage. Each has its own token count.
                stage, tokens = min(stage + int(x.shape[:2] != tokens), len(stacks) - 1), x.shape[:2]
                is_ambiguous = any(streams.width == x.shape[-1] for streams in stacks)
                owners = [s for s in ([stacks[stage]] if is_ambiguous else stacks) if s.is_wide(x)]
                x = owners[0](x) if owners else x
            collapsed.append(x)
        return tuple(collapsed)

    @wraps(inner)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        output = inner(self, *args, **kwargs)
        if isinstance(output, tuple):
            return tuple(collapse(self, item) for item in output)
        for key in list(output.keys()) if isinstance(output, dict) else ():
            if key.endswith("hidden_states"):
                output[key] = collapse(self, output[key])
        return output

    return {"forward": forward}
