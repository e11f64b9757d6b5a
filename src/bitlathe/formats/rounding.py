"""Rounding f32 values to an element of at most 8 bits: to the nearest, ties to even, and saturating."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Final

import numpy as np

from bitlathe.formats.codec import Array
from bitlathe.formats.elements import Element, Float, Int, Table, declared_values
from bitlathe.formats.format import Format

_EXPONENT_BITS: Final = 0x7F800000
_COMPARED_LEVELS: Final = 32  # Up to so many, comparing with every boundary is faster than a binary search.


@dataclass(frozen=True, slots=True)
class Levels:
    """The values that rounding can give, in ascending order."""

    values: Array
    codes: Array
    step: float | None  # If they are evenly spaced.

    @property
    def lowest(self) -> float:
        return float(self.values[0])

    @property
    def highest(self) -> float:
        return float(self.values[-1])

    @property
    def boundaries(self) -> Array:
        """The midpoints between neighbouring levels."""
        return np.asarray(self.values[:-1] / 2 + self.values[1:] / 2)


@lru_cache(maxsize=256)
def levels_of(element: Element) -> Levels:
    values = declared_values(element)
    # Two's complement has one more code below zero than above. At 8 bits it is not worth a lopsided grid.
    codes = np.flatnonzero(np.isfinite(values))[element == Int(8) :]
    distinct, first = np.unique(values[codes], return_index=True)
    step = 1 if isinstance(element, Int) else element.step if isinstance(element, Table) else None
    return Levels(distinct, codes[first].astype(np.uint8), step)


def is_signed(format: Format) -> bool:
    """Whether neighbouring entries can differ in sign."""
    return format.element.is_wide or bool(format.zero or format.minimum) or levels_of(format.element).lowest < 0


def shortfall_of(element: Element) -> float:
    """How far a scale may fall short of the one that was wanted: more than rounding a normal bf16, or e4m3, does."""
    return 2**-7 if element.is_wide else 2**-3


def nearest_codes(values: Array, element: Element) -> Array:
    levels = levels_of(element)
    if isinstance(element, Float) and element.signed:
        shifted, shifter = _shifted(values, element)
        binade = (shifter.view(np.int32) >> 23) - (151 - element.bias - element.mantissa)
        codes = (shifted.view(np.int32) - shifter.view(np.int32) + (binade << element.mantissa)).astype(np.uint8)
        negative = np.signbit(values) & (codes > 0) if element.specials == "fnuz" else np.signbit(values)
        return np.asarray(codes | negative.view(np.uint8) << np.uint8(element.bits - 1))
    if levels.step:
        above_lowest = nearest_values(values, element) - np.float32(levels.lowest)
        steps = above_lowest if isinstance(element, Int) else np.rint(above_lowest / np.float32(levels.step))
        return np.asarray(steps.astype(np.uint8) + levels.codes[0])
    return np.asarray(levels.codes.take(_ranks(values, levels)))


def nearest_values(values: Array, element: Element) -> Array:
    levels = levels_of(element)
    if isinstance(element, Float) and element.signed:
        shifted, shifter = _shifted(values, element)
        return np.asarray(np.copysign(shifted - shifter, values))
    if not levels.step or levels.lowest % levels.step:
        return np.asarray(levels.values.take(_ranks(values, levels)))
    clipped = values.clip(levels.lowest, levels.highest)
    step = np.float32(levels.step)
    return np.asarray(np.rint(clipped, out=clipped) if step == 1 else np.rint(clipped / step) * step)


def _shifted(values: Array, element: Float) -> tuple[Array, Array]:
    """Each magnitude plus a power of two whose last place is the element's there, so that the addition rounds it."""
    magnitudes = np.minimum(np.abs(values), np.float32(element.largest))
    binades = np.maximum(magnitudes.view(np.int32) & _EXPONENT_BITS, 128 - element.bias << 23)
    shifter = (binades + (23 - element.mantissa << 23)).view(np.float32)
    return magnitudes + shifter, shifter


def _ranks(values: Array, levels: Levels) -> Array:
    """The index of the level nearest to each value. A tie goes to the lower level."""
    boundaries = levels.boundaries
    if len(boundaries) >= _COMPARED_LEVELS:
        return np.searchsorted(boundaries, values)
    ranks = np.zeros(values.shape, np.uint8)
    for boundary in boundaries:
        ranks += (values > boundary).view(np.uint8)
    return ranks
