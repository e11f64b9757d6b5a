"""Transcendental functions of f32 as arithmetic with no branches. Each is named as its `MathOp` is.

Coefficients start at the lowest power. Each polynomial has the least largest relative error of its function's result
over the stated range, by Lawson's iteration.
"""

import math
from collections.abc import Sequence
from typing import Final

from bitlathe.ir.expr import Expr, fma, lift, maximum, minimum, select
from bitlathe.ir.functions import copy_sign, fabs, is_infinite, is_nan, round_even, sign_bit
from bitlathe.ir.types import SHIFTER, f32, f64, i32, u32

# (exp(r) - 1 - r) / r**2, for |r| <= log(2) / 2
_EXP: Final = (0.49999997, 0.16666546, 0.041667435, 0.008366272, 0.0013870696)
# (log(1 + f) - f) / f**2, for 1 + f within a factor of sqrt(2) of 1
_LOG: Final = (
    -0.49999988,
    0.33333325,
    -0.2500161,
    0.20002013,
    -0.1660843,
    0.14180596,
    -0.132475,
    0.12914729,
    -0.0762317,
)
# log2(m) / s in powers of s**2, where s = (m - 1) / (m + 1), for m within a factor of sqrt(2) of 1
_LOG2: Final = (2.88539008179, 0.9617966732855, 0.5770835943077, 0.4116722254521, 0.3407382377769)
# erf(x) / x as a quotient, in powers of x**2, for |x| <= 3.95
_ERF_ABOVE: Final = (1.1283791, 0.19155021, 0.052875437, 0.0038081584, 0.00028468788, 2.025912e-06)
_ERF_BELOW: Final = (1, 0.5030896, 0.11455958, 0.015055084, 0.0011707254, 3.7831847e-05)
# sin(2 * pi * t) / t in powers of t**2, for |t| <= 1 / 4
_SIN: Final = (6.283185273791, -41.34167747839, 81.60223124237, -76.57499217307, 39.71091807331)
# (atan(x) - x) / x**3 in powers of x**2, for |x| <= 1
_ATAN: Final = (-0.33333153, 0.19993769, -0.14211024, 0.10665893, -0.075519934, 0.043209426, -0.01636652, 0.0029203598)

_LN2_HEAD: Final = 355 / 512  # Short enough that its product with any exponent is exact.
_ROOT_HALF: Final = 0x3F3504F3  # The bits of sqrt(1 / 2).
_TURNS_PER_RADIAN: Final = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107F  # 2**200 / (2 * pi)
_DIGIT_BITS: Final = 28  # The product of an f32 and a number of so many bits is exact in f64, with one to spare.


def exp(x: Expr) -> Expr:
    n, r = _exponent_and_rest(_clamped(x, -176, 89))
    return _scaled(_exp_near_zero(r), n)


def exp2(x: Expr) -> Expr:
    """`2**x` in f32, of an f32 or an f64."""
    x = _clamped(x, -254, 129)
    n = round_even(x)
    return _scaled(_exp_near_zero(((x - n) * math.log(2)).cast(f32)), n.cast(f32) + SHIFTER)


def flushed_exp(x: Expr) -> Expr:
    """`exp` as 2**(n - 1) * 2 * exp(r). The first factor is zero at the lower clamp, and finite at the upper one."""
    n, r = _exponent_and_rest(_clamped(x, -87.3, 89))
    return _polynomial(r, [2 * coefficient for coefficient in (1, 1, *_EXP)]) * _power_of_two(n, -1)


def expm1(x: Expr) -> Expr:
    n, r = _exponent_and_rest(_clamped(x, -18, 89))
    half = _power_of_two(n, -1)  # 2**n itself may overflow where the result does not.
    return select(fabs(x) < 2**-25, x, fma(half, _expm1_near_zero(r), half - 0.5) * 2)


def tanh(x: Expr) -> Expr:
    n, r = _exponent_and_rest(2 * minimum(10, fabs(x)))
    grown = fma(_power_of_two(n), _expm1_near_zero(r), _power_of_two(n) - 1)
    return copy_sign(grown / (grown + 2), x)


def erf(x: Expr) -> Expr:
    x = _clamped(x, -4, 4)
    return _clamped(x * _polynomial(x * x, _ERF_ABOVE) / _polynomial(x * x, _ERF_BELOW), -1, 1)


