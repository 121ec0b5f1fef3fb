"""The entry points that convert a model."""

from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from mhc_compile.integrations import peft_adapters
from mhc_compile.integrations.transformers_saving import mark_for_saving
from mhc_compile.passes.capture.inputs import Inputs
from mhc_compile.passes.convert import convert
from mhc_compile.runtime.connection import Connection
from mhc_compile.runtime.options import Options
from mhc_compile.runtime.record import records
from mhc_compile.scheduler import pipeline as pipelines

Model = TypeVar("Model", bound=nn.Module)
Trainer = TypeVar("Trainer")


def transform(model: Model, example_inputs: Any = None, **options: Any) -> Model:
    """Gives every residual site of `model` hyper-connections, in place, and returns it.

    The model then computes what it did before, so it can start from pretrained weights.

    Args:
        model: a module, or a `GraphModule` from `symbolic_trace` or `torch.export`.
        example_inputs: a tuple or dict to call it with. Inferred for token and transformers models.
        streams: 1 to 8; 4 by default.
        variant: "mhc", "single-pass", "hc", "identity", "lite" or, for post-norm models, "dual".
        dynamic: False drops the part of the coefficients that depends on the token.
        sinkhorn_iters: 20 by default.
        collapse: how a stack ends: "mean", "sum" or "learned".
        kernels: "auto" (generated kernels on a GPU or a CPU, PyTorch elsewhere), "triton", "cpu" or "torch".
        recompute: "auto", the number of sites that share one saved copy of the streams, or False.
        stream_dtype: the streams' dtype, such as `torch.bfloat16` under autocast. By default the trunk's own.
        layers: a range, slice or list of the layers to convert.
        eps, mix_tanh, mix_top_k: variations of Sinkhorn; see `Options`.

    Raises:
        UnsupportedModel: with the place, the cause and a way out. The model is left as it was.
    """
    known = [field.name for field in fields(Options)]
    if unknown := sorted(options.keys() - known):
        raise TypeError(f"transform has no option {unknown[0]!r}. Its options are {', '.join(known)}.")
    inputs = None if example_inputs is None else Inputs.of(example_inputs)
    runs = convert(model, inputs, Options(**options)).runs
    mark_for_saving(model, runs[0].inputs if runs and inputs else None)
    if any("peft_config" in vars(module) for module in model.modules()):
        peft_adapters.adopt_routing(model)
    return model


def backend(model: nn.Module, example_inputs: Any = None, **options: Any) -> Callable[..., Any]:
    """Transforms `model` now, unless it already is, and returns the backend for `torch.compile`."""
    from mhc_compile.passes.backend import compile_fused

    if options or not any(isinstance(module, Connection) for module in model.modules()):
        transform(model, example_inputs, **options)
    return compile_fused


def from_pretrained(path: str | Path, *args: Any, **kwargs: Any) -> Any:
    """Loads what `save_pretrained` wrote for a converted model or an adapter on one, from a folder or a hub id.

    `kernels`, `recompute` and `stream_dtype` may be changed. Other keyword arguments go to transformers.
    """
    from mhc_compile.integrations import transformers_loading

    return transformers_loading.load(path, *args, **kwargs)


@wraps(pipelines.pipeline, ("__doc__", "__annotations__"))
def pipeline(model: nn.Module, example_inputs: Any, *args: Any, **kwargs: Any) -> pipelines.Pipeline:
    was_plain, stages = not records(model), pipelines.pipeline(model, example_inputs, *args, **kwargs)
    if was_plain:
        mark_for_saving(model, Inputs.of(example_inputs))
    return stages


def for_trainer(trainer: Trainer, **groups: Any) -> Trainer:
    """Has a transformers `Trainer` use `param_groups`, which takes `groups`, and log the monitor's numbers."""
    from mhc_compile.diagnostics.monitoring import Monitor
    from mhc_compile.integrations import transformers_trainer

    transformers_trainer.prepare(trainer, Monitor, **groups)
    return trainer


def emit_kernels(model: nn.Module, folder: str | Path, dtype: torch.dtype = torch.bfloat16) -> list[Path]:
    """Writes the Triton source that a converted model runs on Hopper, eagerly and fused with an RMSNorm."""
    from mhc_compile.kernels.triton import survey

    kinds = dict.fromkeys(
        (m.spec, m.width) for m in model.modules() if isinstance(m, Connection) and m.spec.streams > 1
    )
    launches = [
        launch
        for spec, width in kinds
        for fused in (True, False)
        for launch in survey.launches(spec, width, dtype, fused=fused, sites=max(2, spec.group))
    ]
    return survey.write_sources(launches, Path(folder))
