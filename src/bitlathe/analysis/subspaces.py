"""Subspaces of Q^d, exactly. Each is its reduced row-echelon basis in coprime integers, so `==` compares them."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TypeAlias

Vector: TypeAlias = tuple[int, ...]
Matrix: TypeAlias = tuple[Vector, ...]
Subspace: TypeAlias = Matrix


def unit_vector(axis: int, size: int) -> Vector:
    return tuple(int(position == axis) for position in range(size))


def identity(size: int) -> Matrix:
    return tuple(unit_vector(axis, size) for axis in range(size))


def dot(a: Sequence[int], b: Sequence[int]) -> int:
    return sum(x * y for x, y in zip(a, b, strict=True))


def span(vectors: Iterable[Vector]) -> Subspace:
    basis: list[Vector] = []
    for vector in vectors:
        for row in basis:
            vector = _eliminate(vector, row)
        if any(vector):
            basis = [*(_eliminate(row, vector) for row in basis), _primitive(vector)]
    return tuple(sorted(basis, key=_pivot))


@lru_cache(maxsize=1 << 12)
def kernel(matrix: Matrix, size: int) -> Subspace:
    """What `matrix` takes to zero, which is also the orthogonal complement of its rows."""
    rows = {_pivot(row): row for row in span(matrix)}
    scale = math.lcm(*(row[pivot] for pivot, row in rows.items()))
    return span(
        tuple(-rows[i][free] * scale // rows[i][i] if i in rows else scale * (i == free) for i in range(size))
        for free in range(size)
        if free not in rows
    )


def intersection(a: Subspace, b: Subspace, size: int) -> Subspace:
    return kernel(kernel(a, size) + kernel(b, size), size)


def image_dimension(matrix: Matrix, subspace: Subspace) -> int:
    return len(span(tuple(dot(row, vector) for row in matrix) for vector in subspace))


@lru_cache(maxsize=256)
def lattice(generators: frozenset[Subspace], size: int, limit: int) -> tuple[Subspace, ...] | None:
    """The closure under sums and intersections, with zero and the whole space. None if it passes `limit` members."""
    members = sorted({(), identity(size), *generators})
    known = set(members)
    for position, a in enumerate(members):  # The list grows as it is walked.
        for b in members[:position]:
            new = sorted({span(a + b), intersection(a, b, size)} - known)
            members += new
            known.update(new)
            if len(members) > limit:
                return None
    return tuple(members)


def _pivot(vector: Vector) -> int:
    return next(position for position, entry in enumerate(vector) if entry)


def _primitive(vector: Vector) -> Vector:
    if not any(vector):
        return vector
    divisor = math.gcd(*vector) * (1 if vector[_pivot(vector)] > 0 else -1)
    return tuple(entry // divisor for entry in vector)


def _eliminate(vector: Vector, row: Vector) -> Vector:
    pivot = _pivot(row)
    if not vector[pivot]:
        return vector
    return _primitive(tuple(x * row[pivot] - y * vector[pivot] for x, y in zip(vector, row, strict=True)))
