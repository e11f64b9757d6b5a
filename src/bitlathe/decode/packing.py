"""A weight's one packed layout for a target, derived from an instruction's operand layout.

A vector of codes, one to a byte, is the instruction's weight operand, with further steps of k in the spare bytes of
each slot. Codes of fewer bits are *fields*: the same byte of a few vectors makes one stream of bits, so 3 vectors hold
8 steps of 3-bit codes. Those vectors are a *block*. For `vpdpbusd` and 4-bit codes it is

    field(k:2) lane(n:16) slot(k:4)

so a mask gives the operand for k = 0..3, and a shift and a mask the one for k = 4..7. The blocks of the same rows
follow each other as a *strip*, which a kernel reads as one stream. Scales, zero points and minimums are matrices too.
Each is packed in the same way into a *plane* of its own, with a lane for each row that it has.

A code that is wider than a byte, or stands for several values, is packed *in words*: each row's codes are a stream of
bits in u32, and a vector has the same word of each row. A `Radix` has digits in the place of fields.

Odd widths are bit streams because a vector of 3-bit codes then takes 2.6 operations, where planes of 2 bits and 1 bit
take 4.6. One packing serves every batch size, all activations, and a tied embedding's gather.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Final, TypeVar

import numpy as np

from bitlathe.decode.recipe import Recipe, fields_of
from bitlathe.formats.codebooks import RUN, STREAM_ORDER, Codebook, Radix, Trellis
from bitlathe.formats.codec import Array, Encoded, code_type, encoded_as
from bitlathe.formats.elements import Element, Float
from bitlathe.formats.format import Format, Shape
from bitlathe.ir.expr import Expr, ceil_div, round_up
from bitlathe.ir.layout import VECTOR_ORDER, Axis, Layout, spatial
from bitlathe.ir.tile import Tile
from bitlathe.ir.types import DType, Kind, u32
from bitlathe.locks import cached_property

Codes = TypeVar("Codes", Array, Expr)

_PIECE_ELEMENTS: Final = 1 << 20  # Little memory to work on, and little for an interrupt to wait for.
_LONGEST_BLOCK: Final = 256  # In columns. A kernel unrolls a whole block, so that its shifts are by constants.


@dataclass(frozen=True, slots=True)
class Plane:
    """One of the arrays that a packed weight consists of."""

    name: str
    dtype: DType
    shape: tuple[int, int, int, int]  # Strips, blocks along a strip, the vectors of a block, and their elements.
    covers: Shape  # The rows and columns of the weight that one block serves.

    @property
    def block_bytes(self) -> int:
        return math.prod(self.shape[2:]) * self.dtype.nbytes


@dataclass(frozen=True)
class Storage:
    """Where a matrix's codes lie, and those of its parts."""

    shape: Shape  # Before padding.
    tile: Tile
    sharing: Shape  # What one scale serves. Where that is a whole axis, it includes the padding.
    parts: tuple[tuple[str, "Storage"], ...]
    in_words: bool

    @property
    def format(self) -> Format:
        assert isinstance(self.tile.format, Format)
        return self.tile.format

    @property
    def lanes(self) -> int:
        return self.tile.layout.shape[0]

    @property
    def span(self) -> int:
        """The columns in a block."""
        return self.tile.layout.shape[1]

    @property
    def fields(self) -> int:
        """The codes in each stream of a block."""
        return self.tile.layout.extent(Axis.FIELD) // self.format.element.size

    @cached_property
    def planes(self) -> tuple[Plane, ...]:
        """The plane of its codes, and then the planes of each part."""
        element, (height, width) = self.format.element, self.sharing
        dtype = u32 if self.in_words else DType(Kind.UINT, max(element.bits, 8))
        shape = (*self.tile.blocks, ceil_div(element.stored_bits(self.fields), dtype.bits), self.tile.layout.length)
        inner = (
            replace(plane, name=f"{role}.{plane.name}", covers=(plane.covers[0] * height, plane.covers[1] * width))
            for role, part in self.parts
            for plane in part.planes
        )
        return Plane("codes", dtype, shape, (self.lanes, self.span)), *inner


