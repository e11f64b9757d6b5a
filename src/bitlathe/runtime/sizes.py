"""A call's symbolic sizes, found from its arrays, which are checked against the buffers that they are for."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Final, Protocol

import numpy as np

from bitlathe.errors import ShapeError
from bitlathe.ir.expr import INDEX_ARITHMETIC, Binary, Buffer, Const, Expr, Size

NO_SIZES: Final[Mapping[Expr, int]] = MappingProxyType({})


class Strided(Protocol):
    """An array in any memory. Its strides are in bytes."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...


def sizes_of(arrays: Mapping[Buffer, Strided], known: Mapping[Expr, int]) -> dict[Expr, int]:
    sizes = dict(known)
    for buffer, array in arrays.items():
        for symbol, value in (*zip(buffer.shape, array.shape, strict=False), *_strides(buffer, array)):
            if isinstance(symbol, Size):
                sizes.setdefault(symbol, value)
    for buffer, array in arrays.items():
        _check(buffer, array, sizes)
    return sizes


def evaluate(extent: Expr, sizes: Mapping[Expr, int]) -> int:
    if type(extent) is Binary:  # Every call of a program comes here, and `match` takes three times as long.
        op, a, b = extent.fields
        return INDEX_ARITHMETIC[op](evaluate(a, sizes), evaluate(b, sizes))
    return int(extent.value) if type(extent) is Const else sizes[extent]


def shape_of(buffer: Buffer, sizes: Mapping[Expr, int]) -> tuple[int, ...]:
    return tuple(evaluate(extent, sizes) for extent in buffer.shape)


def row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of a contiguous array, in elements."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def check_given(needed: set[Buffer], arrays: Mapping[Buffer, Strided]) -> None:
    if missing := needed - arrays.keys():
        raise ShapeError(f"no array was given for {', '.join(sorted(buffer.name for buffer in missing))}.")


def _strides(buffer: Buffer, array: Strided) -> list[tuple[Expr, int]]:
    if buffer.strides is None:
        return []
    return list(zip(buffer.strides, (stride // array.dtype.itemsize for stride in array.strides), strict=False))


def _check(buffer: Buffer, array: Strided, sizes: Mapping[Expr, int]) -> None:
    shape = shape_of(buffer, sizes)
    if array.dtype != buffer.dtype.numpy or array.shape != shape:
        raise ShapeError(f"{buffer.name} must be {buffer.dtype} of shape {shape}, not {array.dtype} of {array.shape}.")
    if isinstance(array, np.ndarray) and buffer.strides is None:
        in_order = array.flags.c_contiguous
    else:
        wanted = row_major_strides(shape) if buffer.strides is None else (evaluate(s, sizes) for s in buffer.strides)
        axes = zip(wanted, array.strides, shape, strict=True)
        in_order = 0 in shape or all(want * array.dtype.itemsize == have or extent == 1 for want, have, extent in axes)
    if not in_order or (isinstance(array, np.ndarray) and not array.flags.aligned):
        raise ShapeError(f"{buffer.name} has strides {array.strides} or is unaligned. Pass a contiguous copy.")
