"""Taking codes, windows and digits out of the vectors of a packed block."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import TypeAlias

import numpy as np

from bitlathe.decode.packing import Storage
from bitlathe.formats.codebooks import RUN, Radix, Trellis
from bitlathe.ir.expr import Expr, lift, lookup, minimum, pick, select
from bitlathe.ir.layout import Axis
from bitlathe.ir.types import DType, i8, u8, u32

Vectors: TypeAlias = Callable[[Expr], Expr]  # From the number of a vector in the block to its contents.


def field_of(
    storage: Storage, column: Expr, words: Vectors, word: DType, ones: int, bits: int | None = None, later: int = 0
) -> Expr:
    """A column's codes, or so many `bits` from their start, or those of a `later` field.

    `ones` has a bit for each byte of a word that counts.
    """
    element = storage.format.element
    start, bits = (field_number(storage, column) + later) * element.bits, bits or element.bits
    if 8 % bits == 0 and not isinstance(element, Trellis):  # A block is then one vector.
        return words(lift(0)) if bits == 8 else words(lift(0)) >> (start % 8).cast(word) & ((1 << bits) - 1) * ones
    return bits_at(start, bits, words, word, ones)


def bits_at(start: Expr, bits: int, words: Vectors, word: DType = u32, ones: int = 1) -> Expr:
    """Up to 8 bits of the stream that the same byte of some vectors makes."""
    shift, mask = (start % 8).cast(word), (1 << bits) - 1
    # Once the column is a constant, a field that lies in one byte takes nothing of `second`, and it is never loaded.
    first, second = words(start // 8) >> shift, words((start + bits - 1) // 8) << (8 - shift & 7)
    low = lift(0xFF, word) >> shift & mask
    return first & low * ones | second & (low ^ mask) * ones


def field_number(storage: Storage, column: Expr) -> Expr:
    return lift(storage.tile.layout.locate((lift(0), column))[Axis.FIELD])


def windows_of(storage: Storage, column: Expr, words: Vectors, word: DType, ones: int) -> Expr:
    """A trellis's windows, one to a byte."""
    return field_of(storage, column, _continued(storage, words, word), word, ones, storage.format.element.index_bits)


def following_of(storage: Storage, column: Expr, words: Vectors, word: DType, ones: int) -> Expr:
    """The codes that follow a column's in a trellis's streams."""
    return field_of(storage, column, _continued(storage, words, word), word, ones, later=1)


def _continued(storage: Storage, words: Vectors, word: DType) -> Vectors:
    """A block's vectors and one more past its end, in which each byte's stream goes on in the next column's."""
    count, vector = storage.planes[0].shape[2], storage.tile.layout.only(Axis.LANE, Axis.SLOT, Axis.BYTE)
    rows, columns = vector.contents()
    first = words(lift(0)).bitcast(u8)
    following = np.where(columns + 1 < vector.shape[1], vector.offset((rows, columns + 1)), first.lanes)
    beyond = pick([first, lift(0, u8).broadcast(first.lanes)], following).bitcast(word)
    return lambda number: select(number.equals(count), beyond, words(number % count))


def window_of(element: Trellis, column: Expr, code_at: Callable[[Expr], Expr]) -> Expr:
    """One window, from the codes of single columns."""
    window, place = code_at(column), _stream_place(column)
    for later in range(1, -(-element.index_bits // element.bits)):
        own = minimum(place + later, RUN - 1)
        code = code_at(column // RUN * RUN + own % (RUN // 4) * 4 + own // (RUN // 4))
        window |= select(place + later < RUN, code, 0) << later * element.bits
    return window & (1 << element.index_bits) - 1


def word_field(storage: Storage, column: Expr, words: Vectors) -> Expr:
    """A column's code, or a trellis's window, from a block that is packed in words."""
    element, last = storage.format.element, storage.planes[0].shape[2] - 1
    place = _stream_place(column) if isinstance(element, Trellis) else column % storage.span // element.size
    bits = element.index_bits if isinstance(element, Trellis) else element.bits
    start = place * element.bits
    number, shift = start // 32, (start % 32).cast(u32)
    field = words(number) >> shift
    if 32 % bits or bits != element.bits:
        following = words(minimum(number + 1, last)) << (32 - shift & 31)
        field = select((start % 32 + bits > 32) & (number < last), field | following, field)
    return field & (1 << bits) - 1


def digit_of(element: Radix, field: Expr, bytes_: Vectors) -> Expr:
    """A digit in each u32, of which each holds one byte."""
    powers = np.resize(element.radix ** np.arange(element.digits, dtype=np.uint32), 8)
    fraction = bytes_(field // element.digits) * lookup(powers, (field % element.digits).cast(u32)) & 0xFF
    return fraction * element.radix >> 8


def digits_of(element: Radix, field: Expr, bytes_: Vectors) -> Expr:
    """A digit in each byte, by additions and signed comparisons, which every target has for bytes."""
    radix, place = element.radix, field % element.digits
    fraction = chosen = (bytes_(field // element.digits) ^ 0x80).bitcast(i8)
    for later in range(1, element.digits):
        fraction = reduce(operator.add, [fraction] * radix) + (128 if radix % 2 == 0 else 0)
        chosen = select(place.equals(later), fraction, chosen)
    passed = ((chosen > (256 * digit - 1) // radix - 128).cast(u8) for digit in range(1, radix))
    return reduce(operator.add, passed)


def _stream_place(column: Expr) -> Expr:
    """Where a column's code lies in its trellis's stream."""
    return column % 4 * (RUN // 4) + column % RUN // 4
