"""Arithmetic on operands of mixed types, by NumPy's rules.

Floats of 16 bits are only for storage, so arithmetic widens them to f32. An index is as weak as one of Python's
integers: beside a float it takes that float's type, and at least f32. In a kernel, so is every integer.
"""

from collections.abc import Callable, Iterable
from typing import Any, Final, TypeAlias

import numpy as np

from bitlathe.errors import KernelError
from bitlathe.frontends.kernels.writer import is_writing, writer
from bitlathe.ir import functions
from bitlathe.ir.expr import Expr, Math, Op, binary, lift
from bitlathe.ir.types import DType, Kind, boolean, f32, f64, i32, i64, u64
from bitlathe.ir.walk import loads, walk

Number: TypeAlias = bool | int | float
Operand: TypeAlias = Expr | Number

_BITWISE: Final = (Op.AND, Op.OR, Op.XOR)
_SHIFTS: Final = (Op.SHL, Op.SHR)
_OF_INTEGERS: Final = {Op.NAN_MAX: Op.MAX, Op.NAN_MIN: Op.MIN}
_OF_FLOATS: Final[dict[Op, Callable[[Expr, Expr], Expr]]] = {
    Op.FLOOR_DIV: functions.floor_divide,
    Op.MOD: functions.remainder,
}


def type_of(operand: Operand) -> DType:
    if isinstance(operand, Expr):
        return operand.dtype
    return boolean if isinstance(operand, bool) else i64 if isinstance(operand, int) else _default_float()


def common_type(*operands: Operand) -> DType:
    """The type that operands are promoted to. A Python number takes the type of an operand of its own kind."""
    strong = [operand.dtype for operand in operands if isinstance(operand, Expr)]
    weak = [type_of(operand) for operand in operands if not isinstance(operand, Expr)]
    if floats := {dtype for dtype in strong if dtype.is_float}:
        floats |= {f64 if x.dtype.bits > 16 else f32 for x in _integer_data(operands)}
        widest = floats.pop() if len(floats) == 1 else f64 if f64 in floats else f32
        return widened(widest) if any(dtype.is_integer for dtype in strong) else widest
    if any(dtype.is_float for dtype in weak):
        return _quotient_type(*operands)
    integers = [dtype for dtype in strong if dtype != boolean] or [dtype for dtype in weak if dtype != boolean]
    if not integers:
        return boolean
    mixed = np.result_type(*(dtype.numpy for dtype in integers))
    return DType(Kind(mixed.kind), 8 * mixed.itemsize) if mixed.kind in "iu" else f64 if _in_compute() else i64


def _in_compute() -> bool:
    return is_writing() and writer().is_pure


def _default_float() -> DType:
    return writer().float_type if is_writing() else f32


def _integer_data(operands: Iterable[Operand]) -> list[Expr]:
    """The integers among a compute's operands that come from arrays of integers, and are not just indices."""
    integers = (x for x in operands if _in_compute() and isinstance(x, Expr) and x.dtype.is_integer)
    return [x for x in integers if any(load.dtype.is_integer for load in loads(x))]


def _quotient_type(*operands: Operand) -> DType:
    """The float that integers give when they are divided, or meet one of Python's floats."""
    return f64 if _integer_data(operands) else _default_float()


def widened(dtype: DType) -> DType:
    return f32 if dtype.is_float and dtype.bits < 32 else dtype


def converted(operand: Operand, dtype: DType) -> Expr:
    if isinstance(operand, Expr):
        return operand.cast(dtype)
    if dtype.is_integer and not (abs(operand) < 2**64 and dtype.holds(int(operand), int(operand))):
        raise KernelError(f"{operand} is not a value of {dtype}. Convert the other operand to a wider type.")
    return lift(int(operand) if dtype.is_integer else operand, widened(dtype)).cast(dtype)


def arithmetic(op: Op, a: Operand, b: Operand) -> Expr:
    dtype = widened(common_type(a, b))
    if dtype.is_float and op in _BITWISE + _SHIFTS:
        raise KernelError(f"{op.value} takes integers, not {dtype}. Put comparisons in parentheses, or convert.")
    if op is Op.DIV and not dtype.is_float:
        dtype = _quotient_type(a, b)
    elif dtype == boolean and op not in (*_BITWISE, Op.EQ, Op.NE, Op.NAN_MAX, Op.NAN_MIN):
        dtype = i32
    elif (
        op.compares and dtype.is_integer and not all(isinstance(x, Expr) or dtype.holds(int(x), int(x)) for x in (a, b))
    ):
        dtype = i64
    x, y = converted(a, dtype), converted(b, dtype)
    if not dtype.is_float:
        return binary(_OF_INTEGERS.get(op, op), x, y)
    return implemented(_OF_FLOATS[op](x, y)) if op in _OF_FLOATS else binary(op, x, y)


def negated(operand: Expr) -> Expr:
    return -operand.cast(i32 if operand.dtype == boolean else widened(operand.dtype))


def power(base: Operand, exponent: Operand) -> Expr:
    dtype = widened(common_type(base, exponent))
    if not dtype.is_float and isinstance(exponent, int) and exponent >= 0:
        return functions.pow(converted(base, i32 if dtype == boolean else dtype), exponent)
    dtype = dtype if dtype.is_float else _quotient_type(base, exponent)
    own: Any = exponent if isinstance(exponent, int | float) else exponent.cast(dtype)
    return implemented(functions.pow(converted(base, dtype), own))


def as_float(operand: Operand) -> Expr:
    """An operand converted to the float type in which a function such as `sqrt` takes it."""
    return converted(operand, common_type(operand, lift(0, f32 if _is_typed(operand) else _default_float())))


def _is_typed(operand: Operand) -> bool:
    return isinstance(operand, Expr) and (operand.dtype.is_float or bool(_integer_data([operand])))


def as_condition(operand: Operand) -> Expr:
    return converted(operand, boolean) if type_of(operand) == boolean else arithmetic(Op.NE, operand, 0)


def as_term(op: Op, operand: Operand) -> tuple[Op, Expr]:
    """A reduction's operator and term. A compute sums integers in 64 bits, and a kernel in at least 32."""
    dtype = widened(type_of(operand))
    if op is Op.ADD and not dtype.is_float and _in_compute():
        dtype = u64 if dtype.kind is Kind.UINT else i64
    term = converted(operand, i32 if op is Op.ADD and dtype.bits < 32 else dtype)
    return op if dtype.is_float else _OF_INTEGERS.get(op, op), term


def implemented(result: Expr) -> Expr:
    """Return an expression, or refuse it if it takes in f64 a function that exists only for f32."""
    for node in walk(result) if result.dtype == f64 else ():
        if isinstance(node, Math) and node.dtype == f64 and not node.op.is_basic:
            raise KernelError(f"{node.op.value} is not implemented for f64. Convert with lang.f32, or pass float32.")
    return result
