"""Gives values to the share of a model that has just left the meta device, the same under every partition."""

import inspect
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mhc_compile.kernels.private_torch import is_unwritten, resetter, storage_of, watch_for_writes
from mhc_compile.runtime import private_transformers
from mhc_compile.runtime.routing import Routing

Initialiser = Callable[[Any], Any]
_OWN = re.compile(r"_?(init|initiali[sz]e)_(weights|parameters)")


class _SeededByName(TorchFunctionMode):
    """Seeds each op on a weight by the weight's name, so that weights on other ranks make no difference."""

    def __init__(self, names: dict[Any, str], seed: Callable[[str], None]) -> None:
        super().__init__()
        self.names, self.seed, self.counts = names, seed, Counter[str]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        subject = args[0] if args else kwargs.get("tensor")
        is_random = getattr(func, "__name__", "").rstrip("_").endswith(("normal", "uniform", "orthogonal", "_like"))
        if is_random and (name := self.names.get(storage_of(subject))):
            self.counts[name] += 1
            self.seed(f"{name} {self.counts[name]}")
        return func(*args, **kwargs)


def _children_first(module: nn.Module, path: str, nearest: Any) -> Iterator[tuple[str, nn.Module, Any]]:
    """Each module, with the initialiser of the nearest transformers model around it."""
    nearest = private_transformers.initialiser(module) if private_transformers.is_model(module) else nearest
    for name, child in module.named_children():
        yield from _children_first(child, f"{path}.{name}".lstrip("."), nearest)
    yield path, module, nearest


def _run_own(module: nn.Module) -> None:
    if reset := resetter(module):
        reset()
    methods = [getattr(module, name) for name in dir(type(module)) if _OWN.fullmatch(name)]
    by_arguments: dict[int, Any] = {}
    for method in filter(inspect.ismethod, methods):
        by_arguments[sum(p.default is p.empty for p in inspect.signature(method).parameters.values())] = method
    if 0 in by_arguments:
        by_arguments[0]()
    elif 1 in by_arguments and re.fullmatch(
        r"m|mod|module|layer", next(iter(inspect.signature(by_arguments[1]).parameters))
    ):
        module.apply(by_arguments[1])


@torch.no_grad()
def initialise(model: nn.Module, fresh: dict[Tensor, str], init: Initialiser | None, seed: int) -> None:
    """`fresh` are the tensors without values, with their names. Raises if one of them is left without."""
    gpus = list({x.device for x in fresh if x.is_cuda})
    had_values = [x for x in (*model.parameters(), *model.buffers()) if x not in fresh and not x.is_meta]
    kept = [(x, x.clone()) for x in had_values]
    for x in fresh:
        x.fill_(torch.nan) if x.is_floating_point() else watch_for_writes(x.zero_())

    def reseed(text: str) -> None:
        torch.manual_seed(seed + zlib.crc32(text.encode()))

    names = {x.untyped_storage(): name for x, name in fresh.items()}
    with torch.random.fork_rng(gpus), _SeededByName(names, reseed):
        for path, module, nearest in _children_first(model, "", None):
            reseed(path)
            if isinstance(module, Routing):
                continue
            if init is None:
                nearest(module) if nearest else _run_own(module)
            elif any(x in fresh for x in (*module.parameters(recurse=False), *module.buffers(recurse=False))):
                init(module)
    for x, values in kept:  # a parent's initialiser reaches what already had values, too
        x.copy_(values)
    for module in model.modules():
        if isinstance(module, Routing):
            module.reset_parameters([name for name, x in module.named_parameters() if x in fresh])

    saved = model.state_dict().keys() if init else ()  # those may come from a checkpoint
    for name, x in (*model.named_buffers(), *model.named_parameters()):
        if (
            x in fresh
            and name not in saved
            and (x.isnan().any() if x.is_floating_point() else x.numel() and is_unwritten(x))
        ):
            raise ValueError(
                f"{name} was built on the meta device, and no initialiser gives it values. "
                "Set it in its module's reset_parameters, or pass init=."
            )
