"""Runs a variant's own PyTorch code on vectors of tokens, and takes its gradient.

A `Table` stands for a tensor whose last dimension is the tokens. Its entries are `Number`s, each of which writes its
IR as it is computed and notes on a tape how to go back.
"""

import operator
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from typing import Any

import numpy
import torch

from mhc_compile.kernels.cpu import functions, ir
from mhc_compile.kernels.cpu.ir import Array, Mask, Variable, Vector


class Tape(list[Callable[[], None]]):
    def number(self, value: Any) -> "Number":
        return Number(Vector.of(value), self)

    def go_back(self, results: Sequence["Number"], grads: Sequence[Vector]) -> None:
        for result, grad in zip(results, grads, strict=True):
            result.add_gradient(grad)
        for step in reversed(self):
            step()


class Number:
    def __init__(self, value: Vector, tape: Tape | None = None) -> None:
        """Without a tape it is a constant."""
        self.value, self.tape = value, tape
        self.grad: Any = None

    def add_gradient(self, grad: Vector) -> None:
        self.grad = grad if self.grad is None else self.grad + grad

    def gradient(self) -> Vector:
        return Vector.of(0.0) if self.grad is None else self.grad

    def _result(self, value: Vector, *slopes: tuple[Any, Callable[[Vector], Vector]]) -> "Number":
        tapes = [source.tape for source, _ in slopes if isinstance(source, Number) and source.tape is not None]
        result = Number(value, tapes[0] if tapes else None)

        def back() -> None:
            for source, times_slope in slopes if result.grad is not None else ():
                if isinstance(source, Number) and source.tape is not None:
                    source.add_gradient(times_slope(result.grad))

        if tapes:
            tapes[0].append(back)
        return result

    def __add__(self, other: Any) -> "Number":
        return self._result(self.value + _value(other), (self, lambda g: g), (other, lambda g: g))

    def __mul__(self, other: Any) -> "Number":
        factor = _value(other)
        return self._result(self.value * factor, (self, lambda g: g * factor), (other, lambda g: g * self.value))

    @cached_property
    def reciprocal(self) -> "Number":
        value = 1 / self.value
        return self._result(value, (self, lambda g: g * value * (0.0 - value)))

    def __truediv__(self, other: Any) -> "Number":
        return self * (other.reciprocal if isinstance(other, Number) else 1 / other)

    def __rtruediv__(self, other: Any) -> "Number":
        return self.reciprocal * other

    def __sub__(self, other: Any) -> "Number":
        return self + other * -1.0

    def __rsub__(self, other: Any) -> "Number":
        return self * -1.0 + other

    __radd__, __rmul__ = __add__, __mul__

    def exp(self) -> "Number":
        value = functions.exp(self.value)
        return self._result(value, (self, lambda g: g * value))

    def log_of_sum(self) -> "Number":
        return self._result(functions.log_of_sum(self.value), (self, lambda g: g / self.value))

    def rsqrt(self) -> "Number":
        value = 1 / self.value.sqrt()
        return self._result(value, (self, lambda g: g * value * value * value * -0.5))

    def sigmoid(self) -> "Number":
        value = 1 / (1 + functions.exp(0.0 - self.value))
        return self._result(value, (self, lambda g: g * value * (1 - value)))

    def tanh(self) -> "Number":
        value = functions.tanh(self.value)
        return self._result(value, (self, lambda g: g * (1 - value * value)))

    def filled(self, where: Any, value: float) -> "Number":
        mask = Mask.of(where)
        return self._result(mask.choose(value, self.value), (self, lambda g: mask.choose(0.0, g)))


def _value(x: Any) -> Any:
    return x.value if isinstance(x, Number) else x.choose(1.0, 0.0) if isinstance(x, Mask) else x


def _entries(x: Any) -> Any:
    """A constant tensor has one entry for all tokens."""
    return x.entries if isinstance(x, Table) else numpy.array(x.tolist(), object) if isinstance(x, torch.Tensor) else x


def _each(function: Callable[..., Any], count: int = 2) -> Any:
    return lambda *tables: Table(numpy.frompyfunc(function, count, 1)(*map(_entries, tables)))


