"""Checks a source rewrite against the graph rewrite of the same plan.

At the starting values all streams are equal, and a rewrite that lost them would look right. So the
check runs with random routing, and compares the streams that enter every site as well as the outputs.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from mhc_compile.kernels.private_torch import in_torch_func
from mhc_compile.passes.capture.facts import op_name
from mhc_compile.passes.capture.recorder import Capture, copied, decision_key, output_tensors
from mhc_compile.passes.capture.untouched import untouched
from mhc_compile.runtime.connection import Connection
from mhc_compile.runtime.errors import UnsupportedModel
from mhc_compile.runtime.routing import Routing

WAY_OUT = "Trace the model with torch.export and transform the result, or place mhc_compile.Connection by hand."


class Decisions(TorchFunctionMode):
    """Notes a run's discrete choices, such as a router's, or repeats another's, so that rounding cannot tip them."""

    def __init__(self, earlier: Iterable[tuple[Any, Any]] = ()) -> None:
        super().__init__()
        self.made: list[tuple[Any, Any]] = []
        self.queues: dict[Any, deque[Any]] = defaultdict(deque)
        for key, result in earlier:
            self.queues[key].append(result)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        key = None if in_torch_func() else decision_key(op_name(func), args, result)
        if not (queue := self.queues.get(key)):
            self.made += [(key, fx.node.map_aggregate(result, copied))] if key else []
            return result
        recorded = queue.popleft()
        if isinstance(result, tuple):
            result[-1].data.copy_(recorded[-1])
            return result
        return copied(recorded)


@contextmanager
def random_routing(model: nn.Module) -> Iterator[None]:
    """Gives a freshly converted model random routing, the same each time, and then its starting values again."""
    generator = torch.Generator().manual_seed(0)
    modules: list[Any] = [module for module in model.modules() if isinstance(module, Routing)]
    before = {module: module.spec for module in modules}
    for module in modules:
        if module.bias is not None:
            noise = torch.randn(module.bias.shape, generator=generator, device="cpu").to(module.bias)
            module.fill("bias", module.spec.definition.shaken(module.bias.detach(), noise))
        module.spec = replace(module.spec, kernels="torch")  # no kernel is worth compiling for one small run
    try:
        yield
    finally:
        for module in modules:
            module.reset_parameters()
            module.spec = before[module]


def _observe(model: nn.Module, capture: Capture, run: Any) -> list[tuple[str, Tensor]]:
    seen: list[tuple[str, Tensor]] = []
    connections = [(name, module) for name, module in model.named_modules() if isinstance(module, Connection)]

    order = {f"the input of {name}": i for i, (name, _) in enumerate(connections)}

    def note(name: str, x: Tensor) -> None:
        rows = x.flatten(0, -2)
        seen.append((f"the input of {name}", rows[:: max(1, len(rows) // 64)].clone()))

    hooks = [
        m.register_forward_pre_hook(lambda _, args, name=name: note(name, args[0]))
        for name, m in connections
        if m.spec.streams > 1
    ]
    try:
        with untouched(model), Decisions(capture.decisions):
            outputs = output_tensors(run())
    finally:
        for hook in hooks:
            hook.remove()
    seen.sort(key=lambda pair: order[pair[0]])  # two sites that open at one statement may do so in either order
    return seen + [("the model's output", output) for output in outputs]


def differs(got: Tensor, want: Tensor, tolerance: float) -> bool:
    if got.shape != want.shape:
        return True
    got, want = (torch.nan_to_num(x.detach().to_dense().cpu().double(), 0.0, 0.0, 0.0) for x in (got, want))
    return bool((got - want).norm() > tolerance * want.norm() + 1e-7 * tolerance * want.numel() ** 0.5)


def check(model: nn.Module, capture: Capture, where: tuple[Any, ...]) -> str:
    """`capture.graph` must have been rewritten already, with the paths of the modules that `model` now has."""

    def run_graph() -> Any:
        interpreter = fx.Interpreter(model, graph=capture.graph)
        interpreter.extra_traceback = False
        places = capture.graph.find_nodes(op="placeholder")
        given = {n: n.meta["value"].clone() if n.meta.get("is_input") else n.meta["value"] for n in places}
        return interpreter.run(initial_env=given, enable_io_processing=False)

    with random_routing(model):
        try:
            want = _observe(model, capture, run_graph)
            got = _observe(model, capture, lambda: capture.inputs.copy().feed(model))
        except Exception as error:
            cause = error.cause if isinstance(error, UnsupportedModel) else f"{type(error).__name__}: {error}"
            raise UnsupportedModel(f"The converted model failed its check. {cause}", WAY_OUT, *where) from error
    low_precision = any(x.dtype.itemsize < 4 for _, x in got) or any(p.dtype.itemsize < 4 for p in model.parameters())
    tolerance = 5e-2 if low_precision or torch.is_autocast_enabled(got[0][1].device.type) else 2e-3
    if [name for name, _ in got] != [name for name, _ in want]:
        raise UnsupportedModel(
            "The converted model runs other sites or returns other outputs than planned.", WAY_OUT, *where
        )
    for (name, ours), (_, expected) in zip(got, want, strict=True):
        if differs(ours, expected, tolerance):
            raise UnsupportedModel(f"The converted model differs from its rewritten graph at {name}.", WAY_OUT, *where)
    return "against the rewritten graph under random routing"
