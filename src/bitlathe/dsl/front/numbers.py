"""Arithmetic on operands of mixed types, by NumPy's rules.

There are two exceptions. Floats of 16 bits are only for storage, so arithmetic widens them to f32. And an integer
beside a float takes that float's type, and at least f32.
"""

from collections.abc import Callable
from typing import Any, Final, TypeAlias

import numpy as np

from bitlathe.errors import KernelError
from bitlathe.ir import functions
from bitlathe.ir.expr import Expr, Math, Op, binary, lift
from bitlathe.ir.types import DType, Kind, boolean, f32, f64, i32, i64
from bitlathe.ir.walk import walk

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
    return boolean if isinstance(operand, bool) else i64 if isinstance(operand, int) else f32


def common_type(*operands: Operand) -> DType:
    """One of Python's numbers takes the type of what is beside it, if it is of that kind."""
    strong = [operand.dtype for operand in operands if isinstance(operand, Expr)]
    weak = [type_of(operand) for operand in operands if not isinstance(operand, Expr)]
    if floats := {dtype for dtype in strong if dtype.is_float}:
        widest = floats.pop() if len(floats) == 1 else f64 if f64 in floats else f32
        return widened(widest) if any(dtype.is_integer for dtype in strong) else widest
    if f32 in weak:
        return f32
    integers = [dtype for dtype in strong if dtype != boolean] or [dtype for dtype in weak if dtype != boolean]
    if not integers:
        return boolean
    mixed = np.result_type(*(dtype.numpy for dtype in integers))
    return DType(Kind(mixed.kind), 8 * mixed.itemsize) if mixed.kind in "iu" else i64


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
        dtype = f32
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
    dtype = dtype if dtype.is_float else f32
    own: Any = exponent if isinstance(exponent, int | float) else exponent.cast(dtype)
    return implemented(functions.pow(converted(base, dtype), own))


def as_float(operand: Operand) -> Expr:
    return converted(operand, f64 if type_of(operand) == f64 else f32)


def as_condition(operand: Operand) -> Expr:
    return converted(operand, boolean) if type_of(operand) == boolean else arithmetic(Op.NE, operand, 0)


def as_term(op: Op, operand: Operand) -> tuple[Op, Expr]:
    """Of a reduction. A sum of narrow integers is taken in 32 bits."""
    dtype = widened(type_of(operand))
    term = converted(operand, i32 if op is Op.ADD and dtype.bits < 32 else dtype)
    return op if dtype.is_float else _OF_INTEGERS.get(op, op), term


def implemented(result: Expr) -> Expr:
    """It, unless it takes a function in f64 that exists only for f32."""
    for node in walk(result) if result.dtype == f64 else ():
        if isinstance(node, Math) and node.dtype == f64 and not node.op.is_basic:
            raise KernelError(f"{node.op.value} is not implemented for f64. Convert with lang.f32, or pass float32.")
    return result
