"""The derivative of an expression by one of its parts."""

import math
from collections.abc import Callable
from functools import cache
from typing import Final

from bitlathe.errors import BitlatheError
from bitlathe.ir import functions as f
from bitlathe.ir.expr import Binary, Bitcast, Cast, Expr, Load, Math, MathOp, Op, Select, lift, select
from bitlathe.ir.printer import show
from bitlathe.ir.types import DType, f32, f64
from bitlathe.ir.walk import walk


class NoGradient(BitlatheError):
    """Why something cannot be differentiated."""


# For each operand, the derivative by it, from the function's result and all its operands.
_SLOPES: Final[dict[MathOp, tuple[Callable[..., Expr], ...]]] = {
    MathOp.SQRT: (lambda y, x: 0.5 / y,),
    MathOp.FMA: (lambda y, a, b, c: b, lambda y, a, b, c: a, lambda y, a, b, c: lift(1, y.dtype)),
    MathOp.EXP: (lambda y, x: y,),
    MathOp.EXP2: (lambda y, x: y * math.log(2),),
    MathOp.LOG: (lambda y, x: 1 / x,),
    MathOp.LOG2: (lambda y, x: 1 / (x * math.log(2)),),
    MathOp.POW: (
        lambda y, a, b: select(b.equals(0), 0, b * f.pow(a, b - 1)),
        lambda y, a, b: select(a.equals(0) & (b >= 0), 0, y * f.log(a)),
    ),
    MathOp.SIN: (lambda y, x: f.cos(x),),
    MathOp.COS: (lambda y, x: -f.sin(x),),
    MathOp.TANH: (lambda y, x: 1 - y * y,),
    MathOp.ERF: (lambda y, x: f.exp(-x * x) * (2 / math.sqrt(math.pi)),),
    MathOp.FMOD: (lambda y, a, b: lift(1, y.dtype), lambda y, a, b: -f.trunc(a / b)),
}
_STEPPED: Final = MathOp.ROUND, MathOp.FLOOR, MathOp.CEIL, MathOp.TRUNC


def slope_type(dtype: DType) -> DType:
    return f64 if dtype == f64 else f32


def derivative(expr: Expr, by: Load) -> Expr | None:
    """The derivative in f32 or f64, or None where it is zero throughout. `expr` must have no reductions.

    A choice takes the derivative of its chosen side alone, so a NaN in the other is harmless. As in PyTorch, equal
    operands of a maximum share its derivative.
    """

    @cache
    def of(part: Expr) -> Expr | None:
        one = lift(1, slope_type(part.dtype))
        if part is by:
            return one
        if not part.dtype.is_float or isinstance(part, Load) or by not in walk(part):
            return None
        match part:
            case Cast(source):
                return None if (inner := of(source)) is None else inner.cast(one.dtype)
            case Select(condition, a, b):
                sides = of(a), of(b)
                chosen = (lift(0, one.dtype) if side is None else side for side in sides)
                return None if sides == (None, None) else select(condition, *chosen)
            case Bitcast(Binary(Op.AND, Bitcast(x))) if part is f.fabs(x):
                return chained((x, (x > 0).cast(one.dtype) - (x < 0).cast(one.dtype)))
            case Binary(Op.ADD | Op.SUB as op, a, b):
                return chained((a, one), (b, one if op is Op.ADD else -one))
            case Binary(Op.MUL, a, b):
                return chained((a, b), (b, a))
            case Binary(Op.DIV, a, b):
                return chained((a, 1 / b), (b, -part / b))
            case Binary(Op.MAX | Op.NAN_MAX | Op.MIN | Op.NAN_MIN, a, b):
                share = select(a.equals(b), 0.5, part.equals(a).cast(one.dtype))
                return chained((a, share), (b, 1 - share))
            case Math(op) if op in _STEPPED:
                return None
            case Math(op, operands) if op in _SLOPES:
                return chained(*((x, slope(part, *operands)) for x, slope in zip(operands, _SLOPES[op], strict=True)))
        raise NoGradient(f"{show(part):.60} has no derivative")

    def chained(*pairs: tuple[Expr, Expr]) -> Expr | None:
        terms = [times(slope, inner) for operand, slope in pairs if (inner := of(operand)) is not None]
        return sum(terms[1:], start=terms[0]) if terms else None

    return of(expr)


def times(a: Expr, b: Expr) -> Expr:
    """`a * b` with no factor of one, so that the gradient of a product is itself a plain product."""
    one = lift(1, a.dtype)
    return a if b is one else b if a is one else a * b