class Table:
    """It has the methods that the variants need. One that needs another runs in PyTorch."""

    device, dtype = torch.device("cpu"), torch.float32

    def __init__(self, entries: Any) -> None:
        self.entries = entries

    @classmethod
    def of(cls, numbers: Sequence[Number], *shape: int) -> "Table":
        return cls(numpy.array(numbers, object).reshape(*shape, 1))

    def constant(self, values: torch.Tensor) -> "Table":
        return Table(_entries(values.unsqueeze(-1)))

    def numbers(self, tape: Tape) -> list[Number]:
        return [x if isinstance(x, Number) else tape.number(_value(x)) for x in self.entries.flat]

    __add__ = __radd__ = _each(lambda a, b: a + b if Number in (type(a), type(b)) else _value(a) + _value(b))
    __mul__ = __rmul__ = _each(operator.mul)
    __sub__, __truediv__, __and__, __or__ = map(_each, (operator.sub, operator.truediv, operator.and_, operator.or_))
    __gt__, __lt__ = _each(lambda a, b: _value(a) > _value(b)), _each(lambda a, b: _value(a) < _value(b))
    __eq__ = _each(lambda a, b: _value(a).equals(_value(b)))
    __invert__, exp = _each(lambda mask: mask ^ True, 1), _each(Number.exp, 1)
    sigmoid, tanh, masked_fill = _each(Number.sigmoid, 1), _each(Number.tanh, 1), _each(Number.filled, 3)

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: Any) -> "Table":
        return Table(self.entries[index])

    def to(self, dtype: torch.dtype) -> "Table":
        return _each(lambda x: x if isinstance(x, Number) else Number(Vector.of(_value(x))), 1)(self)

    def expand(self, *sizes: int) -> "Table":
        shape = [own if size == -1 else size for own, size in zip(self.entries.shape[:-1], sizes, strict=False)]
        return Table(numpy.broadcast_to(self.entries, (*shape, 1)))

    def flatten(self, start: int, end: int) -> "Table":
        return Table(self.entries.reshape(*self.entries.shape[:start], -1, *self.entries.shape[end + 1 :]))

    def _reduced(self, function: Callable[[Any, Any], Any], axis: int, keepdim: bool = True) -> "Table":
        combine = _each(function)
        result = reduce(combine, (Table(part) for part in numpy.moveaxis(self.entries, axis, 0)))
        return Table(numpy.expand_dims(result.entries, axis)) if keepdim else result

    def sum(self, axis: int, keepdim: bool = False) -> "Table":
        return self.to(self.dtype)._reduced(operator.add, axis, keepdim)

    def _shifted(self, axis: int) -> "Table":
        largest = _each(_value, 1)(self)._reduced(lambda a, b: (a > b).choose(a, b), axis)
        return self - largest

    def softmax(self, axis: int) -> "Table":
        powers = self._shifted(axis).exp()
        return powers / powers.sum(axis, True)

    def log_softmax(self, axis: int) -> "Table":
        shifted = self._shifted(axis)
        return shifted - _each(Number.log_of_sum, 1)(shifted.exp().sum(axis, True))

    def repeated(self, step: Callable[["Table"], "Table"], count: int) -> "Table":
        """A loop, which keeps each round's input. Going back, a round is run again from that."""
        shape, start = self.entries.shape[:-1], list(self.entries.flat)
        tape, size, lanes = start[0].tape, len(start), ir.lanes()
        history, state = Array.local(max(1, count) * size), [Variable(number.value) for number in start]

        def one_round(values: Sequence[Vector]) -> tuple[Tape, list[Number], list[Number]]:
            inputs = list(map((inner := Tape()).number, values))
            return inner, inputs, step(Table.of(inputs, *shape)).numbers(inner)

        for number in ir.loop(0, count):
            values = [variable.get() for variable in state]
            for i, value in enumerate(values):
                history.store((number * size + i) * lanes, value)
            for variable, result in zip(state, one_round(values)[2], strict=True):
                variable.set(result.value)
        results = [tape.number(variable.get()) for variable in state]

        def back() -> None:
            grads = [Variable(result.gradient()) for result in results]
            for number in ir.loop(0, count):
                inner, inputs, outputs = one_round(
                    [history.load(((count - 1 - number) * size + i) * lanes) for i in range(size)]
                )
                inner.go_back(outputs, [grad.get() for grad in grads])
                for grad, source in zip(grads, inputs, strict=True):
                    grad.set(source.gradient())
            for source, grad in zip(start, grads, strict=True):
                source.add_gradient(grad.get())

        tape.append(back)
        return Table.of(results, *shape)
