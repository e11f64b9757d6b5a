"""Strided and dilated convolutions, with their loops split so that every stride is 1.

With r = u * r1 + r0, the subscript u * x + r names the same element as the pair (x + r1, r0). Only r1 then overlaps x.
A box in the new loops can take every u-th tap of a filter, and their inequalities give the convolution bound.
"""

import math
from dataclasses import replace

from bitlathe.analysis.nest import Nest, Reindexing
from bitlathe.analysis.subspaces import Vector, unit_vector
from bitlathe.ir.expr import ceil_div


def split_filters(nest: Nest) -> Reindexing | None:
    """The nest with each strided filter's loop split into quotient and remainder. None if nothing has a stride."""
    factors: dict[int, int] = {}
    for loops in nest.components:
        sums = {row for access in nest.accesses for row in access.restricted(loops) if all(row)}
        if len(loops) == 2 and len(sums) == 1:
            ((p, q),) = sums
            factors |= {loops[0]: abs(q) // math.gcd(p, q), loops[1]: abs(p) // math.gcd(p, q)}
    split = [loop for loop, factor in factors.items() if factor > 1]
    if not split:
        return None

    # Each split loop keeps its place as the quotient. The remainders follow all the loops.
    count = len(nest.loops) + len(split)
    remainders = {loop: unit_vector(len(nest.loops) + n, count) for n, loop in enumerate(split)}

    def subscripts(row: Vector) -> list[Vector]:
        used = [loop for loop in split if row[loop]]
        signs = tuple((weight > 0) - (weight < 0) for weight in row)
        return [(signs if used else row) + (0,) * len(split), *(remainders[loop] for loop in used)]

    names = [f"{name}//{factors[i]}" if i in split else name for i, name in enumerate(nest.loops)]
    extents = [ceil_div(extent, factors.get(i, 1)) for i, extent in enumerate(nest.extents)]
    accesses = (
        replace(a, subscripts=tuple(new for row in a.subscripts for new in subscripts(row)), offsets=None, steps=None)
        for a in nest.accesses
    )
    matrix = tuple(
        tuple(factors.get(i, 1) * (column == i) + (i in split and remainders[i][column]) for column in range(count))
        for i in range(len(nest.loops))
    )
    result = Nest(
        (*names, *(f"{nest.loops[i]}%{factors[i]}" for i in split)),
        (*extents, *(min(factors[i], nest.extents[i]) for i in split)),
        tuple(accesses),
    )
    return Reindexing(result, matrix, (0,) * len(nest.loops))
