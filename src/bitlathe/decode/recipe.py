"""How a format's codes become operands on a target: every way that exists, and the choice among them by cost.

Every way starts from a vector with one code in each byte, shifted and masked out of a block. Costs are vector
operations for one such vector, which is `BYTES_PER_LANE` columns of a strip.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from typing import Final

from bitlathe.decode.grid import BYTE_PEAK, Grid, grid_of, is_factored, longest_segment
from bitlathe.decode.lanewise import fits_half
from bitlathe.formats.elements import Element, Float, Int
from bitlathe.formats.format import Format
from bitlathe.ir.expr import Intrinsic
from bitlathe.ir.layout import Axis, Layout, repeat, spatial
from bitlathe.ir.types import DType, f32, float_type, i16, u8, u32
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.instruction import Instruction
from bitlathe.targets.nvidia import Gpu

BYTES_PER_LANE: Final = 4
_TYPICAL_ROWS: Final = 4  # One packing serves every batch. It is chosen for this one, where decoding still counts.
_FLOAT_DRAG: Final = 1.3  # Float operations wait longer for each other, so fewer run in a cycle. Measured on Zen 3.
_TYPICAL_SEGMENT: Final = 32
_FACTORING_OPERATIONS: Final = 11  # Four for the significands, three for the powers, and two for each half's products.
_SCALING_OPERATIONS: Final = 4  # To widen, convert and scale a segment's sums, and add them to the totals.


class Route(Enum):
    """From codes to f32. With FACTORS, integer operands are made on the way."""

    STORED = "read as floats"
    INTEGERS = "converted from integers"
    FACTORS = "multiplied out from their fields"
    HALVES = "fields shifted into f16"
    FIELDS = "fields shifted into a float"
    TABLE = "looked up"


@dataclass(frozen=True, slots=True)
class Recipe:
    instruction: Instruction  # The one that the layout is made for. If it is an integer one, there is a grid.
    grid: Grid | None
    route: Route
    integer_operations: float
    float_operations: float  # Not counting the scale.
    helper: Intrinsic | None = None  # The one that its route needs.
    word: DType = u32  # The narrowest that the target can shift.
    own_layout: Layout | None = None  # If it is not made from the instruction's by its route.

    @property
    def layout(self) -> Layout:
        """Of a vector of codes. Spare bytes of a slot take further steps of k."""
        operand = self.instruction.weights
        if self.own_layout or self.route is Route.STORED:
            return self.own_layout or operand.layout
        if self.route is Route.HALVES:  # Each half of the vector is then converted to one of f32.
            return spatial(1, 2, axis=Axis.BYTE).repeat(1, 2) * operand.layout
        return spatial(1, operand.element.nbytes, axis=Axis.BYTE) * operand.layout

    @property
    def bias(self) -> int:
        is_biased = self.instruction.is_integer and self.route is not Route.FACTORS
        return self.grid.bias(self.instruction) if self.grid and is_biased else 0

    def operations(self, instruction: Instruction) -> float:
        """For one operand of the instruction."""
        if self.route is Route.STORED and instruction is self.instruction and instruction.depth > 1:
            return 0
        own = self.integer_operations if instruction.is_integer else self.float_operations
        return own * instruction.depth / BYTES_PER_LANE


def fields_of(bits: int) -> int:
    """The fewest codes that fill whole bytes."""
    return 8 // math.gcd(bits, 8)


def derive_recipe(format: Format, target: Cpu | Gpu) -> Recipe:
    if isinstance(target, Gpu):
        return _for_warps(format, target)
    bits = format.element.bits
    if bits > 8:
        own = (each for each in target.family.instructions if each.weights.element == float_type(format.element))
        return Recipe(next(own, target.fma), None, Route.STORED, 0, 0 if bits == 32 else 1.5 * BYTES_PER_LANE)
    grids = [grid_of(format.element, is_centred) for is_centred in (False, bool(format.zero or format.minimum))]
    recipes = [recipe for grid in grids for recipe in _from_codes(format.element, grid, target)]
    recipes += _from_fields(format.element, target)
    best = min(recipes, key=lambda recipe: _cost(recipe, format, target))
    return replace(best, word=u8) if target.family.architecture.shifts_bytes else best


def _for_warps(format: Format, target: Gpu) -> Recipe:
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


def _from_codes(element: Element, grid: Grid | None, target: Cpu) -> Iterator[Recipe]:
    """Those that take a code as a whole, to count or to index a table, and the one that works on any target."""
    joining, shuffling = _joining_operations(element.bits, target), None
    if grid and grid.fits_bytes:
        shuffling = 0 if grid.counts else target.shuffle_operations(u8, len(grid.integers))

    routes = {Route.TABLE: BYTES_PER_LANE * (1.5 + target.lookup_operations(f32, 1 << element.bits))}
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
            yield Recipe(instruction, grid, route, joining + shuffling + widening, joining + routes[route])


def _from_fields(element: Element, target: Cpu) -> Iterator[Recipe]:
    """Those that take a whole vector of small floats apart at once."""
    family, joining = target.family, _joining_operations(element.bits, target)
    if isinstance(element, Float) and fits_half(element) and family.widen_halves:
        yield Recipe(target.fma, None, Route.HALVES, 0, joining + 2 * 4 + BYTES_PER_LANE, family.widen_halves)
    if is_factored(element) and (multiply := family.multiply_bytes) and target.shuffle(u8, 16):
        own = joining + _FACTORING_OPERATIONS
        for instruction in (each for each in family.instructions if each.weights.element == i16):
            yield Recipe(instruction, grid_of(element), Route.FACTORS, own, own + BYTES_PER_LANE * 2.5, multiply)


def _joining_operations(bits: int, target: Cpu) -> float:
    """A shift and a mask for each byte that a field lies in, and one operation to join two."""
    starts = [field * bits % 8 for field in range(fields_of(bits))]
    if target.family.architecture.shifts_bytes:  # A shift then masks what lies above a field.
        return sum(4 if start + bits > 8 else (start > 0) + (start + bits < 8) for start in starts) / len(starts)
    return sum(5 if start + bits > 8 else (start > 0) + (bits < 8) for start in starts) / len(starts)


def _cost(recipe: Recipe, format: Format, target: Cpu) -> float:
    instruction = recipe.instruction
    multiplying = target.occupancy(instruction) * BYTES_PER_LANE / instruction.depth
    if recipe.grid and instruction.is_integer:
        group = format.block((1, _TYPICAL_SEGMENT))[1]
        segment = longest_segment(group, recipe.grid, instruction, BYTE_PEAK - 1)
        multiplying += _SCALING_OPERATIONS * BYTES_PER_LANE / segment
    operations = recipe.operations(instruction) * BYTES_PER_LANE / instruction.depth + _TYPICAL_ROWS * multiplying
    return operations * (1 if instruction.is_integer else _FLOAT_DRAG)
