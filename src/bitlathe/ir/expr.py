"""Expressions: immutable, typed and free of effects on memory (a few intrinsics aside).

Equal expressions are one object, so `is` compares them and sharing costs nothing to hash or walk. An expression with
more than one lane is a vector; a scalar operand beside a vector stands for all its lanes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache
from typing import Any, ClassVar, Final, NamedTuple, Self, TypeAlias, TypeVar, cast, dataclass_transform
from weakref import WeakValueDictionary

import numpy as np

from bitlathe.formats.codec import Array
from bitlathe.formats.format import Format
from bitlathe.ir.types import DType, boolean, f32, i64, u8, u32, u64
from bitlathe.locks import cached_property, fork_safe_lock

T = TypeVar("T")
Value: TypeAlias = "Expr | int | float"
Index: TypeAlias = "Expr | int"


class Op(Enum):
    """A binary operator. Integers wrap. On truth values ADD is OR, and MUL is AND."""

    __hash__ = object.__hash__  # Enum's own is written in Python, and every new expression needs it.

    ADD = "+"
    SUB = "-"
    MUL = "*"
    DIV = "/"
    FLOOR_DIV = "//"  # By zero it gives zero, and so does MOD.
    MOD = "%"  # Takes the sign of the divisor, as in Python.
    MIN = "min"  # `a if a < b else b`, so a NaN on either side gives b. So too for MAX.
    MAX = "max"
    NAN_MIN = "nan_min"  # A NaN on either side gives NaN. So too for NAN_MAX.
    NAN_MAX = "nan_max"
    AND = "&"
    OR = "|"
    XOR = "^"
    SHL = "<<"  # A negative count shifts every bit out, as one of the width or more does. So too for SHR.
    SHR = ">>"
    LT = "<"
    LE = "<="
    EQ = "=="
    NE = "!="

    @cached_property
    def compares(self) -> bool:
        return self in (Op.LT, Op.LE, Op.EQ, Op.NE)


class MathOp(Enum):
    SQRT = "sqrt"
    FMA = "fma"  # Rounded once where the target can, else twice.
    ROUND = "round"  # To the nearest integer, ties to even.
    FLOOR = "floor"
    CEIL = "ceil"
    TRUNC = "trunc"
    EXP = "exp"
    FLUSHED_EXP = "flushed_exp"  # Results below 2**-125 may be zero.
    EXP2 = "exp2"
    EXPM1 = "expm1"
    LOG = "log"
    LOG2 = "log2"
    LOG10 = "log10"
    LOG1P = "log1p"
    POW = "pow"
    SIN = "sin"
    COS = "cos"
    TAN = "tan"
    ATAN2 = "atan2"
    TANH = "tanh"
    ERF = "erf"
    FMOD = "fmod"

    @property
    def is_basic(self) -> bool:
        """Whether this function is an instruction on most targets, and takes f64 as well as f32."""
        return self in (MathOp.SQRT, MathOp.FMA, MathOp.ROUND, MathOp.FLOOR, MathOp.CEIL, MathOp.TRUNC)


class Memory(Enum):
    __hash__ = object.__hash__

    GLOBAL = "global"
    SCRATCH = "scratch"  # Private to one task; sized to stay in its core's caches.
    SHARED = "shared"  # Of one block of a GPU's threads.
    PARAMETER = "parameter"  # Bytes that a GPU's kernel is given by value.
    REGISTER = "register"  # Elements may be vectors, and are indexed by unrolled loops.


class Interval(NamedTuple):
    """Closed bounds on every lane of an integer expression."""

    low: float = -math.inf
    high: float = math.inf


@dataclass(frozen=True, eq=False)
class Intrinsic:
    """An operation beyond the IR's own, as data. The emitter, the interpreter and the hardware tests all read it."""

    name: str
    operands: tuple[DType, ...]
    result: DType
    # Lines of LLVM: {0}, {1}, ... are operands, {out} is the result, and {out}.name is a temporary. {slot} points
    # at room on the stack for the first operand.
    llvm: str
    # The same operation on any CPU, as an expression of its operands. None if it acts on the world, as a lock does.
    meaning: Callable[..., Expr] | None = field(repr=False)
    declarations: tuple[str, ...] = ()
    assembly: str | None = None  # A faster spelling with inline assembly, where LLVM has the parser for it.
    changes_memory: bool = True  # If it has no meaning: whether a load after it may see anything new.
    is_pure: bool = False  # If it has no meaning: whether the same operands always give the same result.

    @cached_property
    def definition(self) -> tuple[tuple[Var, ...], Expr]:
        """The intrinsic's meaning as a variable for each operand, and an expression of those."""
        assert self.meaning, f"{self.name} has only effects"
        parameters = tuple(Var(f"operand{number}", dtype) for number, dtype in enumerate(self.operands))
        return parameters, self.meaning(*parameters)

    def __call__(self, *operands: Value) -> Expr:
        return Call(self, tuple(lift(value, dtype) for value, dtype in zip(operands, self.operands, strict=True)))


