"""A tile's values, rounded to a format and read as f32: what `encode` by "nearest" and then `decode` would give."""

import math
from functools import partial

import numpy as np

from bitlathe.decode.lanewise import fitted, magnitude_bits, nearest_code, ratio_to, value_of
from bitlathe.decode.scaling import Scaling
from bitlathe.errors import KernelError
from bitlathe.formats.elements import E8M0, Element, code_values
from bitlathe.formats.format import Format
from bitlathe.formats.rounding import levels_of, shortfall_of
from bitlathe.frontends.kernels.moves import reshaped
from bitlathe.frontends.kernels.values import Values, as_type, elementwise, reduced, settled
from bitlathe.frontends.kernels.writer import Point, writer
from bitlathe.ir.expr import Const, Expr, Op, lift, lookup, minimum, select, static
from bitlathe.ir.simplify import simplify
from bitlathe.ir.types import DType, Kind, f32, float_type, u32


def rounded(values: Values, format: Format) -> Values:
    """Blocks that share a scale lie along the last axis. The other axes together are the rows."""
    values = as_type(values, f32)
    if not format.is_scaled:
        return elementwise(partial(_nearest, element=format.element), values)
    if writer().is_pure or not all(isinstance(extent, Const) for extent in values.shape):
        raise KernelError(
            f"{format} has scales, so it takes a tile of a fixed shape in a @lang.kernel. Slice or pad one."
        )
    *leading, columns = (1, *map(static, values.shape))
    matrix = reshaped(settled(values, "unrounded"), math.prod(leading), columns)
    return reshaped(_quantised(matrix, format, is_scale=False), *map(static, values.shape))


def _quantised(matrix: Values, format: Format, is_scale: bool) -> Values:
    if format.element == E8M0:  # `fitted` gives such scales as its powers of two.
        return matrix
    parts = _parts(matrix, format) if format.is_scaled else {}

    def element(value: Expr, *shared: Expr) -> Expr:
        scaling = Scaling(**dict(zip(parts, shared, strict=True)))
        level = _nearest(scaling.level(value), format.element)
        return scaling.value(_not_short(level, value, scaling, format.element) if is_scale else level)

    return elementwise(element, matrix, *parts.values())


def _parts(matrix: Values, format: Format) -> dict[str, Values]:
    """The scale, and any zero point or minimum, of each element."""
    assert format.scale
    shape = static(matrix.shape[0]), static(matrix.shape[1])
    sides, counts = format.block(shape), format.part_shape(shape)

    def in_blocks(point: Point) -> Expr:
        """A short block at the edge repeats its last element."""
        rows, columns = (minimum(point[n] * sides[n] + point[2 + n], shape[n] - 1) for n in (0, 1))
        return matrix.at(simplify((rows, columns)), matrix.expr)

    blocks = Values.over(tuple(map(lift, (*counts, *sides))), in_blocks)
    top, bottom = (reduced(op, blocks, (2, 3), keepdims=False) for op in (Op.NAN_MAX, Op.NAN_MIN))
    scale, origin = (elementwise(lambda high, low, n=n: fitted(high, low, format)[n], top, bottom) for n in (0, 1))
    parts = {"scale": _stored(scale, format.scale, is_scale=True)}
    if format.zero:
        zeros = elementwise(lambda scale, origin: ratio_to(scale, -origin), parts["scale"], origin)
        parts["zero"] = _stored(zeros, format.zero)
    if format.minimum:
        parts["minimum"] = _stored(origin, format.minimum)

    def spread(part: Values) -> Values:
        return Values.over(matrix.shape, lambda at: part.at((at[0] // sides[0], at[1] // sides[1]), part.expr))

    return {role: spread(part) for role, part in parts.items()}


def _stored(wanted: Values, format: Format, is_scale: bool = False) -> Values:
    return settled(_quantised(settled(wanted, "wanted"), format, is_scale), "shared")


def _nearest(value: Expr, element: Element) -> Expr:
    """Infinity and NaN stay as they are."""
    if element.bits > 8:
        return value.cast(float_type(element)).cast(f32)
    return select(magnitude_bits(value) < 0x7F800000, value_of(_code(value, element), element), value)


def _code(value: Expr, element: Element) -> Expr:
    return nearest_code(value, element).bitcast(u32) & (1 << element.bits) - 1


def _not_short(level: Expr, wanted: Expr, scaling: Scaling, element: Element) -> Expr:
    """Near zero, where its format is coarse, a scale rounds away from zero, so as not to clip or erase a block."""
    if element.bits > 8:
        bits = level.cast(dtype := float_type(element)).bitcast(DType(Kind.UINT, element.bits))
        larger = (bits + 1).bitcast(dtype).cast(f32)
    else:
        levels = levels_of(element).values
        ranks = np.searchsorted(levels, code_values(element))
        below, above = (lookup(levels.take(ranks + step, mode="clip"), _code(level, element)) for step in (-1, 1))
        larger = select(level < scaling.level(wanted), above, below)
    is_short = magnitude_bits(scaling.value(level) * (1 + shortfall_of(element))) < magnitude_bits(wanted)
    return select(is_short, larger, level)
