"""Operators on arrays of any rank and a fixed shape, with NumPy's rules."""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from bitlathe.dsl.compute import reduce
from bitlathe.graph.graph import Graph
from bitlathe.ir.expr import Buffer, Expr, Op, flatten, lift, maximum, minimum, select, unflatten


def broadcast(g: Graph, name: str, function: Callable[..., Expr], *inputs: Buffer) -> Buffer:
    """Elementwise. Axes are matched from the last, and one of a single element repeats."""

    def at(x: Buffer, point: Sequence[Expr]) -> Expr:
        own = point[len(point) - len(x.shape) :]
        return x[tuple(index if extent > 1 else 0 for index, extent in zip(own, x.extents, strict=True))]

    shape = np.broadcast_shapes(*(x.extents for x in inputs))
    return g.compute(name, shape, lambda *point: function(*(at(x, point) for x in inputs)))


def reshape(g: Graph, x: Buffer, shape: Sequence[int]) -> Buffer:
    if tuple(shape) == x.extents:
        return x
    return g.compute(x.name, shape, lambda *i: x[unflatten(flatten(i, tuple(map(lift, shape))), x.shape)])


def permute(g: Graph, x: Buffer, axes: Sequence[int]) -> Buffer:
    return g.compute(x.name, [x.shape[a] for a in axes], lambda *i: x[tuple(i[place] for place in np.argsort(axes))])


def take_ranges(g: Graph, x: Buffer, ranges: Sequence[range]) -> Buffer:
    def element(*point: Expr) -> Expr:
        return x[tuple(r.start + index * r.step for r, index in zip(ranges, point, strict=True))]

    return g.compute(x.name, [*map(len, ranges)], element)


def concatenate(g: Graph, parts: Sequence[Buffer], axis: int) -> Buffer:
    if len(parts) == 1:
        return parts[0]
    first, second = concatenate(g, parts[: len(parts) // 2], axis), concatenate(g, parts[len(parts) // 2 :], axis)
    length = first.shape[axis]

    def element(*point: Expr) -> Expr:  # Both sides of a selection are read, so each stays in bounds.
        before, index, after = point[:axis], point[axis], point[axis + 1 :]
        sides = first[*before, minimum(index, length - 1), *after], second[*before, maximum(index - length, 0), *after]
        return select(index < length, *sides)

    return g.compute("joined", (*first.shape[:axis], length + second.shape[axis], *first.shape[axis + 1 :]), element)


def reduce_axes(g: Graph, name: str, op: Op, x: Buffer, axes: Collection[int], term: Callable[[Expr], Expr]) -> Buffer:
    """The reduced axes stay, with one element each."""

    def element(point: tuple[Expr, ...], left: Sequence[int]) -> Expr:
        if not left:
            return term(x[point])
        axis = left[0]
        return reduce(op, x.shape[axis], lambda index: element((*point[:axis], index, *point[axis + 1 :]), left[1:]))

    shape = [1 if axis in axes else extent for axis, extent in enumerate(x.extents)]
    return g.compute(name, shape, lambda *point: element(point, sorted(axes)))
