"""NumPy's elementwise functions, as expressions of operands that have one type. A truth value is 1 or 0."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Final

import numpy as np

from bitlathe.frontends.kernels.numbers import arithmetic
from bitlathe.ir.expr import Expr, Op, exp, lift, select, sqrt
from bitlathe.ir.functions import fabs, tanh
from bitlathe.ir.types import f32


def _truth(test: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda *operands: select(test(*operands), lift(1, f32), 0)


ARITHMETIC: Final[dict[np.ufunc, Callable[..., Expr]]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.negative: operator.neg,
    np.positive: lambda x: x,
    np.absolute: fabs,
    np.maximum: partial(arithmetic, Op.NAN_MAX),
    np.minimum: partial(arithmetic, Op.NAN_MIN),
    np.square: lambda x: x * x,
    np.reciprocal: lambda x: 1 / x,
    np.sqrt: sqrt,
    np.exp: exp,
    np.tanh: tanh,
}

CONDITIONS: Final[dict[np.ufunc, Callable[..., Expr]]] = {
    np.less: _truth(operator.lt),
    np.less_equal: _truth(operator.le),
    np.greater: _truth(operator.gt),
    np.greater_equal: _truth(operator.ge),
    np.equal: _truth(lambda a, b: a.equals(b)),
    np.not_equal: _truth(lambda a, b: a.differs(b)),
    np.logical_and: _truth(lambda a, b: a.differs(0) & b.differs(0)),
    np.logical_or: _truth(lambda a, b: a.differs(0) | b.differs(0)),
    np.logical_not: _truth(lambda a: a.equals(0)),
}

# What `&`, `|` and `~` mean for conditions.
LOGICAL: Final = {np.bitwise_and: np.logical_and, np.bitwise_or: np.logical_or, np.invert: np.logical_not}

MOST_POWER: Final = 8


def power(exponent: object) -> Callable[[Expr], Expr] | None:
    """For a small whole exponent or a square root, or the reciprocal of either."""
    if not isinstance(exponent, int | float | np.number) or abs(exponent) not in (0.5, *range(1, MOST_POWER + 1)):
        return None
    size, is_inverse = abs(float(exponent)), float(exponent) < 0

    def raised(x: Expr) -> Expr:
        value = sqrt(x) if size < 1 else x
        for _ in range(int(size) - 1):
            value *= x
        return 1 / value if is_inverse else value

    return raised
