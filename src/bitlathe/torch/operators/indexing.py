"""Gathers, embeddings and losses. Each index is checked, and clamped so that a wrong one reads nothing amiss."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import zip_longest
from typing import Any, Final

from bitlathe.graph.graph import whole_result
from bitlathe.graph.ops import arrays
from bitlathe.graph.ops.arrays import Point, replaced
from bitlathe.graph.ops.scatters import Places
from bitlathe.ir.affine import bounds
from bitlathe.ir.expr import Buffer, Expr, Index, lift, maximum, minimum, select
from bitlathe.ir.functions import where
from bitlathe.ir.simplify import simplify
from bitlathe.ir.types import i32, i64
from bitlathe.ir.walk import variables
from bitlathe.torch.operators.reductions import total
from bitlathe.torch.operators.scalars import wide, widened
from bitlathe.torch.operators.table import Site, aten, axis_of, rule
from bitlathe.torch.values import Unsupported

_NO_REDUCTION, _MEAN = 0, 1  # Of a loss. Otherwise it is summed.
_INDEX_TYPES: Final = (i32, i64)


def checked(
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


def read(x: Buffer, point: Point) -> Expr:
    """An element of `x`, masked in case `x` is empty at run time, when no clamp could keep the index inside it."""
    size = math.prod(x.shape, start=lift(1))
    return x[point] if bounds(size).low > 0 else where(size > 0, x[point])


@rule(aten.embedding.default)
def _embedding(site: Site, table: Buffer, indices: Buffer, *_: Any) -> Buffer:
    rows = checked(site, indices, table.shape[0])
    return site.compute(lambda *i: read(table, (rows[i[:-1]], i[-1])))


def with_an_axis(site: Site, x: Buffer) -> Buffer:
    return arrays.reshape(site.g, x, x.shape or (1,))


def slice_places(site: Site, x: Buffer, dim: int, indices: Buffer, wraps: bool = False) -> tuple[Buffer, Places]:
    """`x` with at least one axis, and the whole slices of it that a list of indices picks."""
    x, axis = with_an_axis(site, x), axis_of(dim, x)
    chosen = checked(site, with_an_axis(site, indices), x.shape[axis], wraps)
    shape = replaced(x.shape, axis, chosen.shape[0])
    return x, Places(shape, range(axis, axis + 1), lambda *i: replaced(i, axis, chosen[i[axis]]))


def element_places(site: Site, x: Buffer, dim: int, indices: Buffer) -> tuple[Buffer, Places]:
    """`x` with at least one axis, and the elements of it that each have an index of their own."""
    x, axis = with_an_axis(site, x), axis_of(dim, x)
    whole = with_an_axis(site, indices)
    chosen = checked(site, _unexpanded(site, whole), x.shape[axis])
    return x, Places(
        whole.shape, range(axis, axis + 1), lambda *i: replaced(i, axis, arrays.broadcast_at(chosen, i, whole.shape))
    )


def _unexpanded(site: Site, x: Buffer) -> Buffer:
    """With one element along each axis that only repeats. An index is then checked once, and moves a whole row."""
    source = whole_result(site.g, x)
    unused = [axis not in variables(source.value) for axis in source.axes] if source else []
    repeats = zip_longest(x.shape, unused or [stride is lift(0) for stride in x.strides or ()])
    shape = tuple(lift(1) if is_repeated and bounds(extent).low > 0 else extent for extent, is_repeated in repeats)
    return x if shape == x.shape else site.g.compute(x.name, shape, lambda *i: x[i])


def _gathered(site: Site, x: Buffer, places: Places) -> Buffer:
    return site.compute(lambda *i: read(x, places.at(*i)), places.shape)


@rule(aten.index_select.default)
def _index_select(site: Site, x: Buffer, dim: int, indices: Buffer) -> Buffer:
    return _gathered(site, *slice_places(site, x, dim, indices))


@rule(aten.gather.default)
def _gather(site: Site, x: Buffer, dim: int, indices: Buffer, sparse_grad: bool) -> Buffer:
    return _gathered(site, *element_places(site, x, dim, indices))


def indexed_places(site: Site, x: Buffer, indices: Sequence[Buffer | None]) -> Places:
    """Advanced indexing. The broadcast indices' axes replace the indexed ones if adjacent, and else come first."""
    chosen = {axis: checked(site, own, x.shape[axis], wraps=True) for axis, own in enumerate(indices) if own}
    first = min(chosen) if max(chosen) - min(chosen) < len(chosen) else 0
    columns = zip_longest(*(own.shape[::-1] for own in chosen.values()), fillvalue=lift(1))
    spread, others = [reduce(_broadcast, column) for column in columns][::-1], arrays.without(x.shape, chosen)
    end = first + len(spread)

    def place(*point: Expr) -> Point:
        found = {axis: arrays.broadcast_at(own, point[first:end], spread) for axis, own in chosen.items()}
        rest = iter((*point[:first], *point[end:]))
        return tuple(found[axis] if axis in found else next(rest) for axis in range(len(x.shape)))

    return Places((*others[:first], *spread, *others[first:]), range(first, end), place)


def _broadcast(a: Expr, b: Expr) -> Expr:
    return a if b in (a, lift(1)) else simplify(select(a.equals(1), b, a))


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(site: Site, x: Buffer, indices: Sequence[Buffer | None]) -> Buffer:
    places = indexed_places(site, x, indices)
    return site.compute(lambda *i: read(x, places.at(*i)))


def _classes(site: Site, x: Buffer, targets: Buffer, weights: Buffer | None, ignored: Index) -> tuple[Buffer, Buffer]:
    """Each item's class, and its weight in a loss."""
    targets = arrays.reshape(site.g, targets, x.shape[:-1])
    classes = checked(site, targets, x.shape[-1], ignored=ignored)

    def weight(*item: Expr) -> Expr:
        return widened(read(weights, (classes[item],))) if weights else lift(1, wide(x.dtype))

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
        return _unless_ignored(targets, item, ignored, -widened(read(x, (*item, classes[item]))) * shares[item])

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