@dataclass(frozen=True, eq=False)
class Atomic(Intrinsic):
    """Replaces the element at an `Address` by `update` of it and the other operands, and gives its old value.

    It stands only as the whole value of a store. `ir/atomics.py` makes one, and `codegen` spells it.
    """

    update: Callable[..., Expr] = field(kw_only=True, repr=False)


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array. With a `format`, it is a matrix that reads as f32, and the compiler chooses how it is stored."""

    name: str
    dtype: DType
    shape: tuple[Expr, ...]
    memory: Memory = Memory.GLOBAL
    strides: tuple[Expr, ...] | None = None  # In elements. If None, it is row-major and starts at an aligned address.
    format: Format | None = None
    is_aligned: bool = False  # Whether it starts at an aligned address, even though it has strides.

    def __getitem__(self, indices: Index | tuple[Index, ...]) -> Load:
        return Load(self, as_indices(indices), None)

    def offset(self, indices: tuple[Expr, ...]) -> Expr:
        """How many elements lie before the one at `indices`."""
        if self.strides is None:
            return flatten(indices, self.shape)
        return sum((index * stride for index, stride in zip(indices, self.strides, strict=True)), lift(0))

    @property
    def nbytes(self) -> Expr:
        return math.prod(self.shape, start=lift(self.dtype.nbytes))

    @property
    def extents(self) -> tuple[int, ...]:
        """The shape, where none of it is symbolic."""
        return tuple(static(extent) for extent in self.shape)


@dataclass_transform(frozen_default=True, eq_default=False)
def node(cls: type[T]) -> type[T]:
    return dataclass(frozen=True, eq=False, init=cls.__new__ is not Expr.__new__)(cls)


def _operator(op: Op, reflected: bool = False) -> Callable[[Expr, Value], Expr]:
    return (lambda a, b: binary(op, b, a)) if reflected else (lambda a, b: binary(op, a, b))


class Node:
    """An expression or a statement: a dataclass whose fields hold its children, singly or in tuples."""

    __match_args__: ClassVar[tuple[str, ...]]
    fields: tuple[Any, ...]
    children: tuple[Node, ...]

    def __post_init__(self) -> None:
        self._derive(tuple([getattr(self, name) for name in self.__match_args__]))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.fields

    def _derive(self, fields: tuple[Any, ...]) -> None:
        """Store `fields` and `children` as plain attributes, since every pass reads them of every node."""
        children = [
            item for part in fields for item in (part if type(part) is tuple else (part,)) if isinstance(item, Node)
        ]
        vars(self).update(fields=fields, children=tuple(children))


_interned: Final[WeakValueDictionary[tuple[Any, ...], Any]] = WeakValueDictionary()
_interning: Final = fork_safe_lock()


class Expr(Node):
    children: tuple[Expr, ...]
    dtype: DType
    lanes: int

    def __new__(cls, *fields: Any) -> Self:  # A metaclass would slow down every `match` and `isinstance`.
        is_float = cls is Const and type(fields[0]) is float
        key = (fields[0].hex(), fields[1]) if is_float else (cls, fields)  # -0.0 == 0.0
        expr: Self | None = _interned.get(key)
        if expr is not None:
            return expr
        expr = object.__new__(cls)
        vars(expr).update(zip(cls.__match_args__, fields, strict=True))
        expr._derive(fields)
        with _interning:  # Two threads must not make twins.
            return cast("Self", _interned.setdefault(key, expr))

    def _derive(self, fields: tuple[Any, ...]) -> None:
        super()._derive(fields)
        dtype = _infer_type(self)
        vars(self).update(dtype=dtype, lanes=dtype.lanes)

    __add__, __radd__ = _operator(Op.ADD), _operator(Op.ADD, True)
    __sub__, __rsub__ = _operator(Op.SUB), _operator(Op.SUB, True)
    __mul__, __rmul__ = _operator(Op.MUL), _operator(Op.MUL, True)
    __truediv__, __rtruediv__ = _operator(Op.DIV), _operator(Op.DIV, True)
    __floordiv__, __rfloordiv__ = _operator(Op.FLOOR_DIV), _operator(Op.FLOOR_DIV, True)
    __mod__, __rmod__ = _operator(Op.MOD), _operator(Op.MOD, True)
    __lt__, __gt__ = _operator(Op.LT), _operator(Op.LT, True)
    __le__, __ge__ = _operator(Op.LE), _operator(Op.LE, True)
    __and__, __or__, __xor__ = _operator(Op.AND), _operator(Op.OR), _operator(Op.XOR)
    __lshift__, __rshift__ = _operator(Op.SHL), _operator(Op.SHR)
    equals, differs = _operator(Op.EQ), _operator(Op.NE)

    def __neg__(self) -> Expr:
        return self * -1

    def __invert__(self) -> Expr:
        assert self.dtype.scalar == boolean, "~ negates a condition"
        return self.equals(0)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's values are unknown while it is built. Branch with `when`, or use `select`.")

    def cast(self, dtype: DType) -> Expr:
        """The same number in each lane, as another scalar type."""
        return self if dtype.scalar == self.dtype.scalar else Cast(self, dtype.scalar)

    def bitcast(self, dtype: DType) -> Expr:
        """The same bits, as however many lanes of another scalar type they fill."""
        return self if dtype.scalar == self.dtype.scalar else Bitcast(self, dtype.scalar)

    def broadcast(self, lanes: int) -> Expr:
        return self if lanes == self.lanes else Broadcast(self, lanes)


@node
class Const(Expr):
    value: int | float
    type: DType


@node
class Var(Expr):
    name: str
    type: DType = i64
    bounds: Interval = Interval()

    def __new__(cls, *fields: Any) -> Self:
        return object.__new__(cls)  # Two variables are distinct, whatever their names.


@node
class Size(Var):
    """A size that is known only when a kernel is called."""

    bounds: Interval = Interval(0)


@node
class Iota(Expr):
    """The vector 0, 1, ..., count - 1."""

    count: int


@node
class Binary(Expr):
    op: Op
    a: Expr
    b: Expr


@node
class Math(Expr):
    op: MathOp
    operands: tuple[Expr, ...]


@node
class Select(Expr):
    """A choice between two values, both of which are evaluated."""

    condition: Expr
    if_true: Expr
    if_false: Expr


@node
class Cast(Expr):
    """A conversion. Floats narrow to nearest, ties to even, by way of f32. Integers wrap. All but zero is true.

    A float becomes an integer by truncation, of 32 bits or more at first. If it does not fit, any integer may result.
    """

    source: Expr
    to: DType


@node
class Bitcast(Expr):
    source: Expr
    to: DType


@node
class Broadcast(Expr):
    source: Expr
    count: int


@node
class Pick(Expr):
    """A shuffle: the lanes at some `positions` of the `sources`, which are vectors of one type, laid end to end."""

    sources: tuple[Expr, ...]
    positions: tuple[int, ...]

    @property
    def only_joins(self) -> bool:
        return self.positions == tuple(range(sum(source.lanes for source in self.sources)))


@node
class Fold(Expr):
    """A horizontal reduction of a power of two of lanes, which joins the upper half to the lower until one is left."""

    op: Op
    source: Expr


@node
class Load(Expr):
    """An access to a buffer. Lanes where the mask is false touch no memory and give zero."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    mask: Expr | None


