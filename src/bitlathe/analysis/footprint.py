"""How many elements a box of iterations touches. Sides are numbers, or arrays with an entry for each candidate."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Final, TypeAlias

import numpy as np

from bitlathe.analysis.nest import Access, Nest
from bitlathe.analysis.subspaces import Matrix, kernel, span

Numbers: TypeAlias = Any  # A float, or an array of them. Floats, since a count of iterations can pass 2**63.
Sides: TypeAlias = Sequence[Numbers]

_LARGEST_BITSET: Final = 1 << 26


def product(factors: Any) -> Numbers:
    return math.prod(factors, start=1.0)


def footprint(access: Access, sides: Sides) -> Numbers:
    """The elements that a box touches. It may be too large where a subscript folds three loops, as `i + j + k` does."""
    return product(
        _component(access.restricted(loops), [sides[i] for i in loops]) if len(loops) > 1 else sides[loops[0]]
        for loops in access.components
    )


def tiled_footprint(access: Access, sides: Sides, extents: Sequence[int]) -> Numbers:
    """The footprints of all its tiles, added up. That passes the size of the array by the halos."""
    return product(
        _tiled_component(access.restricted(loops), [sides[i] for i in loops], [extents[i] for i in loops])
        for loops in access.components
    )


def footprint_bits(accesses: Sequence[Access], sides: Sides) -> Numbers:
    return sum((access.bits * footprint(access, sides) for access in accesses), start=0.0)


def touched(access: Access, nest: Nest) -> int:
    """The elements that the whole nest touches. Never too large, so that a lower bound may use it."""
    return math.prod(
        _counted(access.restricted(loops), tuple(nest.extents[i] for i in loops)) for loops in access.components
    )


def _component(subscripts: Matrix, sides: Sides) -> Numbers:
    match kernel(subscripts, len(sides)):
        case ():
            return product(sides)
        case (direction,):  # An element is a line of points in this direction. Count the points that start a line.
            inside = (np.maximum(side - abs(step), 0) for side, step in zip(sides, direction, strict=True))
            return product(sides) - product(inside)
    ranges = (
        1 + sum(abs(weight) * (side - 1) for weight, side in zip(row, sides, strict=True)) / math.gcd(*row)
        for row in subscripts
    )
    return np.minimum(product(sides), product(ranges))


def _tiled_component(subscripts: Matrix, sides: Sides, extents: Sequence[int]) -> Numbers:
    match kernel(subscripts, len(sides)):
        case ():
            return product(extents)
        case (direction,):
            inside = (
                extent // side * np.maximum(side - abs(step), 0) + np.maximum(extent % side - abs(step), 0)
                for side, extent, step in zip(sides, extents, direction, strict=True)
            )
            return product(extents) - product(inside)
    tiles = product(np.ceil(extent / side) for side, extent in zip(sides, extents, strict=True))
    return tiles * _component(subscripts, sides)


@lru_cache(maxsize=256)
def _counted(subscripts: Matrix, extents: tuple[int, ...]) -> int:
    match kernel(subscripts, len(extents)):
        case ():
            return math.prod(extents)
        case (direction,):
            inside = (max(extent - abs(step), 0) for extent, step in zip(extents, direction, strict=True))
            return math.prod(extents) - math.prod(inside)
    size, steps = 1, [0] * len(extents)
    for row in subscripts:
        steps = [step + size * weight for step, weight in zip(steps, row, strict=True)]
        size *= 1 + sum(abs(weight) * (extent - 1) for weight, extent in zip(row, extents, strict=True))
    if size > _LARGEST_BITSET:
        return _independent_points(subscripts, extents)
    elements = 1  # Bit e is set if element e is touched.
    for step, extent in zip(steps, extents, strict=True):
        covered = 1
        while covered < extent:
            more = min(covered, extent - covered)
            elements, covered = elements | elements << more * abs(step), covered + more
    return elements.bit_count()


def _independent_points(subscripts: Matrix, extents: tuple[int, ...]) -> int:
    """The points along some of the longest loops, no two of which touch one element."""
    points, columns = 1, span(())
    for extent, column in sorted(zip(extents, zip(*subscripts, strict=True), strict=True), reverse=True):
        if len(wider := span((*columns, column))) > len(columns):
            points, columns = points * extent, wider
    return points
