"""How tensor cores spread a matrix over the lanes of a warp, and how they multiply.

Every fragment is made of tiles of 8 rows. Four neighbouring lanes hold a row of a tile, in order: a register each for
an input, and two elements each for an accumulator. The registers go down the matrix first, and then across.
"""

from collections.abc import Sequence
from typing import Final

import ml_dtypes
import numpy as np

from bitlathe.emulator.block import Block
from bitlathe.emulator.decoder import Decoder
from bitlathe.emulator.faults import EmulationError, Fault, refusal
from bitlathe.emulator.lanes import Lanes
from bitlathe.emulator.types import ELEMENTS, WARP, Array

# For each type of input, the types that the other input and the accumulator may have.
PARTNERS: Final = {
    "f16": (("f16",), ("f16", "f32")),
    "bf16": (("bf16",), ("f32",)),
    "tf32": (("tf32",), ("f32",)),
    **dict.fromkeys(("s8", "u8"), (("s8", "u8"), ("s32",))),
    **dict.fromkeys(("e4m3", "e5m2"), (("e4m3", "e5m2"), ("f16", "f32"))),
}
_TF32_BITS: Final = np.uint32(0xFFFFE000)
_BYTES: Final = np.arange(256, dtype=np.uint8)
_BYTE_VALUES: Final = {  # The elements in each byte.
    **{name: _BYTES.view(ELEMENTS[name]).astype(np.float64) for name in ("e4m3", "e5m2")},
    "e2m1": np.column_stack([_BYTES & 15, _BYTES >> 4]).view(ml_dtypes.float4_e2m1fn).astype(np.float64),
    "ue4m3": _BYTES.view(ELEMENTS["e4m3"]).astype(np.float64),
    "ue8m0": _BYTES.view(ml_dtypes.float8_e8m0fnu).astype(np.float64),
}


def operand_types(d: Decoder) -> tuple[str, str, str]:
    """The types of the accumulator, of A and of B."""
    total, a, b = d.choice("f16", "f32", "s32"), d.choice(*PARTNERS), d.choice(*PARTNERS)
    if b not in PARTNERS[a][0] or total not in PARTNERS[a][1]:
        raise refusal(f"tensor cores cannot multiply .{a} by .{b} into .{total}.")
    return total, a, b


def fragment(d: Decoder, count: int, type_name: str = "b32", writable: bool = False) -> list[int]:
    """The slots of a vector of 32-bit operands."""
    names = d.vector(count)
    if writable and not all(map(d.register, names)):
        raise refusal("a result must go to registers.")
    slots = [d.slot(name, "f32" if type_name == "f32" and "." in name else "b32") for name in names]
    if writable:
        d.results.update(slots)
    return slots


def require_whole(block: Block, lanes: Lanes, size: int = WARP) -> None:
    """Raise unless all `size` lanes are present: tensor cores need every one, so none may have exited."""
    if lanes.count % size or lanes.count != lanes.warp_count * WARP:
        raise EmulationError(Fault.UNDEFINED, f"this needs all {size} threads, but some have exited or never ran.")
    block.clocks.converge(lanes.warps)


def read_words(block: Block, lanes: Lanes, slots: Sequence[int]) -> Array:
    """The 32-bit words in some registers, as [register, thread]."""
    words = np.array([block.registers[slot] for slot in slots])
    return words if lanes.everyone else words.take(lanes.threads, axis=1)


def write_words(block: Block, lanes: Lanes, slots: Sequence[int], words: Array) -> None:
    if not lanes.everyone:
        merged = np.array([block.registers[slot] for slot in slots])
        merged[:, lanes.threads] = words
        words = merged
    for slot, row in zip(slots, np.ascontiguousarray(words), strict=True):
        block.registers[slot] = row


def values_of(bits: Array, type_name: str) -> Array:
    """The elements packed along the last axis, as float64, in which products and integer sums are exact."""
    if type_name in _BYTE_VALUES:
        values: Array = _BYTE_VALUES[type_name].take(bits.view(np.uint8), axis=0)
        return values.reshape(*bits.shape[:-1], -1)
    if type_name == "tf32":
        bits = bits.view(np.uint32) & _TF32_BITS
    return bits.view(ELEMENTS[type_name]).astype(np.float64)


def input_matrix(words: Array, type_name: str, rows: int) -> Array:
    """An operand as [warp, row, k], from its fragments [register, thread]. B's rows are the product's columns."""
    warps = words.shape[1] // WARP
    tiles = values_of(words, type_name).reshape(len(words) * 8 // rows, rows // 8, warps, 8, -1)
    return tiles.transpose(2, 1, 3, 0, 4).reshape(warps, rows, -1)


def accumulate(product: Array, words: Array | None, type_name: str, saturating: bool) -> Array:
    """Add a product [warp, 16, n] to accumulators [register, thread], or to zero. The sum is rounded once."""
    warps, _, columns = product.shape
    tiles = product.reshape(warps, 2, 8, columns // 8, 4, 2)
    # A register holds both of a lane's elements in a tile if they are f16, and otherwise one.
    order = (3, 1, 0, 2, 4, 5) if type_name == "f16" else (3, 1, 5, 0, 2, 4)
    total = tiles.transpose(order).reshape(-1, warps * WARP * (2 if type_name == "f16" else 1))
    if words is not None:
        total = total + words.view(ELEMENTS[type_name])
    if type_name == "s32":
        total = total.clip(-(2.0**31), 2.0**31 - 1) if saturating else total.astype(np.int64)
    return total.astype(ELEMENTS[type_name], order="C").view(np.uint32)
