"""Loops along which a box is the best parallelepiped, for a nest whose subscripts add loops together.

The dual of the HBL program weighs subspaces. They are uncrossed into a chain, and a basis is grown along it.
"""

from dataclasses import replace
from fractions import Fraction
from itertools import combinations
from typing import Final

from bitlathe.analysis.hbl import exponent
from bitlathe.analysis.nest import Nest, Reindexing, compose
from bitlathe.analysis.subspaces import Matrix, Subspace, Vector, dot, identity, intersection, span

_MOST_UNCROSSINGS: Final = 1000


def skew(nest: Nest) -> Reindexing | None:
    """The nest in loops along which its best tile is a box. None if its own loops are such loops already."""
    optimum = exponent(nest)
    if optimum is None:
        return None
    size = len(nest.loops)
    weights = {
        tuple(_embedded(vector, row.loops, size) for vector in row.subspace): dual
        for row, dual in zip(optimum.system.rows, optimum.duals, strict=True)
        if dual
    }
    matrix, inverse = _basis(_chain(weights, size), size)
    if all(sum(map(abs, row)) == 1 for row in inverse):
        return None
    reaches = [nest.reach(row) for row in inverse]
    skewed = Nest(
        tuple(_spelled(row, nest.loops) for row in inverse),
        tuple(high - low + 1 for low, high in reaches),
        tuple(replace(a, subscripts=compose(a.subscripts, matrix), steps=None) for a in nest.accesses),
    )
    return Reindexing(skewed, matrix, tuple(dot(row, [low for low, _ in reaches]) for row in matrix))


def _embedded(vector: Vector, loops: tuple[int, ...], size: int) -> Vector:
    return tuple(vector[loops.index(loop)] if loop in loops else 0 for loop in range(size))


def _chain(weights: dict[Subspace, Fraction], size: int) -> list[Subspace]:
    """Nested subspaces with the same optimum, by moving weight from crossing pairs to their sum and intersection."""
    for _ in range(_MOST_UNCROSSINGS):
        crossing = next(((a, b) for a, b in combinations(weights, 2) if span(a + b) not in (a, b)), None)
        if crossing is None:
            break
        a, b = crossing
        moved = min(weights[a], weights[b])
        for subspace, change in ((a, -moved), (b, -moved), (span(a + b), moved), (intersection(a, b, size), moved)):
            weights[subspace] = weights.get(subspace, Fraction()) + change
        weights = {subspace: weight for subspace, weight in weights.items() if weight and subspace}
    return sorted(weights, key=len)


def _basis(chain: list[Subspace], size: int) -> tuple[Matrix, Matrix]:
    """A matrix whose first columns span each subspace in turn, and its inverse. Both hold integers: no cosets."""
    columns, inverse, taken = list(identity(size)), list(identity(size)), 0
    for vector in (vector for subspace in chain for vector in subspace):
        # Euclid's algorithm, until the vector has one coordinate beyond the columns already taken.
        while len(live := sorted((abs(c), i) for i in range(taken, size) if (c := dot(inverse[i], vector)))) > 1:
            (_, small), (_, large) = live[:2]
            times = dot(inverse[large], vector) // dot(inverse[small], vector)
            inverse[large] = _plus(inverse[large], -times, inverse[small])
            columns[small] = _plus(columns[small], times, columns[large])
        if live:
            for vectors in (columns, inverse):
                vectors.insert(taken, vectors.pop(live[0][1]))
            taken += 1
    return tuple(zip(*columns, strict=True)), tuple(inverse)


def _plus(a: Vector, times: int, b: Vector) -> Vector:
    return tuple(x + times * y for x, y in zip(a, b, strict=True))


def _spelled(row: Vector, names: tuple[str, ...]) -> str:
    terms = sorted(((weight, name) for weight, name in zip(row, names, strict=True) if weight), key=lambda t: t[0] < 0)
    text = "".join(f"{'+' if w > 0 else '-'}{'' if abs(w) == 1 else f'{abs(w)}*'}{name}" for w, name in terms)
    return text.removeprefix("+")
