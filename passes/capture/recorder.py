"""Records one eager run of a model as an `fx.Graph`, with the Python frames around each op."""

import operator
import re
import sys
import weakref
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, fx, nn
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from mhc_compile.kernels.private_torch import (
    in_torch_func,
    intercepting_functions,
    storage_of,
    tree_leaves,
    tree_map,
    version,
)
from mhc_compile.passes.capture.facts import Facts, describe, facts, op_name
from mhc_compile.passes.capture.frames import CallStack, Step
from mhc_compile.passes.capture.inputs import Inputs
from mhc_compile.passes.capture.standins import StandIns
from mhc_compile.passes.capture.unrecorded import FUNCTION, KERNEL, as_one_op, raw_kernel
from mhc_compile.passes.capture.untouched import untouched
from mhc_compile.runtime.skip import Skip

_BLANK = re.compile(r"(new_)?(empty|zeros)(_like|_strided)?")
_ASKS_WIDTH = frozenset(["shape", "size", "numel", "stride"])
_ASKS_OTHER = frozenset(["dtype", "device", "dim", "ndim", "requires_grad", "is_nested", "is_floating_point"])


@dataclass
class Visit:
    """One call of a watched module. Its tensors are given as nodes."""

    module: nn.Module
    time: int
    arguments: list[Any]
    """The leaves of (args, kwargs)."""
    direct: list[Any]
    """The arguments themselves."""
    output: Any = None
    end: int = 0
    attributes: dict[str, Node] = field(default_factory=dict)
    """The tensors that the call has left on the module."""


@dataclass
class Capture:
    graph: fx.Graph
    """Every tensor from outside is a placeholder, whose value is in `meta["value"]`."""
    inputs: Inputs
    peeks: dict[Node, list[Step]]
    """Where the code asked for a node's shape."""
    decisions: list[tuple[Any, Any]]
    """The discrete results that depend on float values, such as which experts a token goes to."""
    visits: list[Visit]
    can_replay: bool
    """False if the model launched a kernel of its own, which the graph cannot."""
    output: Any


def step_of(node: Node) -> Step:
    return node.meta["step"]


def decision_key(name: str, args: Any, result: Any) -> Any:
    """Identifies an op that turns floats into indices, masks or Python numbers. None for any other op."""
    if not (args and isinstance(args[0], Tensor) and args[0].is_floating_point()):
        return None
    last = result[-1] if isinstance(result, tuple) and result else result
    if isinstance(last, Tensor):
        return None if last.is_floating_point() or last.is_complex() else (name, last.shape)
    return (name, args[0].shape) if name in ("item", "tolist", "bool", "int", "float") else None


def after(value: Tensor, mutation: Any) -> Tensor:
    """`value`, once a view of it has been changed in place."""
    return value


