"""PyTorch's conversions of single elements and of Python's numbers."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from bitlathe.ir.expr import Const, Expr, lift
from bitlathe.ir.types import DType, bf16, boolean, f16, f32, f64, i64, u8
from bitlathe.torch.values import Unsupported

Number: TypeAlias = Expr | bool | int | float


def wide(dtype: DType) -> DType:
    """The type in which PyTorch does a dtype's arithmetic: f32 for the 16-bit floats."""
    return f32 if dtype in (f16, bf16) else dtype


def widened(x: Expr) -> Expr:
    return x.cast(wide(x.dtype))


def converted(x: Expr, dtype: DType) -> Expr:
    """Cast as PyTorch does. As in C++, a float wraps into a narrow integer by way of a wide one."""
    return x.cast(i64).cast(dtype) if x.dtype.is_float and dtype == u8 else x.cast(dtype)


def rounded(x: Expr, dtype: DType) -> Expr:
    return widened(converted(x, dtype))


def is_real(value: Number) -> bool:
    return value.dtype.is_float if isinstance(value, Expr) else isinstance(value, float)


def number(value: Number, dtype: DType) -> Expr:
    """The value of `dtype` that a Python number becomes, ready for arithmetic."""
    if isinstance(value, Expr):
        return rounded(value, dtype)
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return lift(float(np.array(value).astype(wide(dtype).numpy).astype(dtype.numpy)), wide(dtype))
    if not math.isfinite(value):
        raise Unsupported(f"{value} is not an integer")
    return lift(value if dtype == boolean else int(value), dtype)


def fitting(value: Number, dtype: DType) -> Expr:
    """A Python number as a value of `dtype`, for an argument that PyTorch checks for overflow."""
    result = number(value, dtype)
    if isinstance(result, Const) and not isinstance(value, Expr) and math.isfinite(value) and dtype != boolean:
        largest = 65504 if dtype == f16 else math.inf
        if math.isinf(result.value) or abs(value) > largest or (dtype.is_integer and result.value != int(value)):
            raise Unsupported(f"{value} overflows {dtype}")
    return result


def single(x: Expr) -> Expr:
    if x.dtype == f64:
        raise Unsupported("this function is implemented up to float32")
    return x


def of_singles(function: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda *operands: function(*map(single, operands))
