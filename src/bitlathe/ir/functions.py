"""Mathematical functions of expressions, with C's results at zeros, infinities and NaN.

Each works lane by lane on every target. The transcendental ones take f32 alone, as does `fmod` of floats.
"""

import math
from collections.abc import Callable
from typing import Final

from bitlathe.ir.affine import bounds
from bitlathe.ir.expr import Expr, Load, Math, MathOp, Op, Value, binary, lift, lift_alike, maximum, select
from bitlathe.ir.expr import exp as exp
from bitlathe.ir.expr import sqrt as sqrt
from bitlathe.ir.types import DType, Kind, f32, i32
from bitlathe.ir.walk import rewrite


def _math(op: MathOp, *operands: Value) -> Expr:
    return Math(op, lift_alike(*operands))


def _unary(op: MathOp) -> Callable[[Expr], Expr]:
    return lambda x: _math(op, x)


def _rounding(op: MathOp) -> Callable[[Expr], Expr]:
    return lambda x: _math(op, x) if x.dtype.is_float else x


floor: Final = _rounding(MathOp.FLOOR)
ceil: Final = _rounding(MathOp.CEIL)
trunc: Final = _rounding(MathOp.TRUNC)
round_even: Final = _rounding(MathOp.ROUND)
exp2: Final = _unary(MathOp.EXP2)
expm1: Final = _unary(MathOp.EXPM1)
log: Final = _unary(MathOp.LOG)
log2: Final = _unary(MathOp.LOG2)
log10: Final = _unary(MathOp.LOG10)
log1p: Final = _unary(MathOp.LOG1P)
sin: Final = _unary(MathOp.SIN)
cos: Final = _unary(MathOp.COS)
tan: Final = _unary(MathOp.TAN)
tanh: Final = _unary(MathOp.TANH)
erf: Final = _unary(MathOp.ERF)
# A little faster than `exp`, and zero where that is subnormal: some cores are slow to multiply by those.
flushed_exp: Final = _unary(MathOp.FLUSHED_EXP)


def _bits(x: Expr) -> Expr:
    return x.bitcast(DType(Kind.INT, x.dtype.bits))


def is_nan(x: Expr) -> Expr:
    return x.differs(x)


def is_infinite(x: Expr) -> Expr:
    return fabs(x).equals(math.inf) if x.dtype.is_float else x.differs(x)


def sign_bit(x: Expr) -> Expr:
    """Whether a value is negative, or is -0.0."""
    return (_bits(x) if x.dtype.is_float else x) < 0


def fabs(x: Expr) -> Expr:
    """The absolute value of a float or an integer. The least integer is its own."""
    if x.dtype.is_float:
        return (_bits(x) & (1 << x.dtype.bits - 1) - 1).bitcast(x.dtype)
    return maximum(x, -x) if x.dtype.kind is Kind.INT else x


def copy_sign(magnitude: Value, sign: Expr) -> Expr:
    return (_bits(fabs(lift(magnitude, sign.dtype))) | _bits(sign) & 1 << sign.dtype.bits - 1).bitcast(sign.dtype)


def nan_maximum(a: Value, b: Value) -> Expr:
    """The maximum, or NaN if either operand is."""
    return binary(Op.NAN_MAX, a, b)


def nan_minimum(a: Value, b: Value) -> Expr:
    """The minimum, or NaN if either operand is."""
    return binary(Op.NAN_MIN, a, b)


def fmod(a: Value, b: Value) -> Expr:
    """The exact remainder with the sign of `a`."""
    a, b = lift_alike(a, b)
    if a.dtype.is_float:
        return _math(MathOp.FMOD, a, b)
    return a % b - select(_rounds_away(a, b), b, 0)


def remainder(a: Value, b: Value) -> Expr:
    """The remainder with the sign of `b`, as in Python."""
    a, b = lift_alike(a, b)
    if not a.dtype.is_float:
        return a % b
    rest = fmod(a, b)
    return select(rest.differs(0) & (rest < 0).differs(b < 0), rest + b, rest)


def trunc_divide(a: Value, b: Value) -> Expr:
    """The quotient, rounded towards zero."""
    a, b = lift_alike(a, b)
    return trunc(a / b) if a.dtype.is_float else a // b + _rounds_away(a, b).cast(a.dtype)


def floor_divide(a: Value, b: Value) -> Expr:
    """The floored quotient, as in Python, where 1 // 0.1 is 9 although 1 / 0.1 rounds to 10."""
    a, b = lift_alike(a, b)
    if not a.dtype.is_float:
        return a // b
    rest = fmod(a, b)
    nearly = (a - rest) / b - (rest.differs(0) & (rest < 0).differs(b < 0)).cast(a.dtype)
    whole = floor(nearly) + (nearly - floor(nearly) > 0.5).cast(a.dtype)
    return select(b.equals(0), a / b, select(nearly.equals(0), copy_sign(0, a / b), whole))


