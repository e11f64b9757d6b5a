"""The operations that may combine their terms in any order, and what each gives for no terms."""

import math
from typing import Final

from bitlathe.ir.expr import Expr, Op, lift
from bitlathe.ir.types import DType

REDUCTIONS: Final = (Op.ADD, Op.MUL, Op.MAX, Op.MIN, Op.NAN_MAX, Op.NAN_MIN, Op.AND, Op.OR, Op.XOR)


def identity(op: Op, dtype: DType) -> Expr:
    assert op in REDUCTIONS, f"{op.value} is not a reduction"
    least = -math.inf if dtype.is_float else dtype.least
    greatest = math.inf if dtype.is_float else least + (1 << dtype.bits) - 1
    extremes = {Op.MAX: least, Op.NAN_MAX: least, Op.MIN: greatest, Op.NAN_MIN: greatest}
    return lift((extremes | {Op.MUL: 1, Op.AND: -1}).get(op, 0), dtype)
