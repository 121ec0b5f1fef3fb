"""Running a model without leaving a trace: in its weights, buffers, attributes, caches or generators."""

import copy
import inspect
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mhc_compile.kernels.private_torch import storage_of, tree_leaves, version
from mhc_compile.passes.capture.facts import op_name

_DEEPEST, _MOST_ITEMS = 6, 4096
"""How far into the objects that a module holds their state is kept."""
_IN_PLACE_OPERATORS = {f"__i{name}__" for name in ["add", "sub", "mul", "truediv", "div", "pow", "and", "or"]}


def _contents(container: Any) -> Any:
    """What it stores. A registry or a lazy mapping may make something else of that when it is read."""
    if isinstance(container, dict):
        return dict(OrderedDict.items(container) if isinstance(container, OrderedDict) else dict.items(container))
    return list(container)


def _refill(container: Any, before: Any) -> None:
    def items(value: Any) -> Any:
        return (*value, *value.values()) if isinstance(value, dict) else value

    now = _contents(container)
    if len(now) != len(before) or any(a is not b for a, b in zip(items(now), items(before), strict=True)):
        if isinstance(container, dict):  # some subclasses refuse `update`
            container.clear()
            for key, value in before.items():
                container[key] = value
        else:
            container.clear()
            container.update(before) if isinstance(container, set) else container.extend(before)


def _is_data(value: Any) -> bool:
    """Whether it is an object of the user's or a library's, such as a cache, and not a part of Python's machinery."""
    package = type(value).__module__.partition(".")[0]
    is_foreign = package not in sys.stdlib_module_names and package != "torch"
    return hasattr(value, "__dict__") and not isinstance(value, type) and (is_foreign or type(value) is SimpleNamespace)


def _restore_tensor(tensor: Tensor, alias: Tensor, values: Tensor, before: int) -> None:
    if tensor.layout != torch.strided:
        if version(tensor) != before:
            tensor.detach().copy_(values)
        return
    if not tensor.is_set_to(alias):
        tensor.data = alias
    if not torch.equal(alias.isnan(), values.isnan()) or not torch.equal(alias.nan_to_num(), values.nan_to_num()):
        alias.copy_(values)


def _shared_state(cls: type) -> Iterator[tuple[Any, str, Any]]:
    """The numbers and containers of the class and of its Python module that its `forward` names."""
    forward = inspect.unwrap(getattr(cls, "forward", cls))
    owners = [*cls.__mro__, sys.modules.get(getattr(forward, "__module__", ""))]
    for name in getattr(getattr(forward, "__code__", None), "co_names", ()):
        for owner in owners:
            if isinstance(value := getattr(owner, "__dict__", {}).get(name), int | float | list | dict | set):
                yield owner, name, value


def snapshot(model: nn.Module, values: bool = False) -> Callable[[], None]:
    """Returns a function that restores the modules' attributes, children and hooks, and the objects that they hold.

    With `values` it also restores generators, and the tensors that are not parameters.
    """
    undo: list[Callable[[], Any]] = []
    seen: set[int] = set()
    waiting: deque[tuple[Any, int]] = deque((vars(module), 0) for module in model.modules())
    for cls in {type(module) for module in model.modules()} if values else ():
        for owner, name, value in _shared_state(cls):
            waiting.append((value, 1))
            undo += [partial(setattr, owner, name, value)] * isinstance(value, int | float)
    while waiting:
        value, depth = waiting.popleft()
        if id(value) in seen or isinstance(value, nn.Parameter | str | int | float | None):
            continue
        seen.add(id(value))
        inside: Any = ()
        if isinstance(value, dict | list | set | deque):
            before = _contents(value)
            undo.append(partial(_refill, value, before) if before else value.clear)
            inside = before.values() if isinstance(before, dict) else before
        elif isinstance(value, tuple):
            inside = value
        elif isinstance(value, Tensor):
            if values and type(value) is Tensor and not (value.is_meta or value.is_inference() or value.is_nested):
                undo.append(partial(_restore_tensor, value, value.detach(), value.detach().clone(), version(value)))
        elif isinstance(value, numpy.ndarray):
            if values and value.flags.writeable and not isinstance(value, numpy.memmap) and value.size <= 2**24:
                undo.append(partial(numpy.copyto, value, value.copy()))
        elif isinstance(value, torch.Generator):
            undo.append(partial(value.set_state, value.get_state()))
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            undo.append(partial(value.setstate, value.getstate()))
        elif isinstance(value, numpy.random.RandomState):
            undo.append(partial(value.set_state, value.get_state()))
        elif isinstance(value, numpy.random.Generator):
            undo.append(partial(setattr, value.bit_generator, "state", copy.deepcopy(value.bit_generator.state)))
        elif isinstance(value, nn.Module) or _is_data(value):
            inside = [vars(value)]
        if inside and depth < _DEEPEST and len(inside) <= _MOST_ITEMS:
            waiting += ((item, depth + 1) for item in inside)

    def restore() -> None:
        for step in undo:
            step()

    return restore


class _KeepsWeights(TorchFunctionMode):
    """Copies a weight only when an op is about to write to its memory, since all of them may not fit twice."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        dense = [p for p in model.parameters() if type(p) is nn.Parameter and p.layout == torch.strided]
        self.aliases = {p: p.detach() for p in dense if not p.is_meta}
        self.storages = {p.untyped_storage(): None for p in self.aliases}
        self.saved: dict[Any, Any] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").split(".")[0]
        in_place = (name.endswith("_") and not name.endswith("__")) or name in _IN_PLACE_OPERATORS
        written = [kwargs.get("out")]
        if in_place or name in ("__setitem__", "numpy") or kwargs.get("inplace"):
            written += args[:1] or kwargs.values()
        if op_name(func).startswith("embedding") and kwargs.get("max_norm") is not None:
            written += args
        for x in tree_leaves(written) if len(written) > 1 or written[0] is not None else ():
            if (storage := storage_of(x)) in self.storages and storage not in self.saved:
                self.saved[storage] = storage.clone()
        return func(*args, **kwargs)

    def restore(self) -> None:
        for storage, before in self.saved.items():
            storage.copy_(before)
        for parameter, alias in self.aliases.items():
            if not parameter.is_set_to(alias):
                parameter.data = alias


@contextmanager
def untouched(model: nn.Module, training: bool = False, gradients: bool = False) -> Iterator[None]:
    """Runs in one mode from a fixed seed, then restores the model and the global generators."""
    restore, weights = snapshot(model, values=True), _KeepsWeights(model)
    gpus = {p.device.index for p in model.parameters() if p.is_cuda}
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    try:
        with (
            torch.random.fork_rng(list(gpus)),
            torch.set_grad_enabled(gradients),
            torch.compiler.set_stance("force_eager"),
            weights,
        ):
            torch.default_generator.manual_seed(0)
            for gpu in gpus:
                torch.cuda.default_generators[gpu].manual_seed(0)
            random.seed(0)
            numpy.random.seed(0)
            for module in model.modules():
                vars(module)["training"] = training
            yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)
        restore()
        weights.restore()