@dataclass(frozen=True)
class Packing(Storage):
    recipe: Recipe

    def __hash__(self) -> int:
        return hash(self.shape)  # Every call looks a weight's planes up by it, and hashing all of it takes long.

    @property
    def group(self) -> int:
        return self.sharing[1]

    @property
    def defers_scale(self) -> bool:
        """Whether a CPU's integer sums leave out the scale, which then multiplies each finished total once.

        Totals of whole codes overflow sooner, so only a rotated format, whose inputs have no outliers, does this.
        """
        format = self.format
        return bool(format.rotation) and self.group >= self.shape[1] and not (format.zero or format.minimum)

    def pieces(self, rows: int | None = None, least: int = 1) -> list[tuple[int, int]]:
        """Ranges of its first `rows`, or of all, that share nothing and so can be encoded and packed side by side."""
        rows, columns = self.shape[0] if rows is None else rows, self.shape[1]
        together = math.lcm(self.format.rows_together(self.shape), *(plane.covers[0] for plane in self.planes))
        step = round_up(max(ceil_div(_PIECE_ELEMENTS, max(columns, 1)), least), together)
        return [(start, min(start + step, rows)) for start in range(0, rows, step)]


def derive_packing(shape: Shape, format: Format, recipe: Recipe, granule: Shape, spares: bool = False) -> Packing:
    """Pack a matrix in the recipe's layout, padded to multiples of the `granule`.

    With `spares`, a scale of 5 to 7 bits takes a whole byte, from which it is decoded in half the operations.
    """
    vector = spatial(recipe.layout.shape[0], 1) if recipe.in_words else recipe.layout
    own = _storage(shape, (max(shape[0], 1), max(shape[1], 1)), format, vector, spares, granule, recipe.in_words)
    return Packing(own.shape, own.tile, own.sharing, own.parts, own.in_words, recipe)


