"""A weight's one packed layout for a target, derived from an instruction's operand layout.

A block is one vector: the instruction's weight operand, with further steps of k in the spare fields of each slot.
For `vpdpbusd` and 4-bit codes it is

    field(k:2) lane(n:16) slot(k:4)

so a mask gives the operand for k = 0..3, and a shift and a mask the one for k = 4..7. The blocks of the same rows
follow each other as a *strip*, which a kernel reads as one stream.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Final

import numpy as np

from bitlathe.decode.ranges import code_bias, integer_instruction
from bitlathe.formats.codec import Array, Encoded
from bitlathe.formats.format import Float, Format, Int
from bitlathe.ir.layout import Axis, spatial
from bitlathe.ir.tile import Tile
from bitlathe.ir.types import DType, Kind, float_type
from bitlathe.targets.cpu import Cpu, Instruction

_MEMORY_ORDER: Final = (Axis.LANE, Axis.SLOT, Axis.FIELD)


@dataclass(frozen=True, slots=True)
class Plane:
    """One of the arrays that a packed weight consists of."""

    name: str
    dtype: DType
    shape: tuple[int, int, int]  # Strips, positions along a strip, lanes.


@dataclass(frozen=True, slots=True)
class Packing:
    shape: tuple[int, int]  # Before padding.
    tile: Tile
    instruction: Instruction
    bias: int

    @property
    def format(self) -> Format:
        return self.tile.format

    @property
    def lanes(self) -> int:
        return self.tile.layout.shape[0]

    @property
    def span(self) -> int:
        """The columns in a word."""
        return self.tile.layout.shape[1]

    @property
    def group(self) -> int:
        """The columns that share a scale."""
        return min(self.format.group or self.tile.shape[1], self.tile.shape[1])

    @property
    def planes(self) -> tuple[Plane, ...]:
        strips, words = self.tile.blocks
        codes = Plane("codes", DType(Kind.UINT, self.span * self.format.element.bits), (strips, words, self.lanes))
        if not self.format.is_scaled:
            return (codes,)
        scales_shape = (strips, self.tile.shape[1] // self.group, self.tile.layout.without(1).extent(Axis.LANE))
        return codes, Plane("scales", float_type(self.format.scale_element), scales_shape)


@lru_cache(maxsize=256)
def derive_packing(shape: tuple[int, int], format: Format, target: Cpu) -> Packing:
    element = format.element
    if isinstance(element, Int):
        instruction = integer_instruction(element, target)
        fields, bias = instruction.weights.element.bits // element.bits, code_bias(element, instruction)
    else:
        instruction, fields, bias = target.fma, 1, 0
    layout = spatial(1, fields, axis=Axis.FIELD) * instruction.weights.layout
    rows, columns = shape
    trip = target.family.unrolled_steps * instruction.depth
    granule = format.group if format.group and format.group < columns else trip
    tile = Tile((max(rows, 1), max(columns, 1)), format).pad(instruction.rows * target.family.widest_panel, granule)
    if format.group and format.group >= columns:  # One group is the whole row, padding and all.
        tile = tile.convert(Format(element, None, format.scale))
    return Packing(shape, tile.map(layout), instruction, bias)


def pack(encoded: Encoded, packing: Packing) -> tuple[Array, ...]:
    """The planes of a weight, or those of some whole strips of it."""
    strips = -(-len(encoded.codes) // packing.lanes)
    words, *scale_plane = packing.planes
    padded = _padded(encoded.codes, strips * packing.lanes, packing.tile.shape[1])
    split, order = _digit_axes(packing)
    blocks = padded.reshape(strips, *split).transpose(order)
    if encoded.scales is None:
        return (blocks.view(words.dtype.numpy).reshape(strips, *words.shape[1:]),)

    bits = packing.format.element.bits
    stored = (blocks.view(np.uint8) + np.uint8(packing.bias)).reshape(-1, 8 // bits)
    packed = stored[:, 0].copy()
    for field in range(1, 8 // bits):
        packed |= stored[:, field] << np.uint8(field * bits)
    groups = scale_plane[0].shape[1]
    scales = _padded(encoded.scales, strips * packing.lanes, groups).reshape(strips, packing.lanes, groups)
    return packed.view(words.dtype.numpy).reshape(strips, *words.shape[1:]), scales.transpose(0, 2, 1)


def unpack(planes: tuple[Array, ...], packing: Packing) -> Encoded:
    rows, columns = packing.shape
    values, scales = planes[0], None
    if isinstance(packing.format.element, Float):
        values = values.view(packing.format.element.numpy)
    else:
        bits = packing.format.element.bits
        shifts = np.arange(0, 8, bits, dtype=np.uint8)
        stored = values.view(np.uint8)[..., None] >> shifts & np.uint8((1 << bits) - 1)
        values = (stored - np.uint8(packing.bias)).view(np.int8)
        scales = planes[1].transpose(0, 2, 1).reshape(packing.tile.shape[0], -1)[:rows]
    split, order = _digit_axes(packing)
    logical = (packing.tile.blocks[0], *split)
    codes = values.reshape([logical[axis] for axis in order]).transpose(np.argsort(order)).reshape(packing.tile.shape)
    return Encoded(packing.format, codes[:rows, :columns], scales)


def _digit_axes(packing: Packing) -> tuple[list[int], list[int]]:
    """How to split a strip into one NumPy axis per digit, and the permutation that puts those in memory's order."""
    digits = list(enumerate(packing.tile.layout.digits))
    of_rows, of_columns = ([entry for entry in digits if entry[1].dim == dim] for dim in (0, 1))
    extents = [*(d.extent for _, d in of_rows), packing.tile.blocks[1], *(d.extent for _, d in of_columns)]
    numpy_axis = {place: 1 + axis for axis, (place, _) in enumerate(of_rows)}
    numpy_axis |= {place: 2 + len(of_rows) + axis for axis, (place, _) in enumerate(of_columns)}
    in_memory = sorted(digits, key=lambda entry: _MEMORY_ORDER.index(entry[1].axis))
    return extents, [0, 1 + len(of_rows), *(numpy_axis[place] for place, _ in in_memory)]


def _padded(matrix: Array, rows: int, columns: int) -> Array:
    if matrix.shape == (rows, columns):
        return matrix
    result = np.zeros((rows, columns), matrix.dtype)
    result[: matrix.shape[0], : matrix.shape[1]] = matrix
    return result
