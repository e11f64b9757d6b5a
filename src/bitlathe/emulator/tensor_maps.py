"""Tensor maps for TMA. The driver's encoding is secret, so these have the same size and rules but not its bits."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from bitlathe.emulator.faults import EmulationError, Fault

MAP_BYTES: Final = 128
_MAGIC: Final = b"tilemap1"
_ENCODING: Final = struct.Struct("<8sQ3B5Q4Q5H")


@dataclass(frozen=True, slots=True)
class TensorMap:
    address: int
    element_bytes: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes, of every dimension but the innermost.
    box: tuple[int, ...]
    swizzle_bytes: int


def tensor_map(
    address: int,
    element_bytes: int,
    sizes: Sequence[int],
    strides_in_bytes: Sequence[int],
    box: Sequence[int],
    swizzle_bytes: int,
) -> bytes:
    """As cuTensorMapEncodeTiled: innermost dimension first, and no stride for that one. A swizzle of 0 is none."""
    rank = len(sizes)
    row = box[0] * element_bytes if len(box) else 0
    rules = {
        "it must have 1 to 5 dimensions": 1 <= rank <= 5,
        "the box must have as many dimensions as the tensor": len(box) == rank,
        "every dimension but the innermost must have a stride": len(strides_in_bytes) == rank - 1,
        "an element must have 1, 2, 4 or 8 bytes": element_bytes in (1, 2, 4, 8),
        "the address must be a multiple of 16": address > 0 and address % 16 == 0,
        "each size must be from 1 to 2^32": all(1 <= size <= 1 << 32 for size in sizes),
        "each stride must be a multiple of 16 below 2^40": all(
            0 <= stride < 1 << 40 and stride % 16 == 0 for stride in strides_in_bytes
        ),
        "each side of the box must be from 1 to 256": all(1 <= side <= 256 for side in box),
        "a row of the box must be a multiple of 16 bytes": row % 16 == 0,
        "the swizzle must be 0, 32, 64 or 128 bytes": swizzle_bytes in (0, 32, 64, 128),
        "a row of the box must be no longer than the swizzle": not swizzle_bytes or row <= swizzle_bytes,
    }
    for rule, holds in rules.items():
        if not holds:
            raise EmulationError(
                Fault.TENSOR_MAP,
                f"{rule}. It has address {address:#x}, {element_bytes}-byte elements, sizes {list(sizes)}, "
                f"strides {list(strides_in_bytes)}, box {list(box)} and swizzle {swizzle_bytes}.",
            )
    unused = [0] * (5 - rank)
    fields = (*sizes, *unused, *strides_in_bytes, *unused, *box, *unused)
    return _ENCODING.pack(_MAGIC, address, rank, element_bytes, swizzle_bytes, *fields).ljust(MAP_BYTES, b"\0")


def decode_map(encoded: bytes) -> TensorMap:
    magic, address, rank, element_bytes, swizzle_bytes, *fields = _ENCODING.unpack_from(encoded)
    if magic != _MAGIC:
        raise EmulationError(Fault.TENSOR_MAP, "these bytes did not come from tensor_map().")
    sizes, strides, box = fields[:rank], fields[5 : 4 + rank], fields[9 : 9 + rank]
    return TensorMap(address, element_bytes, tuple(sizes), tuple(strides), tuple(box), swizzle_bytes)
