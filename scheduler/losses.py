"""The loss of a microbatch, such that their mean is the loss of the whole batch.

Each reduction of a microbatch to a scalar is made to stand for that of the whole batch. A count of the inputs becomes
the batch's own, worked out beforehand from the recorded ops that make it. A sum is multiplied by the number of
microbatches, and a mean over some of the tokens becomes such a sum over the batch's count.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mhc_compile.kernels.private_torch import tree_leaves
from mhc_compile.passes.capture.facts import POINTWISE, facts, op_name
from mhc_compile.passes.detect.candidates import reach
from mhc_compile.scheduler.crossing import ancestors

_ENTROPIES: dict[Any, Any] = {f: inspect.signature(f) for f in (functional.cross_entropy, functional.nll_loss)}
_SUMS = ("sum", "count_nonzero")
Change = Callable[[Any, Any, Any], Tensor]
"""Runs a reduction, given its function and arguments."""


def _entropy_arguments(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    bound = _ENTROPIES[func].bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def _kind(func: Any, args: Any, kwargs: Any) -> str | None:
    """ "sum" or "mean", if the op reduces all of a tensor."""
    if func in _ENTROPIES:
        return {"none": None}.get(reduction := _entropy_arguments(func, args, kwargs)["reduction"], reduction)
    if (name := op_name(func)) in (*_SUMS, "mean") and len(args) == 1 and kwargs.keys() <= {"dtype"}:
        return "mean" if name == "mean" else "sum"
    return "sum" if name.endswith(("_loss", "_logits")) and kwargs.get("reduction") == "sum" else None


class _Values:
    """Runs recorded ops that depend on no weight, on a microbatch's own inputs."""

    def __init__(self, graph_inputs: list[Node], inputs: Any) -> None:
        tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]
        self.device = tensors[0].device if tensors else "cpu"
        self.known: dict[Node, Any] = {node: x.clone() for node, x in zip(graph_inputs, tensors, strict=False)}

    def __call__(self, value: Any) -> Any:
        return fx.node.map_aggregate(value, self._one)

    def _one(self, value: Any) -> Any:
        if not isinstance(value, Node):
            return self.device if isinstance(value, torch.device) else value
        if not _is_known(value):  # it only lends its shape or its dtype
            return torch.zeros((), dtype=facts(value).dtype, device=self.device).expand(facts(value).shape or ())
        if value not in self.known:
            function: Any = value.target
            is_given = value.op == "placeholder"
            self.known[value] = value.meta["value"] if is_given else function(*self(value.args), **self(value.kwargs))
        return self.known[value]


def _is_known(node: Any) -> bool:
    """Whether the inputs alone decide it."""

    def is_open(each: Node) -> bool:
        is_absent = each.op == "placeholder" and each.meta["value"].is_meta and not each.meta.get("is_input")
        return (
            is_absent or "is_output" in each.meta or facts(each).name.startswith(("rand", "bernoulli", "multinomial"))
        )

    if isinstance(node, Node) and "is_known" not in node.meta:
        node.meta["is_known"] = not any(map(is_open, ancestors([node])))
    return not isinstance(node, Node) or node.meta["is_known"]


