"""Functions of vectors that the CPU has no instruction for."""

import math
from collections.abc import Sequence

from mhc_compile.kernels.cpu import ir
from mhc_compile.kernels.cpu.ir import Array, Vector

_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375
_ROUNDS = 1.5 * 2**23
"""Adding this leaves the nearest whole number in the low bits."""


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    result = Vector.of(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.times_plus(x, coefficient)
    return result


def exp(x: Vector) -> Vector:
    """`2**k * exp(r)`, with a Taylor series for the small r. What would not be a normal number is zero."""
    shifted = x.times_plus(1 / math.log(2), _ROUNDS)
    k = shifted - _ROUNDS
    series = _polynomial(
        k.times_plus(-_LN2_LOW, k.times_plus(-_LN2_HIGH, x)), [1 / math.factorial(i) for i in range(8)]
    )
    return (x < -87.0).choose(0.0, (x > 88.0).choose(math.inf, series * ((shifted.bits() + 127) << 23).as_floats()))


def tanh(x: Vector) -> Vector:
    """Near zero, where the form with `exp` cancels, a Taylor series."""
    series = x * _polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    return (x * x < 0.09).choose(series, 2 / (1 + exp(x * -2.0)) - 1)


def log_of_sum(x: Vector) -> Vector:
    """For a normal number such as a softmax's denominator: `k * ln 2 + 2 * atanh((m - 1) / (m + 1))`."""
    moved = x.bits() + (0x3F800000 - 0x3F3504F3)  # so that m lies around 1
    m = ((moved & 0x7FFFFF) + 0x3F3504F3).as_floats()
    k, s = ((moved >> 23) - 127).as_floats("sitofp"), (m - 1) / (m + 1)
    return x.differs(x).choose(x, k.times_plus(math.log(2), s * _polynomial(s * s, [2 / i for i in range(1, 11, 2)])))


def lane_sums(vectors: Array) -> Vector:
    """Of as many vectors as there are lanes: lane i gets the sum of vector i."""
    count = ir.lanes()
    parts, evens = [vectors.load(i * count) for i in range(count)], list(range(0, 2 * count, 2))
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [a.shuffled(b, evens) + a.shuffled(b, [i + 1 for i in evens]) for a, b in pairs]
    return parts[0]
