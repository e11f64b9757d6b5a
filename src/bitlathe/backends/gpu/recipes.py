"""How a weight is packed for a GPU's warps."""

import math
from functools import lru_cache

from bitlathe.decode.grid import grid_of
from bitlathe.decode.lanewise import fits_half
from bitlathe.decode.packing import Packing, derive_packing
from bitlathe.decode.recipe import Recipe, Route
from bitlathe.formats.elements import Float, Int
from bitlathe.formats.format import Format, Shape
from bitlathe.ir.layout import Axis, Layout, repeat, spatial
from bitlathe.targets.nvidia import Gpu
from bitlathe.targets.ptx import SWIZZLE_BYTES


@lru_cache(maxsize=256)
def packing_for(shape: Shape, format: Format, gpu: Gpu) -> Packing:
    """Columns are padded so that even activations of a byte each fill the rows of a swizzled tile."""
    recipe, width = _recipe(format, gpu), format.block(shape)[1]
    columns = math.lcm(width if width < shape[1] else 1, SWIZZLE_BYTES)
    return derive_packing(shape, format, recipe, (recipe.instruction.rows, columns))


def _recipe(format: Format, target: Gpu) -> Recipe:
    """One layout serves every instruction, since each can be given its activations in the order that suits it.

    A thread's share is read 16 bytes at a time, so wider elements take several steps.
    """
    element, slots = format.element, min(32 // format.element.bits, 4)
    row_threads, _, column_threads, _ = target.fma.weights.layout.digits
    words = spatial(1, 4 // slots).spatial(slots, 1).spatial(1, slots, axis=Axis.SLOT)  # In the order of `mma`'s.
    layout = Layout(2, (row_threads, *repeat(4 // slots, 1).digits, column_threads)) * words
    route, operations = Route.TABLE, 4.0  # For each weight, to make an operand of 16 bits.
    if element.bits > 8:
        route, operations = Route.STORED, 0
    elif isinstance(element, Int):
        route, operations = Route.INTEGERS, 2
    elif isinstance(element, Float):
        route, operations = (Route.HALVES, 3.5) if fits_half(element) else (Route.FIELDS, 7)
    grid = grid_of(element, bool(format.zero or format.minimum))
    return Recipe(target.fma, grid, route, 1 if grid and grid.counts else 4, operations, own_layout=layout)
