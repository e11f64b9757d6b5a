"""Convolution, as a sum of products whose subscripts overlap."""

from collections.abc import Sequence

from bitlathe.graph.graph import Graph
from bitlathe.ir.compute import reduce
from bitlathe.ir.expr import Buffer, Expr, Op, lift, select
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
    x, (filters, channels, *taps) = _padded(g, x, padding), w.shape
    spans = zip(x.shape[2:], taps, dilation, strides, strict=True)
    image = [simplify((length - (count - 1) * apart - 1) // stride + 1) for length, count, apart, stride in spans]
    share = filters // groups

    def element(item: Expr, group: Expr, filter: Expr, *pixel: Expr) -> Expr:
        def summed(*known: Expr) -> Expr:
            if len(known) <= len(taps):
                return reduce(Op.ADD, (channels, *taps)[len(known)], lambda index: summed(*known, index))
            channel, *tap = known
            under = (
                at * step + own * apart for at, step, own, apart in zip(pixel, strides, tap, dilation, strict=True)
            )
            return x[item, group * channels + channel, *under] * w[group * share + filter, channel, *tap]

        return summed()

    if groups == 1:
        return g.compute("convolved", (x.shape[0], filters, *image), lambda item, *i: element(item, lift(0), *i))
    if share is lift(1):
        return g.compute("convolved", (x.shape[0], groups, *image), lambda item, f, *i: element(item, f, lift(0), *i))
    y = g.compute("convolved", (x.shape[0], groups, share, *image), element)
    return g.compute(y.name, (x.shape[0], filters, *image), lambda item, f, *i: y[item, f // share, f % share, *i])


def _padded(g: Graph, x: Buffer, padding: Sequence[int]) -> Buffer:
    if not any(padding):
        return x

    def element(item: Expr, channel: Expr, *pixel: Expr) -> Expr:
        inside = lift(1, boolean)
        for index, margin, length in zip(pixel, padding, x.shape[2:], strict=True):
            inside &= (index >= margin) & (index < length + margin)
        value = x[item, channel, *(index - margin for index, margin in zip(pixel, padding, strict=True))]
        return select(inside, where(inside, value), 0)

    image = (simplify(length + 2 * margin) for length, margin in zip(x.shape[2:], padding, strict=True))
    return g.compute("padded", (*x.shape[:2], *image), element)
