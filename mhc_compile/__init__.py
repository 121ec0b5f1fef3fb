"""Manifold-Constrained Hyper-Connections for any residual Transformer."""

from pathlib import Path

if not (Path(__file__).parent / "passes").is_dir():  # a checkout keeps the subpackages at its top level
    __path__.append(str(Path(__file__).parent.parent))

from mhc_compile import functional
from mhc_compile.api import backend, emit_kernels, transform
from mhc_compile.assembly import start_stack
from mhc_compile.connection import Connection, Connections
from mhc_compile.deepseek import load_deepseek, to_deepseek
from mhc_compile.errors import AlreadyConverted, CheckpointMismatch, UnsupportedModel
from mhc_compile.monitoring import Monitor, monitor
from mhc_compile.reporting import Report, report
from mhc_compile.saving import from_pretrained
from mhc_compile.scheduler.costs import Hardware
from mhc_compile.scheduler.pipeline import Pipeline, pipeline
from mhc_compile.scheduler.planning import PipelinePlan, plan_pipeline
from mhc_compile.streams import Streams
from mhc_compile.training import param_groups, routing_modules, routing_parameters, warm_up_then_cosine

__all__ = [
    "AlreadyConverted",
    "CheckpointMismatch",
    "Connection",
    "Connections",
    "Hardware",
    "Monitor",
    "Pipeline",
    "PipelinePlan",
    "Report",
    "Streams",
    "UnsupportedModel",
    "backend",
    "emit_kernels",
    "from_pretrained",
    "functional",
    "load_deepseek",
    "monitor",
    "param_groups",
    "pipeline",
    "plan_pipeline",
    "report",
    "routing_modules",
    "routing_parameters",
    "start_stack",
    "to_deepseek",
    "transform",
    "warm_up_then_cosine",
]
