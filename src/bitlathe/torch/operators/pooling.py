"""Pooling over the last two or three axes. Its gradients too."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import and_
from typing import Any, cast

from bitlathe.graph.ops.arrays import Point, reduce_box, replaced, within
from bitlathe.graph.ops.scatters import Places
from bitlathe.ir.expr import Buffer, Expr, Index, Op, ceil_div, flatten, lift, maximum, minimum, select
from bitlathe.ir.functions import is_nan
from bitlathe.torch.operators.convolutions import in_wide_type, per_axis
from bitlathe.torch.operators.indexing import checked
from bitlathe.torch.operators.scalars import widened
from bitlathe.torch.operators.scatters import written
from bitlathe.torch.operators.table import Rule, Site, aten, rule
from bitlathe.torch.values import Unsupported


@dataclass(frozen=True, slots=True)
class _Window:
    size: list[int]
    strides: list[int]
    padding: list[int]
    dilation: list[int]

    @staticmethod
    def of(axes: int, size: Any, strides: Any, padding: Any, dilation: Any = (1,)) -> "_Window":
        return _Window(*(per_axis(values, axes) for values in (size, strides or size, padding, dilation)))

    @property
    def first(self) -> int:
        """The first of its axes, counted from the end."""
        return -len(self.size)

    def under(self, point: Point, tap: Sequence[Index]) -> Point:
        """The input's element under one tap, for an element of the result."""
        axes = zip(point[self.first :], tap, self.strides, self.padding, self.dilation, strict=True)
        return (*point[: self.first], *(at * step + own * apart - margin for at, own, step, margin, apart in axes))

    def reduce(self, op: Op, point: Point, term: Callable[[Point], Expr]) -> Expr:
        return reduce_box(op, self.size, lambda *tap: term(self.under(point, tap)))

    def sum_over(self, point: Point, shape: Point, term: Callable[[Point], Expr]) -> Expr:
        """A sum over the elements of a result of this shape whose windows span one of the input's."""
        spans = [(length - 1) * apart + 1 for length, apart in zip(self.size, self.dilation, strict=True)]
        axes = [*zip(point[self.first :], self.padding, self.strides, spans, shape[self.first :], strict=True)]

        def spanning(*backs: Expr) -> Expr:
            places, tests = [], []
            for back, (at, margin, step, span, count) in zip(backs, axes, strict=True):
                place = (at + margin) // step - back
                tests += [place >= 0, place < count, (at + margin) % step + back * step < span]
                places.append(minimum(maximum(place, 0), count - 1))
            return select(reduce(and_, tests), term((*point[: self.first], *places)), 0)

        return reduce_box(Op.ADD, [*map(ceil_div, spans, self.strides)], spanning)

    def area(self, point: Point, shape: Point, counts_padding: bool) -> Expr:
        """How many elements of an input of this shape an average takes."""
        area, corner = lift(1), self.under(point, [0] * len(self.size))[self.first :]
        for start, length, margin, extent in zip(corner, self.size, self.padding, shape[self.first :], strict=True):
            counted = margin if counts_padding else 0
            area *= minimum(start + length, extent + counted) - maximum(start, -counted)
        return area


def _floats(site: Site, x: Buffer) -> Buffer:
    if not x.dtype.is_float:
        raise Unsupported("pooling is implemented for floats")
    return in_wide_type(site, x)


def _pixel(x: Buffer, point: Point, axes: int, padding: float = 0) -> Expr:
    return within(x, point, range(-axes, 0), lift(padding, x.dtype))


def _max_pool(axes: int, site: Site, x: Buffer, *geometry: Any) -> tuple[Buffer, Buffer]:
    """Max pooling. The index is that of the last NaN, or else of the first maximum."""
    window, x, image = _Window.of(axes, *geometry[:4]), _floats(site, x), x.shape[-axes:]
    area = math.prod(image, start=lift(1))

    def window_max(*point: Expr) -> Expr:
        return window.reduce(Op.NAN_MAX, point, lambda at: _pixel(x, at, axes, -math.inf))

    def rank(point: Point, at: Point) -> Expr:
        value, position = _pixel(x, at, axes, -math.inf), flatten(at[-axes:], image)
        inside = ((own >= 0) & (own < length) for own, length in zip(at[-axes:], image, strict=True))
        is_max = reduce(and_, inside, value.equals(maxima[point]))
        return select(is_nan(value), -1 - position, select(is_max, position, area))

    maxima = site.g.compute(site.name, site.shape, window_max)
    ranks = site.g.compute("ranks", site.shape, lambda *i: window.reduce(Op.MIN, i, lambda at: rank(i, at)))
    return maxima, site.g.compute("places", site.shape, lambda *i: minimum(maximum(ranks[i], -1 - ranks[i]), area - 1))