def _clamped(x: Expr, low: float, high: float) -> Expr:
    return minimum(high, maximum(low, x))  # In this order, a NaN passes through.


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = lift(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _exponent_and_rest(x: Expr) -> tuple[Expr, Expr]:
    """`SHIFTER + n` and r, such that x is n * log(2) + r."""
    shifted = fma(x, math.log2(math.e), SHIFTER)
    n = shifted - SHIFTER
    return shifted, fma(n, _LN2_HEAD - math.log(2), fma(n, -_LN2_HEAD, x))


def _exp_near_zero(r: Expr) -> Expr:
    return _polynomial(r, (1, 1, *_EXP))


def _expm1_near_zero(r: Expr) -> Expr:
    return fma(r * r, _polynomial(r, _EXP), r)


def _power_of_two(shifted: Expr, more: int = 0) -> Expr:
    return (shifted.bitcast(u32) + (127 + more) << 23).bitcast(f32)


def _scaled(x: Expr, shifted: Expr) -> Expr:
    """x * 2**n, by two factors so that the result may be subnormal. At n = -254 both are zero, which is never slow."""
    exponents = shifted.bitcast(u32) + 254
    half = exponents >> 1
    return x * (half << 23).bitcast(f32) * (exponents - half << 23).bitcast(f32)


def log(x: Expr) -> Expr:
    return _at_ends_of_log(x, _log(*_exponent_and_significand(x)))


def log1p(x: Expr) -> Expr:
    rounded = 1 + x
    exponent, significand = _exponent_and_significand(rounded)
    lost = (x - (rounded - 1)) / rounded
    return select(rounded.equals(1), x, _at_ends_of_log(rounded, _log(exponent, significand) + lost))


def log2(x: Expr) -> Expr:
    return _wide_log2(x).cast(f32)


def log10(x: Expr) -> Expr:
    return (_wide_log2(x) * math.log10(2)).cast(f32)


def pow(x: Expr, y: Expr) -> Expr:
    magnitude = select(fabs(x).equals(1) | y.equals(0), 1, exp2(_wide_log2(fabs(x)) * y.cast(f64)))
    is_whole = round_even(y).equals(y)
    is_odd = is_whole & round_even(y * 0.5).differs(y * 0.5)
    is_undefined = ((x < 0) & ~is_infinite(x) & ~is_whole) | (is_nan(y) & x.differs(1))
    return select(is_undefined, math.nan, select(is_odd, copy_sign(magnitude, x), magnitude))


def _exponent_and_significand(x: Expr) -> tuple[Expr, Expr]:
    """Split a positive number into an exponent, and a significand within a factor of sqrt(2) of 1."""
    is_subnormal = x < 2**-126
    bits = select(is_subnormal, x * 2**23, x).bitcast(i32) - _ROOT_HALF
    exponent = (bits >> 23).cast(f32) - select(is_subnormal, lift(23, f32), 0)
    return exponent, ((bits & 0x7FFFFF) + _ROOT_HALF).bitcast(f32)


def _log(exponent: Expr, significand: Expr) -> Expr:
    f = significand - 1
    small = fma(f * f, _polynomial(f, _LOG), exponent * (math.log(2) - _LN2_HEAD))
    return fma(exponent, _LN2_HEAD, f + small)


def _wide_log2(x: Expr) -> Expr:
    """`log2` in f64, good to 35 bits."""
    exponent, significand = _exponent_and_significand(x)
    s = (significand.cast(f64) - 1) / (significand.cast(f64) + 1)
    return fma(s, _polynomial(s * s, _LOG2), _at_ends_of_log(x, exponent).cast(f64))


def _at_ends_of_log(x: Expr, elsewhere: Expr) -> Expr:
    return select(x > 0, select(x < math.inf, elsewhere, x), select(x.equals(0), lift(-math.inf, f32), math.nan))


def sin(x: Expr) -> Expr:
    return _odd(_sine(_turns(x)), x)


def cos(x: Expr) -> Expr:
    return _cosine(_turns(x)).cast(f32)


def tan(x: Expr) -> Expr:
    return _odd(_sine(_turns(x)) / _cosine(_turns(x)), x)


def _turns(x: Expr) -> Expr:
    """|x| / (2 * pi) less the nearest integer, in f64. Its digits' products are exact, so any x keeps its precision."""
    wide, total, rest = fabs(x).cast(f64), lift(0, f64), _TURNS_PER_RADIAN
    for digit in range(1, 6):
        below = rest % (1 << 198 - digit * _DIGIT_BITS)
        part = wide * math.ldexp(rest - below, -200)
        total, rest = total + (part - round_even(part)), below
        total -= round_even(total)
    return fma(wide, math.ldexp(rest, -200), total)


def _sine(turns: Expr) -> Expr:
    return _sine_near_zero(maximum(minimum(0.5 - turns, turns), -0.5 - turns))


def _cosine(turns: Expr) -> Expr:
    return _sine_near_zero(0.25 - fabs(turns))


def _sine_near_zero(turns: Expr) -> Expr:
    return turns * _polynomial(turns * turns, _SIN)


def _odd(of_magnitude: Expr, x: Expr) -> Expr:
    return (of_magnitude.cast(f32).bitcast(u32) ^ x.bitcast(u32) & 1 << 31).bitcast(f32)


def atan2(y: Expr, x: Expr) -> Expr:
    rise, run = fabs(y), fabs(x)
    is_steep = run < rise
    ratio = select(is_steep, run, rise) / select(is_steep, rise, run)
    ratio = select(rise.equals(run), rise.differs(0).cast(f32), ratio)  # Of two zeros or two infinities.
    angle = fma(ratio * ratio * ratio, _polynomial(ratio * ratio, _ATAN), ratio)
    angle = select(is_steep, math.pi / 2 - angle, angle)
    return copy_sign(select(sign_bit(x), math.pi - angle, angle), y)


def fmod(x: Expr, y: Expr) -> Expr:
    """The exact remainder, by long division in f64, with a digit for every 28 bits by which two f32s can differ."""
    rest, divisor = fabs(x).cast(f64), fabs(y).cast(f64)
    for digit in reversed(range(10)):
        unit = 2.0 ** (digit * _DIGIT_BITS)
        rest = fma(round_even(rest * (1 / divisor / unit)), divisor * -unit, rest)
    rest = select(rest < 0, rest + divisor, rest).cast(f32)
    return select(fabs(x) < fabs(y), x, copy_sign(rest, x))
