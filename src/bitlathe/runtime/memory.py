"""Arrays for native code: aligned, zeroed, and not resident until they are touched."""

import mmap
from contextlib import suppress
from math import prod
from typing import Any, Final

import numpy as np

from bitlathe.formats.codec import Array

ALIGNMENT: Final = 128  # Two cache lines, since some cores fetch them in pairs.
_MAPPED_FROM: Final = 1 << 20


def allocate(shape: tuple[int, ...], dtype: Any, huge_pages: bool = False) -> Array:
    size = prod(shape) * np.dtype(dtype).itemsize
    if size < _MAPPED_FROM:
        raw = np.zeros(size + ALIGNMENT, np.uint8)
        raw = raw[-address(raw) % ALIGNMENT :][:size]
    else:
        try:
            mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise MemoryError(f"cannot allocate {size / 1e6:,.0f} MB: {error.strerror}") from error
        advise_pages(mapping, huge_pages)
        raw = np.frombuffer(mapping, np.uint8)
    return np.ndarray(shape, dtype, raw)


def advise_pages(mapping: mmap.mmap, huge: bool) -> None:
    """Huge pages suit memory that is all used; small ones keep a sparsely used array small."""
    with suppress(AttributeError, OSError):  # Only Linux has them, and not every build of it.
        mapping.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)


def address(array: Array) -> int:
    return int(array.ctypes.data)
