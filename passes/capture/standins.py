"""Values for a model on the meta device, whose code may still ask for some.

Masks and positions are computed for real, on the CPU. What depends on a weight is made up.
"""

from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from mhc_compile.kernels.private_torch import view_base
from mhc_compile.passes.capture.facts import facts

_NEEDS_VALUES = frozenset(["item", "tolist", "bool", "int", "float", "index", "cpu", "numpy", "equal", "contains"])


class StandIns:
    def __init__(self) -> None:
        self.values: dict[Node, Any] = {}
        self.shapes: dict[Any, tuple[Any, ...]] = {}

    def run(self, func: Any, name: str, args: Any, kwargs: Any, node_args: Any, node_kwargs: Any) -> Any:
        """`func(*args, **kwargs)`, also where that needs the values of meta tensors."""
        tensors: list[Tensor] = []
        key = fx.node.map_aggregate((args, kwargs), lambda value: _signature(value, tensors))
        if not any(tensor.is_meta for tensor in tensors):
            return func(*args, **kwargs)
        # Shape rules for meta tensors are slow Python, and every layer asks the same questions.
        key = func, repr(key)
        if key in self.shapes:
            shape, stride, dtype = self.shapes[key]
            return torch.empty_strided(shape, stride, dtype=dtype, device="meta")
        try:
            result = func(*args, **kwargs)
        except (RuntimeError, TypeError):
            return self.run_on_values(func, name, args, node_args, node_kwargs)
        is_new = isinstance(result, Tensor) and result.is_meta and view_base(result) is None
        if is_new and not any(result is tensor for tensor in tensors):
            self.shapes[key] = result.shape, result.stride(), result.dtype
        return result

    def run_on_values(self, func: Any, name: str, args: Any, node_args: Any, node_kwargs: Any) -> Any:
        if name == "grouped_mm":  # its shape rule takes bf16 only
            return args[0].new_empty(args[0].shape[0], args[1].shape[-1])
        if name == "setitem":
            torch.autograd.graph.increment_version(args[0])
            return None
        result = self.call(func, node_args, node_kwargs)
        if name in _NEEDS_VALUES:
            return result
        return fx.node.map_aggregate(result, lambda value: value.to("meta") if isinstance(value, Tensor) else value)

    def call(self, func: Any, node_args: Any, node_kwargs: Any) -> Any:
        def on_cpu(value: Any) -> Any:
            if isinstance(value, Node):
                return self.value(value)
            return "cpu" if isinstance(value, torch.device | str) and str(value) == "meta" else value

        args, kwargs = fx.node.map_aggregate((node_args, node_kwargs), on_cpu)
        with torch.device("cpu"):
            return func(*args, **kwargs)

    def value(self, node: Node) -> Any:
        if node not in self.values:
            found, given = facts(node), node.meta.get("value")
            if given is not None and not given.is_meta:
                self.values[node] = given
            elif given is not None or (found.floating and _from_weights(node)):
                self.values[node] = _made_up(found.shape or (), found.dtype)
            else:
                self.values[node] = self.call(node.target, node.args, node.kwargs)
        value = self.values[node]
        return value.clone() if any(user.meta.get("mutates") for user in node.users) else value


def _signature(value: Any, tensors: list[Tensor]) -> Any:
    if not isinstance(value, Tensor):
        return value
    tensors.append(value)
    return (value.shape, value.stride(), value.dtype) if value.is_meta else id(value)


def _from_weights(node: Node) -> bool:
    """Whether a float value is close behind a weight. Far behind one, its ancestors are made up in turn."""
    found = facts(node)
    is_tuple = any(facts(user).name == "item_of" for user in node.users)
    return not is_tuple and bool(found.matmul or found.weight or any(facts(source).weight for source in found.inputs))


def _made_up(shape: tuple[int, ...], dtype: Any) -> Tensor:
    """The same row for every token, so that a router picks few experts."""
    if not dtype.is_floating_point:
        return torch.ones(shape, dtype=dtype, device="cpu")
    return torch.linspace(0.1, 1, shape[-1] if shape else 1, device="cpu").to(dtype).squeeze().expand(shape)
