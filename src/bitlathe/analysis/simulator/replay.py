"""Every iteration of a scheduled nest in the order that it runs, and the elements that each one touches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np
from numpy.typing import NDArray

from bitlathe.analysis.nest import Access, Nest, Reindexing
from bitlathe.analysis.tiling import Cut
from bitlathe.errors import BitlatheError

MOST_ITERATIONS: Final = 1 << 22


@dataclass(frozen=True, slots=True)
class Trace:
    nest: Nest
    points: NDArray[np.int64]  # [loops, iterations]
    tiles: NDArray[np.int64]  # For each iteration, how many tiles came before its own.

    def elements(self, access: Access) -> NDArray[np.int64]:
        """For each iteration, a number that stands for the element, the same for every reference to the array."""
        references = [other for other in self.nest.accesses if other.array == access.array]
        position = np.zeros(len(self.tiles), np.int64)
        for dimension in range(len(access.subscripts)):
            indices = [self._subscript(reference, dimension) for reference in references]
            low, high = min(index.min() for index in indices), max(index.max() for index in indices)
            if int(position.max() + 1) * int(high - low + 1) >= 1 << 62:
                raise BitlatheError(f"{access.array} is too sparse to simulate. Use smaller strides.")
            position = position * (high - low + 1) + indices[references.index(access)] - low
        return position

    def _subscript(self, access: Access, dimension: int) -> NDArray[np.int64]:
        offset = access.offsets[dimension] if access.offsets else 0
        return np.array(access.subscripts[dimension], np.int64) @ self.points + offset


def replay(nest: Nest, cuts: Sequence[Cut], loops: Reindexing | None = None) -> Trace:
    """What the first unit runs, where cuts are spatial. With `loops`, the cuts are in terms of those."""
    extents = (loops.nest if loops else nest).extents
    if math.prod(extents) > MOST_ITERATIONS:
        raise BitlatheError(f"the simulator replays at most {MOST_ITERATIONS:,} iterations. Use smaller sizes.")
    points = np.indices(extents).reshape(len(extents), math.prod(extents))
    keep = np.ones(points.shape[1], bool)
    within: dict[tuple[int, ...], NDArray[np.int64]] = {}  # Each point's place along an axis, in its enclosing tile.
    steps = [np.zeros(len(keep), np.int64)]
    for cut in cuts:
        if cut.axis not in within:
            within[cut.axis] = np.asarray(np.ravel_multi_index(points[[*cut.axis]], [extents[i] for i in cut.axis]))
        step, within[cut.axis] = np.divmod(within[cut.axis], int(cut.side))
        if cut.spatial:
            keep &= step == 0
        else:
            steps.append(step)
    if loops:
        points = (
            np.array(loops.matrix, np.int64).reshape(len(nest.loops), -1) @ points + np.array(loops.origin)[:, None]
        )
        keep &= ((points >= 0) & (points < np.array(nest.extents)[:, None])).all(axis=0)

    keys = np.array(steps)[:, keep]
    order = np.lexsort(keys[::-1])  # Stable, so the points of a tile stay in the order of the loops.
    starts_tile = np.diff(keys[:, order], axis=1).any(axis=0)
    return Trace(nest, points[:, keep][:, order], np.concatenate([[0], np.cumsum(starts_tile)]))
