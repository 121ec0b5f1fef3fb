"""A small language for vector loops. Running a Python function on these values writes it out as LLVM IR.

Nothing is reordered or contracted behind a kernel's back, so equal formulas give equal bits in every kernel.
"""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

_TYPES = {torch.float32: ("float", "f32"), torch.bfloat16: ("i16", "i16"), torch.float16: ("half", "f16")}
DTYPES = tuple(_TYPES)


class Function:
    """`void kernel(ptr arguments)`, as it is being written."""

    def __init__(self, lanes: int) -> None:
        self.lanes, self.count = lanes, 0
        self.entry: list[str] = []
        self.body: list[str] = []
        self.declared: dict[str, None] = {}

    def text(self) -> str:
        return "\n".join(
            ["define void @kernel(ptr %arguments) {", *self.entry, *self.body, "ret void", "}", *self.declared]
        )


_current: ContextVar[Function] = ContextVar("function")


@contextmanager
def writing(lanes: int) -> Iterator[Function]:
    token = _current.set(function := Function(lanes))
    try:
        yield function
    finally:
        _current.reset(token)


def lanes() -> int:
    return _current.get().lanes


def _vector(element: str = "float") -> str:
    return f"<{lanes()} x {element}>"


def _name() -> str:
    _current.get().count += 1
    return f"v{_current.get().count}"


def _do(line: str) -> None:
    _current.get().body.append(line)


def _let(expression: str) -> str:
    _do(f"%{(name := _name())} = {expression}")
    return f"%{name}"


def _call(result: str, name: str, *arguments: tuple[str, Any], flags: str = "") -> str:
    _current.get().declared[f"declare {result} @llvm.{name}({', '.join(kind for kind, _ in arguments)})"] = None
    call = f"call {flags} {result} @llvm.{name}({', '.join(f'{kind} {value}' for kind, value in arguments)})"
    return _let(call) if result != "void" else _do(call) or ""  # type: ignore[func-returns-value]


def _repeated(element: str, values: list[Any]) -> str:
    return f"<{', '.join(f'{element} {value}' for value in values * (lanes() // len(values)))}>"


def _splat(element: str, value: Any) -> str:
    first = _let(f"insertelement {_vector(element)} poison, {element} {value}, i32 0")
    return _let(
        f"shufflevector {_vector(element)} {first}, {_vector(element)} poison, {_vector('i32')} zeroinitializer"
    )


def _binary(instruction: str, reflected: bool = False) -> Any:
    def apply(self: Any, other: Any) -> Any:
        a, b = (self.of(other), self) if reflected else (self, self.of(other))
        result = Mask if instruction.startswith("fcmp") else type(self)
        return result(_let(f"{instruction} {self.kind()} {a}, {b}"))

    return apply


class _Value:
    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


class Int(_Value):
    kind = staticmethod(lambda: "i64")
    __add__ = __radd__ = _binary("add nsw")
    __mul__ = __rmul__ = _binary("mul nsw")
    __sub__, __rsub__, __and__ = _binary("sub nsw"), _binary("sub nsw", True), _binary("and")

    @classmethod
    def of(cls, value: Any) -> "Int":
        return value if isinstance(value, Int) else cls(str(value))

    def at_most(self, other: Any) -> "Int":
        return Int(_call("i64", "smin.i64", ("i64", self), ("i64", other)))

    def as_vector(self) -> "Vector":
        return Vector(_splat("float", _let(f"sitofp i64 {self} to float")))


class Mask(_Value):
    kind = staticmethod(lambda: _vector("i1"))
    __and__ = __rand__ = _binary("and")
    __or__ = __ror__ = _binary("or")
    __xor__ = _binary("xor")

    @classmethod
    def of(cls, value: Any) -> "Mask":
        return value if isinstance(value, Mask) else cls(_repeated("i1", [int(value)]))

    @classmethod
    def first(cls, count: Int) -> "Mask":
        counts = _splat("i32", _let(f"trunc i64 {count} to i32"))
        return cls(_let(f"icmp slt {_vector('i32')} {_repeated('i32', list(range(lanes())))}, {counts}"))

    def choose(self, one: Any, other: Any) -> "Vector":
        return Vector(
            _let(f"select {self.kind()} {self}, {_vector()} {Vector.of(one)}, {_vector()} {Vector.of(other)}")
        )


