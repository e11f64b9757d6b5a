"""Rounding to a scaled format at run time, as operations of a graph. Groups lie along the last axis."""

from collections.abc import Callable

from bitlathe.decode.lanewise import magnitude_bits, nearest_code, outer_scale_for, ratio_to, scale_for, value_of
from bitlathe.formats.format import Format
from bitlathe.graph.graph import Graph
from bitlathe.ir.compute import reduce
from bitlathe.ir.expr import Buffer, Expr, Op, ceil_div, minimum, static
from bitlathe.ir.types import u32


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


def rounded(g: Graph, x: Buffer, format: Format) -> Buffer:
    """The values, in f32, that a product sees when it takes `x` as activations in `format`."""
    element, group = format.element, format.block((1, static(x.shape[-1])))[1]
    scales, levels = encoded(g, x, format, lambda ratio: value_of(nearest_code(ratio, element).bitcast(u32), element))
    return g.compute(x.name, x.shape, lambda *i: levels[i] * scales[*i[:-1], i[-1] // group])
