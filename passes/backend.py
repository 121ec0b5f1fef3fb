"""The `torch.compile` backend named "mhc": fuse, then Inductor."""

import logging
import traceback
from typing import Any

from torch import fx, nn

from mhc_compile.kernels.private_torch import inductor, variables_being_compiled
from mhc_compile.passes.fusion.fuse import READ, WRITE, fuse
from mhc_compile.runtime.connection import Connection
from mhc_compile.runtime.errors import UnsupportedModel

logger = logging.getLogger("mhc_compile")


def _has_sites(graph: fx.GraphModule) -> bool:
    parts = [part for part in graph.modules() if isinstance(part, fx.GraphModule)]
    return any(part.graph.find_nodes(op="call_function", target=op) for part in parts for op in (READ, WRITE))


def _belongs_to_converted_model(inputs: list[Any]) -> bool:
    """A graph break leaves pieces without a site. The modules that are being called show whose pieces they are."""
    weights = {value for value in inputs if isinstance(value, nn.Parameter)}
    callers = [
        frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None) if "self" in frame.f_code.co_varnames
    ]
    modules: set[Any] = {
        value for value in (*callers, *variables_being_compiled()) if issubclass(type(value), nn.Module)
    }
    owners = [module for module in modules if not weights.isdisjoint(module.parameters())]
    return not owners or any(isinstance(part, Connection) for owner in owners for part in owner.modules())


def compile_fused(graph: fx.GraphModule, inputs: list[Any], mode: str | None = None, options: Any = None) -> Any:
    fused = fuse(graph, inputs)
    logger.info("fused %d boundaries and %d norms", *fused)
    return inductor(graph, inputs, mode, options)


def compile_graph(graph: fx.GraphModule, inputs: list[Any], **settings: Any) -> Any:
    if not _has_sites(graph) and not _belongs_to_converted_model(inputs):
        raise UnsupportedModel(
            'The "mhc" backend got a model that was never transformed, and a backend cannot add parameters.',
            "Call mhc.transform(model) first, or compile with backend=mhc.backend(model).",
        )
    return compile_fused(graph, inputs, **settings)
