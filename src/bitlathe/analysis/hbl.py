"""The Hölder-Brascamp-Lieb inequalities of a nest. Exponents s and z that meet them give, for any set V of iterations,

    |V| <= product(|access_j(V)| ** s_j) * product(points of box_g ** z_g)

Each box is one loop, or a few, taken as one more array whose size is known. They make the bound hold for small extents.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from itertools import combinations, islice
from typing import Final

import numpy as np

from bitlathe.analysis.nest import Nest
from bitlathe.analysis.subspaces import Matrix, Subspace, identity, image_dimension, kernel, lattice

_LATTICE_LIMIT: Final = 64  # Three arrays generate at most 30 subspaces. Four can generate infinitely many.
_MOST_TRIPLES: Final = 20
_DENOMINATOR: Final = 10**4


@dataclass(frozen=True, slots=True)
class Row:
    """`dim H <= sum(exponent * rank)`, where a rank is the dimension of H's image under an access or a box."""

    loops: tuple[int, ...]
    subspace: Subspace  # H, in the coordinates of `loops`.
    ranks: tuple[int, ...]  # The accesses', then the boxes'.

    def shortfall(self, exponents: Sequence[Fraction]) -> Fraction:
        return len(self.subspace) - sum((e * r for e, r in zip(exponents, self.ranks, strict=True)), Fraction())


@dataclass(frozen=True, slots=True)
class Inequalities:
    accesses: tuple[int, ...]
    boxes: tuple[tuple[int, ...], ...]
    rows: tuple[Row, ...]

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """A and b of `A @ exponents >= b`."""
        ranks = np.array([row.ranks for row in self.rows], float).reshape(len(self.rows), -1)
        return ranks, np.array([len(row.subspace) for row in self.rows], float)


def inequalities(nest: Nest, accesses: tuple[int, ...]) -> Inequalities | None:
    """The HBL inequalities of some accesses. None if they cannot all be listed: one missing would falsify a bound."""
    maps = tuple(tuple(nest.accesses[j].restricted(loops) for j in accesses) for loops in nest.components)
    return _inequalities(nest.components, maps, accesses)


@lru_cache(maxsize=256)
def _inequalities(
    components: tuple[tuple[int, ...], ...], component_maps: tuple[tuple[Matrix, ...], ...], accesses: tuple[int, ...]
) -> Inequalities | None:
    """Each component has its own rows, for the subspaces that sums and intersections make of its maps' kernels."""
    found: list[tuple[tuple[int, ...], tuple[Matrix, ...], tuple[Subspace, ...]]] = []
    boxes: list[tuple[int, ...]] = []
    for loops, maps in zip(components, component_maps, strict=True):
        size = len(loops)
        kernels = frozenset(kernel(matrix, size) for matrix in maps)
        if members := lattice(kernels | {kernel((axis,), size) for axis in identity(size)}, size, _LATTICE_LIMIT):
            boxes += [(loop,) for loop in loops]
        elif members := lattice(kernels, size, _LATTICE_LIMIT):
            boxes.append(loops)
        else:
            return None
        found.append((loops, maps, members))

    rows = []
    for loops, maps, members in found:
        axes = dict(zip(loops, identity(len(loops)), strict=True))
        projections = [tuple(axes[loop] for loop in box if loop in axes) for box in boxes]
        for subspace in filter(None, members):
            rows.append(Row(loops, subspace, tuple(image_dimension(m, subspace) for m in (*maps, *projections))))
    return Inequalities(accesses, tuple(boxes), tuple(rows))


def systems(nest: Nest) -> Iterator[Inequalities]:
    """The inequalities of all accesses, or failing that those of three at a time. Any of them gives a true bound."""
    everything = tuple(j for j, access in enumerate(nest.accesses) if not access.once)
    if whole := inequalities(nest, everything):
        yield whole
    else:
        triples = islice(combinations(everything, 3), _MOST_TRIPLES)
        yield from filter(None, (inequalities(nest, triple) for triple in triples))


@dataclass(frozen=True, slots=True)
class Exponent:
    """The HBL optimum for unlimited extents: with M words, a tile runs at most M ** sigma iterations."""

    system: Inequalities
    s: tuple[Fraction, ...]
    duals: tuple[Fraction, ...]  # One for each row. The best tile has side M ** dual along the row's subspace.

    @property
    def sigma(self) -> Fraction:
        return sum(self.s, Fraction())


def exponent(nest: Nest) -> Exponent | None:
    """The optimum of the HBL linear program. None if some direction changes no subscript, so reuse has no limit."""
    return min(filter(None, map(_optimum, systems(nest))), key=lambda found: found.sigma, default=None)


def rational(value: float) -> Fraction:
    return Fraction(max(value, 0)).limit_denominator(_DENOMINATOR)


def _optimum(system: Inequalities) -> Exponent | None:
    from scipy.optimize import linprog

    count = len(system.accesses)
    if not count or not system.rows:
        return None
    ranks, dimensions = system.arrays()
    result = linprog(np.ones(count), A_ub=-ranks[:, :count], b_ub=-dimensions)
    if result.x is None:
        return None
    return Exponent(system, tuple(map(rational, result.x)), tuple(map(rational, -result.ineqlin.marginals)))
