"""The traffic of a box tiling through a scratchpad, which holds the current tile of each array and nothing else."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Final, TypeAlias

import numpy as np

from bitlathe.analysis.footprint import Numbers, Sides, footprint_bits, product, tiled_footprint, touched
from bitlathe.analysis.nest import Access, Nest
from bitlathe.targets.target import Level

Order: TypeAlias = tuple[int, ...]  # Tile loops, outermost first.

_MOST_ORDERS: Final = 64  # Only a nest of many arrays has more. A sample of them is tried, and may miss the best.


def traffic_bits(nest: Nest, sides: Sides, order: Order, enclosing: Sides | None = None) -> Numbers:
    """The bits that a box tiling loads and stores. Each tile of an `enclosing` level starts afresh.

    It is exact for a projective nest, ragged edges included, and too large by any halo that two tiles in a row share.
    """
    return sum(array_traffic_bits(nest, access, sides, order, enclosing) for access in nest.accesses)


def array_traffic_bits(
    nest: Nest, access: Access, sides: Sides, order: Order, enclosing: Sides | None = None, stays: bool = True
) -> Numbers:
    """One array's part of `traffic_bits`. Unless the array `stays`, it passes through anew for every tile."""
    visits, moves = tiled_footprint(access, sides, nest.extents), np.bool_(not stays)
    for loop in reversed(order):  # It stays put across the loops inside the first that moves it.
        outer = (enclosing or nest.extents)[loop]
        if loop in access.loops:
            moves = moves | (sides[loop] < outer)
        else:
            visits = visits * np.ceil(nest.extents[loop] / np.where(moves, sides[loop], outer))
    # Every visit to an output ends with a store, and all but its first begin with a load.
    return access.bits * (2 * visits - touched(access, nest) if access.writes else visits)


def compartments(nest: Nest, level: Level) -> list[tuple[list[Access], int]]:
    """The arrays that compete for each part of a level, and its bits."""
    assert level.capacity is not None, "main memory has no limit"
    if level.output_capacity is None:
        return [([*nest.accesses], 8 * level.capacity)]
    inputs, outputs = ([a for a in nest.accesses if a.writes == writes] for writes in (False, True))
    return [(inputs, 8 * level.capacity), (outputs, 8 * level.output_capacity)]


def fits(nest: Nest, sides: Sides, level: Level) -> Numbers:
    return product(footprint_bits(accesses, sides) <= bits for accesses, bits in compartments(nest, level)) > 0


def unit_tile(nest: Nest, levels: Sequence[Level]) -> tuple[int, ...]:
    """The least tile whose rows are whole granules, of every array at each of the levels."""
    sides, granule = [1] * len(nest.loops), math.lcm(*(level.granule for level in levels))
    for access in nest.accesses:
        walkers = [loop for row in access.subscripts[-1:] for loop, weight in enumerate(row) if weight]
        if granule > 1 and len(walkers) == 1:
            sides[walkers[0]] = math.lcm(sides[walkers[0]], 8 * granule // math.gcd(8 * granule, int(access.bits)))
    return tuple(map(min, sides, nest.extents))


@lru_cache(maxsize=64)
def orders(nest: Nest) -> tuple[Order, ...]:
    """The orders of tile loops that can be best. Each keeps one array still for longest, then another, and so on."""

    def inner_orders(loops: Order) -> list[Order]:
        idle = {tuple(loop for loop in loops if loop not in access.loops) for access in nest.accesses} - {loops, ()}
        widest = sorted(some for some in idle if not any(set(some) < set(more) for more in idle))
        outside = {some: tuple(loop for loop in loops if loop not in some) for some in widest}
        return [outside[some] + inner for some in widest for inner in inner_orders(some)] or [loops]

    found = inner_orders(tuple(range(len(nest.loops))))
    return tuple(found[:: math.ceil(len(found) / _MOST_ORDERS)])
