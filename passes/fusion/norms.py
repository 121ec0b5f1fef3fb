"""Recognises RMSNorm and LayerNorm after a read, as one op or written out in any way.

Hand-written norms are matched by what they compute: their ops are evaluated symbolically.
"""

from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from mhc_compile.passes.capture.facts import CASTS, op_name

_u = sympy.Symbol("u", real=True)
_mean = sympy.Symbol("mean", real=True)
_mean_square = sympy.Symbol("mean_square", positive=True)
_MOST_OPS = 24


class FoundNorm(NamedTuple):
    kind: str
    eps: float
    weight: Node | None
    bias: Node | None
    nodes: list[Node]
    """The ops that it replaces, the result last."""


def value_of(node: Any) -> Any:
    return node.meta.get("example_value", node.meta.get("val")) if isinstance(node, Node) else node


def _arguments(node: Node, *names: str) -> list[Any]:
    given = dict(zip(names, node.args[1:], strict=False)) | dict(node.kwargs)
    return [given.get(name) for name in names]


def _average(expr: Any) -> Any:
    polynomial = sympy.expand(expr).as_poly(_u)
    if polynomial is None or polynomial.degree() > 2:
        return None
    return sum(polynomial.nth(power) * moment for power, moment in enumerate((1, _mean, _mean_square)))


def _normalised(kind: str, eps: Any) -> Any:
    if kind == "rms":
        return _u / sympy.sqrt(_mean_square + eps)
    return (_u - _mean) / sympy.sqrt(_mean_square - _mean**2 + eps)


class _Evaluator:
    """Gives each node as a formula of one element `u`, the moments of its row, and per-channel parameters."""

    def __init__(self, u: Node) -> None:
        self.values: dict[Node, Any] = {u: _u}
        self.shape = value_of(u).shape
        self.channels: dict[Any, Node] = {}

    def operand(self, arg: Any) -> Any:
        if isinstance(value_of(arg), int | float | torch.SymFloat):
            return sympy.Rational(repr(float(value_of(arg))))  # under dynamic=True, this guards on the value
        if not isinstance(arg, Node):
            return None
        value = value_of(arg)
        if arg not in self.values and isinstance(value, Tensor) and value.shape == self.shape[-1:]:
            symbol = sympy.Symbol(f"channel_{arg.name}")
            self.channels[symbol] = arg
            return symbol
        return self.values.get(arg)

    def evaluate(self, node: Node) -> Any:
        name, result = op_name(node.target), value_of(node)
        if not (isinstance(result, Tensor) and result.is_floating_point() and node.args):
            return None
        a, b = self.operand(node.args[0]), self.operand(node.args[1]) if len(node.args) > 1 else None
        if a is None or (isinstance(node.args[0], Node) and result.device != value_of(node.args[0]).device):
            return None
        if name in CASTS:
            return a
        if name in ("layer_norm", "rms_norm"):
            return self.built_in(node, name) if a == _u else None
        if name in ("mean", "sum", "var", "norm"):
            return self.reduction(node, name, a)
        if node.kwargs:
            return None
        if b is None:
            unary = {"square": a**2, "sqrt": sympy.sqrt(a), "rsqrt": 1 / sympy.sqrt(a), "reciprocal": 1 / a}
            return unary.get(name) if len(node.args) == 1 else None
        return {"add": a + b, "sub": a - b, "mul": a * b, "div": a / b, "truediv": a / b, "pow": a**b}.get(name)

    def built_in(self, node: Node, name: str) -> Any:
        if name == "rms_norm":
            (shape, weight, eps), bias = _arguments(node, "normalized_shape", "weight", "eps"), None
            eps = torch.finfo(torch.promote_types(value_of(node).dtype, torch.float32)).eps if eps is None else eps
        else:
            shape, weight, bias, eps = _arguments(node, "normalized_shape", "weight", "bias", "eps")
            eps = 1e-5 if eps is None else eps
        terms = [self.operand(arg) for arg in (eps, 1 if weight is None else weight, 0 if bias is None else bias)]
        if len(value_of(shape)) != 1 or None in terms:
            return None
        return _normalised(name.removesuffix("_norm"), terms[0]) * terms[1] + terms[2]

    def reduction(self, node: Node, name: str, a: Any) -> Any:
        if name == "norm":
            order, dim = _arguments(node, "p", "dim")
        else:
            order, (dim,) = None, _arguments(node, "dim")
        dims = dim if isinstance(dim, tuple | list) else [dim]
        keeps_dim = value_of(node).ndim == len(self.shape)
        if not keeps_dim or list(dims) not in ([-1], [len(self.shape) - 1]) or not a.has(_u):
            return None
        mean, square, width = _average(a), _average(a * a), int(self.shape[-1])
        if name in ("mean", "sum"):
            return None if mean is None else mean * (width if name == "sum" else 1)
        if square is None:
            return None
        if name == "norm":
            return sympy.sqrt(square * width) if order in (None, 2, "fro") else None
        unbiased, correction = _arguments(node, "dim", "unbiased", "keepdim", "correction")[1::2]
        return sympy.expand(square - mean**2) if unbiased is False or correction == 0 else None

    def match(self, expr: Any) -> tuple[str, float, Node | None, Node | None] | None:
        """Reads `expr` as `normalised * weight + bias`."""
        bias, scaled = expr.as_independent(_u, _mean, _mean_square, as_Add=True)
        weight, core = scaled.as_independent(_u, _mean, _mean_square, as_Add=False)
        roots = [power for power in core.atoms(sympy.Pow) if power.exp == sympy.Rational(-1, 2)]
        if len(roots) != 1 or weight not in (1, *self.channels) or bias not in (0, *self.channels):
            return None
        for kind, numerator, spread in ("rms", _u, _mean_square), ("layer", _u - _mean, _mean_square - _mean**2):
            eps = sympy.expand(roots[0].base - spread)
            if eps.is_number and core == numerator * roots[0]:
                return kind, float(eps), self.channels.get(weight), self.channels.get(bias)
        return None


def find_norms(u: Node) -> list[FoundNorm]:
    """The norms of `u`, such as the two of a parallel block. Empty unless they are all that uses it."""
    users, found = sorted(u.users), list[FoundNorm]()
    while users:
        attempts = ((count, _find_norm(u, users[:count])) for count in range(len(users), 0, -1))
        count, norm = next(
            (pair for pair in attempts if pair[1] and set(users[: pair[0]]) <= set(pair[1].nodes)), (0, None)
        )
        if norm is None or not set(norm.nodes).isdisjoint(users[count:]):
            return []
        users, found = users[count:], [*found, norm]
    return found


def _find_norm(u: Node, users: list[Node]) -> FoundNorm | None:
    """The longest run of ops from `users` on that is a norm of `u`, if nothing else uses a value on the way."""
    evaluator, nodes, best = _Evaluator(u), list[Node](), None
    waiting = set(users)
    while waiting and len(nodes) < _MOST_OPS:
        node = min(waiting)
        expr = evaluator.evaluate(node) if node.op in ("call_function", "call_method") else None
        if expr is None:
            break
        evaluator.values[node] = expr
        nodes.append(node)
        waiting.remove(node)
        if not waiting and (match := evaluator.match(expr)):
            best = FoundNorm(*match, list(nodes))
        waiting |= set(node.users)
    return best
