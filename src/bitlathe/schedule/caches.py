"""The traffic of a scheduled nest through LRU caches, for many candidates at once.

The steps of a tile loop share some data. Each step loads it again, unless all that one step touches fits the cache.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np

from bitlathe.analysis.footprint import Numbers, Sides, footprint
from bitlathe.analysis.nest import Access, Nest
from bitlathe.analysis.tiling import Cut, tiles
from bitlathe.targets.target import Level, Target

# What streams through an LRU cache starts to evict a block that fills the first of these shares, and all of it by the
# second. Sets fill unevenly, so there is no sharp edge.
_FIRST_MISS: Final = 0.65
_ALL_MISS: Final = 1.25
_TRACKED_STREAMS: Final = 8  # The runs that a core's prefetchers can follow at once.


@dataclass(frozen=True, slots=True)
class Staging:
    """Where `applies`, each tile of an array inside some cut is worked on in scratch, densely."""

    cut: int
    bits: Numbers
    applies: Numbers = True


@dataclass(frozen=True, slots=True)
class _Tile:
    """One array's part of a tile, where it lies in memory."""

    elements: Numbers
    nbytes: Numbers  # In whole lines.
    run: Numbers  # Contiguous bytes.
    alignment: Numbers  # The power of two that divides the distance between runs.


class CacheModel:
    """What a tiled nest loads and reloads, in whole granules. Where cuts are spatial, it describes the first unit."""

    def __init__(self, nest: Nest, cuts: Sequence[Cut], stagings: Mapping[int, Staging], granule: int) -> None:
        self._compulsory: list[tuple[Numbers, Numbers]] = []  # Of the unit, and of all units together.
        self._reloads: list[tuple[int, int, Numbers, _Tile, Numbers]] = []  # Access, cut, bytes, tile, staged.
        self._working_sets: list[Numbers] = [0.0] * len(cuts)
        self.runs: list[Numbers] = []  # For each array, the contiguous bytes that a prefetcher can follow.
        shapes = list(tiles(nest, cuts))
        for position, access in enumerate(nest.accesses):
            staging = stagings.get(position, Staging(len(cuts), 0, False))
            outer = share = whole = _tile(access, nest.extents, granule)
            count, run = 1.0, 0.0
            for depth, (cut, (sides, steps)) in enumerate(zip(cuts, shapes, strict=True)):
                moves = [loop in access.loops for loop in cut.axis]
                inner = _tile(access, sides, granule) if any(moves) else outer
                size = _staged_bytes(inner, staging) if depth >= staging.cut else inner.nbytes
                if cut.spatial:
                    share = inner
                elif not access.once:
                    steps = steps if any(moves) else np.ceil(steps - 1e-9)
                    is_inside = depth > staging.cut
                    shared = (
                        steps * size - _staged_bytes(outer, staging)
                        if is_inside
                        else steps * inner.nbytes - outer.nbytes
                    )
                    if np.any(shared > 1):
                        reload = count * np.maximum(shared, 0) * (1 + access.writes)
                        self._reloads.append((position, depth, reload, inner, is_inside and staging.applies))
                    count = count * steps
                    self._working_sets[depth] = self._working_sets[depth] + size
                if any(moves):
                    # Runs are followed as far as the outermost tile inside which they are always few.
                    run = np.maximum(run, inner.run) * (inner.nbytes <= _TRACKED_STREAMS * inner.run)
                outer = inner
            passes = 1 + access.writes  # A store reads its line first.
            self._compulsory.append((share.nbytes * passes, whole.nbytes * passes))
            self.runs.append(np.maximum(run, outer.run))

    def traffic(self, level: Level, sharers: Numbers = 1) -> list[Numbers]:
        """For each access, one core's part of the bytes that enter and leave a cache which so many cores share."""
        assert level.capacity is not None and level.ways, f"{level.name} is not a cache"
        room, way = level.capacity / sharers, level.capacity // level.ways
        result = [np.where(sharers > 1, whole / sharers, own) for own, whole in self._compulsory]
        for position, depth, reload, tile, staged in self._reloads:
            # Runs a multiple of a large power of two apart fall in the same few sets, and fill only those.
            crowded = tile.nbytes * np.minimum(tile.alignment, way & -way) / tile.run * np.logical_not(staged)
            fill = np.maximum(self._working_sets[depth], crowded) / room
            result[position] = result[position] + reload * np.clip(
                (fill - _FIRST_MISS) / (_ALL_MISS - _FIRST_MISS), 0, 1
            )
        return result


def usable_bytes(level: Level) -> float:
    """The bytes of the largest working set that a cache can be counted on to keep."""
    return _FIRST_MISS * (level.capacity or math.inf)


def most_held(level: Level) -> float:
    """The bytes of the largest working set of which a cache keeps any part."""
    return _ALL_MISS * (level.capacity or math.inf)


def lines_held(level: Level, apart: int) -> int:
    """How many lines `apart` bytes apart a cache holds. A multiple of a large power of two crowds them in few sets."""
    assert level.capacity is not None and level.ways, f"{level.name} is not a cache"
    way = level.capacity // level.ways
    return level.capacity // max(math.gcd(apart or 1, way), level.granule)


def shared_cache_cycles(nbytes: float, target: Target) -> float:
    """The cycles for one core to draw `nbytes` from the last cache, while the other cores do too."""
    return nbytes * target.copies(0) / target.levels[-2].bandwidth


def _staged_bytes(tile: _Tile, staging: Staging) -> Numbers:
    return np.where(staging.applies, tile.elements * staging.bits / 8, tile.nbytes)


def _tile(access: Access, sides: Sides, granule: int) -> _Tile:
    elements = footprint(access, sides)
    nbytes = elements * access.bits / 8
    if access.steps is None:
        return _Tile(elements, nbytes, nbytes, 0)
    span, alignment, is_whole = 1.0, 0.0, np.True_
    for step, loop in sorted((abs(access.steps[loop]), loop) for loop in access.loops):
        breaks = is_whole & (step > span) & (sides[loop] > 1)
        distance = math.ceil(step * access.bits / 8)
        alignment, is_whole = alignment + breaks * float(distance & -distance), is_whole & ~breaks
        span = span + is_whole * step * (sides[loop] - 1)
    run = np.minimum(span, elements) * access.bits / 8
    lines = np.maximum(run, granule)
    return _Tile(elements, nbytes * lines / run, lines, alignment)
