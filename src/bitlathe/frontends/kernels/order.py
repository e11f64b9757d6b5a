"""What depends on the order of a block's elements along an axis: scans, the places of extremes, and sorting."""

from collections.abc import Callable
from typing import Final

from numpy.lib.array_utils import normalize_axis_index

from bitlathe.errors import KernelError
from bitlathe.frontends.kernels import numbers
from bitlathe.frontends.kernels.moves import reshaped
from bitlathe.frontends.kernels.values import Values, describe, elementwise, reduced, settled
from bitlathe.frontends.kernels.writer import Point
from bitlathe.graph.ops.arrays import replaced
from bitlathe.ir.expr import Const, Expr, Op, maximum, minimum, select, static
from bitlathe.ir.functions import is_nan
from bitlathe.ir.types import i32, i64

_LONGEST_SORT: Final = 4096  # Its elements are compared in pairs.


def scanned(combine: Callable[[Values, Values], Values], values: Values, axis: int | None) -> Values:
    """Each element combined with all before it, by an associative function. Each step doubles its reach."""
    values, axis, length = _along(values, axis)
    for distance in (1 << bit for bit in range((length - 1).bit_length())):
        held = settled(values, "scanned")
        earlier = _at(held, lambda point: replaced(point, axis, maximum(point[axis] - distance, 0)))  # noqa: B023
        has_earlier = Values.over(held.shape, lambda point: point[axis] >= distance)  # noqa: B023
        values = elementwise(
            lambda has, new, old: select(has, new, old.cast(new.dtype)), has_earlier, combine(earlier, held), held
        )
    return settled(values, "scanned")


def place_of_extreme(op: Op, values: Values, axis: int | None, keepdims: bool) -> Values:
    """The index of the first NaN, or else of the first maximum or minimum."""
    rank = len(values.shape)
    flat, along, length = _along(values, axis)
    held = settled(flat, "compared")

    def place(value: Expr, extreme: Expr, index: Expr) -> Expr:
        return select(_wide(value).equals(extreme) | is_nan(_wide(value)), index, length)

    places = elementwise(place, held, reduced(op, held, along, True), Values.over(held.shape, lambda at: at[along]))
    first = elementwise(lambda index: _within(index, length), reduced(Op.MIN, places, along, keepdims))
    return reshaped(first, *[1] * rank) if keepdims and axis is None else first


def sorting_places(values: Values, axis: int | None) -> Values:
    """The indices that sort it, stably, with NaN last. An element's rank is the number of those that go before it."""
    values, axis, length = _along(values, axis)
    if length > _LONGEST_SORT:
        raise KernelError(f"a tile can be sorted along at most {_LONGEST_SORT:,} elements, not {length:,}. Slice it.")
    held, pairs = settled(values, "compared"), (*values.shape, values.shape[axis])

    def is_before(point: Point) -> Expr:
        own, other = (
            _wide(held.at(replaced(point[:-1], axis, index), held.expr)) for index in (point[axis], point[-1])
        )
        is_tied = other.equals(own) | (is_nan(other) & is_nan(own))
        return select(is_tied, point[-1] < point[axis], (other < own) | is_nan(own)).cast(i32)

    def source(point: Point) -> Expr:
        rank = ranks.at(replaced(point[:-1], axis, point[-1]), ranks.expr)
        return select(rank.equals(point[axis].cast(i32)), point[-1].cast(i32), 0)

    ranks = reduced(Op.ADD, Values.over(pairs, is_before), -1, False)
    ranks = elementwise(lambda rank: rank.cast(i32), ranks)
    return elementwise(lambda index: _within(index, length), reduced(Op.MAX, Values.over(pairs, source), -1, False))


def taken_along(values: Values, places: Values, axis: int | None) -> Values:
    """The elements at some places along an axis, which the caller promises are on it."""
    values, along, length = _along(values, axis)
    held = settled(values, "unsorted")
    return _at(held, lambda point: replaced(point, along, _within(places.at(point, places.expr), length)))


def _along(values: Values, axis: int | None) -> tuple[Values, int, int]:
    """The block, which is flattened if there is no axis, and the number and the length of that axis."""
    values = reshaped(values, -1) if axis is None else values
    extent = values.shape[number := normalize_axis_index(axis or 0, len(values.shape))]
    if not isinstance(extent, Const) or not extent.value:
        raise KernelError(
            f"this needs an axis of a fixed length, not of zero, but has {describe(values)}. Slice or pad it."
        )
    return values, number, static(extent)


def _at(values: Values, source: Callable[[Point], Point]) -> Values:
    return Values.over(values.shape, lambda point: values.at(source(point), values.expr))


def _within(index: Expr, length: int) -> Expr:
    """The same index, in a form that is proved to be in bounds."""
    return minimum(maximum(index.cast(i64), 0), length - 1)


def _wide(value: Expr) -> Expr:
    return value.cast(numbers.widened(value.dtype))
