"""A weight's one packed layout for a target, derived from an instruction's operand layout.

A code of b bits is split into *planes* of 8, 4, 2 and 1 bits. A block of a plane is one vector: the instruction's
weight operand, with further steps of k in the spare bytes of each slot and the spare fields of each byte. For
`vpdpbusd` and 4-bit codes it is

    field(k:2) lane(n:16) slot(k:4)

so a mask gives the operand for k = 0..3, and a shift and a mask the one for k = 4..7. The blocks of the same rows
follow each other as a *strip*, which a kernel reads as one stream. Scales, zero points and minimums are matrices too,
and are packed in the same way, with a lane for each row that has its own.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Final

import numpy as np

from bitlathe.decode.recipe import BYTES_PER_LANE, Recipe, derive_recipe, plane_widths
from bitlathe.formats.codec import Array, Encoded
from bitlathe.formats.elements import Float
from bitlathe.formats.format import Format, Shape
from bitlathe.formats.rounding import nearest_codes
from bitlathe.ir.expr import ceil_div, round_up
from bitlathe.ir.layout import Axis, Layout, spatial
from bitlathe.ir.tile import Tile
from bitlathe.ir.types import DType, Kind, u8
from bitlathe.targets.cpu import Cpu

MEMORY_ORDER: Final = (Axis.STEP, Axis.LANE, Axis.SLOT, Axis.BYTE, Axis.FIELD)
_PIECE_ELEMENTS: Final = 1 << 20  # Little memory to work on, and little for an interrupt to wait for.


@dataclass(frozen=True, slots=True)
class Plane:
    """One of the arrays that a packed weight consists of: some `bits` of each code, from bit `low`."""

    name: str
    dtype: DType
    shape: tuple[int, int, int]  # Strips, blocks along a strip, and the elements of a block.
    layout: Layout
    bits: int
    low: int
    covers: Shape  # The rows and columns of the weight that one block serves.


@dataclass(frozen=True)
class Storage:
    """Where a matrix's codes lie, and those of its parts."""

    shape: Shape  # Before padding.
    tile: Tile  # Its layout is that of a vector with a whole code in each element.
    block: Shape  # What shares a scale. Where that is a whole axis, it includes the padding.
    parts: tuple[tuple[str, "Storage"], ...]

    @property
    def format(self) -> Format:
        return self.tile.format

    @property
    def lanes(self) -> int:
        return self.tile.layout.shape[0]

    @cached_property
    def code_planes(self) -> tuple[Plane, ...]:
        bits, planes = self.format.element.bits, []
        widths = [bits] if bits > 8 else plane_widths(bits)
        for width, low in zip(widths, accumulate(widths, initial=0), strict=False):
            layout = spatial(1, max(8 // width, 1), axis=Axis.FIELD) * self.tile.layout
            shape = (*self.tile.map(layout).blocks, math.prod(self.tile.layout.shape))
            name, dtype = f"codes{low or ''}", DType(Kind.UINT, bits) if bits > 8 else u8
            planes.append(Plane(name, dtype, shape, layout, width, low, (self.lanes, layout.shape[1])))
        return tuple(planes)

    @cached_property
    def planes(self) -> tuple[Plane, ...]:
        """Its own, and then those of each part."""
        height, width = self.block
        inner = (
            replace(plane, name=f"{role}.{plane.name}", covers=(plane.covers[0] * height, plane.covers[1] * width))
            for role, part in self.parts
            for plane in part.planes
        )
        return *self.code_planes, *inner

    @property
    def span(self) -> int:
        """The columns after which every plane starts a new block."""
        return self.code_planes[-1].covers[1]


@dataclass(frozen=True)
class Packing(Storage):
    recipe: Recipe

    @property
    def group(self) -> int:
        return self.block[1]

    def pieces(self) -> list[tuple[int, int]]:
        """Ranges of rows that share nothing, and so can be encoded and packed one by one, or side by side."""
        rows, columns = self.shape
        together = math.lcm(self.format.rows_together(self.shape), *(plane.covers[0] for plane in self.planes))
        step = round_up(ceil_div(_PIECE_ELEMENTS, max(columns, 1)), together)
        return [(start, min(start + step, rows)) for start in range(0, rows, step)]


@lru_cache(maxsize=256)
def derive_packing(shape: Shape, format: Format, target: Cpu) -> Packing:
    recipe, width = derive_recipe(format, target), format.block(shape)[1]
    instruction, is_narrow = recipe.instruction, format.element.bits <= 8
    trip = target.family.unrolled_steps * (BYTES_PER_LANE if is_narrow else instruction.depth)
    granule = instruction.rows * target.family.widest_panel, width if width < shape[1] else trip
    storage = _storage(shape, Tile((max(shape[0], 1), max(shape[1], 1)), format).pad(*granule), recipe.layout, granule)
    return Packing(storage.shape, storage.tile, storage.block, storage.parts, recipe)


def _storage(shape: Shape, tile: Tile, layout: Layout, granule: Shape = (1, 1)) -> Storage:
    format, (lanes, columns) = tile.format, layout.shape
    fields = 8 // plane_widths(format.element.bits)[-1] if format.element.bits < 8 else 1
    tile = tile.pad(lanes, math.lcm(granule[1], fields * columns)).map(layout)
    sides = zip(format.block(shape), shape, tile.shape, strict=True)
    height, width = (side if side < extent else padded for side, extent, padded in sides)
    covering = ceil_div(tile.shape[0], height), ceil_div(tile.shape[1], width)
    shared = spatial(lanes if height == 1 else 1, 1)
    parts = (
        (role, _storage(format.part_shape(shape), Tile(covering, part), shared)) for role, part in format.parts.items()
    )
    return Storage(shape, tile, (height, width), tuple(parts))


def pack(planes: tuple[Array, ...], encoded: Encoded, packing: Packing, first_row: int = 0) -> None:
    """Write a weight, or one of its pieces, into its planes. Those start as zeros, which is padding enough."""
    for array, plane, blocks in zip(planes, packing.planes, _packed(encoded, packing), strict=True):
        strip = first_row // plane.covers[0]
        array[strip : strip + len(blocks)] = blocks


def unpack(planes: tuple[Array, ...], packing: Packing) -> Encoded:
    return _unpacked(iter(planes), packing)


def _packed(encoded: Encoded, storage: Storage) -> Iterator[Array]:
    element, strips = storage.format.element, ceil_div(encoded.shape[0], storage.lanes)
    codes, shape = encoded.codes, (strips * storage.lanes, storage.tile.shape[1])
    if codes.shape != shape:  # The code nearest zero stays finite under any scale.
        codes = np.full(shape, 0 if element.bits > 8 else nearest_codes(np.zeros(1, np.float32), element), codes.dtype)
        codes[: encoded.shape[0], : encoded.shape[1]] = encoded.codes
    for plane in storage.code_planes:
        split, order = _digit_axes(plane)
        blocks = codes.view(plane.dtype.numpy).reshape(strips, *split).transpose(order)
        if plane.bits < 8:
            fields = (blocks[..., field] >> plane.low & (1 << plane.bits) - 1 for field in range(8 // plane.bits))
            blocks = sum((bits << field * plane.bits for field, bits in enumerate(fields)), np.zeros((), np.uint8))
        yield blocks.reshape(strips, *plane.shape[1:])
    for role, part in storage.parts:
        yield from _packed(encoded.parts[role], part)


def _unpacked(arrays: Iterator[Array], storage: Storage) -> Encoded:
    element, codes = storage.format.element, np.zeros(storage.tile.shape, storage.code_planes[0].dtype.numpy)
    for plane in storage.code_planes:
        split, order = _digit_axes(plane)
        blocks, array = codes.reshape(plane.shape[0], *split).transpose(order), next(arrays)
        if plane.bits >= 8:
            blocks[...] = array.reshape(blocks.shape)
        for field in range(8 // plane.bits if plane.bits < 8 else 0):
            bits = array.reshape(blocks.shape[:-1]) >> field * plane.bits & (1 << plane.bits) - 1
            blocks[..., field] |= bits << plane.low
    codes = codes[: storage.shape[0], : storage.shape[1]]
    codes = codes.view(element.numpy) if isinstance(element, Float) and element.bits > 8 else codes
    return Encoded(storage.format, codes, **{role: _unpacked(arrays, part) for role, part in storage.parts})


def _digit_axes(plane: Plane) -> tuple[list[int], list[int]]:
    """How to split a strip into one NumPy axis per digit, and the permutation that puts those in memory's order."""
    digits = list(enumerate(plane.layout.digits))
    of_rows, of_columns = ([entry for entry in digits if entry[1].dim == dim] for dim in (0, 1))
    extents = [*(d.extent for _, d in of_rows), plane.shape[1], *(d.extent for _, d in of_columns)]
    numpy_axis = {place: 1 + axis for axis, (place, _) in enumerate(of_rows)}
    numpy_axis |= {place: 2 + len(of_rows) + axis for axis, (place, _) in enumerate(of_columns)}
    in_memory = sorted(digits, key=lambda entry: MEMORY_ORDER.index(entry[1].axis))
    return extents, [0, 1 + len(of_rows), *(numpy_axis[place] for place, _ in in_memory)]
