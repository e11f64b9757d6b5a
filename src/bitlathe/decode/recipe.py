"""How a format's codes become an instruction's operands. Each back end chooses among such recipes by their cost.

A recipe starts from a vector with one index in each byte, shifted and masked out of a block, or else with one in each
word. Costs are vector operations for `BYTES_PER_LANE` columns of a strip.
"""

import math
from dataclasses import dataclass
from enum import Enum
from typing import Final

from bitlathe.decode.grid import Grid
from bitlathe.ir.expr import Intrinsic
from bitlathe.ir.layout import Axis, Layout, spatial
from bitlathe.ir.types import DType, u32
from bitlathe.targets.instruction import Instruction

BYTES_PER_LANE: Final = 4


class Route(Enum):
    """From codes to f32. With FACTORS, integer operands are made on the way."""

    STORED = "read as floats"
    INTEGERS = "converted from integers"
    FACTORS = "multiplied out from their fields"
    HALVES = "fields shifted into f16"
    FIELDS = "fields shifted into a float"
    TABLE = "looked up"
    COMPUTED = "computed by its function"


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
    in_words: bool = False  # Whether codes are packed in words. `layout` is then that of the bytes that they give.

    @property
    def layout(self) -> Layout:
        """The layout of a vector of codes. Spare bytes of a slot take further steps of k."""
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