def _storage(
    shape: Shape,
    least: Shape,
    format: Format,
    vector: Layout,
    spares: bool,
    granule: Shape | None = None,
    in_words: bool = False,
) -> Storage:
    """Only a weight itself has a `granule`, and not its parts."""
    is_bytewise, granule = spares and not granule and format.element.bits > 4, granule or (1, 1)
    span = 1 if is_bytewise else _span(format.element, vector, round_up(least[1], granule[1]), granule[1], in_words)
    layout = spatial(1, span // vector.shape[1], axis=Axis.FIELD) * vector
    tile = Tile(least, format).pad(*map(math.lcm, granule, layout.shape)).map(layout)
    sides = zip(format.block(shape), shape, tile.shape, strict=True)
    height, width = (side if side < extent else padded for side, extent, padded in sides)
    covering = ceil_div(tile.shape[0], height), ceil_div(tile.shape[1], width)
    shared = spatial(layout.shape[0] if height == 1 else 1, 1)
    parts = {role: _storage(format.part_shape(shape), covering, p, shared, spares) for role, p in format.parts.items()}
    return Storage(shape, tile, (height, width), tuple(parts.items()), in_words)


def _span(element: Element, vector: Layout, columns: int, granule: int, in_words: bool) -> int:
    """The columns of a block. Where some bits of it may be spare, it is the shortest that wastes next to the least."""
    streams = vector.shape[1] // vector.extent(Axis.FIELD)
    if isinstance(element, Trellis):
        return RUN
    if not in_words and not isinstance(element, Radix):
        return streams * fields_of(element.bits)

    def row_bits(span: int) -> int:
        block = streams * round_up(element.stored_bits(span // streams // element.size), 32 if in_words else 8)
        return round_up(columns, math.lcm(span, granule)) // span * block

    spans = range(RUN, _LONGEST_BLOCK + 1, RUN)
    return next(span for span in spans if row_bits(span) <= 1.002 * min(map(row_bits, spans)))


def unpack(planes: tuple[Array, ...], packing: Packing) -> Encoded:
    return _unpacked(iter(planes), packing)


def _unpacked(arrays: Iterator[Array], storage: Storage) -> Encoded:
    element, fields, (rows, columns) = storage.format.element, next(arrays), storage.shape
    if isinstance(element, Radix):
        fields = element.split(fields.swapaxes(2, 3))[..., : storage.fields].swapaxes(2, 3)
    elif element.bits < 8 * fields.itemsize:
        blocks, fields = fields, np.zeros((*fields.shape[:2], storage.fields, fields.shape[3]), fields.dtype)
        for field, vector, shift in pieces_of_fields(storage):
            fields[:, :, field] |= blocks[:, :, vector] >> shift if shift >= 0 else blocks[:, :, vector] << -shift
        fields &= (1 << element.bits) - 1
    shape = storage.tile.shape[0], storage.tile.shape[1] // element.size
    codes = np.empty(shape, fields.dtype if element.is_wide else code_type(element))
    in_memory = in_memory_order(codes, storage)
    in_memory[...] = fields.reshape(in_memory.shape)
    codes = as_packed(codes[:rows, : element.code_count(columns)], element, inverse=True)
    codes = codes.view(element.numpy) if isinstance(element, Float) and element.is_wide else codes
    return encoded_as(storage.format, codes, {role: _unpacked(arrays, part) for role, part in storage.parts}, columns)


def as_packed(codes: Codes, element: Element, inverse: bool = False) -> Codes:
    """Codes as decoders take them. Each of a codebook's "even" signs becomes the parity of those up to it.

    One shift and XOR then gives them all back, and the last sign too, which is not stored.
    """
    if not (isinstance(element, Codebook) and element.signs == "even"):
        return codes
    mask = (1 << element.bits) - (1 << element.first_sign)
    for shift in (1,) if inverse else (1, 2, 4):
        codes = codes ^ (codes & mask) << shift & mask
    return codes


def pieces_of_fields(storage: Storage) -> Iterator[tuple[int, int, int]]:
    """Each field with each vector that holds some of it, and where it starts in that one's bytes or words."""
    element, unit = storage.format.element, storage.planes[0].dtype.bits
    order = STREAM_ORDER.tolist() if storage.in_words and isinstance(element, Trellis) else range(storage.fields)
    for place, field in enumerate(order):
        for vector in range(place * element.bits // unit, ceil_div((place + 1) * element.bits, unit)):
            yield field, vector, place * element.bits - unit * vector


def in_memory_order(codes: Array, storage: Storage) -> Array:
    """A view of whole strips, with an axis for the strip, the block and each digit, fields first."""
    layout = storage.tile.layout
    if storage.in_words:  # Its one digit along a row counts values, and here there are codes.
        layout = spatial(1, storage.fields, axis=Axis.FIELD).spatial(storage.lanes, 1)
    digits = list(enumerate(layout.digits))
    of_rows, of_columns = ([entry for entry in digits if entry[1].dim == dim] for dim in (0, 1))
    extents = [*(d.extent for _, d in of_rows), storage.tile.blocks[1], *(d.extent for _, d in of_columns)]
    numpy_axis = {place: 1 + axis for axis, (place, _) in enumerate(of_rows)}
    numpy_axis |= {place: 2 + len(of_rows) + axis for axis, (place, _) in enumerate(of_columns)}
    in_memory = sorted(digits, key=lambda entry: (Axis.FIELD, *VECTOR_ORDER).index(entry[1].axis))
    order = [0, 1 + len(of_rows), *(numpy_axis[place] for place, _ in in_memory)]
    return codes.reshape(len(codes) // storage.lanes, *extents).transpose(order)
