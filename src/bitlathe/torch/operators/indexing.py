"""Gathers, embeddings and losses. Each index is checked, and clamped so that a wrong one reads nothing amiss."""

import math
from collections.abc import Sequence
from typing import Any, Final

from bitlathe.graph.ops import arrays
from bitlathe.graph.ops.arrays import Point, replaced
from bitlathe.ir.affine import bounds
from bitlathe.ir.expr import Buffer, Expr, Index, lift, maximum, minimum, select
from bitlathe.ir.functions import where
from bitlathe.ir.types import i32, i64
from bitlathe.torch.operators.reductions import total
from bitlathe.torch.operators.scalars import wide, widened
from bitlathe.torch.operators.table import Site, aten, axis_of, rule
from bitlathe.torch.values import Unsupported

_NO_REDUCTION, _MEAN = 0, 1  # Of a loss. Otherwise it is summed.
_INDEX_TYPES: Final = (i32, i64)


def _checked(
    site: Site, indices: Buffer, extent: Expr, wraps: bool = False, ignored: Expr | int | None = None
) -> Buffer:
    """Indices clamped to `extent`, with a fault for any outside it. If it `wraps`, negatives count from the end."""
    if indices.dtype not in _INDEX_TYPES:
        raise Unsupported(f"the indices are {indices.dtype}, not int32 or int64")
    if extent is lift(0):
        raise Unsupported("an empty axis is indexed")

    def is_wrong(*point: Expr) -> Expr:
        index = indices[point].cast(i64)
        outside = (index < (-extent if wraps else 0)) | (index >= extent)
        return outside if ignored is None else outside & index.differs(ignored)

    def clamped(*point: Expr) -> Expr:
        index = indices[point].cast(i64)
        return minimum(maximum(select(index < 0, index + extent, index) if wraps else index, 0), extent - 1)

    site.forbid(indices.shape, is_wrong)
    return site.g.compute("indices", indices.shape, clamped)


def _read(x: Buffer, point: Point) -> Expr:
    """An element of `x`, masked in case `x` is empty at run time, when no clamp could keep the index inside it."""
    size = math.prod(x.shape, start=lift(1))
    return x[point] if bounds(size).low > 0 else where(size > 0, x[point])


@rule(aten.embedding.default)
def _embedding(site: Site, table: Buffer, indices: Buffer, *_: Any) -> Buffer:
    rows = _checked(site, indices, table.shape[0])
    return site.compute(lambda *i: _read(table, (rows[i[:-1]], i[-1])))


def _with_an_axis(site: Site, x: Buffer) -> Buffer:
    return arrays.reshape(site.g, x, x.shape or (1,))


@rule(aten.index_select.default)
def _index_select(site: Site, x: Buffer, dim: int, indices: Buffer) -> Buffer:
    x, axis = _with_an_axis(site, x), axis_of(dim, x)
    chosen = _checked(site, _with_an_axis(site, indices), x.shape[axis])
    return site.compute(
        lambda *i: _read(x, replaced(i, axis, chosen[i[axis]])), replaced(x.shape, axis, chosen.shape[0])
    )


@rule(aten.gather.default)
def _gather(site: Site, x: Buffer, dim: int, indices: Buffer, sparse_grad: bool) -> Buffer:
    x, axis = _with_an_axis(site, x), axis_of(dim, x)
    chosen = _checked(site, _with_an_axis(site, indices), x.shape[axis])
    return site.compute(lambda *i: _read(x, replaced(i, axis, chosen[i])), chosen.shape)


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(site: Site, x: Buffer, indices: Sequence[Buffer | None]) -> Buffer:
    """Advanced indexing. The broadcast indices' axes replace the indexed ones if adjacent, and else come first."""
    chosen = {axis: _checked(site, own, x.shape[axis], wraps=True) for axis, own in enumerate(indices) if own}
    first = min(chosen) if max(chosen) - min(chosen) < len(chosen) else 0
    end = first + max(len(own.shape) for own in chosen.values())

    def element(*point: Expr) -> Expr:
        read = {axis: arrays.broadcast_at(own, point[first:end], site.shape[first:end]) for axis, own in chosen.items()}
        others = iter((*point[:first], *point[end:]))
        return _read(x, tuple(read[axis] if axis in read else next(others) for axis in range(len(x.shape))))

    return site.compute(element)


def _classes(site: Site, x: Buffer, targets: Buffer, weights: Buffer | None, ignored: Index) -> tuple[Buffer, Buffer]:
    """Each item's class, and its weight in a loss."""
    targets = arrays.reshape(site.g, targets, x.shape[:-1])
    classes = _checked(site, targets, x.shape[-1], ignored=ignored)

    def weight(*item: Expr) -> Expr:
        return widened(_read(weights, (classes[item],))) if weights else lift(1, wide(x.dtype))

    return classes, site.g.compute("weights", classes.shape, weight)


def _unless_ignored(targets: Buffer, item: Point, ignored: Index, value: Expr) -> Expr:
    return select(targets[item or (0,) * len(targets.shape)].equals(ignored), 0, value)


@rule(aten.nll_loss_forward.default)
def _likelihood_loss(
    site: Site, x: Buffer, targets: Buffer, weights: Buffer | None, reduction: int, ignored: Index
) -> tuple[Buffer, Buffer]:
    classes, shares = _classes(site, x, targets, weights, ignored)
    items, everything = classes.shape, range(len(classes.shape))

    def loss(*item: Expr) -> Expr:
        return _unless_ignored(targets, item, ignored, -widened(_read(x, (*item, classes[item]))) * shares[item])

    if reduction == _NO_REDUCTION and items:
        return site.compute(loss), site.compute(lambda: lift(0), ())
    losses = total(site, items, everything, loss)
    weight = total(site, items, everything, lambda *item: _unless_ignored(targets, item, ignored, shares[item]))
    return site.compute(lambda: losses[()] / weight[()]) if reduction == _MEAN else losses, weight


@rule(aten.nll_loss_backward.default)
def _likelihood_loss_backward(
    site: Site,
    gradient: Buffer,
    x: Buffer,
    targets: Buffer,
    weights: Buffer | None,
    reduction: int,
    ignored: Index,
    weight: Buffer,
) -> Buffer:
    classes, shares = _classes(site, x, targets, weights, ignored)

    def element(*point: Expr) -> Expr:
        item = point[:-1]
        slope = -widened(gradient[item if reduction == _NO_REDUCTION and item else (0,) * len(gradient.shape)])
        slope = slope / widened(weight[()]) if reduction == _MEAN else slope
        return _unless_ignored(targets, item, ignored, select(point[-1].equals(classes[item]), slope * shares[item], 0))

    return site.compute(element)
