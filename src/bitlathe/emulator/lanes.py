"""Sets of a block's threads."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from bitlathe.emulator.types import WARP, Array


class Lanes:
    """An immutable set of threads. A kernel has few distinct ones, so each is made once, by `lanes_of`."""

    __slots__ = ("count", "everyone", "mask", "threads", "warp_count", "warp_mask", "warps")

    def __init__(self, mask: Array) -> None:
        self.mask = mask
        self.threads: Array = np.flatnonzero(mask)
        self.count = len(self.threads)
        self.everyone = self.count == len(mask)
        self.warp_mask: Array = np.asarray(mask.reshape(-1, WARP).any(axis=1))
        self.warps: Array = np.flatnonzero(self.warp_mask)
        self.warp_count = len(self.warps)

    def __bool__(self) -> bool:
        return self.count > 0

    def __and__(self, other: "Lanes") -> "Lanes":
        return lanes_of(self.mask & other.mask)

    def __or__(self, other: "Lanes") -> "Lanes":
        return lanes_of(self.mask | other.mask)

    def __sub__(self, other: "Lanes") -> "Lanes":
        return lanes_of(self.mask & ~other.mask)

    @property
    def first(self) -> int:
        return int(self.threads[0])

    def where(self, condition: Array) -> "Lanes":
        return lanes_of(self.mask & condition)

    def pick(self, values: Array) -> Array:
        """These threads' entries, from an array that has one for each thread of the block."""
        return values if self.everyone else values[self.threads]

    def spread(self, values: Array) -> Array:
        """The inverse of `pick`, along the last axis, with zeros for the other threads."""
        if self.everyone:
            return np.ascontiguousarray(values)
        whole = np.zeros((*values.shape[:-1], len(self.mask)), values.dtype)
        whole[..., self.threads] = values
        return whole

    def split(self, keys: Array) -> Iterator[tuple[int, "Lanes"]]:
        """These threads, grouped by their keys."""
        rest = self
        while rest:
            key = keys[rest.first]
            part = rest.where(keys == key)
            yield int(key), part
            rest -= part


def lanes_of(mask: Array) -> Lanes:
    return _interned(mask.tobytes())


@lru_cache(maxsize=4096)
def _interned(mask: bytes) -> Lanes:
    return Lanes(np.frombuffer(mask, bool))


@lru_cache(maxsize=4096)
def complete(lanes: Lanes, live: Lanes, size: int = WARP) -> Lanes:
    """Those of `lanes` whose warp, or other run of `size` threads, has no live thread outside `lanes`."""
    run = np.arange(len(lanes.mask)) // size
    return lanes.where(~np.isin(run, run[(live - lanes).threads]))
