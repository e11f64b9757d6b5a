"""How a format's codes become operands on a target: every way that exists, and the choice among them by cost.

Every way starts from a vector with one code in each byte, shifted and masked out of a block. Costs are vector
operations for one such vector, which is `BYTES_PER_LANE` columns of a strip.
"""

import math
from dataclasses import dataclass
from enum import Enum
from typing import Final

from bitlathe.decode.grid import BYTE_PEAK, Grid, grid_of, longest_segment
from bitlathe.decode.lanewise import fits_half
from bitlathe.formats.elements import Float
from bitlathe.formats.format import Format
from bitlathe.ir.expr import Intrinsic
from bitlathe.ir.layout import Axis, Layout, spatial
from bitlathe.ir.types import f32, u8
from bitlathe.targets.cpu import Cpu, Instruction

BYTES_PER_LANE: Final = 4
_TYPICAL_ROWS: Final = 4  # One packing serves every batch. It is chosen for this one, where decoding still counts.
_TYPICAL_SEGMENT: Final = 32
_SCALING_OPERATIONS: Final = 4  # To widen, convert and scale a segment's sums, and add them to the totals.


class Route(Enum):
    """From codes to f32."""

    STORED = "read as floats"
    INTEGERS = "converted from integers"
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
    widen_halves: Intrinsic | None = None

    @property
    def layout(self) -> Layout:
        """Of a vector of codes. Spare bytes of a slot take further steps of k."""
        operand = self.instruction.weights
        if self.route is Route.STORED:
            return operand.layout
        if self.route is Route.HALVES:  # Each half of the vector is then converted to one of f32.
            return spatial(1, 2, axis=Axis.BYTE).repeat(1, 2) * operand.layout
        return spatial(1, operand.element.nbytes, axis=Axis.BYTE) * operand.layout

    @property
    def bias(self) -> int:
        return self.grid.bias(self.instruction) if self.grid and self.instruction.is_integer else 0

    def operations(self, instruction: Instruction) -> float:
        """For one operand of the instruction."""
        own = self.integer_operations if instruction.is_integer else self.float_operations
        return own * instruction.depth / BYTES_PER_LANE


def fields_of(bits: int) -> int:
    """The fewest codes that fill whole bytes."""
    return 8 // math.gcd(bits, 8)


def derive_recipe(format: Format, target: Cpu) -> Recipe:
    element, fma = format.element, target.fma
    if element.bits > 8:
        return Recipe(fma, None, Route.STORED, 0, 0 if element.bits == 32 else 1.5 * BYTES_PER_LANE)
    joining, offsets = _joining_operations(element.bits), bool(format.zero or format.minimum)
    grid = grid_of(element, offsets)
    shuffling = None if grid is None else 0 if grid.counts else target.shuffle_operations(u8, len(grid.integers))

    routes = {Route.TABLE: BYTES_PER_LANE * (1.5 + target.lookup_operations(f32, 1 << element.bits))}
    if isinstance(element, Float):
        routes = {Route.FIELDS: BYTES_PER_LANE * (8.5 if fits_half(element) else 5.5)}
    if grid and grid.exact and shuffling is not None:
        routes[Route.INTEGERS] = shuffling + BYTES_PER_LANE * 2.5
    route = min(routes, key=routes.__getitem__)
    recipes = [Recipe(fma, grid, route, 0, joining + routes[route])]
    if isinstance(element, Float) and fits_half(element) and (widen := target.family.widen_halves):
        recipes.append(Recipe(fma, None, Route.HALVES, 0, joining + 2 * 4 + BYTES_PER_LANE, widen))
    for instruction in target.family.instructions:
        if grid and shuffling is not None and grid.suits(instruction):
            steps = BYTES_PER_LANE // instruction.depth
            widening = steps * (steps > 1) + bool(grid.counts and grid.lowest + grid.bias(instruction))
            recipes.append(Recipe(instruction, grid, route, joining + shuffling + widening, joining + routes[route]))
    return min(recipes, key=lambda recipe: _cost(recipe, format, target))


def _joining_operations(bits: int) -> float:
    """A shift and a mask for each byte that a field lies in, and one operation to join two."""
    starts = [field * bits % 8 for field in range(fields_of(bits))]
    return sum(5 if start + bits > 8 else (start > 0) + (bits < 8) for start in starts) / len(starts)


def _cost(recipe: Recipe, format: Format, target: Cpu) -> float:
    instruction = recipe.instruction
    multiplying = target.occupancy(instruction) * BYTES_PER_LANE / instruction.depth
    if recipe.grid and instruction.is_integer:
        group = format.block((1, _TYPICAL_SEGMENT))[1]
        segment = longest_segment(group, recipe.grid, instruction, BYTE_PEAK - 1)
        multiplying += _SCALING_OPERATIONS * BYTES_PER_LANE / segment
    return recipe.operations(instruction) * BYTES_PER_LANE / instruction.depth + _TYPICAL_ROWS * multiplying
