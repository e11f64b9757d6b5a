"""Arithmetic on operands of mixed types, by NumPy's rules, for tiles and traced arrays alike.

Floats of 16 bits are only for storage, so arithmetic widens them to f32. An index is as weak as one of Python's
integers: beside a float it takes that float's type, and at least f32. The writer's `Promotion` says what else is weak.
"""

from collections.abc import Callable
from typing import Final, TypeAlias

from bitlathe.errors import KernelError
from bitlathe.frontends.kernels.writer import promotion
from bitlathe.ir import functions
from bitlathe.ir.expr import Expr, Math, Op, binary, lift, select
from bitlathe.ir.types import DType, Kind, boolean, f32, f64, i32, i64, promoted, u64
from bitlathe.ir.walk import loads, walk

Number: TypeAlias = bool | int | float
Operand: TypeAlias = Expr | Number

_MOST_FACTORS: Final = 8  # Of a power that is multiplied out.
_BITWISE: Final = (Op.AND, Op.OR, Op.XOR)
_HOLD_IF_LESS: Final = (Op.LT, Op.LE, Op.NE)
_SHIFTS: Final = (Op.SHL, Op.SHR)
_OF_INTEGERS: Final = {Op.NAN_MAX: Op.MAX, Op.NAN_MIN: Op.MIN}
_OF_FLOATS: Final[dict[Op, Callable[[Expr, Expr], Expr]]] = {
    Op.FLOOR_DIV: functions.floor_divide,
    Op.MOD: functions.remainder,
}


def type_of(operand: Operand) -> DType:
    if isinstance(operand, Expr):
        return operand.dtype
    return boolean if isinstance(operand, bool) else i64 if isinstance(operand, int) else promotion().float_type


def is_weak(x: Expr) -> bool:
    """Whether it is an integer that takes the type of a float beside it. One from an array of integers does not."""
    rules = promotion()
    arrays = (load.buffer for load in loads(x) if load.dtype.is_integer)
    return x.dtype.is_integer and (rules.weak is None or rules.weak.issuperset(arrays))


def is_typed_integer(x: Operand) -> bool:
    return isinstance(x, Expr) and x.dtype.is_integer and not is_weak(x)


def common_type(*operands: Operand) -> DType:
    """The type that operands are promoted to. A Python number takes the type of an operand of its own kind."""
    typed = [x for x in operands if isinstance(x, Expr) and x.dtype != boolean]
    if any(x.dtype.is_float for x in typed):
        return promoted(*(f32 if is_weak(x) else x.dtype for x in typed))
    if any(isinstance(x, float) for x in operands):
        return f64 if any(map(is_typed_integer, typed)) else promotion().float_type
    dtype = promoted(*map(type_of, typed or operands))
    return i64 if dtype.is_float and all(map(is_weak, typed)) else dtype  # NumPy takes u64 with a signed type to f64.


def float_type(*operands: Operand) -> DType:
    """The type in which operands are divided."""
    return widened(common_type(*operands, 1.0))


def widened(dtype: DType) -> DType:
    return f32 if dtype.is_float and dtype.bits < 32 else dtype


def converted(operand: Operand, dtype: DType) -> Expr:
    if isinstance(operand, Expr):
        return operand.cast(dtype)
    if dtype.is_integer and not (abs(operand) < 2**64 and dtype.holds(int(operand), int(operand))):
        raise KernelError(f"{operand} is not a value of {dtype}. Convert the other operand to a wider type.")
    return lift(int(operand) if dtype.is_integer else operand, widened(dtype)).cast(dtype)


def arithmetic(op: Op, a: Operand, b: Operand) -> Expr:
    if op.compares and type_of(a).is_integer and type_of(b).is_integer:
        return _compared(op, a, b)
    dtype = widened(common_type(a, b))
    if dtype.is_float and op in _BITWISE + _SHIFTS:
        raise KernelError(f"{op.value} takes integers, not {dtype}. Put comparisons in parentheses, or convert.")
    if op is Op.DIV:
        dtype = float_type(a, b)
    elif dtype == boolean and op not in (*_BITWISE, Op.EQ, Op.NE, Op.NAN_MAX, Op.NAN_MIN):
        dtype = i32
    x, y = converted(a, dtype), converted(b, dtype)
    if not dtype.is_float:
        return binary(_OF_INTEGERS.get(op, op), x, y)
    return implemented(_OF_FLOATS[op](x, y)) if op in _OF_FLOATS else binary(op, x, y)


