"""Where a wgmma descriptor says that a matrix lies in shared memory."""

from functools import lru_cache
from typing import Final

import numpy as np

from bitlathe.emulator.faults import EmulationError, Fault
from bitlathe.emulator.shared import CHUNK, swizzle
from bitlathe.emulator.types import Array

DEPTH_BYTES: Final = 32  # Of K, in one wgmma.
_SPANS: Final = (CHUNK, 128, 64, 32)  # By the top two bits. No swizzle is like a swizzle of one chunk.
_FIELD: Final = 0x3FFF
_BASE_OFFSET: Final = 7 << 49
_KNOWN_BITS: Final = 3 << 62 | _FIELD << 32 | _FIELD << 16 | _FIELD


@lru_cache(maxsize=1024)
def chunk_addresses(descriptor: int, extent: int, transposed: bool) -> Array:
    """The matrix's chunks in order: [extent, K] if it is K-major, and [K, extent] if it is transposed.

    Either way it is made of atoms of 8 rows, each row as long as the swizzle, and the rows of an atom are adjacent.
    """
    span = _SPANS[descriptor >> 62]
    ignored = _BASE_OFFSET if span == CHUNK else 0  # It shifts the pattern of a swizzle.
    if descriptor & ~(_KNOWN_BITS | ignored):
        detail = f"the descriptor {descriptor:#018x} has reserved bits set, or a base offset, which is not emulated."
        raise EmulationError(Fault.UNDEFINED, detail)
    start, leading, stride = ((descriptor >> shift & _FIELD) * CHUNK for shift in (0, 16, 32))
    rows, row_bytes = (DEPTH_BYTES // 2, 2 * extent) if transposed else (extent, DEPTH_BYTES)
    down, across = (leading, stride) if transposed and span == CHUNK else (stride, leading)
    row, byte = np.arange(rows)[:, None], np.arange(0, row_bytes, CHUNK)
    atoms = row // 8 * down + byte // span * across
    if span > CHUNK and ((start + atoms) % (8 * span) + min(row_bytes, span) > span).any():
        detail = (
            f"the descriptor {descriptor:#018x} has a {span}-byte swizzle, so each group of 8 rows must start "
            f"in the first {span} bytes after a multiple of {8 * span}, and a row must end within them."
        )
        raise EmulationError(Fault.MISALIGNED, detail)
    return swizzle(start + atoms + row % 8 * span + byte % span, span).reshape(-1)