class _Recorder(TorchFunctionMode):
    def __init__(self, model: nn.Module, base: Any) -> None:
        super().__init__()
        self.graph, self.count = fx.Graph(), 0
        self.nodes: dict[int, tuple[weakref.ref[Tensor], Node]] = {}
        self.weights = {id(parameter): name for name, parameter in model.named_parameters()}
        self.stack = CallStack(base, {module: name for name, module in model.named_modules()}, self.node_of)
        self.standins = StandIns()
        self.peeks: dict[Node, list[Step]] = {}
        self.decisions: list[tuple[Any, Any]] = []
        self.visits: list[Visit] = []
        self.aliases: WeakKeyDictionary[Any, list[weakref.ref[Tensor]]] = WeakKeyDictionary()
        """The recorded tensors on each storage."""
        self.pointers: list[tuple[Tensor, Step | None]] = []
        """The tensors whose addresses have been asked for since the last op."""
        self.can_replay = True

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        leaves, direct = tree_leaves((args, kwargs)), (*args, *kwargs.values())
        self.visits.append(Visit(module, self.count, list(map(self.known, leaves)), list(map(self.known, direct))))

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        visit = next(visit for visit in reversed(self.visits) if visit.module is module)
        visit.output, visit.end = tree_map(self.known, output), self.count
        left = {name: self.known(value) for name, value in vars(module).items()}
        visit.attributes = {name: node for name, node in left.items() if node and facts(node).index >= visit.time}

    def known(self, value: Any) -> Node | None:
        return self.node_of(value) if isinstance(value, Tensor) else None

    def node_of(self, tensor: Tensor) -> Node | None:
        reference, node = self.nodes.get(id(tensor), (None, None))
        return node if reference and reference() is tensor else None

    def bind(self, tensor: Tensor, node: Node) -> None:
        if self.node_of(tensor) is None and (storage := storage_of(tensor)) is not None:
            self.aliases.setdefault(storage, []).append(weakref.ref(tensor))
        self.nodes[id(tensor)] = weakref.ref(tensor), node

    def add(self, target: Any, args: Any, kwargs: Any, value: Any, step: Step | None, name: str) -> tuple[Node, Facts]:
        op = "call_function" if callable(target) else "output" if target == "output" else "placeholder"
        node = self.graph.create_node(op, target, args, kwargs, name=f"v{self.count}")
        scope, where = (step.call.scope, (step.call.code.co_filename, step.position[0])) if step else ((), None)
        found = describe(node, value, name, self.count, scope, where, self.weights.get(id(value)) if not args else None)
        node.meta["step"] = step
        self.count += 1
        for outer in step.ancestry() if step else ():
            outer.made.append(node)
        if isinstance(value, Tensor):
            self.bind(value, node)
        return node, found

    def argument(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        node = self.node_of(value)
        if node is None:
            node, _ = self.add(f"v{self.count}", (), {}, value, None, "input")
            node.meta["value"] = value
        return node

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op_name(func)
        if Skip in types:  # it answers with ops of its own, which are the ones to record
            return NotImplemented
        if name in _ASKS_OTHER or in_torch_func():  # such as flex_attention's masks
            return func(*args, **kwargs)
        if name in _ASKS_WIDTH:
            asks_width = name != "size" or len(args) == 1 or args[1] in (-1, args[0].ndim - 1)
            if asks_width and (node := self.node_of(args[0])) and (step := self.step()):
                self.peeks.setdefault(node, []).append(step)
            return func(*args, **kwargs)

        if name == "data_ptr":
            self.pointers.append((args[0], self.step()))
            return func(*args, **kwargs)
        self.add_raw_kernel()

        node_args, node_kwargs = fx.node.map_aggregate((args, kwargs), self.argument)
        step = self.step()
        subject = kwargs.get("out", args[0] if args else None)
        tracked = isinstance(subject, Tensor) and not subject.is_inference()
        before = version(subject) if tracked else None
        result = self.standins.run(func, name, args, kwargs, node_args, node_kwargs)
        mutated = tracked and version(subject) != before
        if key := decision_key(name, args, result):
            self.decisions.append((key, fx.node.map_aggregate(result, copied)))

        idle = result is subject and tracked and not mutated and name not in ("requires_grad", "detach", FUNCTION)
        if idle or (
            name == FUNCTION and result is subject and not mutated
        ):  # a tensor of its own keeps the aliases of the input apart from those of the result
            result = subject.view_as(subject)
        if mutated:
            self.add_mutation(func, node_args, node_kwargs, subject, result, step, name)
        elif isinstance(result, Tensor):
            self.add(func, node_args, node_kwargs, result, step, name)[1].idle = idle
        elif isinstance(result, tuple | list) and any(isinstance(item, Tensor) for item in result):
            node, _ = self.add(func, node_args, node_kwargs, result, step, name)
            for i, item in enumerate(result):
                if isinstance(item, Tensor):
                    self.add(operator.getitem, (node, i), {}, item, step, "item_of")
        return result

    def step(self) -> Step | None:
        return self.stack.step(sys._getframe(2), self.count)

    def add_mutation(
        self, func: Any, args: Any, kwargs: Any, subject: Tensor, result: Any, step: Any, name: str
    ) -> None:
        node, _ = self.add(func if result is subject else _InPlace(func), args, kwargs, subject, step, name)
        node.meta["mutates"] = True
        storage = storage_of(subject)
        for alias in [] if storage is None else [reference() for reference in self.aliases.get(storage, ())]:
            if alias is not None and alias is not subject and (before := self.node_of(alias)):
                self.add(after, (before, node), {}, alias, step, "after")

    def add_raw_kernel(self) -> None:
        """A kernel that was given addresses is taken to have filled the blank tensors from the others."""
        nodes = {self.argument(tensor): (tensor, step) for tensor, step in self.pointers}
        self.pointers = []
        blank = [node for node in nodes if _BLANK.fullmatch(facts(node).name)]
        operands = [node for node in nodes if node not in blank]
        for node in blank if operands else ():
            self.add(raw_kernel, (node, *operands), {}, *nodes[node], KERNEL)
            self.can_replay = False


def copied(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


class _InPlace:
    """An op such as `x[i] = y`, made to return the tensor that it changed."""

    def __init__(self, func: Any) -> None:
        self.func, self.__name__ = func, func.__name__

    def __call__(self, subject: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.func(subject, *args, **kwargs)
        return subject


def output_tensors(output: Any) -> list[Tensor]:
    """The float tensors of a model's output, also where they are fields of a plain object."""
    leaves = tree_leaves(output)
    fields = [item for leaf in leaves if hasattr(leaf, "__dataclass_fields__") for item in tree_leaves(vars(leaf))]
    return [leaf for leaf in leaves + fields if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def main_output(output: Any) -> Tensor:
    """The logits, or else the first float tensor that is not a scalar such as a loss."""
    tensors = output_tensors(output.logits if hasattr(output, "logits") else output)
    return next((tensor for tensor in tensors if tensor.ndim), tensors[0])


def own_loss(output: Any) -> Tensor | None:
    """The output's field named "loss", or else its only scalar."""
    named = output.get("loss") if isinstance(output, dict) else getattr(output, "loss", None)
    scalars = [x for x in output_tensors(output) if not x.ndim]
    return named if isinstance(named, Tensor) else scalars[0] if len(scalars) == 1 else None


def capture(
    model: nn.Module, inputs: Inputs, training: bool = False, watch: Iterable[nn.Module] = (), mode: Any = nullcontext
) -> Capture:
    recorder, copies = _Recorder(model, sys._getframe()), inputs.copy()
    for original, copy in zip(tree_leaves(inputs), tree_leaves(copies), strict=True):
        if isinstance(copy, Tensor):
            recorder.argument(copy).meta.update(value=original, is_input=True)
    with untouched(model, training), intercepting_functions(as_one_op), recorder:  # which also removes the hooks
        for module in watch:
            module.register_forward_pre_hook(recorder.enter, with_kwargs=True)
            module.register_forward_hook(recorder.leave)
        with mode():
            output = model(*copies.args, **copies.kwargs)
    recorder.add_raw_kernel()
    recorder.stack.close(0, recorder.count)
    recorder.add(
        "output", ([recorder.argument(tensor) for tensor in output_tensors(output)],), {}, None, None, "output"
    )
    return Capture(
        recorder.graph, inputs, recorder.peeks, recorder.decisions, recorder.visits, recorder.can_replay, output
    )
