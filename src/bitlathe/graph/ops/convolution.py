"""Convolution and its two adjoints, as sums of products whose subscripts overlap."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from bitlathe.graph.graph import Graph
from bitlathe.graph.ops.arrays import reduce_box, reshape, within
from bitlathe.ir.compute import reduce
from bitlathe.ir.expr import Buffer, Expr, Op, lift, maximum, minimum, select, static, unflatten
from bitlathe.ir.functions import where
from bitlathe.ir.simplify import simplify
from bitlathe.ir.types import boolean


def convolution(
    g: Graph,
    x: Buffer,
    w: Buffer,
    strides: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int = 1,
) -> Buffer:
    """Of x [batch, channels, ...] with w [filters, channels / groups, ...], in their type. The padding is zeros."""
    x, (filters, channels, *taps) = padded(g, x, padding), w.shape
    spans = zip(x.shape[2:], taps, dilation, strides, strict=True)
    image = [simplify((length - (count - 1) * apart - 1) // stride + 1) for length, count, apart, stride in spans]
    share = filters // groups

    def element(item: Expr, group: Expr, filter: Expr, *pixel: Expr) -> Expr:
        def summed(*known: Expr) -> Expr:
            if len(known) <= len(taps):
                return reduce(Op.ADD, (channels, *taps)[len(known)], lambda index: summed(*known, index))
            channel, *tap = known
            under = _under(pixel, tap, strides, dilation)
            return x[item, group * channels + channel, *under] * w[group * share + filter, channel, *tap]

        return summed()

    if groups == 1:
        return g.compute("convolved", (x.shape[0], filters, *image), lambda item, *i: element(item, lift(0), *i))
    if share is lift(1):
        return g.compute("convolved", (x.shape[0], groups, *image), lambda item, f, *i: element(item, f, lift(0), *i))
    y = g.compute("convolved", (x.shape[0], groups, share, *image), element)
    return g.compute(y.name, (x.shape[0], filters, *image), lambda item, f, *i: y[item, f // share, f % share, *i])


def filter_gradient(
    g: Graph,
    x: Buffer,
    slopes: Buffer,
    taps: Sequence[Expr],
    strides: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Buffer:
    """The gradient of `convolution`'s w, from that of its result."""
    x, (batch, filters, *image) = padded(g, x, padding), slopes.shape
    share, channels = filters // groups, x.shape[1] // groups

    def element(group: Expr, filter: Expr, channel: Expr, *tap: Expr) -> Expr:
        def term(item: Expr, *pixel: Expr) -> Expr:
            under = _under(pixel, tap, strides, dilation)
            return x[item, group * channels + channel, *under] * slopes[item, group * share + filter, *pixel]

        return reduce_box(Op.ADD, (batch, *image), term)

    return reshape(g, g.compute("correlated", (groups, share, channels, *taps), element), (filters, channels, *taps))


class _Phases(NamedTuple):
    """Along one axis of a transposed convolution, a range of remainders by the stride that meet equally many taps."""

    first: int
    number: int
    taps: int