class Bits(_Value):
    """A vector's lanes as 32-bit integers."""

    kind = staticmethod(lambda: _vector("i32"))
    __add__, __sub__, __and__, __or__ = _binary("add"), _binary("sub"), _binary("and"), _binary("or")
    __lshift__, __rshift__ = _binary("shl"), _binary("lshr")

    @classmethod
    def of(cls, value: Any) -> "Bits":
        return value if isinstance(value, Bits) else cls(_repeated("i32", [value]))

    def as_floats(self, how: str = "bitcast") -> "Vector":
        return Vector(_let(f"{how} {self.kind()} {self} to {_vector()}"))


class Vector(_Value):
    """Of fp32 values."""

    kind = staticmethod(_vector)
    __add__ = __radd__ = _binary("fadd")
    __mul__ = __rmul__ = _binary("fmul")
    __sub__, __rsub__ = _binary("fsub"), _binary("fsub", True)
    __truediv__, __rtruediv__ = _binary("fdiv"), _binary("fdiv", True)
    __lt__, __gt__, equals, differs = _binary("fcmp olt"), _binary("fcmp ogt"), _binary("fcmp oeq"), _binary("fcmp une")

    @classmethod
    def of(cls, value: Any) -> "Vector":
        if isinstance(value, Vector):
            return value
        (rounded,) = struct.unpack("f", struct.pack("f", value))
        return cls(_repeated("float", ["0x" + struct.pack(">d", rounded).hex()]))

    def _intrinsic(self, name: str, *others: Any) -> "Vector":
        return Vector(_call(_vector(), f"{name}.v{lanes()}f32", *((_vector(), Vector.of(x)) for x in (self, *others))))

    def times_plus(self, factor: Any, term: Any) -> "Vector":
        return self._intrinsic("fmuladd", factor, term)

    def sqrt(self) -> "Vector":
        return self._intrinsic("sqrt")

    def bits(self) -> Bits:
        return Bits(_let(f"bitcast {_vector()} {self} to {Bits.kind()}"))

    def total(self) -> "Vector":
        """The sum of the lanes, in each lane."""
        name = f"vector.reduce.fadd.v{lanes()}f32"
        return Vector(_splat("float", _call("float", name, ("float", "-0.0"), (_vector(), self), flags="reassoc")))

    def shuffled(self, other: "Vector", places: list[int]) -> "Vector":
        return Vector(
            _let(f"shufflevector {_vector()} {self}, {_vector()} {other}, {Bits.kind()} {_repeated('i32', places)}")
        )

    def rounded(self, dtype: torch.dtype) -> "Vector":
        return _widened(_narrowed(self, dtype), dtype)


def _widened(value: str, dtype: torch.dtype) -> Vector:
    if dtype == torch.bfloat16:
        return (Bits(_let(f"zext {_vector('i16')} {value} to {Bits.kind()}")) << 16).as_floats()
    return Vector(value if dtype == torch.float32 else _let(f"fpext {_vector('half')} {value} to {_vector()}"))


def _narrowed(value: Vector, dtype: torch.dtype) -> str:
    if dtype == torch.bfloat16:  # to nearest, ties to even
        bits = value.differs(value).choose(float("nan"), value).bits()
        return _let(f"trunc {Bits.kind()} {(bits + ((bits >> 16) & 1) + 0x7FFF) >> 16} to {_vector('i16')}")
    return str(value) if dtype == torch.float32 else _let(f"fptrunc {_vector()} {value} to {_vector('half')}")