class OpaqueCounts(TorchFunctionMode):
    """In a recording, a count that goes into a Python number is the same at any batch size."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_count = bool(args) and any(args[0] is count for count in self.counts)
        if is_count and op_name(func) in ("item", "int", "float"):
            return 7.0 if op_name(func) == "float" else 7
        result = func(*args, **kwargs or {})
        if (is_count or op_name(func) in _SUMS) and isinstance(result, Tensor) and not result.ndim:
            self.counts.append(result)
        return result


def reductions_among(nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if node.op == "call_function" and _kind(node.target, node.args, node.kwargs)]


def _selection(node: Any) -> Node | None:
    """The mask that chose the values of a tensor."""
    while isinstance(node, Node) and facts(node).name in POINTWISE and facts(node).inputs:
        node = facts(node).inputs[0]
    is_chosen = isinstance(node, Node) and facts(node).name in ("getitem", "masked_select")
    mask = node.args[1] if is_chosen else None
    return mask if isinstance(mask, Node) and facts(mask).dtype == torch.bool else None


class Reductions(NamedTuple):
    """Those that follow the last layer, in order, each with what it is to the whole batch."""

    inputs: list[Node]
    roles: list[tuple[Node, str]]

    @classmethod
    def of(cls, nodes: Sequence[Node], record: Callable[[int], list[Node]]) -> "Reductions":
        """`record` gives the ops again for so many times the batch. Comparing two shows what depends on its size."""
        found, grows, is_rescaled = reductions_among(nodes), dict[Node, bool](), dict[Node, bool]()
        if any(_kind(node.target, node.args, node.kwargs) == "sum" for node in found):
            nodes, double = record(1), record(2)
            if [node.target for node in nodes] != [node.target for node in double]:
                raise ValueError("The loss takes another path at another batch size, so it has no microbatches.")
            found = reductions_among(nodes)
            for one, other in zip(nodes, double, strict=True):
                grows[one] = [facts(x).shape for x in facts(one).inputs] != [
                    facts(x).shape for x in facts(other).inputs
                ]
                numbers = [[x for x in each.args if isinstance(x, int | float)] for each in (one, other)]
                is_rescaled[one] = numbers[0] != numbers[1] and facts(one).name in POINTWISE

        def later(node: Node) -> set[Node]:
            return reach(node.users, lambda each: each.users, grows.__contains__)

        # A count that divides a statistic of each expert, say, belongs to a term that each microbatch has for itself.
        counts = [node for node in found if grows.get(node) and _is_known(node) and node.target not in _ENTROPIES]
        local = {node for node in counts if any(facts(each).shape and not grows[each] for each in later(node))}
        divided = set().union(*map(later, local))

        def role(node: Node) -> str:
            if _kind(node.target, node.args, node.kwargs) == "mean":
                return "mean"
            if node in counts:
                return "local count" if node in local else "count"
            around = [*later(node), *ancestors([node])]
            products = {each for each in later(node) if facts(each).name in ("mul", "div", "truediv")}
            is_averaged = any(is_rescaled.get(each) for each in around) or products & divided
            return "sum" if grows[node] and not is_averaged else ""

        inputs = [node for node in found[0].graph.nodes if node.meta.get("is_input")] if found else []
        return cls(inputs, [(node, role(node)) for node in found])

    def over(self, microbatches: Sequence[Any]) -> list[Change | None]:
        each = [_Values(self.inputs, microbatch) for microbatch in microbatches] if self.roles else []

        def change(node: Node, role: str) -> Change | None:
            if role == "count":
                total: Any = sum(values(node) for values in each)
                return lambda func, args, kwargs: total.to(args[0].device)
            if role == "local count":
                return lambda func, args, kwargs: func(*args, **kwargs).clamp(min=1)
            if role == "sum":
                return lambda func, args, kwargs: func(*args, **kwargs) * len(each)
            if role == "mean" and node.target in _ENTROPIES:
                given = _entropy_arguments(node.target, node.args, node.kwargs)
                parts = {key: given[key] for key in ("target", "weight", "ignore_index")}
                if all(map(_is_known, parts.values())) and not facts(parts["target"]).floating:
                    return _mean_over(sum(_counted(**values(parts)) for values in each) / len(each))
            elif role == "mean" and (mask := _selection(node.args[0])):
                if not _is_known(mask):
                    return None
                return _mean_over(sum(float(values(mask).sum()) for values in each) / len(each))
            return None

        return [change(*pair) for pair in self.roles]


def _counted(target: Tensor, weight: Tensor | None, ignore_index: int) -> float:
    counted = target[target != ignore_index]
    return len(counted) if weight is None else float(weight.to(target.device)[counted].sum())


def _mean_over(count: float) -> Change:
    def mean(func: Any, args: Any, kwargs: Any) -> Tensor:
        if func in _ENTROPIES:
            total = func(**_entropy_arguments(func, args, kwargs) | {"reduction": "sum"})
        else:
            total = args[0].sum(**kwargs) / args[0].shape[1:].numel()
        return total / count if count else total * 0

    return mean


class Weighted(TorchFunctionMode):
    """Makes the changes in turn. `failure` is why there are none."""

    def __init__(self, changes: Sequence[Change | None], failure: str = "") -> None:
        super().__init__()
        self.remaining, self.failure = iter(changes), failure

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kind := _kind(func, args, kwargs):
            if change := next(self.remaining, None):
                return change(func, args, kwargs)
            given = _entropy_arguments(func, args, kwargs) if func in _ENTROPIES else None
            ignores = kind == "mean" and given and (given["target"] == given["ignore_index"]).any()
            if ignores or (kind == "sum" and self.failure):
                cause = self.failure or "its targets are not known before the model runs"
                raise ValueError(f"The loss cannot be weighted by the whole batch's tokens, because {cause}.")
        return func(*args, **kwargs)
