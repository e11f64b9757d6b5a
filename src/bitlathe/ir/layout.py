"""Layouts: which part of the hardware holds, or works on, which element of a tile.

    >>> layout = repeat(2, 1).spatial(1, 4)  # A 2 x 4 tile: each of 4 lanes takes a column, in 2 steps.
    >>> layout.coordinates({Axis.STEP: 1, Axis.LANE: 3})
    (1, 3)

One type serves for task mappings, register tiles, instructions' operands and packed weights.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, Final, TypeVar

import numpy as np
from numpy.typing import NDArray

IndexLike = TypeVar("IndexLike", bound=Any)  # An int, an array of them or an index expression.


class Axis(Enum):
    """The hardware's axes."""

    STEP = "step"  # A worker's iterations, or the registers that they fill.
    THREAD = "thread"  # The threads of a GPU's warp.
    LANE = "lane"  # The words of a vector.
    SLOT = "slot"  # The operands in a word that an instruction reads side by side.
    BYTE = "byte"  # The bytes of one slot.
    FIELD = "field"  # The codes that are packed in one byte, or in the same byte of a few vectors.


VECTOR_ORDER: Final = (Axis.STEP, Axis.THREAD, Axis.LANE, Axis.SLOT, Axis.BYTE)  # Of vectors that lie end to end.


@dataclass(frozen=True, slots=True)
class Digit:
    """One digit both of a position on `axis` and of the coordinate `dim`. With no `dim`, the data is replicated."""

    axis: Axis
    dim: int | None
    extent: int


@dataclass(frozen=True, slots=True)
class Layout:
    rank: int
    digits: tuple[Digit, ...]  # Most significant first, for axes and dimensions alike.
    is_swizzled: bool = False  # If so, each lane's number is XORed with the low bits of its step's.

    def __mul__(self, inner: "Layout") -> "Layout":
        """Replace each element of this layout by a whole tile in the layout `inner`. The product is associative."""
        assert self.rank == inner.rank, "layouts of different ranks do not compose"
        assert not (self.is_swizzled or inner.is_swizzled), "swizzle the whole layout, last"
        return Layout(self.rank, self.digits + inner.digits)

    def repeat(self, *shape: int) -> "Layout":
        return self * repeat(*shape)

    def spatial(self, *shape: int, axis: Axis = Axis.LANE) -> "Layout":
        return self * spatial(*shape, axis=axis)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(d.extent for d in self.digits if d.dim == dim) for dim in range(self.rank))

    def extent(self, axis: Axis) -> int:
        return math.prod(digit.extent for digit in self.digits if digit.axis is axis)

    def coordinates(self, position: Mapping[Axis, IndexLike]) -> tuple[IndexLike, ...]:
        """The element at a position in the hardware. An axis that is left out is at zero."""
        coordinates: list[Any] = [0] * self.rank
        position = self._swizzled(position)
        for place, digit in enumerate(self.digits):
            if digit.dim is not None:
                stride = math.prod(d.extent for d in self.digits[place + 1 :] if d.axis is digit.axis)
                value = position.get(digit.axis, 0) // stride % digit.extent
                coordinates[digit.dim] = coordinates[digit.dim] * digit.extent + value
        return tuple(coordinates)

    def locate(self, coordinates: Sequence[IndexLike]) -> Mapping[Axis, IndexLike]:
        """The first position in the hardware that has an element. Coordinates wrap at the layout's shape."""
        position: dict[Axis, Any] = dict.fromkeys(Axis, 0)
        for place, digit in enumerate(self.digits):
            stride = math.prod(d.extent for d in self.digits[place + 1 :] if d.dim == digit.dim)
            value = 0 if digit.dim is None else coordinates[digit.dim] // stride % digit.extent
            position[digit.axis] = position[digit.axis] * digit.extent + value
        return self._swizzled(position)

    def _swizzled(self, position: Mapping[Axis, Any]) -> Mapping[Axis, Any]:
        """The swizzle is its own inverse. It takes as many bits as keep a lane within its vector."""
        if not self.is_swizzled:
            return position
        period = self.extent(Axis.LANE) & -self.extent(Axis.LANE)
        return {**position, Axis.LANE: position.get(Axis.LANE, 0) ^ position.get(Axis.STEP, 0) % period}

    @property
    def length(self) -> int:
        """The elements in its vectors."""
        return math.prod(map(self.extent, VECTOR_ORDER))

    def offset(self, coordinates: Sequence[IndexLike]) -> IndexLike:
        """Which element of its vectors is the first to hold the one at `coordinates`."""
        position, total = self.locate(coordinates), 0
        for axis in VECTOR_ORDER:
            total = total * self.extent(axis) + position[axis]
        return total  # type: ignore[return-value]

    def contents(self) -> tuple[NDArray[np.intp], ...]:
        """The coordinates of each element of its vectors."""
        positions = np.unravel_index(np.arange(self.length), [*map(self.extent, VECTOR_ORDER)])
        coordinates = self.coordinates(dict(zip(VECTOR_ORDER, positions, strict=True)))
        return tuple(np.broadcast_to(coordinate, self.length) for coordinate in coordinates)

    def without(self, dim: int) -> "Layout":
        """The layout of something that all of dimension `dim` shares, such as a group's scale."""
        return replace(self, digits=tuple(digit for digit in self.digits if digit.dim != dim))

    def only(self, *axes: Axis) -> "Layout":
        """The layout of the elements at one position on all other axes, as a matrix of their own."""
        return Layout(self.rank, tuple(digit for digit in self.digits if digit.axis in axes))

    @property
    def fragment(self) -> "Layout":
        """The layout of the elements that one thread holds, as a matrix of their own."""
        return self.only(*(axis for axis in Axis if axis is not Axis.THREAD))

    def held_by(self, thread: IndexLike, own: Sequence[IndexLike]) -> tuple[IndexLike, ...]:
        """The coordinates of the element that a thread has at `own` in its fragment."""
        return self.coordinates({**self.fragment.locate(own), Axis.THREAD: thread})

    def __str__(self) -> str:
        digits = " ".join(f"{d.axis.value}({'*' if d.dim is None else d.dim}:{d.extent})" for d in self.digits) or "1"
        return f"{digits} swizzled" if self.is_swizzled else digits


def spatial(*shape: int, axis: Axis = Axis.LANE) -> Layout:
    """One element to each position on `axis`, in row-major order."""
    return Layout(len(shape), tuple(Digit(axis, dim, extent) for dim, extent in enumerate(shape) if extent != 1))


def repeat(*shape: int) -> Layout:
    """All elements to one worker, in row-major order."""
    return spatial(*shape, axis=Axis.STEP)


def replicate(rank: int, copies: int, axis: Axis = Axis.LANE) -> Layout:
    """One element, at every position on `axis`."""
    return Layout(rank, (Digit(axis, None, copies),) if copies != 1 else ())
