"""Tiles for `y[m, n] = sum(x[m, k] * w[n, k])`, chosen by modelled time from the target's registers and caches."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Final

from bitlathe.decode.activations import Feed
from bitlathe.decode.decoder import decode_operations
from bitlathe.decode.packing import UNROLLED_STEPS, Packing
from bitlathe.ir.expr import Memory, ceil_div, round_up
from bitlathe.solver.registers import cycles, divisors, most_rows, row_tiles, step_cycles
from bitlathe.targets.target import Target

_SAMPLED_ROWS: Final = (256, 16, 4, 1)  # M is symbolic; these values of it stand for the ranges around them.
_TOLERANCE: Final = 1.05  # A range gets code of its own only if the next larger one is slower by more than this.
_TASK_CYCLES: Final = 200  # Claiming a task and entering its loops.


@dataclass(frozen=True, slots=True)
class Schedule:
    """A task is `task_rows` by `panels` panels; a panel is `vectors` strips; the registers hold `rows` of a panel."""

    rows: int
    vectors: int
    task_rows: int
    panels: int
    depth: int  # The columns of a panel that all of a task's rows use before the next is touched.
    staged: bool  # Whether a panel is decoded once into scratch, and not by every register tile.
    holds_totals: bool  # Whether the f32 totals stay in registers, beside any integer sums, and not in scratch.
    up_to: int | None = None  # The largest M that takes this schedule.

    @property
    def streams(self) -> bool:
        """With one register tile, nothing of the weight is used twice: it just streams by, strip by whole strip."""
        return self.task_rows <= self.rows


def unrolled_columns(packing: Packing, feed: Feed) -> int:
    """The columns in one trip of the inner loop."""
    return math.gcd(feed.segment, packing.group, UNROLLED_STEPS * feed.instruction.depth)


@lru_cache(maxsize=256)
def solve(packing: Packing, feed: Feed, target: Target) -> tuple[Schedule, ...]:
    """Schedules for ranges of M, the smallest first."""
    model = _Model(packing, feed, target)
    chosen: list[Schedule] = []
    for m in _SAMPLED_ROWS:
        best = min(model.candidates(m), key=lambda schedule: model.time(schedule, m))
        if not chosen:
            chosen.append(best)
        elif model.time(chosen[0], m) > _TOLERANCE * model.time(best, m):
            chosen.insert(0, replace(best, up_to=m))
    return tuple(chosen)


class _Model:
    def __init__(self, packing: Packing, feed: Feed, target: Target) -> None:
        self.packing, self.feed, self.target, self.instruction = packing, feed, target, feed.instruction
        self.strips, self.columns = packing.tile.blocks[0], feed.columns
        # What streams through an LRU cache evicts a block that fills much more of it than this.
        self.l1_room, self.l2_room = 0.7 * target.l1.capacity, 0.5 * target.l2.capacity
        self.decode = decode_operations(packing, feed.instruction)

    def candidates(self, m: int) -> Iterator[Schedule]:
        for tile in self.register_tiles(m):
            yield tile  # The smallest task, so that there is a schedule however small the caches are.
            row_counts = {round_up(ceil_div(m, 1 << halvings), tile.rows) for halvings in range(4)}
            panel_counts = divisors(self.strips // tile.vectors)[:8]
            for task_rows, panels, depth in product(row_counts, panel_counts, self.depths(tile.vectors, tile.staged)):
                s = replace(tile, task_rows=task_rows, panels=panels, depth=depth)
                if self.task_bytes(s) <= self.l2_room and (depth == self.columns or not s.streams):
                    yield s

    def register_tiles(self, m: int) -> Iterator[Schedule]:
        instruction = self.instruction
        stagings, holdings = {False, bool(self.decode)}, {True, not instruction.is_integer}
        for vectors, staged, holds in product(divisors(self.target.family.streams), stagings, holdings):
            fitting = most_rows(vectors, instruction, bool(self.decode) and not staged, self.target)
            if rows := min(m, fitting // (2 if holds and instruction.is_integer else 1)):
                yield Schedule(rows, vectors, rows, 1, self.columns, staged, holds)

    def depths(self, vectors: int, staged: bool) -> set[int]:
        """All of K, and its even division into the longest parts whose panels stay in each cache."""
        unit = self.feed.segment if self.instruction.is_integer else unrolled_columns(self.packing, self.feed)
        units, unit_bytes = self.columns // unit, self.panel_bytes(vectors, unit, staged)
        parts = (ceil_div(units, max(int(room / unit_bytes), 1)) for room in (self.l1_room, self.l2_room / 4))
        return {self.columns, *(unit * ceil_div(units, count) for count in parts)}

    def panel_bytes(self, vectors: int, depth: int, staged: bool) -> float:
        rows = vectors * self.packing.lanes
        if not staged:
            return self.packing.tile.slice(rows, depth, Memory.GLOBAL).nbytes
        scales = 4 / self.feed.segment if self.instruction.is_integer else 0
        return rows * depth * (self.instruction.weights.element.nbytes + scales)

    def task_bytes(self, s: Schedule) -> float:
        """What a task keeps in the second cache: its totals, its rows of activations, a panel and the next."""
        totals = 4 * s.panels * s.vectors * self.packing.lanes
        panels = 2 * self.panel_bytes(s.vectors, s.depth, False)
        return s.task_rows * (totals + s.depth * self.feed.bytes_per_column) + panels

    def time(self, s: Schedule, m: int) -> float:
        """Cycles until the last core is done."""
        row_blocks, column_blocks = ceil_div(m, s.task_rows), self.strips // (s.vectors * s.panels)
        rows = ceil_div(m, row_blocks)
        whole, rest = divmod(rows, s.rows)
        compute = whole * self.tile_time(s, s.rows)
        compute += sum(self.tile_time(s, size) for size in row_tiles(s.rows)[1:] if rest & size)
        if s.staged:
            vectors = s.vectors * self.columns / self.instruction.depth
            compute += cycles(vectors * (self.decode + 1), 2 * vectors, 0, self.target)

        # Fewer streams draw less from memory: a quarter as many were measured to draw three quarters as much.
        streams = s.vectors if s.streams else 1
        weights = self.panel_bytes(s.vectors, self.columns, False) * math.pow(self.target.family.streams / streams, 0.2)
        activations = rows * self.columns * self.feed.bytes_per_column
        if self.task_bytes(replace(s, depth=self.columns)) <= self.l2_room:  # They stay cached for the next task.
            activations /= ceil_div(column_blocks, self.target.cores)
        task = _TASK_CYCLES + s.panels * compute + (s.panels * weights + activations) / self.target.l2.refill
        # Cores never run quite in step, so the last one ends about half a task late.
        return task * (row_blocks * column_blocks / self.target.cores + (self.target.cores > 1) / 2)

    def tile_time(self, s: Schedule, rows: int) -> float:
        """One register tile, through all of K."""
        instruction, target, sums = self.instruction, self.target, rows * s.vectors
        decode = 0 if s.staged else self.decode
        time = self.columns / instruction.depth * step_cycles(rows, s.vectors, instruction, decode, target)
        if instruction.is_integer:  # Each segment's sums are converted, scaled and added to the totals.
            operations = sums * (self.feed.scaling_operations + 1) + s.vectors * self.feed.shifted
            accesses = 2 * rows + s.vectors + (0 if s.holds_totals else 2 * sums)
            time += self.columns / self.feed.segment * cycles(operations, accesses, 0, target)
        time += ceil_div(self.columns, s.depth) * (2 * sums + _TASK_CYCLES / 8)

        traffic = rows * self.columns * self.feed.bytes_per_column
        if self.panel_bytes(s.vectors, s.depth, s.staged) > self.l1_room:
            traffic += self.panel_bytes(s.vectors, self.columns, s.staged)
        return time + traffic / target.l1.refill / 2  # The hardware's own prefetching hides about half.
