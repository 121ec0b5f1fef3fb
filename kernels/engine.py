"""The choice of the engine that runs a site's steps."""

import warnings
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from mhc_compile.kernels import torch_engine
from mhc_compile.kernels.cpu import support as cpu_support
from mhc_compile.kernels.spec import Spec, decode
from mhc_compile.kernels.steps import DoesNotFit, Engine, Settings
from mhc_compile.kernels.triton import targets


class Choice(NamedTuple):
    engine: str
    """"triton", "cpu" or "torch"."""
    reason: str = ""
    """Why no kernels."""


_did_not_fit: dict[tuple[Any, ...], str] = {}


def choose(spec: Spec, width: int, dtype: torch.dtype, device: torch.device) -> Choice:
    if spec.kernels == "torch":
        return Choice("torch", 'kernels="torch" was asked for')
    if spec.kernels == "cpu" or (spec.kernels == "auto" and not targets.is_gpu(device)):
        reason = cpu_support.obstacle(spec, dtype) if device.type == "cpu" else f"the model is on {device}"
        return Choice("torch", reason) if reason else Choice("cpu")
    reason = _did_not_fit.get((spec, width, dtype, device)) or targets.obstacle(spec, dtype, device)
    return Choice("torch", reason) if reason else Choice("triton")


@cache
def _engine(text: str, row: int, dtype: torch.dtype, device: torch.device) -> Engine:
    spec = decode(text)
    choice = choose(spec, (row - spec.tail) // spec.streams, dtype, device)
    if choice.engine != "torch":
        return cast(Engine, import_module(f"mhc_compile.kernels.{choice.engine}.engine"))
    if spec.kernels in ("triton", "cpu") and device.type != "meta":
        error = ValueError if targets.unfit(spec, dtype) else RuntimeError
        raise error(f'kernels="{spec.kernels}" cannot be used, because {choice.reason}. Use kernels="auto" or "torch".')
    return cast(Engine, torch_engine)


def engine_for(text: str, x: Tensor) -> Engine:
    choice = _engine.__wrapped__ if x.is_meta else _engine  # on the meta device it depends on the dry run
    return choice(text, int(x.shape[-1]), x.dtype, x.device)


@cache
def direct(text: str, width: int, dtype: torch.dtype) -> Any:
    """The CPU's short way for such a site, if its kernels run it."""
    spec = decode(text)
    if choose(spec, width, dtype, torch.device("cpu")).engine != "cpu":
        return None
    return import_module("mhc_compile.kernels.cpu.direct").Direct(spec, width, dtype)


def run(step: str, x: Tensor, settings: Settings, *arguments: Any) -> Any:
    """Runs a step on the streams `x`. Once a kernel turns out not to fit a GPU, such sites go on in PyTorch."""
    engine = engine_for(settings.text, x) if x.numel() else torch_engine
    try:
        return getattr(engine, step)(settings, *arguments)
    except DoesNotFit as error:
        if targets.trials:  # a tile that is being tried says nothing about the forms' own
            raise
        spec = decode(settings.text)
        _did_not_fit[spec, spec.width(x), x.dtype, x.device] = str(error)
        _engine.cache_clear()
        if spec.kernels == "triton":
            raise
        warnings.warn(f"mHC runs in PyTorch on {x.device}, because {error}.", stacklevel=1)
        return getattr(torch_engine, step)(settings, *arguments)


targets.on_change.append(_engine.cache_clear)
targets.on_change.append(direct.cache_clear)
targets.on_change.append(_did_not_fit.clear)
