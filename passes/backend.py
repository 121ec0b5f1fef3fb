"""The `torch.compile` backend named "mhc": fuse, then Inductor."""

import logging
from typing import Any

import torch
from torch import fx, nn

from mhc_compile.connection import Connection
from mhc_compile.errors import UnsupportedModel
from mhc_compile.passes.fuse import READ, WRITE, fuse
from mhc_compile.passes.owners import with_ancestors

logger = logging.getLogger("mhc_compile")


def _has_sites(graph: fx.GraphModule) -> bool:
    parts = [part for part in graph.modules() if isinstance(part, fx.GraphModule)]
    return any(part.graph.find_nodes(op="call_function", target=op) for part in parts for op in (READ, WRITE))


def _belongs_to_converted_model(inputs: list[Any]) -> bool:
    """A graph break leaves pieces without a site. Their parameters show whose pieces they are."""
    weights = {id(value) for value in inputs if isinstance(value, nn.Parameter)}
    if not weights:
        return True
    owners = with_ancestors(lambda module: any(id(p) in weights for p in module._parameters.values()))
    return not owners or any(isinstance(m, Connection) for owner in owners for m in owner.modules())


def compile_fused(graph: fx.GraphModule, inputs: list[Any], mode: str | None = None, options: Any = None) -> Any:
    fused = fuse(graph)
    logger.info("fused %d boundaries and %d norms", *fused)
    settings = torch._inductor.list_mode_options(mode or "default") | (options or {})
    return torch._inductor.compile(graph, inputs, settings)


def compile_graph(graph: fx.GraphModule, inputs: list[Any], **settings: Any) -> Any:
    if not _has_sites(graph) and not _belongs_to_converted_model(inputs):
        raise UnsupportedModel(
            'The "mhc" backend got a model that was never transformed, and a backend cannot add parameters.',
            "Call mhc.transform(model) first, or compile with backend=mhc.backend(model).",
        )
    return compile_fused(graph, inputs, **settings)
