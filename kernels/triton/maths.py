"""The small maths of a site as symbols, from which its gradients and its Triton text derive."""

from types import SimpleNamespace
from typing import NamedTuple

import sympy
from sympy import Expr, Symbol, symbols
from sympy.printing.str import StrPrinter

from mhc_compile.kernels.formulas import pullback, read, write
from mhc_compile.kernels.spec import Spec
from mhc_compile.kernels.variants.base import GROUPS, NORM_EPS

__all__ = ["GROUPS", "NORM_EPS", "pullback", "read", "write"]  # the templates use them

z, alpha, bias = symbols("z alpha bias")


class sigmoid(sympy.Function):
    """Its derivative is written in terms of its output, so it stays finite at any logit."""

    def fdiff(self, argindex: int = 1) -> Expr:
        return self * (1 - self)


def gate(spec: Spec, group: str) -> Expr:
    return spec.definition.gate(spec, group, SimpleNamespace(sigmoid=sigmoid, tanh=sympy.tanh), z, alpha, bias)


def gate_slopes(spec: Spec, group: str) -> list[Expr]:
    """The gate's derivatives by z, alpha and bias."""
    return [gate(spec, group).diff(symbol) for symbol in (z, alpha, bias)]


class HalfStep(NamedTuple):
    """One Sinkhorn division of entries `m` by their column's or row's `total`."""

    forward: Expr
    backward: Expr
    """Takes `d`, the gradient by log(result), to the gradient by log(m). `d_total` is the sum of `d`."""


def half_step(spec: Spec) -> HalfStep:
    m, total, result, d, d_total = symbols("m total result d d_total")
    forward = m / (total + (spec.eps or 0))
    slope = m * sympy.log(forward).diff(total)
    return HalfStep(forward, d + d_total * slope.subs(m, result * m / forward))


class _TritonPrinter(StrPrinter):
    def _print_sigmoid(self, expr: Expr) -> str:
        return f"tl.sigmoid({self._print(expr.args[0])})"

    def _print_tanh(self, expr: Expr) -> str:
        return f"(2*tl.sigmoid(2*({self._print(expr.args[0])})) - 1)"

    def _print_Pow(self, expr: Expr) -> str:
        if expr.exp == 2:
            return "{0}*{0}".format(self.parenthesize(expr.base, sympy.printing.precedence.PRECEDENCE["Pow"]))
        return str(super()._print_Pow(expr))

    def _print_Float(self, expr: Expr) -> str:
        return repr(float(expr))


def to_triton(expr: Expr, **names: str) -> str:
    """Triton text for `expr`, with symbols renamed by `names`."""
    renamed = sympy.sympify(expr).xreplace({Symbol(old): Symbol(new) for old, new in names.items()})
    return str(_TritonPrinter().doprint(renamed))


def to_fma(expr: Expr) -> str:
    """A sum of products as explicit fused multiply-adds, which round alike in every kernel that holds them."""
    first, *rest = expr.as_ordered_terms()
    text = to_triton(first)
    for term in rest:
        text = "tl.fma({}, {}, {})".format(*term.as_ordered_factors(), text)
    return text
