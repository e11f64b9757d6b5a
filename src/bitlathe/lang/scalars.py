"""Types of elements, and functions of them. Each function takes numbers and tiles, and broadcasts."""

from collections.abc import Callable
from typing import Any, Final

import numpy as np

from bitlathe.errors import KernelError
from bitlathe.frontends.kernels import numbers
from bitlathe.frontends.kernels.tile import Tile, Type, applying
from bitlathe.frontends.kernels.types import ELEMENTS
from bitlathe.frontends.kernels.ufuncs import UFUNCS
from bitlathe.frontends.kernels.values import Values, chosen
from bitlathe.ir import functions
from bitlathe.ir.expr import Expr, Size

f16, bf16, f32, f64 = (Type(ELEMENTS[name]) for name in ("float16", "bfloat16", "float32", "float64"))
i8, i16, i32, i64 = (Type(ELEMENTS[f"int{bits}"]) for bits in (8, 16, 32, 64))
u8, u16, u32 = (Type(ELEMENTS[f"uint{bits}"]) for bits in (8, 16, 32))
f8e4m3, f8e5m2 = (Type(ELEMENTS[name]) for name in ("float8_e4m3fn", "float8_e5m2"))
boolean: Final = Type(ELEMENTS["bool"])


def size(name: str) -> Tile:
    """An extent for annotations such as `x: f32[n, 64]`. One compiled kernel serves all its values."""
    if not isinstance(name, str):
        raise KernelError(f"a size's name is {name!r}. Use a string.")
    return Tile(Values(Size(name)))


def _on_tiles(function: Callable[[Expr], Expr]) -> Callable[[Any], Tile]:
    return lambda x: applying(function, x)


exp, log, sqrt, tanh = (_on_tiles(UFUNCS[ufunc]) for ufunc in (np.exp, np.log, np.sqrt, np.tanh))
sin, cos, floor, ceil = (_on_tiles(UFUNCS[ufunc]) for ufunc in (np.sin, np.cos, np.floor, np.ceil))
exp2, log2, rsqrt = (_on_tiles(numbers.of_floats(each)) for each in (functions.exp2, functions.log2, functions.rsqrt))
erf, round = _on_tiles(numbers.of_floats(functions.erf)), _on_tiles(numbers.rounding(functions.round_even))


def popcount(x: Any) -> Tile:
    """The number of bits that are set in each integer, as an i32. Those of a negative one are its two's complement."""

    def counted(value: numbers.Operand) -> Expr:
        if not (dtype := numbers.type_of(value)).is_integer:
            raise KernelError(f"popcount takes integers, not {dtype}. Use bitcast for the bits of a float.")
        return functions.popcount(numbers.converted(value, dtype))

    return applying(counted, x)


def maximum(a: Any, b: Any) -> Tile:
    """The greater of two values, element by element. It is NaN if either is."""
    return applying(UFUNCS[np.maximum], a, b)


def minimum(a: Any, b: Any) -> Tile:
    """The lesser of two values, element by element. It is NaN if either is."""
    return applying(UFUNCS[np.minimum], a, b)


def where(condition: Any, if_true: Any, if_false: Any) -> Tile:
    """`if_true` where the condition holds, and `if_false` elsewhere. The side not chosen may be out of bounds."""
    return applying(chosen, condition, if_true, if_false)


def ceil_div(extent: Any, divisor: Any) -> Any:
    """How many parts of `divisor` elements cover `extent`. It takes Python's integers too."""
    if any(isinstance(operand, Tile) and operand.dtype != i64 for operand in (extent, divisor)):
        return extent // divisor + (extent % divisor != 0)  # The sum below could wrap.
    return (extent + (divisor - 1)) // divisor
