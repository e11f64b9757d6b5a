"""An element's values as small integers times a unit, and which integer instruction can sum them for how long.

Operands carry a bias that makes them unsigned. A sum starts at minus the bias times the sum of its activations, and may
wrap on the way, so only the centred result must fit.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Final

import numpy as np

from bitlathe.formats.codebooks import Trellis
from bitlathe.formats.codec import Array
from bitlathe.formats.elements import Element, Float, Int, code_values
from bitlathe.locks import cached_property
from bitlathe.targets.instruction import Instruction

BYTE_PEAK: Final = 128  # No activation's integer is larger in magnitude.
_SHUFFLED_BITS: Final = 4  # Of the index of one shuffle of bytes, on any CPU.
_ROUNDED_ENTRIES: Final = 16  # A longer table is too fine to survive rounding.
_ROUNDED_SHARE: Final = 1 / 4  # Of the least gap in a table: the most that rounding may move an entry.


@dataclass(frozen=True)
class Grid:
    """An index's value is `(integers[index] + centre) * unit`, or if not `exact`, nearly that."""

    integers: tuple[int, ...]
    unit: float = 1
    centre: int = 0
    exact: bool = True

    def __hash__(self) -> int:
        return hash((self.lowest, self.highest))  # A codebook's integers are many.

    @cached_property
    def lowest(self) -> int:
        return min(self.integers)

    @cached_property
    def highest(self) -> int:
        return max(self.integers)

    @property
    def peak(self) -> int:
        return max(-self.lowest, self.highest)

    @property
    def fits_bytes(self) -> bool:
        return self.highest - self.lowest < 2 * BYTE_PEAK

    @cached_property
    def counts(self) -> bool:
        """Whether each code is its integer's distance from the lowest, and so needs no table."""
        return self.integers == tuple(range(self.lowest, self.lowest + len(self.integers)))

    def bias(self, instruction: Instruction) -> int:
        """What is added to an integer in an operand. One that is never negative needs no sign extended."""
        return -self.lowest if instruction.weights.element.holds(0, self.highest - self.lowest) else 0

    def suits(self, instruction: Instruction) -> bool:
        """Whether its integers can be the instruction's weights, whatever the activations."""
        if not instruction.is_integer or not instruction.activations.element.holds(-BYTE_PEAK, BYTE_PEAK - 1):
            return False
        lowest, highest = self.lowest + self.bias(instruction), self.highest + self.bias(instruction)
        pair = 2 * max(-lowest, highest) * BYTE_PEAK
        return instruction.weights.element.holds(lowest, highest) and pair <= (instruction.saturation or pair)

    def safe_run(self, instruction: Instruction, activation_peak: int) -> int:
        """The most columns whose sum is sure to fit, once the bias has been taken away."""
        step = self.peak * activation_peak * (instruction.depth // instruction.slots)
        return ((1 << instruction.sums.element.bits - 1) - 1) // step * instruction.depth


@lru_cache(maxsize=256)
def grid_of(element: Element, is_centred: bool = False) -> Grid | None:
    """An element's grid, or None if small integers cannot stand for its values.

    Centring an unsigned integer doubles its safe run. That needs a format with offsets, to add the centre to.
    """
    if element.is_wide:
        return None
    values = np.nan_to_num(code_values(element).astype(float), posinf=0, neginf=0)
    if isinstance(element, Int):
        centre = (1 << element.bits - 1) * (is_centred and not element.signed)
        return Grid(tuple(int(value) - centre for value in values), centre=centre)

    fractions = [Fraction(value) for value in np.unique(values) if value]
    unit = min(Fraction(part.numerator & -part.numerator, part.denominator) for part in fractions)
    if is_factored(element) or (values.min() / unit >= -BYTE_PEAK and values.max() / unit < BYTE_PEAK):
        return Grid(tuple((values / float(unit)).astype(int).tolist()), float(unit))
    is_short = len(values) <= _ROUNDED_ENTRIES and element.size == 1
    return _rounded(values) if is_short and not isinstance(element, Float) else None


def xor_halves(element: Element, grid: Grid, bias: int) -> tuple[Array, Array] | None:
    """Two short tables for a trellis, if its integers are the XOR of one by a code and one by the code that follows.

    That is so if the states' levels are each other's mirror images. It saves joining the codes into a window.
    """
    if not isinstance(element, Trellis) or not element.bits <= _SHUFFLED_BITS < element.index_bits <= 2 * element.bits:
        return None
    by_state = (np.array(grid.integers) + bias).astype(np.uint8).reshape(-1, 1 << element.bits)
    own, following = by_state[0], by_state[:, 0] ^ by_state[0, 0]
    return (own, np.resize(following, len(own))) if (own ^ following[:, None] == by_state).all() else None


def is_factored(element: Element) -> bool:
    """Whether its integers are products of two bytes: a significand, and a signed power of two from a table of 16."""
    return isinstance(element, Float) and element.exponent <= 3


def _rounded(values: Array) -> Grid | None:
    """Round a table to int8, or to fewer bits if that is as near, since smaller integers multiply faster."""
    peak, most = np.abs(values).max(), BYTE_PEAK - 1
    steps = (peak / np.append(np.arange(1, most // 2, 1 / 16), most)).astype(np.float32).astype(float)[:, None]
    errors = np.abs(np.rint(values / steps) * steps - values).max(axis=1)
    allowed = min(steps[-1, 0] / 2, _ROUNDED_SHARE * np.diff(np.unique(values)).min())
    step = next(iter(steps[errors <= allowed, 0]), None)
    return None if step is None else Grid(tuple(map(int, np.rint(values / step))), float(step), exact=False)


def longest_segment(columns: int, grid: Grid, instruction: Instruction, activation_peak: int) -> int:
    """The longest safe run of whole steps that divides `columns`."""
    longest = min(columns, grid.safe_run(instruction, activation_peak))
    small = [length for length in range(1, math.isqrt(columns) + 1) if columns % length == 0]
    lengths = (*small, *(columns // length for length in small))
    return max(length for length in lengths if length <= longest and length % instruction.depth == 0)
