"""A tile's coefficients, with a token in each lane."""

from types import SimpleNamespace
from typing import NamedTuple

from mhc_compile.kernels.cpu.frame import Frame
from mhc_compile.kernels.cpu.ir import Array, Vector
from mhc_compile.kernels.cpu.tracing import Number, Table, Tape
from mhc_compile.kernels.spec import Spec
from mhc_compile.kernels.variants.base import GROUPS, NORM_EPS

_FUNCTIONS = SimpleNamespace(sigmoid=Number.sigmoid, tanh=Number.tanh)


class Traced(NamedTuple):
    tape: Tape
    projections: list[Number]
    """`phi @ x`, and then the sum of squares of each stream."""
    bias: list[Number]
    alpha: list[Number]
    h: list[Number]


def mix_of(spec: Spec, logits: list[Number], tape: Tape) -> list[Number]:
    return spec.definition.mix(spec, Table.of(logits, len(logits) // spec.streams, spec.streams)).numbers(tape)  # type: ignore[arg-type, attr-defined]


def trace(frame: Frame, projected: list[Vector], bias: Array, alpha: Array | None) -> Traced:
    spec, n, tape = frame.spec, frame.n, Tape()
    inputs, biases = list(map(tape.number, projected)), [tape.number(bias.one(k)) for k in range(spec.logits)]
    alphas = [tape.number(0.0 if alpha is None else alpha.one(k)) for k in range(len(GROUPS))]
    z = [tape.number(0.0)] * spec.logits
    if spec.dynamic:
        share, squares = 1 / frame.width.as_vector(), inputs[spec.logits :]
        squares = [sum(squares[1:], squares[0]) / n] if spec.definition.shared_norm else squares
        scales = [(square * share + NORM_EPS).rsqrt() for square in squares]
        z = [inputs[k] * scales[k % len(scales)] for k in range(spec.logits)]
    groups = [min(k // n, len(GROUPS) - 1) for k in range(spec.logits)]
    gates = [
        spec.definition.gate(spec, GROUPS[g], _FUNCTIONS, z[k], alphas[g], biases[k]) for k, g in enumerate(groups)
    ]
    return Traced(tape, inputs, biases, alphas, gates[: 2 * n] + mix_of(spec, gates[2 * n :], tape))
