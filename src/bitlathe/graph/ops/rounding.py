"""Rounding to a scaled format at run time, as operations of a graph. Groups lie along the last axis."""

from collections.abc import Callable

from bitlathe.decode.lanewise import (
    fitted,
    magnitude_bits,
    nearest_code,
    outer_scale_for,
    ratio_to,
    scale_for,
    value_of,
)
from bitlathe.decode.scaling import Scaling
from bitlathe.formats.elements import Element
from bitlathe.formats.format import Format
from bitlathe.formats.names import is_encoded
from bitlathe.graph.graph import Graph
from bitlathe.ir.compute import reduce
from bitlathe.ir.expr import Buffer, Expr, Op, ceil_div, lift, maximum, minimum, select, static
from bitlathe.ir.functions import is_nan
from bitlathe.ir.types import f32, u32


def encoded(g: Graph, x: Buffer, format: Format, code: Callable[[Expr], Expr]) -> tuple[Buffer, Buffer]:
    """The scale of each group of `x`, and `code` of each element's ratio to its scale."""
    rows, size = x.shape[:-1], static(x.shape[-1])
    group = format.block((1, size))[1]

    def outer_scale(*row: Expr) -> Expr:
        return outer_scale_for(reduce(Op.MAX, size, lambda i: magnitude_bits(x[*row, i])), format)

    outer = g.compute("outer_scales", rows, outer_scale) if format.has_outer_scale else None

    def scale(*point: Expr) -> Expr:
        def magnitude(i: Expr) -> Expr:
            element = point[-1] * group + i  # A short last group repeats its last element.
            return magnitude_bits(x[*point[:-1], minimum(element, size - 1) if size % group else element])

        return scale_for(reduce(Op.MAX, group, magnitude), format, outer[point[:-1]] if outer else None)

    scales = g.compute("scales", (*rows, ceil_div(size, group)), scale)
    return scales, g.compute("codes", x.shape, lambda *i: code(ratio_to(scales[*i[:-1], i[-1] // group], x[i])))


def nearest_level(ratio: Expr, element: Element) -> Expr:
    """The element's nearest value. A NaN stays one."""
    return select(is_nan(ratio), ratio, value_of(nearest_code(ratio, element).bitcast(u32), element))


def _by_extremes(g: Graph, x: Buffer, format: Format) -> Buffer:
    """A matrix rounded with a zero point for each group, or with one scale for all."""
    (rows, _), size, is_whole = x.shape, static(x.shape[1]), format.group == "tensor"
    group = format.block((1, size))[1]

    def extremes(op: Op) -> Buffer:
        def of_group(row: Expr, number: Expr) -> Expr:
            return reduce(op, group, lambda i: x[row, minimum(number * group + i, size - 1)].cast(f32))

        own = g.compute("extremes", (rows, ceil_div(size, group)), of_group)
        return g.compute("extreme", (1, 1), lambda *_: reduce(op, rows, lambda i: own[i, 0])) if is_whole else own

    def scaling(*at: Expr) -> Scaling:
        if not format.zero:
            return Scaling(scale_for(maximum(magnitude_bits(top[at]), magnitude_bits(bottom[at])), format))
        scale, origin = fitted(top[at], bottom[at], format)
        return Scaling(scale, nearest_level(ratio_to(scale, -origin), format.element))

    def element(row: Expr, column: Expr) -> Expr:
        at = (lift(0), lift(0)) if is_whole else (row, column // group)
        own = Scaling(**{role: part[at] for role, part in parts.items()})
        return own.value(nearest_level(own.level(x[row, column].cast(f32)), format.element))

    top, bottom = map(extremes, (Op.NAN_MAX, Op.NAN_MIN))
    parts = {
        role: g.compute(role, top.shape, lambda *at, role=role: getattr(scaling(*at), role)) for role in format.parts
    }
    return g.compute(x.name, x.shape, element)


def rounded(g: Graph, x: Buffer, format: Format) -> Buffer:
    """The values, in f32, that a product sees when it takes `x` as activations in `format`."""
    element, group = format.element, format.block((1, static(x.shape[-1])))[1]
    if not is_encoded(format):
        return _by_extremes(g, x, format)
    scales, levels = encoded(g, x, format, lambda ratio: value_of(nearest_code(ratio, element).bitcast(u32), element))
    return g.compute(x.name, x.shape, lambda *i: levels[i] * scales[*i[:-1], i[-1] // group])
