"""The elementwise functions of tiles and traced arrays: the meaning of each of NumPy's ufuncs, for one element."""

from collections.abc import Callable
from functools import partial
from typing import Final

import numpy as np

from bitlathe.frontends.kernels import numbers
from bitlathe.frontends.kernels.numbers import arithmetic, as_condition, of_floats, rounding
from bitlathe.ir import functions
from bitlathe.ir.expr import Expr, Op

UFUNCS: Final[dict[np.ufunc, Callable[..., Expr]]] = {
    np.add: partial(arithmetic, Op.ADD),
    np.subtract: partial(arithmetic, Op.SUB),
    np.multiply: partial(arithmetic, Op.MUL),
    np.divide: partial(arithmetic, Op.DIV),
    np.floor_divide: partial(arithmetic, Op.FLOOR_DIV),
    np.remainder: partial(arithmetic, Op.MOD),
    np.maximum: partial(arithmetic, Op.NAN_MAX),
    np.minimum: partial(arithmetic, Op.NAN_MIN),
    np.power: numbers.power,
    np.square: lambda x: numbers.power(x, 2),
    np.reciprocal: numbers.reciprocal,
    np.negative: numbers.negated,
    np.positive: lambda x: x,
    np.absolute: functions.fabs,
    np.bitwise_and: partial(arithmetic, Op.AND),
    np.bitwise_or: partial(arithmetic, Op.OR),
    np.bitwise_xor: partial(arithmetic, Op.XOR),
    np.left_shift: partial(arithmetic, Op.SHL),
    np.right_shift: partial(arithmetic, Op.SHR),
    np.invert: numbers.inverted,
    np.less: partial(arithmetic, Op.LT),
    np.less_equal: partial(arithmetic, Op.LE),
    np.greater: lambda a, b: arithmetic(Op.LT, b, a),
    np.greater_equal: lambda a, b: arithmetic(Op.LE, b, a),
    np.equal: partial(arithmetic, Op.EQ),
    np.not_equal: partial(arithmetic, Op.NE),
    np.isnan: lambda x: arithmetic(Op.NE, x, x),
    np.logical_and: lambda a, b: as_condition(a) & as_condition(b),
    np.logical_or: lambda a, b: as_condition(a) | as_condition(b),
    np.logical_not: lambda x: ~as_condition(x),
    np.floor: rounding(functions.floor),
    np.ceil: rounding(functions.ceil),
    np.rint: of_floats(functions.round_even),
    np.sqrt: of_floats(functions.sqrt),
    np.exp: of_floats(functions.exp),
    np.exp2: of_floats(functions.exp2),
    np.log2: of_floats(functions.log2),
    np.log: of_floats(functions.log),
    np.sin: of_floats(functions.sin),
    np.cos: of_floats(functions.cos),
    np.tanh: of_floats(functions.tanh),
}
