"""Updates of one element of memory that no other thread can come between."""

from collections.abc import Callable
from functools import cache, partial
from typing import Final

from bitlathe.ir.expr import Address, Atomic, Expr, Load, Op, binary, select
from bitlathe.ir.types import DType, i64

_UPDATES: Final[dict[str, Callable[..., Expr]]] = {
    "add": partial(binary, Op.ADD),
    "max": partial(binary, Op.NAN_MAX),
    "min": partial(binary, Op.NAN_MIN),
    "exchange": lambda _, new: new,
    "cas": lambda old, expected, new: select(old.equals(expected), new, old),
}


def atomic(name: str, element: Load, *operands: Expr) -> Expr:
    return _intrinsic(name, element.dtype, len(operands))(Address(element), *operands)


@cache
def _intrinsic(name: str, dtype: DType, count: int) -> Atomic:
    return Atomic(f"atomic_{name}", (i64, *[dtype] * count), dtype, "", None, update=_UPDATES[name])
