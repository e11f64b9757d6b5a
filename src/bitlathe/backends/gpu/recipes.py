"""How a weight is packed for a GPU's warps."""

import math
from functools import lru_cache

from bitlathe.decode.grid import grid_of
from bitlathe.decode.lanewise import fits_half
from bitlathe.decode.packing import Packing, derive_packing
from bitlathe.decode.recipe import Recipe, Route, fields_of
from bitlathe.formats.elements import Float, Int
from bitlathe.formats.format import Format, Shape
from bitlathe.ir.expr import ceil_div
from bitlathe.ir.layout import Axis
from bitlathe.ir.types import u32
from bitlathe.targets.nvidia import Gpu


@lru_cache(maxsize=256)
def packing_for(shape: Shape, format: Format, gpu: Gpu) -> Packing:
    """Columns are padded so that even the narrowest activations fill whole rows of banks, and whole transactions."""
    recipe, width = _recipe(format, gpu), format.block(shape)[1]
    fields = max((each.fields for each in gpu.instructions if each.inputs == format.element), default=1)
    hints = gpu.bank_row * fields, *(level.granule for level in gpu.levels)
    columns = math.lcm(width if width < shape[1] else 1, *hints, *(each.depth for each in gpu.instructions))
    return derive_packing(shape, format, recipe, (recipe.instruction.rows, columns))


def _recipe(format: Format, target: Gpu) -> Recipe:
    """One layout serves every instruction, since each can be given its activations in the order that suits it.

    A row's columns are dealt to its words in turn, and codes of under a byte lie two to a byte. A thread reads one
    granule of shared memory at a time: some rows, of as many words as follow each other in `mma`'s operand.
    """
    element, share = format.element, target.fma.weights.layout
    (rows, columns), nbytes = share.fragment.shape, ceil_div(element.bits, 8)
    slots, fields = u32.nbytes // nbytes, math.gcd(fields_of(element.bits), 2)
    words = columns // (slots * fields)
    across = math.gcd(words, 2)
    down = math.gcd(rows, ceil_div(target.levels[0].granule, across * u32.nbytes))
    layout = share.only(Axis.THREAD).repeat(rows // down, 1).spatial(1, slots, axis=Axis.SLOT)
    layout = layout.repeat(1, words // across).spatial(1, across).spatial(down, 1).spatial(1, fields, axis=Axis.FIELD)
    route, operations = Route.TABLE, 4.0  # For each weight, to make an operand of 16 bits.
    if element.bits > 8:
        route, operations = Route.STORED, 0
    elif isinstance(element, Int):
        route, operations = Route.INTEGERS, 2
    elif isinstance(element, Float):
        route, operations = (Route.HALVES, 3.5) if fits_half(element) else (Route.FIELDS, 7)
    grid = grid_of(element, bool(format.zero or format.minimum))
    return Recipe(target.fma, grid, route, 1 if grid and grid.counts else 4, operations, own_layout=layout)