@node
class Lookup(Expr):
    """An entry of a constant table, whose length is a power of two. The index is a byte for bytes, and else u32."""

    table: bytes
    type: DType
    index: Expr

    @property
    def entries(self) -> Array:
        return np.frombuffer(self.table, self.type.numpy)


@node
class Address(Expr):
    """Where an element lies, for an intrinsic that acts on memory."""

    element: Load


@node
class Call(Expr):
    intrinsic: Intrinsic
    operands: tuple[Expr, ...]


@node
class Reduce(Expr):
    """`body` combined over `axis` in [0, extent). It appears in definitions only; kernels have loops in its place."""

    op: Op
    axis: Var
    extent: Expr
    body: Expr


def _infer_type(expr: Expr) -> DType:
    match expr:
        case Binary(op, a):
            return _widened(boolean if op.compares else a.dtype, expr)
        case Load(buffer):
            return _widened(buffer.dtype, expr)
        case Const(_, dtype) | Var(_, dtype):
            return dtype
        case Iota(count):
            return i64.vector(count)
        case Math(_, operands):
            return _widened(operands[0].dtype, expr)
        case Select(_, if_true):
            return _widened(if_true.dtype, expr)
        case Cast(source, to):
            return to.vector(source.lanes)
        case Bitcast(source, to):
            return to.vector(source.dtype.bits * source.lanes // to.bits)
        case Broadcast(source, count):
            return source.dtype.vector(count)
        case Pick(sources, positions):
            return sources[0].dtype.vector(len(positions))
        case Fold(_, source):
            return source.dtype.scalar
        case Lookup(_, dtype, index):
            return dtype.vector(index.lanes)
        case Address():
            return i64
        case Call(intrinsic):
            return intrinsic.result
        case Reduce(body=body):
            return body.dtype
    raise AssertionError(f"{type(expr).__name__} has no type rule")


def _widened(dtype: DType, expr: Expr) -> DType:
    for operand in expr.children:
        if operand.lanes > dtype.lanes:
            dtype = dtype.vector(operand.lanes)
    return dtype


def lift(value: Value, dtype: DType = i64) -> Expr:
    """A Python number as a constant of `dtype`; an expression as it is."""
    if isinstance(value, Expr):
        return value
    if dtype.is_float:
        return Const(float(value), dtype.scalar)
    return _integer(value, dtype)


@lru_cache(maxsize=1 << 12)
def _integer(value: float, dtype: DType) -> Expr:
    if dtype.scalar == boolean:
        return Const(int(bool(value)), boolean)
    if value % 1:
        raise TypeError(f"{value} is not a value of {dtype.scalar}. Cast the other operand to f32.")
    return Const(dtype.wrapped(int(value)), dtype.scalar)


def lift_alike(*values: Value) -> tuple[Expr, ...]:
    """Lift values to expressions. Numbers take the type of the first expression among them."""
    dtype = next((value.dtype for value in values if isinstance(value, Expr)), i64)
    return tuple(lift(value, dtype) for value in values)


def as_indices(indices: Index | tuple[Index, ...]) -> tuple[Expr, ...]:
    return tuple(map(lift, indices if isinstance(indices, tuple) else (indices,)))


def static(extent: Index) -> int:
    """The value of an extent that must be known when compiling."""
    value = extent.value if isinstance(extent, Const) else extent
    if not isinstance(value, int):
        raise TypeError("this extent must be a constant, not a symbolic size")
    return value


INDEX_ARITHMETIC: dict[Op, Callable[[int, int], int]] = {
    Op.ADD: int.__add__,
    Op.SUB: int.__sub__,
    Op.MUL: int.__mul__,
    Op.FLOOR_DIV: lambda x, y: y and x // y,
    Op.MOD: lambda x, y: y and x % y,
    Op.MIN: min,
    Op.MAX: max,
}


def binary(op: Op, left: Value, right: Value) -> Expr:
    """Build `left op right`, folding what is trivial so that static extents stay constants."""
    a = left if isinstance(left, Expr) else lift(left, right.dtype if isinstance(right, Expr) else i64)
    b = right if isinstance(right, Expr) else lift(right, a.dtype)
    if not (Const in (type(a), type(b)) and a.dtype.is_integer and a.dtype.scalar is b.dtype.scalar):
        return Binary(op, a, b)
    match op, a.value if type(a) is Const else None, b.value if type(b) is Const else None:
        case _, int(x), int(y) if a.dtype == i64 and op in INDEX_ARITHMETIC:
            return lift(INDEX_ARITHMETIC[op](x, y))
        case (Op.ADD | Op.SUB | Op.SHL | Op.SHR, _, 0) | (Op.MUL | Op.FLOOR_DIV, _, 1):
            return a
        case (Op.ADD, 0, _) | (Op.MUL, 1, _):
            return b
    return Binary(op, a, b)


def minimum(a: Value, b: Value) -> Expr:
    return binary(Op.MIN, a, b)


def maximum(a: Value, b: Value) -> Expr:
    return binary(Op.MAX, a, b)


def select(condition: Expr, if_true: Value, if_false: Value) -> Expr:
    return Select(condition, *lift_alike(if_true, if_false))


def fma(a: Value, b: Value, c: Value) -> Expr:
    return Math(MathOp.FMA, lift_alike(a, b, c))


def sqrt(x: Expr) -> Expr:
    return Math(MathOp.SQRT, (x,))


def exp(x: Expr) -> Expr:
    return Math(MathOp.EXP, (x,))


def lookup(entries: Array, index: Expr) -> Expr:
    """The entry at `index` of a constant table of u8, u32, u64 or f32."""
    return Lookup(entries.tobytes(), {dtype.numpy: dtype for dtype in (u8, u32, u64, f32)}[entries.dtype], index)


def pick(sources: Expr | Sequence[Expr], positions: Iterable[int]) -> Expr:
    picked = Pick((sources,) if isinstance(sources, Expr) else tuple(sources), tuple(map(int, positions)))
    if len(picked.sources) == 1 and picked.only_joins:
        return picked.sources[0]
    if picked.sources[0].lanes == 1:  # Only vectors have lanes.
        return pick([source.broadcast(2) for source in picked.sources], (2 * at for at in picked.positions))
    return picked


def join(vectors: Sequence[Expr]) -> Expr:
    return pick(vectors, range(sum(vector.lanes for vector in vectors)))


def iota(lanes: int) -> Expr:
    return Iota(lanes) if lanes > 1 else lift(0)


IndexT = TypeVar("IndexT", int, Expr)


def ceil_div(extent: IndexT, divisor: int) -> IndexT:
    return (extent + (divisor - 1)) // divisor


def round_up(extent: IndexT, multiple: int) -> IndexT:
    return ceil_div(extent, multiple) * multiple


def flatten(indices: tuple[Expr, ...], shape: tuple[Expr, ...]) -> Expr:
    """The row-major position of `indices`."""
    position = lift(0)
    for index, extent in zip(indices, shape, strict=True):
        position = index if position is lift(0) else position * extent + index
    return position


def unflatten(position: Expr, shape: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """The indices at a row-major position."""
    inner = []
    for extent in reversed(shape[1:]):
        inner.append(position % extent)
        position //= extent
    return (position, *reversed(inner)) if shape else ()
