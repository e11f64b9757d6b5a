"""A call's arguments, checked."""

import math
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from bitlathe.errors import BitlatheError
from bitlathe.formats.codec import Array
from bitlathe.frontends.arrays import as_numpy
from bitlathe.frontends.dlpack import GPU_ALIGNMENT
from bitlathe.runtime.device import DeviceArray


def strides_of(array: Array | DeviceArray) -> tuple[int, ...] | None:
    """An array's strides in elements, or None if it is row-major and aligned as a GPU needs."""
    steps = tuple(
        stride // array.dtype.itemsize * (n > 1) for stride, n in zip(array.strides, array.shape, strict=True)
    )
    row_major = tuple(math.prod(array.shape[axis + 1 :]) * (n > 1) for axis, n in enumerate(array.shape))
    is_aligned = isinstance(array, np.ndarray) or array.address % GPU_ALIGNMENT == 0
    return None if 0 in array.shape or (steps == row_major and is_aligned) else steps


def where_it_lies(array: Array | DeviceArray) -> tuple[Any, ...]:
    start = array.ctypes.data if isinstance(array, np.ndarray) else array.address
    return start, array.shape, array.strides, array.dtype


def check_writable(
    arrays: Mapping[str, Array | DeviceArray], originals: Mapping[str, Any], written: Sequence[str]
) -> None:
    """Refuse to write an array that is read-only, or overlaps itself or another: the analyses assume no aliasing."""
    for name in written:
        array = arrays[name]
        is_copy = isinstance(array, np.ndarray) and not np.may_share_memory(array, as_numpy(originals[name], name))
        if isinstance(array, np.ndarray) and array.size and (is_copy or not array.flags.writeable):
            raise BitlatheError(f"the kernel writes {name}, which is read-only or unaligned. Pass a plain array.")
        reach = array.dtype.itemsize
        for stride, extent in sorted((abs(s), n) for s, n in zip(array.strides, array.shape, strict=True) if n > 1):
            if stride < reach and 0 not in array.shape:
                raise BitlatheError(f"the kernel writes {name}, whose elements may overlap each other. Pass a copy.")
            reach += stride * (extent - 1)
        for other in arrays.keys() - {name}:
            if np.shares_memory(_outline(array), _outline(arrays[other])):
                raise BitlatheError(f"the kernel writes {name}, which overlaps {other}. Pass a copy of one of them.")


def _outline(array: Array | DeviceArray) -> Array:
    """A NumPy array at the addresses of a CPU's or a GPU's array, for tests of overlap. It is never read."""
    if isinstance(array, np.ndarray):
        return array
    layout = {"data": (array.address, True), "shape": array.shape, "strides": array.strides, "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=layout | {"typestr": f"|V{array.dtype.itemsize}"}))