def transposed_convolution(
    g: Graph,
    x: Buffer,
    w: Buffer,
    image: Sequence[Expr],
    strides: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Buffer:
    """Of x [batch, channels, ...] with w [channels, filters / groups, ...], whose taps are constant in number.

    Outputs with the same remainder by the stride meet the same taps. So each remainder is a filter of a plain
    convolution, and no product is with a stuffed zero. Only an axis that is both strided and dilated is stuffed.
    """
    (batch, channels), share, zero = x.shape[:2], w.shape[1], lift(0, x.dtype)
    gaps = [stride if apart > 1 else 1 for stride, apart in zip(strides, dilation, strict=True)]
    strides = [stride // gap for stride, gap in zip(strides, gaps, strict=True)]
    starts = [margin // stride for margin, stride in zip(padding, strides, strict=True)]
    ends = [(length - 1 + margin) // stride + 1 for length, margin, stride in zip(image, padding, strides, strict=True)]

    def convolved(phases: Sequence[_Phases]) -> Buffer:
        reaches = [(own.taps - 1) * apart for own, apart in zip(phases, dilation, strict=True)]
        firsts = [start - reach for start, reach in zip(starts, reaches, strict=True)]
        filters = (lift(groups), *(lift(own.number) for own in phases), share)

        def source(item: Expr, channel: Expr, *pixel: Expr) -> Expr:
            places = [(at + first, gap) for at, first, gap in zip(pixel, firsts, gaps, strict=True)]
            value = within(x, (item, channel, *(at // gap for at, gap in places)), range(2, len(x.shape)), zero)
            for at, gap in places:
                value = select((at % gap).equals(0), value, zero) if gap > 1 else value
            return value

        def flipped(filter: Expr, channel: Expr, *tap: Expr) -> Expr:
            group, *remainders, own_filter = unflatten(filter, filters)
            axes = zip(phases, remainders, tap, strides, strict=True)
            taps = (own.first + remainder + (own.taps - 1 - at) * stride for own, remainder, at, stride in axes)
            return w[simplify((group * (channels // groups) + channel, own_filter, *taps))]

        lengths = (simplify(end - first) for end, first in zip(ends, firsts, strict=True))
        stuffed = g.compute("padded", (batch, channels, *lengths), source)
        shape = (math.prod(filters, start=lift(1)), channels // groups, *(lift(own.taps) for own in phases))
        return convolution(g, stuffed, g.compute(w.name, shape, flipped), [1] * len(gaps), [0], dilation, groups)

    by_axis = map(_phases, map(static, w.shape[2:]), strides)
    parts = {phases: convolved(phases) for phases in product(*by_axis)}

    def element(item: Expr, filter: Expr, *pixel: Expr) -> Expr:
        places = [(at + margin, stride) for at, margin, stride in zip(pixel, padding, strides, strict=True)]
        steps = [at // stride - start for (at, stride), start in zip(places, starts, strict=True)]
        (group, own_filter), value = unflatten(filter, (lift(groups), share)), zero
        for phases, part in parts.items():
            channel, is_its = group, lift(1, boolean)
            for own, (at, stride) in zip(phases, places, strict=True):
                remainder = at % stride - own.first
                channel = channel * own.number + minimum(maximum(remainder, 0), own.number - 1)
                is_its &= (remainder >= 0) & (remainder < own.number)
            value = select(is_its, part[item, channel * share + own_filter, *steps], value)
        return simplify(value)

    return g.compute("interleaved", (batch, groups * share, *image), element)


def _phases(taps: int, stride: int) -> list[_Phases]:
    each, more = divmod(taps, stride)
    return [own for own in (_Phases(0, more, each + 1), _Phases(more, stride - more, each)) if own.number and own.taps]


def _under(pixel: Sequence[Expr], tap: Sequence[Expr], strides: Sequence[int], dilation: Sequence[int]) -> list[Expr]:
    """The padded input's pixel under one tap, for a pixel of the result."""
    return [at * step + own * apart for at, step, own, apart in zip(pixel, strides, tap, dilation, strict=True)]


def padded(g: Graph, x: Buffer, padding: Sequence[int], fill: int = 0) -> Buffer:
    if not any(padding):
        return x

    def element(item: Expr, channel: Expr, *pixel: Expr) -> Expr:
        inside = lift(1, boolean)
        for index, margin, length in zip(pixel, padding, x.shape[2:], strict=True):
            inside &= (index >= margin) & (index < length + margin)
        value = x[item, channel, *(index - margin for index, margin in zip(pixel, padding, strict=True))]
        return select(inside, where(inside, value), fill)

    image = (simplify(length + 2 * margin) for length, margin in zip(x.shape[2:], padding, strict=True))
    return g.compute("padded", (*x.shape[:2], *image), element)
