"""A loop nest as the solver sees it: extents, affine accesses and the bits of an element."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from bitlathe.analysis.subspaces import Matrix, Vector, dot
from bitlathe.locks import cached_property


@dataclass(frozen=True)
class Access:
    """One reference to an array. Subscript d is `subscripts[d] . point + offsets[d]`."""

    array: str
    subscripts: Matrix
    bits: float  # Of the array's narrowest form, with its share of any scale.
    writes: bool = False
    offsets: Vector | None = None
    steps: Vector | None = None  # The elements that each loop moves it by. None if it is packed in the order of use.
    once: bool = False  # Whether each element is needed just once, as a bias is, and not by every iteration.

    @cached_property
    def loops(self) -> tuple[int, ...]:
        return tuple(loop for loop, column in enumerate(zip(*self.subscripts, strict=True)) if any(column))

    @cached_property
    def components(self) -> tuple[tuple[int, ...], ...]:
        """Its loops, with those that meet in a subscript together. A footprint is a product over these."""
        return connected(self.loops, self.subscripts)

    def restricted(self, loops: tuple[int, ...]) -> Matrix:
        """The subscripts as functions of some loops alone."""
        return tuple(part for row in self.subscripts if any(part := tuple(row[loop] for loop in loops)))


@dataclass(frozen=True)
class Nest:
    """Every point of a box runs once, in any order."""

    loops: tuple[str, ...]
    extents: tuple[int, ...]
    accesses: tuple[Access, ...]

    @property
    def iterations(self) -> int:
        return math.prod(self.extents)

    @cached_property
    def components(self) -> tuple[tuple[int, ...], ...]:
        """The loops, with those that meet in any subscript together. A nest is projective if each stands alone."""
        return connected(range(len(self.loops)), [row for access in self.accesses for row in access.subscripts])

    def reach(self, row: Vector) -> tuple[int, int]:
        """The least and the greatest value of a subscript, without its offset."""
        ends = [weight * (extent - 1) for weight, extent in zip(row, self.extents, strict=True)]
        return sum(end for end in ends if end < 0), sum(end for end in ends if end > 0)


@dataclass(frozen=True)
class Reindexing:
    """A nest over other loops. Its point p stands for `matrix @ p + origin`, and is skipped if that is out of range."""

    nest: Nest
    matrix: Matrix
    origin: Vector


def compose(subscripts: Matrix, matrix: Matrix) -> Matrix:
    return tuple(tuple(dot(row, column) for column in zip(*matrix, strict=True)) for row in subscripts)


def connected(loops: Iterable[int], subscripts: Iterable[Vector]) -> tuple[tuple[int, ...], ...]:
    groups = [{loop} for loop in loops]
    for row in subscripts:
        if met := [group for group in groups if any(row[loop] for loop in group)]:
            groups = [*(group for group in groups if group not in met), set().union(*met)]
    return tuple(sorted(tuple(sorted(group)) for group in groups))
