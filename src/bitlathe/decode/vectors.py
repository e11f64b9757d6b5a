"""Values from the codes that are packed in words: a codebook's vectors, and the results of a user's function."""

import operator
from collections.abc import Callable
from functools import lru_cache, reduce

import numpy as np

from bitlathe.decode.grid import Grid, grid_of
from bitlathe.decode.lanewise import function_of, value_of
from bitlathe.decode.recipe import BYTES_PER_LANE
from bitlathe.formats.codebooks import Codebook
from bitlathe.formats.codec import Array
from bitlathe.formats.elements import Element, code_values
from bitlathe.formats.functions import Function
from bitlathe.ir.expr import Expr, lift, lookup, pick, select
from bitlathe.ir.types import f32, i32, u8, u32


def level_at(code: Expr, element: Element, column: Expr) -> Expr:
    """The f32 value that a packed code, or a window, gives a column. It takes any number of lanes."""
    if isinstance(element, Function):
        return _result(element, code, column).bitcast(i32).cast(f32)
    if not isinstance(element, Codebook):
        return value_of(code, element)
    place = _vector(element, code, column) * element.length + (column % element.length).cast(u32)
    grid = grid_of(element)
    if grid and grid.exact and grid.fits_bytes:  # One look-up then serves four neighbours.
        word = lookup(_table(element, 0).view(np.uint32), place >> 2)
        level = (word << 24 - (place & 3) * 8).bitcast(i32) >> 24
        level = level.cast(f32) * grid.unit
    else:
        level = lookup(code_values(element)[: element.length << element.index_bits], place)
    if not element.signs:
        return level
    return (level.bitcast(u32) ^ _signs(element, code) >> (column % element.size).cast(u32) << 31).bitcast(f32)


def bytes_at(code_at: Callable[[Expr], Expr], element: Element, grid: Grid, bias: int, column: Expr) -> Expr:
    """The grid's integers plus a bias, as bytes: for each lane, those of four columns from this one."""
    if not isinstance(element, Codebook):
        integers = (_integer(code_at(column + at), element, grid, bias, column + at) for at in range(BYTES_PER_LANE))
        return _joined([*integers], 8)
    table, code = _table(element, bias), code_at(column)
    if element.length == 8:
        both = lookup(table.view(np.uint64), _vector(element, code, column)).bitcast(u32)
        low, high = (pick(both, range(half, both.lanes, 2)) for half in (0, 1))
        vectors = select((column % 8).equals(0), low, high).bitcast(u8)
    else:
        words, starts = table.view(f"u{element.length}").astype(np.uint32), range(0, BYTES_PER_LANE, element.length)
        vectors = _joined([lookup(words, _vector(element, code_at(column + at), column + at)) for at in starts], 16)
    if not element.signs:
        return vectors
    signs = _signs(element, code) | (_signs(element, code_at(column + 2)) << 2 if element.size == 2 else 0)
    spread = pick(signs.bitcast(u8), np.arange(vectors.lanes) // BYTES_PER_LANE * BYTES_PER_LANE)
    own = (lift(0x08040201, u32) << (column % element.size).cast(u32)).broadcast(code.lanes).bitcast(u8)
    return select((spread & own).equals(own), lift(2 * bias % 256, u8) - vectors, vectors)


def _joined(parts: list[Expr], bits: int) -> Expr:
    return reduce(operator.or_, (part << at * bits for at, part in enumerate(parts))).bitcast(u8)


def _integer(index: Expr, element: Element, grid: Grid, bias: int, column: Expr) -> Expr:
    """One of the grid's integers plus a bias, in the lowest byte of a word."""
    if not (function := function_of(element)):
        return lookup(_table(element, bias).astype(np.uint32), index)
    whole = _result(function, index, column).bitcast(i32) >> int(grid.unit).bit_length() - 1
    biased = (whole + bias).bitcast(u32)
    return biased if grid.lowest + bias >= 0 else biased & 0xFF


def _result(function: Function, code: Expr, column: Expr) -> Expr:
    chosen, *others = function.apply(code, lambda number: lift(number, u32))
    for place, other in enumerate(others, start=1):
        chosen = select((column % function.size).equals(place), other, chosen)
    return chosen.broadcast(max(chosen.lanes, code.lanes))


def _vector(element: Codebook, code: Expr, column: Expr) -> Expr:
    """The number of the vector that holds a column."""
    start = (column % element.size // element.length * element.index_bits).cast(u32)
    return (code >> start if element.size > element.length else code) & (1 << element.index_bits) - 1


def _signs(element: Codebook, code: Expr) -> Expr:
    """A bit for each value of a code, which is set if that is negated. Any above those may be set too."""
    signs = code >> element.first_sign
    return signs if element.signs == "each" else signs ^ signs << 1  # See `as_packed`.


@lru_cache(maxsize=64)
def _table(element: Element, bias: int) -> Array:
    """The grid's integers plus a bias, as bytes. A codebook's negated vectors are left out."""
    grid = grid_of(element)
    assert grid
    count = element.length << element.index_bits if isinstance(element, Codebook) else None
    return np.add(grid.integers[:count], bias).astype(np.uint8)