def _max_pool_gradient(axes: int, site: Site, slopes: Buffer, x: Buffer, *geometry: Any) -> Buffer:
    planes, area = x.shape[:-axes], math.prod(x.shape[-axes:], start=lift(1))
    positions, windows = checked(site, geometry[-1], area), range(len(planes), len(x.shape))
    window = _Window.of(axes, *geometry[:4])

    def gathered(*point: Expr) -> Expr:
        own = flatten(point[-axes:], x.shape[-axes:])
        return window.sum_over(
            point, slopes.shape, lambda at: select(geometry[-1][at].equals(own), widened(slopes[at]), 0)
        )

    if all(
        size <= step and apart == 1
        for size, step, apart in zip(window.size, window.strides, window.dilation, strict=True)
    ):
        return site.compute(gathered)  # Each element is in one window, so this fuses, in any layout.
    places = Places(slopes.shape, windows, lambda *i: (*i[:-axes], positions[i]))
    return written(site, site.compute(lambda *_: lift(0), (*planes, area)), places, lambda *i: slopes[i], "sum")


def _averaged(site: Site, sums: Buffer, window: _Window, shape: Point, options: Sequence[Any]) -> Buffer:
    *_, counts_padding, divisor = options

    def element(*point: Expr) -> Expr:
        return sums[point] / lift(divisor or window.area(point, shape, counts_padding)).cast(sums.dtype)

    return site.g.compute(site.name, sums.shape, element)


def _average_pool(axes: int, site: Site, x: Buffer, *options: Any) -> Buffer:
    window, x = _Window.of(axes, *options[:3]), _floats(site, x)
    sums = site.g.compute("sums", site.shape, lambda *i: window.reduce(Op.ADD, i, lambda at: _pixel(x, at, axes)))
    return _averaged(site, sums, window, x.shape, options)


def _average_pool_gradient(axes: int, site: Site, slopes: Buffer, x: Buffer, *options: Any) -> Buffer:
    window = _Window.of(axes, *options[:3])
    shares = _averaged(site, _floats(site, slopes), window, x.shape, options)
    return site.g.compute(site.name, site.shape, lambda *i: window.sum_over(i, shares.shape, shares.__getitem__))


def _overlap(at: Expr, count: Expr, length: Expr) -> tuple[Expr, Expr]:
    """The first and the number of the `length` equal parts of an axis that one of its `count` equal parts meets."""
    first = at * length // count
    return first, ((at + 1) * length + count - 1) // count - first


def _overlapping_sums(site: Site, x: Buffer, from_end: int) -> Buffer:
    """One axis stretched to the result's length. Each element sums those that it overlaps."""
    axis, count, length = len(x.shape) + from_end, site.shape[from_end], x.shape[from_end]
    longest = length // count if length % count is lift(0) else length // count + 2

    def term(point: Point, tap: Expr) -> Expr:
        first, number = _overlap(point[axis], count, length)
        return select(tap < number, x[replaced(point, axis, minimum(first + tap, length - 1))], 0)

    shape = replaced(x.shape, axis, count)
    return site.g.compute("sums", shape, lambda *i: reduce_box(Op.ADD, [longest], partial(term, i)))


def _over_areas(site: Site, pooled: Buffer, image: Point) -> Buffer:
    def element(*point: Expr) -> Expr:
        spans = map(_overlap, point[-len(image) :], pooled.shape[-len(image) :], image)
        return pooled[point] / math.prod((number for _, number in spans), start=lift(1)).cast(pooled.dtype)

    return site.g.compute(site.name, pooled.shape, element)


def _adaptive_pool(axes: int, site: Site, x: Buffer, _: Any) -> Buffer:
    return _over_areas(
        site, reduce(partial(_overlapping_sums, site), range(-axes, 0), _floats(site, x)), x.shape[-axes:]
    )


def _adaptive_pool_gradient(axes: int, site: Site, slopes: Buffer, x: Buffer) -> Buffer:
    shares = _over_areas(site, _floats(site, slopes), x.shape[-axes:])
    return reduce(partial(_overlapping_sums, site), range(-1, -axes - 1, -1), shares)


for _name, _function in {
    "max_pool{}d_with_indices": _max_pool,
    "max_pool{}d_with_indices_backward": _max_pool_gradient,
    "avg_pool{}d": _average_pool,
    "avg_pool{}d_backward": _average_pool_gradient,
    "_adaptive_avg_pool{}d": _adaptive_pool,
    "_adaptive_avg_pool{}d_backward": _adaptive_pool_gradient,
}.items():
    for _axes in (2, 3):
        rule(getattr(aten, _name.format(_axes)).default)(partial(cast(Rule, _function), _axes))
