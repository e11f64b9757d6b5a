"""Codes to values, values to codes, and a group's scale, in expressions that take any number of lanes."""

import math

import numpy as np

from bitlathe.decode.grid import Grid, grid_of
from bitlathe.formats.codebooks import Trellis
from bitlathe.formats.elements import E8M0, Element, Float, code_values
from bitlathe.formats.format import F32, Format
from bitlathe.formats.functions import Function
from bitlathe.formats.rounding import is_signed, levels_of, shortfall_of
from bitlathe.ir.expr import Expr, Op, binary, fma, lift, lookup, maximum, minimum, select
from bitlathe.ir.functions import round_even
from bitlathe.ir.types import DType, Kind, f16, f32, i32, u16, u32


def value_of(code: Expr, element: Element) -> Expr:
    """The f32 value of a finite code, or of any other index that gives one value. It is given as u32."""
    if function := function_of(element):
        return function.apply(code, lambda number: lift(number, u32))[0].bitcast(i32).cast(f32)
    if element == E8M0:
        return maximum((code << 23).bitcast(i32), 1 << 22).bitcast(f32)  # The least is a subnormal f32.
    if isinstance(element, Float):
        if fits_half(element):  # Its subnormals are common, and those of f32 are slow or flushed.
            return level_of(code, element) * unit_of(element)
        return widened(code, element, 0) * widening_unit(element, f32)
    grid = grid_of(element)
    if grid and grid.exact and grid.counts:
        integer = (code.bitcast(i32) + grid.lowest).cast(f32)
        return integer if grid.unit == 1 else integer * grid.unit
    values = code_values(element)
    steps = np.arange(len(values), dtype=np.float32) * (values[1] - values[0])
    if (steps + values[0] == values).all() and (np.diff(steps.astype(float)) == steps[1]).all():  # Nothing rounds.
        return fma(code.bitcast(i32).cast(f32), float(steps[1]), float(values[0]))
    return lookup(values, code)


def function_of(element: Element) -> Function | None:
    """The user's function that gives an element its values, if any does."""
    source = element.window if isinstance(element, Trellis) else element
    return source if isinstance(source, Function) else None


def level_of(code: Expr, element: Element) -> Expr:
    """A code's value in multiples of `unit_of(element)`, which may save a multiplication."""
    if isinstance(element, Float) and fits_half(element):
        return widened(code.cast(u16), element, 0).cast(f32)
    return value_of(code, element)


def unit_of(element: Element) -> float:
    return widening_unit(element, f16) if isinstance(element, Float) and fits_half(element) else 1


def fits_half(element: Float) -> bool:
    """Whether f16 has a finite value with the same fields for each of the element's."""
    return element.last_finite_code >> element.mantissa < 31


def widened(word: Expr, element: Float, start: Expr | int) -> Expr:
    """The f16 or f32, as wide as `word`, with the fields of the code at bit `start`. See `widening_unit`."""
    dtype, wide = (f16, Float(5, 10)) if word.dtype.bits == 16 else (f32, Float(8, 23))
    top = (word << lift(wide.bits - element.bits - start).cast(word.dtype)).bitcast(DType(Kind.INT, wide.bits))
    fields = (1 << element.bits - 1) - 1 << wide.mantissa - element.mantissa
    aligned = (top >> wide.exponent - element.exponent).bitcast(word.dtype)
    return (aligned & (1 << wide.bits - 1 | fields)).bitcast(dtype)


def widening_unit(element: Float, dtype: DType) -> float:
    """What makes up for the difference of the exponents' biases."""
    return float(2 ** ((15 if dtype == f16 else 127) - element.bias))


def nearest_integer(ratio: Expr, element: Element, least: float = -math.inf) -> Expr:
    """Round to an element that has an exact grid, ties to even and saturating. The result is its integer, as i32."""
    grid, levels = _exact_grid(element), levels_of(element)
    if isinstance(element, Float):
        shifted, shifter = _shifted(ratio, element)
        magnitude = ((shifted - shifter) * (1 / grid.unit)).cast(i32)
        return select(ratio < 0, 0 - magnitude, magnitude)
    clamped = minimum(maximum(ratio, max(levels.lowest, least)), levels.highest)
    return round_even(clamped if grid.unit == 1 else clamped * (1 / grid.unit)).cast(i32)


def nearest_code(ratio: Expr, element: Element) -> Expr:
    """Round to an element. The result is its code, as i32."""
    if not isinstance(element, Float):
        grid = grid_of(element)
        counts = grid and grid.exact and grid.counts
        return nearest_integer(ratio, element) - _exact_grid(element).lowest if counts else _searched(ratio, element)
    shifted, shifter = (part.bitcast(i32) for part in _shifted(ratio, element))
    binade = (shifter >> 23) - (151 - element.bias - element.mantissa)
    magnitude = shifted - shifter + (binade << element.mantissa)
    sign = ratio.bitcast(i32) >> 31 & 1 << element.bits - 1
    return magnitude | (select(magnitude.equals(0), lift(0, i32), sign) if element.specials == "fnuz" else sign)


