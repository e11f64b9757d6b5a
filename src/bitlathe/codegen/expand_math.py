"""Rounding and the exponential as plain arithmetic: LLVM would call a C library for them, one lane at a time."""

import math
from typing import Final

from bitlathe.ir.expr import Expr, Math, MathOp, fma, lift, maximum, minimum
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.types import SHIFTER, f32, i32
from bitlathe.ir.walk import rewrite

_LN2_HEAD: Final = 355 / 512  # Short enough that its product with any exponent is exact.
_TAYLOR_DEGREE: Final = 7


def expand_math(kernel: Kernel) -> Kernel:
    return rewrite(kernel, _expand)


def _expand(expr: Expr) -> Expr:
    match expr:
        case Math(MathOp.ROUND, (x,)):
            return x + SHIFTER - SHIFTER
        case Math(MathOp.EXP, (x,)):
            return _exp(x)
    return expr


def _exp(x: Expr) -> Expr:
    """Within 2 units in the last place, and exact at 0. Results below 2**-125 may be flushed to zero.

    exp(x) is 2**(n - 1) * 2 * exp(r), with |r| <= ln(2) / 2. At the lower clamp the first factor's bits are zero,
    and at the upper one the product overflows, so neither end needs a branch.
    """
    x = minimum(89.0, maximum(-87.3, x))  # In this order, a NaN passes through.
    shifted = fma(x, math.log2(math.e), SHIFTER)
    n = shifted - SHIFTER
    r = fma(n, _LN2_HEAD - math.log(2), fma(n, -_LN2_HEAD, x))
    series = lift(2 / math.factorial(_TAYLOR_DEGREE), f32)
    for power in reversed(range(_TAYLOR_DEGREE)):
        series = fma(series, r, 2 / math.factorial(power))
    return series * (shifted.bitcast(i32) + 126 << 23).bitcast(f32)