def _compared(op: Op, a: Operand, b: Operand) -> Expr:
    """A comparison of integers, which is exact even where no type holds them both."""
    is_mixed = isinstance(a, Expr) and isinstance(b, Expr) and promoted(a.dtype, b.dtype).is_float
    dtype = u64 if is_mixed else common_type(a, b)
    for x, is_first in ((a, True), (b, False)):
        if_below, if_above = (
            lift(op in _HOLD_IF_LESS if less else op is Op.NE, boolean) for less in (is_first, not is_first)
        )
        if not isinstance(x, Expr) and not dtype.holds(int(x), int(x)):
            return if_below if x < 0 else if_above
        if is_mixed and isinstance(x, Expr) and x.dtype.kind is Kind.INT:
            return select(x < 0, if_below, binary(op, converted(a, dtype), converted(b, dtype)))
    return binary(op, converted(a, dtype), converted(b, dtype))


def negated(operand: Expr) -> Expr:
    return -operand.cast(i32 if operand.dtype == boolean else widened(operand.dtype))


def inverted(operand: Expr) -> Expr:
    return ~operand if operand.dtype == boolean else arithmetic(Op.XOR, operand, lift(-1, operand.dtype))


def reciprocal(operand: Expr) -> Expr:
    if not operand.dtype.is_float:
        raise KernelError(f"np.reciprocal takes floats, not {operand.dtype}. Write 1 / x.")
    return arithmetic(Op.DIV, 1, operand)


def power(base: Operand, exponent: Operand) -> Expr:
    """A small whole exponent is multiplied out, and one of a half is a square root. So those take f64 too."""
    dtype = common_type(base, exponent)
    if not dtype.is_float and isinstance(exponent, int) and exponent >= 0:
        return functions.pow(converted(base, i32 if dtype == boolean else dtype), exponent)
    x = converted(base, float_type(base, exponent))
    if isinstance(exponent, Expr) or abs(exponent) not in (0.5, *range(_MOST_FACTORS + 1)):
        return implemented(functions.pow(x, converted(exponent, x.dtype)))
    raised = functions.sqrt(x) if abs(exponent) == 0.5 else functions.multiplied(x, int(abs(exponent)))
    return 1 / raised if exponent < 0 else raised


def of_floats(function: Callable[[Expr], Expr]) -> Callable[[Operand], Expr]:
    """A function such as `sqrt`, for any operand. An integer becomes the least float that holds it, or f32."""

    def applied(x: Operand) -> Expr:
        dtype = promoted(type_of(x), f32) if is_typed_integer(x) else float_type(x)
        return implemented(function(converted(x, dtype)))

    return applied


def rounding(function: Callable[[Expr], Expr]) -> Callable[[Operand], Expr]:
    """A function such as `floor`, for any operand. It leaves an integer as it is, since an f32 may not hold it."""
    return lambda x: of_floats(function)(x) if type_of(x).is_float else converted(x, type_of(x))


def as_condition(operand: Operand) -> Expr:
    return converted(operand, boolean) if type_of(operand) == boolean else arithmetic(Op.NE, operand, 0)


def as_term(op: Op, operand: Operand) -> tuple[Op, Expr]:
    """A reduction's operator, and its term in the type that it is accumulated in."""
    dtype, bits = widened(type_of(operand)), promotion().sum_bits
    if op is Op.ADD and not dtype.is_float and dtype.bits < bits:
        dtype = DType(Kind.UINT if dtype.kind is Kind.UINT and bits == 64 else Kind.INT, bits)
    return op if dtype.is_float else _OF_INTEGERS.get(op, op), converted(operand, dtype)


def implemented(result: Expr) -> Expr:
    """Return an expression, or refuse it if it takes in f64 a function that exists only for f32."""
    for node in walk(result) if result.dtype == f64 else ():
        if isinstance(node, Math) and node.dtype == f64 and not node.op.is_basic:
            raise KernelError(f"{node.op.value} is not implemented for f64. Convert with lang.f32, or pass float32.")
    return result