class Array:
    """Memory of any of `DTYPES`, which is read and written as fp32. `array + i` starts at element i."""

    def __init__(self, pointer: str, dtype: torch.dtype = torch.float32) -> None:
        self.pointer, self.dtype, (self.element, self.suffix) = pointer, dtype, _TYPES[dtype]

    @classmethod
    def local(cls, vectors: int) -> "Array":
        _current.get().entry.append(f"%{(name := _name())} = alloca [{vectors} x {_vector()}], align 64")
        return cls(f"%{name}")

    def __add__(self, offset: Any) -> "Array":
        return Array(_let(f"getelementptr {self.element}, ptr {self.pointer}, i64 {offset}"), self.dtype)

    def load(self, at: Any = 0, mask: Mask | None = None) -> Vector:
        """Lanes outside the mask are zero."""
        kind, pointer = _vector(self.element), (self + at).pointer
        if mask is None:
            return _widened(_let(f"load {kind}, ptr {pointer}, align 2"), self.dtype)
        arguments = ("ptr", pointer), ("i32", 2), (mask.kind(), mask), (kind, "zeroinitializer")
        return _widened(_call(kind, f"masked.load.v{lanes()}{self.suffix}.p0", *arguments), self.dtype)

    def store(self, at: Any, value: Any, mask: Mask | None = None) -> None:
        kind, pointer, stored = _vector(self.element), (self + at).pointer, _narrowed(Vector.of(value), self.dtype)
        if mask is None:
            _do(f"store {kind} {stored}, ptr {pointer}, align 2")
        else:
            arguments = (kind, stored), ("ptr", pointer), ("i32", 2), (mask.kind(), mask)
            _call("void", f"masked.store.v{lanes()}{self.suffix}.p0", *arguments)

    def one(self, at: Any) -> Vector:
        """An element, in each lane."""
        return _widened(_splat(self.element, _let(f"load {self.element}, ptr {(self + at).pointer}")), self.dtype)

    def set_one(self, at: Any, value: Any) -> None:
        first = _let(f"extractelement {_vector(self.element)} {_narrowed(Vector.of(value), self.dtype)}, i32 0")
        _do(f"store {self.element} {first}, ptr {(self + at).pointer}")


class Variable:
    """A vector that a loop changes."""

    def __init__(self, value: Any = 0.0) -> None:
        self.place = Array.local(1)
        self.set(value)

    def get(self) -> Vector:
        return self.place.load()

    def set(self, value: Any) -> None:
        self.place.store(0, value)

    def add(self, a: Vector, b: Any = None) -> None:
        """Adds `a`, or `a * b`."""
        self.set(self.get() + a if b is None else a.times_plus(b, self.get()))


def _argument(number: int) -> str:
    return _let(f"getelementptr i64, ptr %arguments, i64 {number}")


def integer_argument(number: int) -> Int:
    return Int(_let(f"load i64, ptr {_argument(number)}"))


def array_argument(number: int, dtype: torch.dtype) -> Array:
    return Array(_let(f"load ptr, ptr {_argument(number)}"), dtype)


def take_ticket(number: int) -> Int:
    """Counts an argument up, across threads, and gives what it was."""
    return Int(_let(f"atomicrmw add ptr {_argument(number)}, i64 1 acq_rel"))


@contextmanager
def if_less(a: Any, b: Any, again: str | None = None) -> Iterator[None]:
    inside, after = _name(), _name()
    _do(f"br i1 {_let(f'icmp slt i64 {a}, {b}')}, label %{inside}, label %{after}\n{inside}:")
    yield
    _do(f"br label %{again or after}\n{after}:")


def label() -> str:
    _do(f"br label %{(name := _name())}\n{name}:")
    return name


def loop(start: Any, stop: Any, step: Any = 1) -> Iterator[Int]:
    """`for i in loop(...)` writes its body once, as a loop."""
    _current.get().entry.append(f"%{(counter := _name())} = alloca i64")
    _do(f"store i64 {start}, ptr %{counter}")
    top = label()
    index = Int(_let(f"load i64, ptr %{counter}"))
    with if_less(index, stop, top):
        yield index
        _do(f"store i64 {index + step}, ptr %{counter}")


def columns(width: Int) -> Iterator[tuple[Int, Mask | None]]:
    """Writes its body twice: as a loop over whole vectors, and once with a mask for the rest."""
    whole = width & -lanes()
    for column in loop(0, whole, lanes()):
        yield column, None
    with if_less(whole, width):
        yield whole, Mask.first(width - whole)
