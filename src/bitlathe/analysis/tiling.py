"""A scheduled nest: tile loops, outermost first. The cost models and the simulator all read this."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bitlathe.analysis.footprint import Numbers, Sides
from bitlathe.analysis.nest import Nest


@dataclass(frozen=True, slots=True)
class Cut:
    """A loop that walks the enclosing tile along one axis, in steps of `side`.

    An axis is one of the nest's loops, or several that run as one, the last of them fastest.
    """

    axis: tuple[int, ...]
    side: Numbers
    spatial: bool = False  # Whether its steps run side by side, on different units.


def cuts_of(sides: Sequence[int], order: Sequence[int], spatial: bool = False) -> tuple[Cut, ...]:
    return tuple(Cut((loop,), sides[loop], spatial) for loop in order)


def tiles(nest: Nest, cuts: Sequence[Cut]) -> Iterator[tuple[Sides, Numbers]]:
    """The sides of the tile inside each cut, and how many such tiles the enclosing one holds. Both may be fractions."""
    sides: list[Numbers] = [float(extent) for extent in nest.extents]
    for cut in cuts:
        left, count = cut.side, 1.0
        for loop in reversed(cut.axis):
            side = np.minimum(np.maximum(left, 1), sides[loop])
            left, count, sides[loop] = left / nest.extents[loop], count * sides[loop] / side, side
        yield tuple(sides), count
