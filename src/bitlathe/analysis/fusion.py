"""Which operators of a chain share tiles, by the traffic through a memory of a given size.

Operators in a row can run together, a tile at a time, along the loops that all of them have. An array that only they
use then never leaves the memory, but it takes room there, which leaves less for the reuse of everything else.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Final, TypeAlias

import numpy as np

from bitlathe.analysis.accelerator.boxes import grid, useful_sides
from bitlathe.analysis.accelerator.scratchpad import array_traffic_bits, orders
from bitlathe.analysis.footprint import Numbers, footprint, touched
from bitlathe.analysis.nest import Access, Nest
from bitlathe.analysis.subspaces import Vector, unit_vector
from bitlathe.locks import cached_property

SharedLoop: TypeAlias = tuple[int, ...]  # For each operator of a group, which of its loops it is.

_GRID_POINTS: Final = 1 << 13
_WORTHWHILE: Final = 0.99  # Operators stay apart unless they move less than this share together.


@dataclass(frozen=True, slots=True)
class Sharing:
    """Some operators in a row, under their best tile for a capacity."""

    operators: range
    traffic: float  # Bits.
    tile: dict[SharedLoop, int]


@dataclass(frozen=True, slots=True)
class _Frontier:
    """The tiles that no smaller one beats, the smallest first."""

    loops: tuple[SharedLoop, ...]
    room: np.ndarray
    traffic: np.ndarray
    sides: np.ndarray


class Chain:
    def __init__(self, nests: Sequence[Nest], results: Collection[str]) -> None:
        """Nests in program order, that name their arrays alike. `results` are arrays that are wanted afterwards."""
        self.nests, self._results = tuple(nests), results
        self._frontiers: dict[range, _Frontier] = {}

    def fused(self, operators: range, capacity: float) -> Sharing | None:
        """The operators as one group, under the tile that moves the least. None if no tile fits in `capacity` bits."""
        if operators not in self._frontiers:
            self._frontiers[operators] = self._group(operators).frontier()
        frontier = self._frontiers[operators]
        best = int(np.searchsorted(frontier.room, capacity, side="right")) - 1
        if best < 0:
            return None
        tile = dict(zip(frontier.loops, map(int, frontier.sides[:, best]), strict=True))
        return Sharing(operators, float(frontier.traffic[best]), tile)

    def in_blocks(self, operators: range, capacity: float, least_blocks: int) -> Sharing | None:
        """The operators as one group, tiled along their first loops, by the longest block that moves the least."""
        group, first = self._group(operators), (0,) * len(operators)
        if first not in group.loops:
            return None
        extent = group.extent(first)
        sides = np.array([side for side in useful_sides(extent) if side * least_blocks <= extent], float)
        tile = [sides if shared == first else np.full_like(sides, group.extent(shared)) for shared in group.loops]
        options = (
            zip(*np.broadcast_arrays(room, traffic, sides), strict=True) for room, traffic in group.options(tile)
        )
        best = min(
            ((traffic, -side) for some in options for room, traffic, side in some if room <= capacity), default=None
        )
        return best and Sharing(operators, float(best[0]), {first: int(-best[1])})

    def traffic(self, groups: Sequence[range], capacity: float) -> float | None:
        found = [self.fused(operators, capacity) for operators in groups]
        return sum(group.traffic for group in found if group) if all(found) else None

    def partition(
        self, capacity: float, together: Callable[[range], Sharing | None] | None = None
    ) -> list[Sharing] | None:
        """The division into groups that moves the least. None if even one operator has no tile that fits.

        `together` limits how several operators may share tiles.
        """
        best: list[tuple[float, list[Sharing]]] = [(0, [])]  # For each prefix of the chain.
        for stop in range(1, len(self.nests) + 1):
            alone = self.fused(range(stop - 1, stop), capacity)
            if alone is None:
                return None
            choice = best[-1][0] + alone.traffic, [*best[-1][1], alone]
            for start in reversed(range(stop - 1)):
                group = together(range(start, stop)) if together else self.fused(range(start, stop), capacity)
                if group and group.traffic < _WORTHWHILE * (choice[0] - best[start][0]):
                    choice = best[start][0] + group.traffic, [*best[start][1], group]
            best.append(choice)
        return best[-1][1]

    def _group(self, operators: range) -> "_Group":
        later = {access.array for nest in self.nests[operators.stop :] for access in nest.accesses}
        return _Group(self.nests[operators.start : operators.stop], {*later, *self._results})


@dataclass(frozen=True)
class _Use:
    """An array in a group: its first access, the operators between which it is live, and whether it leaves."""

    access: Access
    first: int
    last: int
    is_read_inside: bool  # After the group has written it.
    crosses: bool


class _Group:
    def __init__(self, nests: Sequence[Nest], wanted: Collection[str]) -> None:
        self.nests, self.wanted = nests, wanted
        self.accesses = [(at, access) for at, nest in enumerate(nests) for access in nest.accesses]
        written = {access.array for _, access in self.accesses if access.writes}
        self.inner = written & {access.array for _, access in self.accesses if not access.writes}

    @cached_property
    def loops(self) -> tuple[SharedLoop, ...]:
        """The loops that all operators share: they index arrays alike, and a tile is finished before it is read."""
        classes = {(at, loop): {(at, loop)} for at, nest in enumerate(self.nests) for loop in range(len(nest.loops))}
        barred = {
            (at, loop)
            for at, access in self.accesses
            for loop in range(len(self.nests[at].loops))
            if access.writes and access.array in self.inner and loop not in access.loops
        }
        for (p, a), (q, b) in combinations(self.accesses, 2):
            for row_a, row_b in zip(a.subscripts, b.subscripts, strict=False) if p != q and a.array == b.array else ():
                i, j = _plain_loop(row_a), _plain_loop(row_b)
                is_alike = len(a.subscripts) == len(b.subscripts) and a.offsets == b.offsets
                if (
                    is_alike
                    and i is not None
                    and j is not None
                    and self.nests[p].extents[i] == self.nests[q].extents[j]
                ):
                    merged = classes[p, i] | classes[q, j]
                    classes.update(dict.fromkeys(merged, merged))
                elif a.writes:
                    barred.update((p, loop) for loop, weight in enumerate(row_a) if weight)
        members = {tuple(sorted(some)) for some in classes.values() if barred.isdisjoint(some)}
        everywhere = (some for some in members if [at for at, _ in some] == [*range(len(self.nests))])
        return tuple(sorted(tuple(loop for _, loop in some) for some in everywhere))

    def extent(self, shared: SharedLoop) -> int:
        return self.nests[0].extents[shared[0]]

    def moved_by(self, at: int, access: Access) -> tuple[int, ...]:
        return tuple(position for position, shared in enumerate(self.loops) if shared[at] in access.loops)

    @cached_property
    def uses(self) -> list[_Use]:
        found: dict[tuple[str, tuple[int, ...]], list[tuple[int, Access]]] = {}
        for at, access in self.accesses:
            found.setdefault((access.array, self.moved_by(at, access)), []).append((at, access))
        return [
            _Use(
                some[0][1],
                some[0][0],
                some[-1][0],
                array in self.inner,
                array not in self.inner or array in self.wanted,
            )
            for (array, _), some in found.items()
        ]

    def passing(self) -> list[dict[_Use, Collection[int]]]:
        """Ways to let arrays pass through, anew for each tile. Each is held one step at a time along some loops."""
        streamed: dict[_Use, Collection[int]] = {}
        sliced: dict[_Use, Collection[int]] = {}
        for at, nest in enumerate(self.nests):
            own = [use for use in self.uses if use.first == use.last == at and not use.is_read_inside]
            reused = [use for use in own if len(use.access.loops) < len(nest.loops)]
            reused.sort(key=lambda use: (len(self.moved_by(use.first, use.access)), -touched(use.access, nest)))
            # What has no reuse need not be held at all, and nor need one array more, past which the others are swept.
            streamed |= {use: range(len(nest.loops)) for use in own if use not in reused[1:]}
            private = {*range(len(nest.loops))} - {shared[at] for shared in self.loops}
            if private and all(private <= {*use.access.loops} for use in reused):
                sliced |= dict.fromkeys(reused[1:], private)
        return [{}, streamed, streamed | sliced][: 2 + bool(sliced)]

    def frontier(self) -> _Frontier:
        tile = grid([useful_sides(self.extent(shared)) for shared in self.loops], _GRID_POINTS)
        ones = np.ones(len(tile[0]) if tile else 1)
        room, traffic = (
            np.concatenate([value * ones for value in column]) for column in zip(*self.options(tile), strict=True)
        )
        by_room = np.lexsort((traffic, room))
        least = np.minimum.accumulate(traffic[by_room])
        kept = by_room[np.diff(least, prepend=np.inf) < 0]
        sides = np.array(tile).reshape(len(tile), len(ones))[:, kept % len(ones)]
        return _Frontier(self.loops, room[kept], traffic[kept], sides)

    def options(self, tile: Sequence[np.ndarray]) -> Iterator[tuple[Numbers, Numbers]]:
        """The room and the traffic of each tile, for each order of its loops and each way to let arrays pass."""
        sides: list[list[Numbers]] = [[*nest.extents] for nest in self.nests]
        for shared, side in zip(self.loops, tile, strict=True):
            for own, loop in zip(sides, shared, strict=True):
                own[loop] = side
        count = len(self.loops)
        rows = (tuple(unit_vector(p, count) for p in self.moved_by(u.first, u.access)) for u in self.uses if u.crosses)
        outline = Nest(("",) * count, (1,) * count, tuple(Access("", subscripts, 1) for subscripts in rows))
        for passing in self.passing():
            live: list[Numbers] = [0.0] * len(self.nests)
            for use in self.uses:
                part = [1 if loop in passing.get(use, ()) else side for loop, side in enumerate(sides[use.first])]
                waits_for_next_tile = use not in passing and len(self.moved_by(use.first, use.access)) < count
                for at in range(len(live)) if waits_for_next_tile else range(use.first, use.last + 1):
                    live[at] = live[at] + use.access.bits * footprint(use.access, part)
            room = np.max(np.broadcast_arrays(*live), axis=0)
            for order in orders(outline):
                moved = (
                    array_traffic_bits(
                        self.nests[use.first],
                        use.access,
                        sides[use.first],
                        tuple(self.loops[position][use.first] for position in order),
                        stays=use not in passing,
                    )
                    for use in self.uses
                    if use.crosses
                )
                yield room, sum(moved)


def _plain_loop(row: Vector) -> int | None:
    return row.index(1) if sum(map(abs, row)) == 1 and 1 in row else None
