"""Hardware as the solver sees it: memories, and the units that each of them feeds."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Final

from bitlathe.errors import TargetError

MOST_LEVELS: Final = 6
_MOST_AXES: Final = 3


@dataclass(frozen=True)
class Level:
    """One level of memory.

    `capacity` is the bytes of one copy, or None for main memory. One copy feeds `units` copies of the level before it,
    or at the first level units that each run one iteration a cycle, with `bandwidth` bytes a cycle among them. A tuple
    of units is a mesh, whose every axis takes one loop. Outputs have `output_capacity` to themselves, if it is given.
    Data moves in blocks of `granule` bytes. With `ways` it is an LRU cache, and without them a scratchpad.
    """

    name: str
    capacity: int | None
    bandwidth: float
    _: KW_ONLY
    units: int | tuple[int, ...] = 1
    output_capacity: int | None = None
    granule: int = 1
    ways: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TargetError(f"a level's name is {self.name!r}. Use a string.")
        owner = f"level {self.name!r}"
        for field in ("capacity", "output_capacity", "ways", "granule"):
            if getattr(self, field) is not None or field == "granule":
                object.__setattr__(self, field, _count(getattr(self, field), field, owner))
        axes = self.units if isinstance(self.units, Sequence) else (self.units,)
        if not 0 < len(axes) <= _MOST_AXES:
            raise TargetError(f"the units of {owner} have {len(axes)} axes. Use 1 to {_MOST_AXES}.")
        mesh = tuple(_count(axis, "units", owner) for axis in axes)
        object.__setattr__(self, "units", mesh if isinstance(self.units, Sequence) else mesh[0])
        object.__setattr__(self, "bandwidth", _rate(self.bandwidth, "bandwidth", owner))
        if self.ways and (self.output_capacity or (self.capacity or 0) < self.ways * self.granule):
            raise TargetError(f"{owner} is a cache. Give it a granule for each way at least, and no output_capacity.")

    @property
    def mesh(self) -> tuple[int, ...]:
        """The axes that have more than one unit."""
        return tuple(axis for axis in (self.units if isinstance(self.units, tuple) else (self.units,)) if axis > 1)


@dataclass(frozen=True)
class Target:
    """A machine, as its `levels` of memory from the nearest to main memory. One of your own is scheduled, not run."""

    name: str
    levels: Sequence[Level]
    gigahertz: float = 1

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TargetError(f"a target's name is {self.name!r}. Use a string.")
        owner = f"target {self.name!r}"
        if not isinstance(self.levels, Sequence) or not all(isinstance(level, Level) for level in self.levels):
            raise TargetError(f"the levels of {owner} are {self.levels!r:.80}. Pass a list of bitlathe.Level.")
        if not 2 <= len(self.levels) <= MOST_LEVELS:
            raise TargetError(f"{owner} has {len(self.levels)} levels. Use 2 to {MOST_LEVELS}, main memory included.")
        if [level.capacity is None for level in self.levels] != [*[False] * (len(self.levels) - 1), True]:
            raise TargetError(
                f"the levels of {owner} must run from the nearest to main memory, which alone has a capacity of None."
            )
        object.__setattr__(self, "levels", tuple(self.levels))
        object.__setattr__(self, "gigahertz", _rate(self.gigahertz, "gigahertz", owner))

    def copies(self, level: int) -> int:
        """How many of a level the machine has. Level -1 is the units that compute."""
        return math.prod(axis for outer in self.levels[level + 1 :] for axis in outer.mesh)

    def capacity(self, level: int) -> int:
        """All the bytes of one copy of a level that is not main memory."""
        own = self.levels[level]
        assert own.capacity is not None, "main memory has no limit"
        return own.capacity + (own.output_capacity or 0)


def _count(value: object, field: str, owner: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 < int(value) < 2**60:
        raise TargetError(f"{field} is {value!r:.40} in {owner}. Use a positive whole number, below 2**60.")
    return int(value)


def _rate(value: object, field: str, owner: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or value < 1e-6 or not value <= 1e12:
        raise TargetError(f"{field} is {value!r:.40} in {owner}. Use a positive number, from 1e-6 to 1e12.")
    return float(value)
