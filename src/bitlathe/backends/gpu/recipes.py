"""How a weight is packed for a GPU's warps."""

import math
from functools import lru_cache
from typing import Final

from bitlathe.decode.grid import grid_of
from bitlathe.decode.lanewise import fits_half, function_of
from bitlathe.decode.packing import Packing, derive_packing
from bitlathe.decode.recipe import Recipe, Route, fields_of
from bitlathe.formats.codebooks import Radix
from bitlathe.formats.elements import Element, Float, Int
from bitlathe.formats.format import Format, Shape
from bitlathe.ir.expr import ceil_div
from bitlathe.ir.layout import Axis, spatial
from bitlathe.ir.types import u32
from bitlathe.targets.nvidia import Gpu

_BY_LANE: Final = 8  # Operations for each weight.
_FREE_ROWS: Final = 16  # Tensor cores multiply so many while the next weights are decoded.
_LANES_PER_CYCLE: Final = 128  # A multiprocessor issues an instruction for each of four warps.


@lru_cache(maxsize=256)
def packing_for(shape: Shape, format: Format, gpu: Gpu) -> Packing:
    """Columns are padded so that even the narrowest activations fill whole rows of banks, and whole transactions."""
    recipe, width = _recipe(format, gpu), format.block(shape)[1]
    fields = max((each.fields for each in gpu.instructions if each.inputs == format.element), default=1)
    hints = gpu.bank_row * fields, *(level.granule for level in gpu.levels)
    columns = math.lcm(width if width < shape[1] else 1, *hints, *(each.depth for each in gpu.instructions))
    return derive_packing(shape, format, recipe, (recipe.instruction.rows, columns))


def streaming_share(format: Format, gpu: Gpu, rows: float) -> float:
    """How many times as fast as memory delivers a weight the multiprocessors can decode it, for so many rows."""
    weights = gpu.multiprocessors * _LANES_PER_CYCLE / max(_recipe(format, gpu).float_operations, 1)
    return weights * format.bits_per_element((1, 1 << 12)) / 8 / gpu.levels[-1].bandwidth / max(rows / _FREE_ROWS, 1)


def is_read_by_lane(element: Element) -> bool:
    """Whether a thread decodes it a column at a time, with a lane for each row, and not by whole words of codes."""
    return not element.is_scalar or isinstance(element, Radix)


def _recipe(format: Format, target: Gpu) -> Recipe:
    """One layout serves every instruction, since each can be given its activations in the order that suits it.

    A row's columns are dealt to its words in turn, and codes of under a byte lie two to a byte. A thread reads one
    granule of shared memory at a time: some rows, of as many words as follow each other in `mma`'s operand.
    """
    element, share = format.element, target.fma.weights.layout
    if is_read_by_lane(element):
        in_words, layout = not format.table and not element.is_scalar, spatial(share.shape[0], 1)
        route = Route.COMPUTED if function_of(element) else Route.TABLE
        return Recipe(target.fma, None, route, _BY_LANE, _BY_LANE, own_layout=layout, in_words=in_words)
    (rows, columns), nbytes = share.fragment.shape, ceil_div(element.bits, 8)
    slots, fields = u32.nbytes // nbytes, math.gcd(fields_of(element.bits), 2)
    words = columns // (slots * fields)
    across = math.gcd(words, 2)
    down = math.gcd(rows, ceil_div(target.levels[0].granule, across * u32.nbytes))
    layout = share.only(Axis.THREAD).repeat(rows // down, 1).spatial(1, slots, axis=Axis.SLOT)
    layout = layout.repeat(1, words // across).spatial(1, across).spatial(down, 1).spatial(1, fields, axis=Axis.FIELD)
    route, operations = Route.TABLE, 4.0  # For each weight, to make an operand of 16 bits.
    if element.is_wide:
        route, operations = Route.STORED, 0
    elif isinstance(element, Int):
        route, operations = Route.INTEGERS, 2
    elif isinstance(element, Float):
        route, operations = (Route.HALVES, 3.5) if fits_half(element) else (Route.FIELDS, 7)
    grid = grid_of(element, bool(format.zero or format.minimum))
    return Recipe(target.fma, grid, route, 1 if grid and grid.counts else 4, operations, own_layout=layout)
