"""Facts for the nodes of a graph that the user traced, with `symbolic_trace` or `torch.export`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import fx, nn
from torch.fx import Node

from mhc_compile.passes.capture.facts import describe, op_name
from mhc_compile.passes.capture.inputs import Inputs
from mhc_compile.passes.capture.untouched import untouched


def _scope(node: Node, calls: dict[str, int]) -> tuple[tuple[str, int], ...]:
    stack = node.meta.get("nn_module_stack", {})
    return tuple((path, calls.setdefault(key, len(calls))) for key, (path, _) in stack.items())


def _where(node: Node) -> tuple[str, int] | None:
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    return (frames[-1][0], int(frames[-1][1])) if frames else None


class _Annotator(fx.Interpreter):
    def __init__(self, model: fx.GraphModule) -> None:
        super().__init__(model)
        self.model, self.calls, self.count = model, dict[str, int](), 0
        self.weights = {name for name, _ in model.named_parameters(remove_duplicate=False)}

    def annotate(self, node: Node, value: Any) -> None:
        name, matrices = op_name(node.target), []
        if node.op == "call_module":
            module = self.model.get_submodule(str(node.target))
            name = type(module).__name__.lower()
            matrices = [f"{node.target}.{key}" for key, weight in module.named_parameters() if weight.ndim > 1]
        elif name == "getattr":
            name = node.args[1] if isinstance(node.args[1], str) else name
        elif node.op != "call_function" and node.op != "call_method":
            name = node.op
        weight = str(node.target) if node.op == "get_attr" and node.target in self.weights else None
        found = describe(node, value, name, self.count, _scope(node, self.calls), _where(node), weight)
        if found.shape is None and node.op != "output":
            found.inputs = []
        if matrices and not isinstance(module, nn.Embedding):
            found.matmul, found.learned = True, matrices[0]
        self.count += 1

    def run_node(self, n: Node) -> Any:
        value = super().run_node(n)
        self.annotate(n, value)
        return value


def has_values(model: fx.GraphModule) -> bool:
    """Whether the graph knows its own shapes, as an exported one does."""
    return any("val" in node.meta for node in model.graph.find_nodes(op="placeholder"))


def annotate(model: fx.GraphModule, inputs: Inputs | None) -> None:
    annotator = _Annotator(model)
    if inputs is None:
        for node in model.graph.nodes:
            fetched = annotator.fetch_attr(node.target) if node.op == "get_attr" else None
            annotator.annotate(node, node.meta.get("val", fetched))
        return
    args, kwargs = inputs.copy()
    given = {node: kwargs[node.target] for node in model.graph.find_nodes(op="placeholder") if node.target in kwargs}
    for node, value in given.items():
        annotator.annotate(node, value)
    with untouched(model):
        annotator.run(*args, initial_env=given, enable_io_processing=False)


@contextmanager
def facts_removed_after(model: nn.Module) -> Iterator[None]:
    """A traced model keeps its graph, which must not keep our facts."""
    try:
        yield
    finally:
        for node in model.graph.nodes if isinstance(model, fx.GraphModule) else ():
            node.meta.pop("mhc", None)
