"""The traffic that a trace causes through a scratchpad, and through a set-associative LRU cache."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from bitlathe.analysis.nest import Access
from bitlathe.analysis.simulator.replay import Trace
from bitlathe.targets.target import Level


@dataclass(frozen=True, slots=True)
class Traffic:
    bits: float  # Loaded and stored.
    peak_bits: float  # The most that was held at once.


def through_scratchpad(trace: Trace) -> Traffic:
    """A scratchpad holds just what the current tile touches, and loads what the tile before did not."""
    moved, held = 0.0, np.zeros(trace.tiles[-1] + 1)
    for references in _by_array(trace):
        distinct, elements = np.unique(np.concatenate([*map(trace.elements, references)]), return_inverse=True)
        # An element's number, then the tile's. One that stays from a tile to the next gives consecutive values.
        presences = np.unique(elements * (len(held) + 1) + np.tile(trace.tiles, len(references)))
        stays = 1 + np.count_nonzero(np.diff(presences) > 1)
        is_output = any(access.writes for access in references)  # Each stay ends in a store; the first needs no load.
        moved += references[0].bits * (2 * stays - len(distinct) if is_output else stays)
        held += references[0].bits * np.bincount(presences % (len(held) + 1), minlength=len(held))
    return Traffic(moved, float(held.max()))


def through_cache(trace: Trace, level: Level) -> Traffic:
    """Arrays lie one after another, each by its own steps or else row by row. Stores allocate, and are written back."""
    lines, writes, start = [], [], 0
    for references in _by_array(trace):
        places = [trace.elements(a) if a.steps is None else np.array(a.steps) @ trace.points for a in references]
        low = min(place.min() for place in places)
        own = [((place - low) * references[0].bits // (8 * level.granule)).astype(np.int64) for place in places]
        lines += [start + line for line in own]
        writes += [access.writes for access in references]
        start += max(line.max() for line in own) + 1
    cache = LruCache(level)
    cache.touch(zip(np.array(lines).T.ravel().tolist(), writes * len(trace.tiles), strict=True))
    line_bits = 8 * level.granule
    return Traffic((cache.misses + cache.stores) * line_bits, sum(map(len, cache.sets)) * line_bits)


class LruCache:
    def __init__(self, level: Level) -> None:
        assert level.ways and level.capacity, f"{level.name} is not a cache"
        self.ways = level.ways
        # Each set maps its lines, least recently used first, to whether they were written.
        self.sets: list[dict[int, bool]] = [{} for _ in range(level.capacity // level.granule // level.ways)]
        self.misses = self.stores = 0

    def touch(self, accesses: Iterable[tuple[int, bool]]) -> None:
        """An access is a line, and whether it is written. A store is counted when its line becomes dirty."""
        for line, writes in accesses:
            lines = self.sets[line % len(self.sets)]
            dirty = lines.pop(line, None)
            if dirty is None:
                self.misses += 1
                if len(lines) == self.ways:
                    del lines[next(iter(lines))]
            self.stores += writes and not dirty
            lines[line] = dirty or writes


def _by_array(trace: Trace) -> list[list[Access]]:
    names = dict.fromkeys(access.array for access in trace.nest.accesses)
    return [[access for access in trace.nest.accesses if access.array == name] for name in names]
