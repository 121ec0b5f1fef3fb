"""Manifold-Constrained Hyper-Connections for any residual Transformer."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if not (Path(__file__).parent / "passes").is_dir():  # a checkout keeps the subpackages at its top level
    __path__.append(str(Path(__file__).parent.parent))

from mhc_compile import functional
from mhc_compile.runtime import moved
from mhc_compile.runtime.after_import import after_import
from mhc_compile.runtime.assembly import start_stack
from mhc_compile.runtime.connection import Connection, Connections
from mhc_compile.runtime.errors import AlreadyConverted, CheckpointMismatch, UnsupportedModel
from mhc_compile.runtime.parallel import fully_shard, replicate_routing
from mhc_compile.runtime.starting import start_routing
from mhc_compile.runtime.streams import Streams, streams_of
from mhc_compile.runtime.training import param_groups, routing_modules, routing_parameters, warm_up_then_cosine

if TYPE_CHECKING:
    from mhc_compile.api import backend, emit_kernels, for_trainer, from_pretrained, pipeline, transform
    from mhc_compile.diagnostics.monitoring import Monitor, monitor
    from mhc_compile.diagnostics.reporting import Report, report
    from mhc_compile.integrations.deepseek import load_deepseek, to_deepseek
    from mhc_compile.integrations.transformers_classes import transformers_classes
    from mhc_compile.passes.capture.inputs import InputsLike
    from mhc_compile.scheduler.costs import Hardware
    from mhc_compile.scheduler.pipeline import Pipeline
    from mhc_compile.scheduler.planning import PipelinePlan, plan_pipeline

# A converted model runs without these, so each is imported when it is first used.
_LAZY = {
    "api": ["backend", "emit_kernels", "for_trainer", "from_pretrained", "pipeline", "transform"],
    "diagnostics.monitoring": ["Monitor", "monitor"],
    "diagnostics.reporting": ["Report", "report"],
    "integrations.deepseek": ["load_deepseek", "to_deepseek"],
    "integrations.transformers_classes": ["transformers_classes"],
    "passes.capture.inputs": ["InputsLike"],
    "scheduler.costs": ["Hardware"],
    "scheduler.pipeline": ["Pipeline"],
    "scheduler.planning": ["PipelinePlan", "plan_pipeline"],
}

__all__ = [
    "AlreadyConverted",
    "CheckpointMismatch",
    "Connection",
    "Connections",
    "Hardware",
    "InputsLike",
    "Monitor",
    "Pipeline",
    "PipelinePlan",
    "Report",
    "Streams",
    "UnsupportedModel",
    "backend",
    "emit_kernels",
    "for_trainer",
    "from_pretrained",
    "fully_shard",
    "functional",
    "load_deepseek",
    "monitor",
    "param_groups",
    "pipeline",
    "plan_pipeline",
    "replicate_routing",
    "report",
    "routing_modules",
    "routing_parameters",
    "start_routing",
    "start_stack",
    "streams_of",
    "to_deepseek",
    "transform",
    "transformers_classes",
    "warm_up_then_cosine",
]


def _install(module: str) -> None:
    import_module(f"{__name__}.{module}").install()


moved.install()
after_import("torch.distributed.tensor.parallel.api", lambda: _install("runtime.parallel"))
after_import("peft", lambda: _install("integrations.peft_adapters"))
after_import("transformers.modeling_utils", lambda: _install("integrations.transformers_guard"))


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names:
            return globals().setdefault(name, getattr(import_module(f"{__name__}.{module}"), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
