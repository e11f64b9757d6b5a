"""Every way from a format's codes to a CPU instruction's operands, and the choice among them by cost."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Final

from bitlathe.decode.grid import BYTE_PEAK, Grid, grid_of, is_factored, longest_segment, xor_halves
from bitlathe.decode.lanewise import fits_half, function_of, reach_of
from bitlathe.decode.packing import Packing, derive_packing
from bitlathe.decode.recipe import BYTES_PER_LANE, Recipe, Route, fields_of
from bitlathe.formats.codebooks import Codebook, Radix, Tables
from bitlathe.formats.elements import Element, Float
from bitlathe.formats.format import Format, Shape
from bitlathe.ir.types import f32, float_type, i16, u8
from bitlathe.targets.cpu import Cpu

_TYPICAL_ROWS: Final = 4  # One packing serves every batch. It is chosen for this one, where decoding still counts.
_FLOAT_DRAG: Final = 1.3  # Float operations wait longer for each other, so fewer run in a cycle. Measured on Zen 3.
_TYPICAL_SEGMENT: Final = 32
_FACTORING_OPERATIONS: Final = 11  # Four for the significands, three for the powers, and two for each half's products.
_SCALING_OPERATIONS: Final = 4  # To widen, convert and scale a segment's sums, and add them to the totals.
_WORD_OPERATIONS: Final = 3  # To take a code out of the one or two words that hold it.
_SIGN_OPERATIONS: Final = 6  # To spread four sign bits over their bytes, and negate those.


@lru_cache(maxsize=256)
def packing_for(shape: Shape, format: Format, cpu: Cpu) -> Packing:
    """Rows are padded to the widest panel, and columns to whole groups or else to a trip of the inner loop."""
    recipe, width = derive_recipe(format, cpu), format.block(shape)[1]
    step = BYTES_PER_LANE if not format.element.is_wide or recipe.instruction.depth > 1 else 1
    columns = width if width < shape[1] else cpu.family.unrolled_steps * step
    return derive_packing(
        shape, format, recipe, (recipe.instruction.rows * cpu.family.widest_panel, columns), spares=True
    )


@lru_cache(maxsize=256)
def derive_recipe(format: Format, target: Cpu) -> Recipe:
    bits = format.element.bits
    if format.element.is_wide:
        own = (each for each in target.family.instructions if each.weights.element == float_type(format.element))
        return Recipe(next(own, target.fma), None, Route.STORED, 0, 0 if bits == 32 else 1.5 * BYTES_PER_LANE)
    grids = [grid_of(format.element, is_centred) for is_centred in (False, bool(format.zero or format.minimum))]
    element, recipes = format.element, list[Recipe]()
    if element.size == 1 and element.index_bits <= 8:
        recipes += (recipe for grid in grids for recipe in _from_codes(element, grid, target))
        recipes += _from_fields(element, target)
    if not element.is_scalar and not format.table:
        recipes += _from_words(element, grids[0], target)
    best = min(recipes, key=lambda recipe: _cost(recipe, format, target))
    return replace(best, word=u8) if target.family.architecture.shifts_bytes else best


def _from_codes(element: Element, grid: Grid | None, target: Cpu) -> Iterator[Recipe]:
    """The recipes that take a code as a whole, to count or to index a table. The first works on any target."""
    joining, shuffling = _joining_operations(element, target), None
    if grid and grid.fits_bytes:
        shuffling = 0 if grid.counts else target.shuffle_operations(u8, len(grid.integers))

    routes = {Route.TABLE: BYTES_PER_LANE * (1.5 + target.lookup_operations(f32, 1 << element.index_bits))}
    if isinstance(element, Float):
        routes = {Route.FIELDS: BYTES_PER_LANE * (8.5 if fits_half(element) else 5.5)}
    if grid and grid.exact and shuffling is not None:
        routes[Route.INTEGERS] = shuffling + BYTES_PER_LANE * 2.5
    route = min(routes, key=routes.__getitem__)
    yield Recipe(target.fma, grid, route, 0, joining + routes[route])
    for instruction in target.family.instructions:
        if grid and shuffling is not None and grid.suits(instruction):
            steps = BYTES_PER_LANE // instruction.depth
            widening = steps * (steps > 1) + bool(grid.counts and grid.lowest + grid.bias(instruction))
            own = joining + shuffling
            if xor_halves(element, grid, grid.bias(instruction)):
                own = _shifting_operations(element.bits, element.bits, target) + 3
            yield Recipe(instruction, grid, route, own + widening, joining + routes[route])


def _from_fields(element: Element, target: Cpu) -> Iterator[Recipe]:
    """The recipes that take a whole vector of small floats apart at once."""
    family, joining = target.family, _joining_operations(element, target)
    if isinstance(element, Float) and fits_half(element) and family.widen_halves:
        yield Recipe(target.fma, None, Route.HALVES, 0, joining + 2 * 4 + BYTES_PER_LANE, family.widen_halves)
    if is_factored(element) and (multiply := family.multiply_bytes) and target.shuffle(u8, 16):
        own = joining + _FACTORING_OPERATIONS
        for instruction in (each for each in family.instructions if each.weights.element == i16):
            yield Recipe(instruction, grid_of(element), Route.FACTORS, own, own + BYTES_PER_LANE * 2.5, multiply)


def _from_words(element: Element, grid: Grid | None, target: Cpu) -> Iterator[Recipe]:
    """The recipes that take one code in each lane, and look it up in memory or apply a function to it."""
    function, gather = function_of(element), target.lookup_operations(f32, 1 << 16)
    taking = _WORD_OPERATIONS * BYTES_PER_LANE / element.size
    if function:
        route, floats = Route.COMPUTED, taking + BYTES_PER_LANE * (len(function.steps) / element.size + 1)
        integers = floats + 2 * BYTES_PER_LANE
    else:
        length, signs = (element.length, element.signs) if isinstance(element, Codebook) else (1, None)
        signing = _SIGN_OPERATIONS * bool(signs)
        route, floats = Route.TABLE, taking + BYTES_PER_LANE * gather + signing
        integers = taking + (gather + 2) * BYTES_PER_LANE / length + signing
    has_bytes = bool(grid and grid.fits_bytes and (grid.exact or not function))
    if has_bytes and grid and grid.exact and integers + BYTES_PER_LANE * 2.5 < floats:
        route, floats = Route.INTEGERS, integers + BYTES_PER_LANE * 2.5
    yield Recipe(target.fma, grid, route, 0, floats, in_words=True)
    for instruction in target.family.instructions:
        if has_bytes and grid and grid.suits(instruction):
            steps = BYTES_PER_LANE // instruction.depth
            yield Recipe(instruction, grid, route, integers + (steps + 1) * (steps > 1), floats, in_words=True)


def _joining_operations(element: Element, target: Cpu) -> float:
    """A shift and a mask for each byte that an index lies in, and one operation to join two."""
    if isinstance(element, Radix):
        return 3 * (element.radix - 1) - 1
    if isinstance(element, Tables):
        return _shifting_operations(element.bits, element.bits, target) + 1
    return _shifting_operations(element.bits, element.index_bits, target)


def _shifting_operations(step: int, bits: int, target: Cpu) -> float:
    """The mean operations to extract a field of so many `bits`, where one starts at every `step` bits."""
    starts = [field * step % 8 for field in range(fields_of(step))]
    if target.family.architecture.shifts_bytes:  # A shift then masks what lies above a field.
        return sum(4 if start + bits > 8 else (start > 0) + (start + bits < 8) for start in starts) / len(starts)
    return sum(5 if start + bits > 8 else (start > 0) + (bits < 8) for start in starts) / len(starts)


def streaming_share(format: Format, activations: Format, target: Cpu, rows: float) -> float:
    """How many times as fast as memory delivers a weight so many rows can decode and multiply it."""
    recipe, shape = derive_recipe(format, target), (target.lanes, 1 << 12)
    further = _multiplying(recipe, format, target, min(round(reach_of(activations)), BYTE_PEAK - 1)) if rows > 1 else 0
    cycles = (_cost(recipe, format, target, rows=1) + (rows - 1) * further) / target.family.vector_ports
    nbytes = format.bits_per_element(shape) * BYTES_PER_LANE * target.lanes / 8
    return nbytes / (target.levels[-1].bandwidth / target.cores) / cycles


def _cost(recipe: Recipe, format: Format, target: Cpu, rows: int = _TYPICAL_ROWS) -> float:
    instruction = recipe.instruction
    decoding = recipe.operations(instruction) * BYTES_PER_LANE / instruction.depth
    return decoding * (1 if instruction.is_integer else _FLOAT_DRAG) + rows * _multiplying(recipe, format, target)


def _multiplying(recipe: Recipe, format: Format, target: Cpu, activation_peak: int = BYTE_PEAK - 1) -> float:
    """The operations to multiply a decoded vector of codes by one row of activations."""
    instruction = recipe.instruction
    operations = target.occupancy(instruction) * BYTES_PER_LANE / instruction.depth
    if not (recipe.grid and instruction.is_integer):
        return operations * _FLOAT_DRAG
    segment = longest_segment(format.block((1, _TYPICAL_SEGMENT))[1], recipe.grid, instruction, activation_peak)
    return operations + _SCALING_OPERATIONS * BYTES_PER_LANE / segment
