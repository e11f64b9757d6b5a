"""Operators on arrays of any rank, with NumPy's rules. Sizes may be symbolic; the caller has checked that they fit."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import reduce as fold
from operator import and_

import numpy as np

from bitlathe.graph.graph import Graph
from bitlathe.graph.monomials import Monomial
from bitlathe.ir.compute import reduce
from bitlathe.ir.expr import Buffer, Expr, Index, Load, Op, flatten, lift, minimum, select, unflatten
from bitlathe.ir.functions import where
from bitlathe.ir.reductions import identity
from bitlathe.ir.simplify import simplify
from bitlathe.ir.types import boolean

Point = tuple[Expr, ...]


def replaced(point: Point, axis: int, index: Index) -> Point:
    return (*point[:axis], lift(index), *point[axis + 1 :])


def broadcast_at(x: Buffer, point: Point, shape: Sequence[Index]) -> Load:
    """An element of `x` spread over `shape`. Axes are matched from the last, and one of a single element repeats."""

    def own(index: Expr, extent: Expr, whole: Index) -> Index:
        if extent is lift(1):
            return 0
        return index if extent is lift(whole) else minimum(index, extent - 1)  # Only a call tells whether it is one.

    first = len(shape) - len(x.shape)
    return x[tuple(map(own, point[first:], x.shape, shape[first:]))]


def broadcast(g: Graph, name: str, shape: Sequence[Index], function: Callable[..., Expr], *inputs: Buffer) -> Buffer:
    return g.compute(name, shape, lambda *point: function(*(broadcast_at(x, point, shape) for x in inputs)))


def reshape(g: Graph, x: Buffer, shape: Sequence[Index]) -> Buffer:
    extents = tuple(map(lift, shape))
    return (
        x if extents == x.shape else g.compute(x.name, shape, lambda *point: x[reshaped_point(point, extents, x.shape)])
    )


def reshaped_point(point: Point, new: Point, old: Point) -> Point:
    """The point of the shape `old` that has the same row-major position as a point of the shape `new`.

    Runs of axes that hold the same elements are mapped separately, as nothing simplifies a division by a symbol.
    """
    if old and old[0] is lift(1):
        return (lift(0), *reshaped_point(point, new, old[1:]))
    if new and new[0] is lift(1):
        return reshaped_point(point[1:], new[1:], old)
    runs = ((i, j) for i in range(1, len(new)) for j in range(1, len(old)))
    for i, j in runs:
        if _product(new[:i]) == _product(old[:j]) or _product(new[i:]) == _product(old[j:]):
            return (*reshaped_point(point[:i], new[:i], old[:j]), *reshaped_point(point[i:], new[i:], old[j:]))
    return unflatten(flatten(point, new), old)


def _product(extents: Point) -> Monomial:
    return math.prod(map(Monomial.of, extents), start=Monomial())


def permute(g: Graph, x: Buffer, axes: Sequence[int]) -> Buffer:
    return g.compute(x.name, [x.shape[a] for a in axes], lambda *i: x[tuple(i[place] for place in np.argsort(axes))])


def within(x: Buffer, point: Point, axes: Collection[int], otherwise: Expr) -> Expr:
    """The element at a point that may lie beyond the ends of some axes."""
    if lift(0) in x.shape:
        return otherwise
    tests = (test for axis in axes for test in (point[axis] >= 0, point[axis] < x.shape[axis]))
    inside = simplify(fold(and_, tests, lift(1, boolean)))
    return x[point] if inside is lift(1, boolean) else where(inside, x[point], otherwise)


def concatenate(g: Graph, parts: Sequence[Buffer], axis: int) -> Buffer:
    if len(parts) == 1:
        return parts[0]
    first, second = concatenate(g, parts[: len(parts) // 2], axis), concatenate(g, parts[len(parts) // 2 :], axis)
    length = first.shape[axis]

    def element(*point: Expr) -> Expr:
        is_first = point[axis] < length
        later = Load(second, replaced(point, axis, point[axis] - length), point[axis] >= length)
        return select(is_first, Load(first, point, is_first), later)

    return g.compute("joined", replaced(first.shape, axis, simplify(length + second.shape[axis])), element)


def reduce_box(op: Op, extents: Sequence[Index], term: Callable[..., Expr]) -> Expr:
    """`term` combined over every point of a box."""
    if not extents:
        return term()
    first, *others = map(lift, extents)
    if first is lift(0):
        return identity(op, term(*(first for _ in extents)).dtype)

    def inner(index: Expr) -> Expr:
        return reduce_box(op, others, lambda *rest: term(index, *rest))

    return inner(lift(0)) if first is lift(1) else reduce(op, first, inner)


def reduce_axes(g: Graph, name: str, op: Op, shape: Point, axes: Collection[int], term: Callable[..., Expr]) -> Buffer:
    """`term` of each point of `shape`, combined along some axes, which the result lacks."""
    reduced, kept = sorted(axes), [axis for axis in range(len(shape)) if axis not in axes]
    places = np.argsort([*kept, *reduced])

    def element(*outer: Expr) -> Expr:
        extents = [shape[axis] for axis in reduced]
        return reduce_box(op, extents, lambda *inner: term(*((*outer, *inner)[place] for place in places)))

    return g.compute(name, [shape[axis] for axis in kept], element)


def without(point: Point, axes: Collection[int]) -> Point:
    return tuple(index for axis, index in enumerate(point) if axis not in axes)