def _rounds_away(a: Expr, b: Expr) -> Expr:
    """Whether `a // b` is further from zero than the exact quotient."""
    return (a % b).differs(0) & ((a ^ b) < 0)


def popcount(x: Expr) -> Expr:
    """The number of an integer's bits that are set, as an i32."""
    bits = x.bitcast(DType(Kind.UINT, x.dtype.bits))
    ones = ((1 << x.dtype.bits) - 1) // 0xFF  # The lowest bit of each byte.
    pairs = bits - (bits >> 1 & 0x55 * ones)
    nibbles = (pairs & 0x33 * ones) + (pairs >> 2 & 0x33 * ones)
    return ((nibbles + (nibbles >> 4) & 0x0F * ones) * ones >> x.dtype.bits - 8).cast(i32)


def rsqrt(x: Expr) -> Expr:
    return 1 / sqrt(x)


def pow(base: Value, exponent: Value) -> Expr:
    """`base ** exponent`. An integer's exponent must be a Python int, and not negative."""
    if isinstance(base, Expr) and isinstance(exponent, int | float):
        if exponent in (0, 1, 2, 3) or (not base.dtype.is_float and exponent > 0):
            return multiplied(base, int(exponent))
        if base.dtype.is_float and exponent in (-1, -2):
            return 1 / multiplied(base, -int(exponent))
    return _math(MathOp.POW, base, exponent)


def multiplied(x: Expr, times: int) -> Expr:
    """`x ** times`, by repeated squaring."""
    if times < 2:
        return x if times else lift(1, x.dtype).broadcast(x.lanes)
    half = multiplied(x, times // 2)
    return half * half * x if times % 2 else half * half


def atan2(y: Value, x: Value) -> Expr:
    return _math(MathOp.ATAN2, y, x)


def atan(x: Expr) -> Expr:
    return atan2(x, 1)


def asin(x: Expr) -> Expr:
    return atan2(x, sqrt((1 - x) * (1 + x)))


def acos(x: Expr) -> Expr:
    return atan2(sqrt((1 - x) * (1 + x)), x)


def sinh(x: Expr) -> Expr:
    grown = expm1(fabs(x))
    return copy_sign(select(fabs(x) < 88, (grown + grown / (grown + 1)) * 0.5, _half_exp(fabs(x))), x)


def cosh(x: Expr) -> Expr:
    grown = exp(fabs(x))
    return select(fabs(x) < 88, grown * 0.5 + 0.5 / grown, _half_exp(fabs(x)))


def _half_exp(x: Expr) -> Expr:
    """`exp(x) / 2`, which is finite a little further than `exp` is."""
    return exp(x - 1) * (math.e / 2)


def asinh(x: Expr) -> Expr:
    return copy_sign(_log1p_or_doubled(fabs(x), fabs(x) + x * x / (1 + sqrt(1 + x * x))), x)


def acosh(x: Expr) -> Expr:
    return select(x < 1, lift(math.nan, f32), _log1p_or_doubled(x, x - 1 + sqrt((x - 1) * (x + 1))))


def _log1p_or_doubled(x: Expr, excess: Expr) -> Expr:
    """`log1p(excess)`, or `log(2 * x)` where that is the same and the squares in `excess` could overflow."""
    is_large = x > 1e9
    return log1p(select(is_large, x, excess)) + select(is_large, lift(math.log(2), f32), 0)


def atanh(x: Expr) -> Expr:
    return copy_sign(0.5 * log1p(2 * fabs(x) / (1 - fabs(x))), x)


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + flushed_exp(-x))


def silu(x: Expr) -> Expr:
    return x / (1 + flushed_exp(-x))


def softplus(x: Expr) -> Expr:
    return nan_maximum(x, 0) + log1p(exp(-fabs(x)))


def gelu(x: Expr) -> Expr:
    return x * 0.5 * (1 + erf(x * math.sqrt(0.5)))


def gelu_tanh(x: Expr) -> Expr:
    """GELU's approximation by tanh. Written with `exp`, it does not cancel for negative x."""
    scale = -2 * math.sqrt(2 / math.pi)
    return x / (1 + flushed_exp(x * (x * x * (scale * 0.044715) + scale)))


def where(condition: Expr, value: Expr, fill: Value = 0) -> Expr:
    """Like `select`, but `value` may index out of bounds where the condition is false, as padding does."""

    def masked(expr: Expr) -> Expr:
        if isinstance(expr, Load) and not _is_in_bounds(expr):
            return Load(expr.buffer, expr.indices, condition if expr.mask is None else condition & expr.mask)
        return expr

    safe, fill = rewrite(value, masked), lift(fill, value.dtype)
    is_filled = isinstance(value, Load) and not _is_in_bounds(value) and fill is lift(0, value.dtype)
    return safe if is_filled else select(condition, safe, fill)


def _is_in_bounds(access: Load) -> bool:
    limits = zip(map(bounds, access.indices), map(bounds, access.buffer.shape), strict=True)
    return all(index.low >= 0 and index.high < extent.low for index, extent in limits)