def _searched(ratio: Expr, element: Element) -> Expr:
    """The nearest entry of a table, by bisection. A tie goes to the lower one."""
    levels, count = levels_of(element), 1 << element.bits
    boundaries = np.full(count, np.inf, np.float32)
    boundaries[: len(levels.values) - 1] = levels.boundaries
    rank = lift(0, u32)
    for step in (count >> halving + 1 for halving in range(element.bits)):
        rank = select(ratio > lookup(boundaries, rank + (step - 1)), rank + step, rank)
    return lookup(np.resize(levels.codes, count).astype(np.float32), rank).cast(i32)


def _shifted(ratio: Expr, element: Float) -> tuple[Expr, Expr]:
    """The magnitude plus a power of two whose last place is the element's there, so that the addition rounds it."""
    largest = int(np.float32(element.largest).view(np.int32))
    magnitude = minimum(ratio.bitcast(i32) & 0x7FFFFFFF, largest)
    binade = maximum(magnitude & 0x7F800000, 128 - element.bias << 23)
    shifter = (binade + (23 - element.mantissa << 23)).bitcast(f32)
    return magnitude.bitcast(f32) + shifter, shifter


def _exact_grid(element: Element) -> Grid:
    grid = grid_of(element)
    assert grid and grid.exact, f"{element} has no exact grid"
    return grid


def magnitude_bits(value: Expr) -> Expr:
    """Magnitudes order as their bits do, and compared so, a NaN wins and reaches the result."""
    return value.bitcast(i32) & 0x7FFFFFFF


def ratio_to(scale: Expr, value: Expr) -> Expr:
    """What is left to round. A group of zeros has a scale of zero."""
    return value / select(scale.equals(0), lift(1, f32), scale)


def reach_of(format: Format) -> float:
    """The largest magnitude among activations' levels. An f32 scale puts their peak at the highest, of either sign."""
    levels = levels_of(format.element)
    return levels.highest if format.scale == F32 else max(-levels.lowest, levels.highest)


def scale_for(peak: Expr, format: Format, outer: Expr | None = None) -> Expr:
    """A group's scale, from the bits of its largest magnitude and any outer scale. It is finite only if they are."""
    assert format.scale
    highest = levels_of(format.element).highest
    if outer is not None:
        return value_of(scale_code(peak, format, outer).bitcast(u32), format.scale.element) * outer
    if format.scale == F32:
        return peak.bitcast(f32) / highest
    return _power_of_two(peak, math.frexp(highest)[1] - 1)


def scale_code(peak: Expr, format: Format, outer: Expr | None) -> Expr:
    """The code of a group's 8-bit scale, as i32. Near zero it rounds up, as the encoder's does."""
    if outer is None:
        return scale_for(peak, format).bitcast(i32) >> 23
    assert format.scale
    element, wanted = format.scale.element, peak.bitcast(f32) / levels_of(format.element).highest
    code = nearest_code(ratio_to(outer, wanted), element) & 0x7F
    is_short = value_of(code.bitcast(u32), element) * outer * (1 + shortfall_of(element)) < wanted
    return minimum(code + is_short.cast(i32), int(levels_of(element).codes[-1]))


def outer_scale_for(peak: Expr, format: Format) -> Expr:
    """The scale of a row's scales, from the bits of its largest magnitude."""
    assert format.scale
    return peak.bitcast(f32) / (levels_of(format.element).highest * levels_of(format.scale.element).highest)


def fitted(top: Expr, bottom: Expr, format: Format) -> tuple[Expr, Expr]:
    """The scale and the origin that `fit_range` gives a block with these extremes."""
    assert format.scale
    levels, is_power = levels_of(format.element), format.scale.element == E8M0
    if format.zero or format.minimum:
        bottom = bottom if format.minimum and is_signed(format.minimum) else minimum(bottom, 0)
        scale = ((binary(Op.NAN_MAX, top, lift(0, f32)) if format.zero else top) - bottom) / (
            levels.highest - levels.lowest
        )
        scale = _power_of_two(magnitude_bits(scale * 2), 0) if is_power else scale
        return scale, bottom - scale * levels.lowest
    peak, extreme = select(top > -bottom, top, bottom), max(levels.lowest, levels.highest, key=abs)
    if is_power:
        scale = _power_of_two(magnitude_bits(peak), math.frexp(levels.highest or extreme)[1] - 1)
    elif levels.lowest != -levels.highest and (is_signed(format.scale) or levels.lowest * levels.highest >= 0):
        scale = peak / extreme
    else:
        scale = binary(Op.NAN_MAX, top / levels.highest, bottom / levels.lowest)
    return scale, lift(0, f32)


def _power_of_two(magnitude: Expr, less: int) -> Expr:
    """The e8m0 that is so many binades below the bits of a magnitude. It is NaN unless that is finite."""
    power = maximum((magnitude & 0x7F800000) - (less << 23), 1 << 22)
    return select(magnitude < 0x7F800000, minimum(power, 254 << 23), 0x7FC00000).bitcast(f32)
