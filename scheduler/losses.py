"""The loss of a microbatch, such that their mean is the loss of the whole batch.

A mean over the tokens that count has another denominator in each microbatch. So each such denominator is worked out for
the whole batch beforehand, from the recorded ops that make it, and put in place when the loss is computed.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.fx import Node
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mhc_compile.kernels.private_torch import tree_leaves
from mhc_compile.passes.capture.facts import CASTS, POINTWISE, facts, op_name
from mhc_compile.passes.capture.inputs import Inputs
from mhc_compile.passes.capture.recorder import capture
from mhc_compile.scheduler.crossing import ancestors

_MEANS = {functional.cross_entropy: inspect.signature(functional.cross_entropy)}
_MEANS[functional.nll_loss] = inspect.signature(functional.nll_loss)  # type: ignore[index]
_DIVISIONS = ("div", "truediv", "true_divide", "divide")


def takes_outputs(loss_fn: Callable[..., Any] | None) -> bool:
    try:
        return loss_fn is not None and "outputs" in inspect.signature(loss_fn).parameters
    except ValueError:  # a builtin
        return False


def _mean_arguments(func: Any, args: Any, kwargs: Any) -> dict[str, Any] | None:
    """Of a cross entropy that is a mean."""
    if func not in _MEANS:
        return None
    bound = _MEANS[func].bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments if bound.arguments["reduction"] == "mean" else None


def _is_division(func: Any, args: Any, kwargs: Any, shape: Callable[[Any], Any]) -> bool:
    """Of one scalar tensor by another."""
    return op_name(func) in _DIVISIONS and not kwargs and len(args) == 2 and all(shape(x) == () for x in args)


def _count(given: dict[str, Any]) -> Tensor:
    """What the mean divides by."""
    target, weight = given["target"], given["weight"]
    counted = target[target != given["ignore_index"]]
    return torch.tensor(float(len(counted))) if weight is None else weight.to(target.device)[counted].sum()


class _Values:
    """Runs recorded ops that depend on no weight, on a microbatch's own inputs."""

    def __init__(self, graph_inputs: list[Node], inputs: Any) -> None:
        tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]
        self.device = tensors[0].device
        self.known: dict[Node, Any] = {node: x.clone() for node, x in zip(graph_inputs, tensors, strict=False)}

    def __call__(self, value: Any) -> Any:
        return fx.node.map_aggregate(value, self._one)

    def _one(self, value: Any) -> Any:
        if not isinstance(value, Node):
            return self.device if isinstance(value, torch.device) else value
        if value not in self.known:
            function: Any = value.target
            is_given = value.op == "placeholder"
            self.known[value] = value.meta["value"] if is_given else function(*self(value.args), **self(value.kwargs))
        return self.known[value]


def _is_known(node: Any) -> bool:
    """Whether the inputs alone decide it."""
    for each in ancestors([node]) if isinstance(node, Node) else ():
        is_absent = each.op == "placeholder" and each.meta["value"].is_meta and not each.meta.get("is_input")
        if is_absent or each.meta.get("is_output") or facts(each).name.startswith(("rand", "bernoulli", "multinomial")):
            return False
    return True


def _is_sum(node: Any) -> bool:
    if isinstance(node, Node) and facts(node).name in CASTS:
        return _is_sum(node.args[0])
    return isinstance(node, Node) and (facts(node).name in ("sum", "count_nonzero") or node.target in _MEANS)


class Denominators(NamedTuple):
    """Each mean and each division of scalars that follows the last layer, in order."""

    inputs: list[Node]
    nodes: list[Node]

    @classmethod
    def among(cls, nodes: Sequence[Node], graph: fx.Graph) -> "Denominators":
        def shape(x: Any) -> Any:
            return facts(x).shape if isinstance(x, Node) else None

        calls = [(node, (node.target, node.args, node.kwargs)) for node in nodes]
        found = [node for node, call in calls if _mean_arguments(*call) or _is_division(*call, shape)]
        return cls([node for node in graph.nodes if node.meta.get("is_input")], found)

    def over(self, microbatches: Sequence[Any]) -> list[Tensor | None]:
        """The mean microbatch's share of each one's denominator, or None where it cannot be told beforehand."""
        each = [_Values(self.inputs, microbatch) for microbatch in microbatches] if self.nodes else []

        def whole(value: Any) -> Any:
            if not isinstance(value, Node) or facts(value).name not in POINTWISE | {"maximum", "max"}:
                return sum(values(value) for values in each) if _is_sum(value) else each[0](value)
            function: Any = value.target
            args, kwargs = fx.node.map_aggregate((value.args, value.kwargs), whole)
            return function(*args, **kwargs)

        def total(node: Node) -> Tensor | None:
            if given := _mean_arguments(node.target, node.args, node.kwargs):
                parts = {key: given[key] for key in ("target", "weight", "ignore_index")}
                is_known = all(map(_is_known, parts.values())) and not facts(parts["target"]).floating
                return sum(_count(values(parts)) for values in each) if is_known else None  # type: ignore[return-value]
            return whole(node.args[1]) if _is_sum(node.args[0]) and _is_known(node.args[1]) else None

        return [None if (found := total(node)) is None else found.double() / len(each) for node in self.nodes]


class _Loss(nn.Module):
    def __init__(self, loss_fn: Callable[..., Tensor]) -> None:
        super().__init__()
        vars(self)["loss_fn"] = loss_fn

    def forward(self, target: Any, output: Tensor, more: dict[str, Any]) -> Tensor:
        return vars(self)["loss_fn"](output, target, **more)


def denominators_of(loss_fn: Callable[..., Tensor], output: Tensor, target: Any, more: Any) -> Denominators | None:
    """Calls `loss_fn` once, on the meta device. None if it does not run there."""
    try:
        graph = capture(_Loss(loss_fn), Inputs((target, output, more), {})).graph
    except Exception:
        return None
    found = Denominators.among(list(graph.nodes), graph)
    for node in found.inputs[sum(isinstance(leaf, Tensor) for leaf in tree_leaves(target)) :]:
        node.meta["is_output"] = True
    return found


class Weighted(TorchFunctionMode):
    """Puts the whole batch's denominators in place, in turn."""

    def __init__(self, denominators: Sequence[Tensor | None]) -> None:
        super().__init__()
        self.remaining = iter(denominators)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if given := _mean_arguments(func, args, kwargs):
            if (count := next(self.remaining, None)) is not None:
                total = func(**given | {"reduction": "sum"})
                return total / float(count) if count else total * 0
            if not given["target"].is_floating_point() and (given["target"] == given["ignore_index"]).any():
                raise ValueError(
                    "The loss ignores some tokens, and they cannot be counted before the model runs. "
                    'Pass the final targets, or use reduction="sum" and divide by a count of your own.'
                )
        elif _is_division(func, args, kwargs, lambda x: getattr(x, "shape", None)):
            count = next(self.remaining, None)
            return func(*args) if count is None else args[0] / float(count) if count else args[0] * 0
        return func(*args, **kwargs)
