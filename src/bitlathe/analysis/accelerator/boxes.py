"""The box and the order of tile loops that move the least through one scratchpad, starting from the HBL tile."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Final, NamedTuple

import numpy as np

from bitlathe.analysis.accelerator.scratchpad import Order, compartments, fits, orders, traffic_bits
from bitlathe.analysis.footprint import Sides, footprint_bits
from bitlathe.analysis.hbl_program import hbl_tiles
from bitlathe.analysis.nest import Nest
from bitlathe.ir.expr import ceil_div, round_up
from bitlathe.targets.target import Level

_SWEEP_POINTS: Final = 1 << 15  # The boxes of one sweep, shared among its subsets of loops.
_MOST_SIDES: Final = 1024
_MOST_STARTS: Final = 8
_MOST_SWEEPS: Final = 4


class Box(NamedTuple):
    traffic: float  # Bits.
    footprint: float  # Bits. It settles ties.
    sides: tuple[int, ...]
    order: Order


def useful_sides(extent: int, unit: int = 1, most: int = _MOST_SIDES) -> list[int]:
    """Multiples of `unit`, or the extent, that are the least to cover it in their number of tiles; thinned evenly."""
    steps = np.geomspace(1, extent, 8 * _MOST_SIDES).round() if extent > 8 * _MOST_SIDES else np.arange(1, extent + 1)
    counts = set(np.ceil(extent / steps).astype(int).tolist())
    return thinned(sorted({min(round_up(ceil_div(extent, count), unit), extent) for count in counts}), most)


def thinned(values: Sequence[int], most: int) -> list[int]:
    """At most `most` of some ascending values, the ends among them, at nearly even ratios."""
    if len(values) <= most:
        return list(values)
    positions = np.searchsorted(values, np.geomspace(values[0], values[-1], most) * (1 - 1e-9))
    return [values[position] for position in sorted(set(positions.tolist()))]


def grid(choices: Sequence[Sequence[int]], points: int) -> list[np.ndarray]:
    """Combinations of the choices, with the longest lists thinned until there are about `points` of them."""
    most = max(map(len, choices), default=0)
    while most > 2 and math.prod(min(len(values), most) for values in choices) > points:
        most = min(most - 1, int(most * 0.9) + 1)
    axes = [np.array(thinned(values, most), float) for values in choices]
    return [axis.ravel() for axis in np.meshgrid(*axes, indexing="ij")]


def best_box(nest: Nest, level: Level, unit: Sequence[int]) -> Box:
    """The HBL program's tiles, refined to whole numbers. Sides are multiples of `unit`, a tile that must fit.

    The largest tile does not move the least: one array stays in place while the loops that it lacks run a unit at a
    time. So the program is solved with each array in that role, and with none.
    """
    choices = [useful_sides(extent, step) for extent, step in zip(nest.extents, unit, strict=True)]
    loops = range(len(choices))
    limits = [nest.extents, *([(nest.extents if i in a.loops else unit)[i] for i in loops] for a in nest.accesses)]
    room = min(bits for _, bits in compartments(nest, level))
    tiles = np.vstack([hbl_tiles(nest, [room] * len(limits), limits), unit])
    rounded = [np.take(choices[i], np.searchsorted(choices[i][1:], tiles[:, i] + 0.5)).astype(float) for i in loops]
    boxes = (_best_of(nest, level, tile, order) for tile in set(zip(*rounded, strict=True)) for order in orders(nest))
    starts = sorted(filter(None, boxes))
    return min(_descend(nest, level, choices, start) for start in starts[:_MOST_STARTS])


def _descend(nest: Nest, level: Level, choices: list[list[int]], best: Box) -> Box:
    """Improve a box by varying two loops' sides at a time, with a third as long as fits: longer never moves more."""
    free = [loop for loop, sides in enumerate(choices) if len(sides) > 1]
    subsets = [
        (*(i for i in some if i != last), last) for some in combinations(free, min(len(free), 3)) for last in some
    ]
    for _ in range(_MOST_SWEEPS):
        before = best
        for *varied, last in subsets:
            sides: list[np.ndarray | float] = [*map(float, best.sides)]
            values = grid([choices[loop] for loop in varied], _SWEEP_POINTS // len(subsets))
            for loop, column in zip(varied, values, strict=True):
                sides[loop] = column
            sides[last] = _longest(nest, level, sides, last, np.array(choices[last], float))
            best = min(best, _best_of(nest, level, sides, best.order) or best)
        if best.traffic == before.traffic:
            break
    return best


def _longest(nest: Nest, level: Level, sides: Sides, loop: int, choices: np.ndarray) -> np.ndarray:
    position = np.zeros(1, int)
    for bit in reversed(range((len(choices) - 1).bit_length())):
        trial = np.minimum(position + (1 << bit), len(choices) - 1)
        position = np.where(fits(nest, [*sides[:loop], choices[trial], *sides[loop + 1 :]], level), trial, position)
    return choices[position]


def _best_of(nest: Nest, level: Level, sides: Sides, order: Order) -> Box | None:
    legal, *columns = np.broadcast_arrays(np.atleast_1d(fits(nest, sides, level)), *sides)
    if not legal.any():
        return None
    columns = [column[legal] for column in columns]
    ones = np.ones(legal.sum())
    traffic, held = traffic_bits(nest, columns, order) * ones, footprint_bits(nest.accesses, columns) * ones
    best = np.where(traffic == traffic.min(), held, np.inf).argmin()
    return Box(float(traffic[best]), float(held[best]), tuple(int(column[best]) for column in columns), order)
