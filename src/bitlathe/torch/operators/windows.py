"""Convolution and pooling."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from bitlathe.graph.ops.arrays import Point, reduce_box, within
from bitlathe.graph.ops.convolution import convolution
from bitlathe.ir.expr import Buffer, Expr, Index, Op, flatten, lift, maximum, minimum, select, static
from bitlathe.ir.functions import is_nan
from bitlathe.ir.types import f32
from bitlathe.torch.operators.products import check_factors
from bitlathe.torch.operators.scalars import widened
from bitlathe.torch.operators.table import Site, aten, rule
from bitlathe.torch.values import Unsupported


def _per_axis(values: Sequence[Index], axes: int) -> list[int]:
    if not all(isinstance(value, int) for value in values):
        raise Unsupported("a window's size or step is symbolic")
    return [*map(static, values)] * (axes if len(values) == 1 else 1)


def _wide(site: Site, x: Buffer) -> Buffer:
    return x if x.dtype.bits >= 32 else site.g.compute(x.name, x.shape, lambda *i: widened(x[i]))


@rule(aten.convolution.default)
def _convolution(
    site: Site,
    x: Buffer,
    w: Buffer,
    bias: Buffer | None,
    strides: Sequence[Index],
    padding: Sequence[Index],
    dilation: Sequence[Index],
    is_transposed: bool,
    _: Any,
    groups: Index,
) -> Buffer:
    check_factors(x, w, *filter(None, [bias]))
    if is_transposed or (axes := len(x.shape) - 2) > 2 or lift(0) in x.shape:
        raise Unsupported("a convolution is implemented in one or two dimensions, neither transposed nor empty")
    steps, margins, gaps = (_per_axis(values, axes) for values in (strides, padding, dilation))
    y = convolution(site.g, _wide(site, x), _wide(site, w), steps, margins, gaps, *_per_axis([groups], 1))
    return site.compute(lambda *i: y[i] + bias[i[1]].cast(f32)) if bias else y


@dataclass(frozen=True, slots=True)
class _Window:
    """A pooling window over the last two axes."""

    size: list[int]
    strides: list[int]
    padding: list[int]
    dilation: list[int]

    @staticmethod
    def of(size: Sequence[int], strides: Sequence[int], padding: Sequence[int], dilation: Sequence[int]) -> "_Window":
        return _Window(*(_per_axis(values, 2) for values in (size, strides or size, padding, dilation)))

    def under(self, point: Point, tap: Sequence[Index]) -> Point:
        """The input's element under one tap, for an element of the result."""
        axes = zip(point[-2:], tap, self.strides, self.padding, self.dilation, strict=True)
        return (*point[:-2], *(at * step + own * apart - margin for at, own, step, margin, apart in axes))

    def reduce(self, op: Op, point: Point, term: Callable[[Point], Expr]) -> Expr:
        return reduce_box(op, self.size, lambda *tap: term(self.under(point, tap)))


def _pixel(site: Site, x: Buffer, point: Point, padding: float) -> Expr:
    if not x.dtype.is_float:
        raise Unsupported("pooling is implemented for floats")
    return within(x, point, (-2, -1), lift(padding, x.dtype))


def _is_inside(point: Point, shape: Point) -> Expr:
    return (point[-2] >= 0) & (point[-2] < shape[-2]) & (point[-1] >= 0) & (point[-1] < shape[-1])


@rule(aten.max_pool2d_with_indices.default)
def _max_pool(site: Site, x: Buffer, *geometry: Any) -> tuple[Buffer, Buffer]:
    """Max pooling. The index is that of the last NaN, or else of the first maximum."""
    window, x, area = _Window.of(*geometry[:4]), _wide(site, x), x.shape[-2] * x.shape[-1]

    def window_max(*point: Expr) -> Expr:
        return window.reduce(Op.NAN_MAX, point, lambda at: _pixel(site, x, at, -math.inf))

    def rank(point: Point, at: Point) -> Expr:
        value, position = _pixel(site, x, at, -math.inf), flatten(at[-2:], x.shape[-2:])
        is_max = value.equals(maxima[point]) & _is_inside(at, x.shape)
        return select(is_nan(value), -1 - position, select(is_max, position, area))

    maxima = site.g.compute(site.name, site.shape, window_max)
    ranks = site.g.compute("ranks", site.shape, lambda *i: window.reduce(Op.MIN, i, lambda at: rank(i, at)))
    return maxima, site.g.compute("places", site.shape, lambda *i: minimum(maximum(ranks[i], -1 - ranks[i]), area - 1))


@rule(aten.avg_pool2d.default)
def _average_pool(
    site: Site,
    x: Buffer,
    size: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[int],
    rounds_up: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Buffer:
    window, x = _Window.of(size, strides, padding, [1]), _wide(site, x)

    def element(*point: Expr) -> Expr:
        area, corner = lift(1), window.under(point, (0, 0))
        for start, length, margin, extent in zip(corner[-2:], window.size, window.padding, x.shape[-2:], strict=True):
            counted = margin if counts_padding else 0
            area *= minimum(start + length, extent + counted) - maximum(start, -counted)
        return sums[point] / lift(divisor or area).cast(sums.dtype)

    sums = site.g.compute("sums", site.shape, lambda *i: window.reduce(Op.ADD, i, lambda at: _pixel(site, x, at, 0)))
    return site.compute(element)


@rule(aten._adaptive_avg_pool2d.default)
def _adaptive_average_pool(site: Site, x: Buffer, counts: Sequence[Index]) -> Buffer:
    """Adaptive average pooling: window i of n runs from floor(i * length / n) to ceil((i + 1) * length / n)."""
    x, axes = _wide(site, x), list(zip(x.shape[-2:], _per_axis(counts, 2), strict=True))
    longest = [length // count if length % count is lift(0) else length // count + 2 for length, count in axes]

    def spans(point: Point) -> list[tuple[Expr, Expr]]:
        parts = zip(point[-2:], axes, strict=True)
        return [(i * length // n, ((i + 1) * length + n - 1) // n - i * length // n) for i, (length, n) in parts]

    def term(point: Point, row: Expr, column: Expr) -> Expr:
        (top, height), (left, width) = spans(point)
        return select((row < height) & (column < width), _pixel(site, x, (*point[:-2], top + row, left + column), 0), 0)

    sums = site.g.compute("sums", site.shape, lambda *i: reduce_box(Op.ADD, longest, lambda *tap: term(i, *tap)))
    return site.compute(lambda *i: sums[i] / math.prod((n for _, n in spans(i)), start=lift(1)).cast(sums.dtype))
