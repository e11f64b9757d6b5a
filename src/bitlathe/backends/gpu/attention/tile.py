"""The attention skeleton on a GPU: rows lie in registers, and the threads that share a row reduce it by shuffles.

A crew has one stage for keys and one for values, and fills each while it multiplies by the other:

    for each page:
        wait for its keys, and start the copy of its values
        multiply by the keys, and exponentiate
        wait for its values, and start the copy of the next page's keys
        multiply by the values
"""

import operator
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Final

from bitlathe.backends.attention import AttentionTile, RowRanges
from bitlathe.backends.gpu.attention.merge import PARTS, Merger
from bitlathe.backends.gpu.attention.stages import Stage, is_between
from bitlathe.backends.gpu.attention.tiling import Tiling
from bitlathe.backends.gpu.launch import MOST_BLOCKS
from bitlathe.backends.gpu.loops import across_warp
from bitlathe.graph.attention import Page
from bitlathe.ir.expr import Expr, Fold, Load, Op, Size, ceil_div, iota, lift, maximum, minimum, unflatten
from bitlathe.ir.simplify import simplify
from bitlathe.ir.types import f32, i64, u32
from bitlathe.ir.walk import substitute
from bitlathe.targets import ptx

LEAST_SHARE: Final = Size("least_share")  # The fewest pages that are worth giving to a crew.


@dataclass
class RegisterTile(AttentionTile):
    """One thread's part of a tile. A row past the last token repeats that one, so that no shuffle is under a branch."""

    tiling: Tiling
    head: Expr  # The first of the block's query heads.
    thread: Expr

    greater = staticmethod(ptx.greater_number)

    def __post_init__(self) -> None:
        super().__post_init__()
        t, threads = self.tiling, self.tiling.gpu.warp
        self.slots = t.slots
        self.warp = self.k.let("warp", ptx.uniform(self.thread // threads).cast(i64), t.threads // threads)
        self.crew, row, column = unflatten(self.warp, tuple(map(lift, (t.crews, t.row_warps, t.column_warps))))
        self.first_row, self.first_column = row * t.warp_rows, column * t.warp_columns
        self.whole_page = RowRanges(lambda row: lift(0), lambda row: lift(self.slots))

    @property
    def lane(self) -> Expr:
        return self.thread % self.tiling.gpu.warp

    @contextmanager
    def recomputing(self) -> Iterator[None]:
        """What follows from the thread's number is worked out anew, and holds no registers through the main loop."""
        known = self.thread
        self.thread = self.k.let("thread", ptx.pinned(known.cast(u32)).cast(i64), self.tiling.threads)
        yield
        self.thread = known

    @abstractmethod
    def allocate(self) -> None:
        """Allocate the scores and the accumulators, by way of `keep_rows`."""

    @abstractmethod
    def warp_row(self, row: Expr) -> Expr:
        """Which of the warp's rows one of this thread's is."""

    @abstractmethod
    def own_slots(self, turn: Expr) -> Expr:
        """The slots whose scores one of this thread's registers holds."""

    @abstractmethod
    def warp_columns(self, turn: Expr) -> Expr:
        """Which of the warp's columns one of this thread's accumulators holds."""

    @abstractmethod
    def multiply_keys(self, keys: Stage, page: Page) -> None: ...

    @abstractmethod
    def multiply_values(self, values: Stage, page: Page, seen: RowRanges) -> None: ...

    def keep_rows(self, rows: int, scores: tuple[int, int], columns: tuple[int, int]) -> None:
        """A thread has a part of so many rows. Each pair is the threads that share a row, and the lanes of each."""
        (self.team, self.run), self.columns_per_turn = scores, columns[0] * columns[1]
        self.scores = self.k.registers("scores", f32.vector(self.run), rows, self.slots // (self.team * self.run))
        turns = ceil_div(self.tiling.warp_columns, self.columns_per_turn)
        self.accumulators = self.k.registers("accumulators", f32.vector(columns[1]), rows, turns)
        self.keep_state(self.k.registers, rows, f32)

    def attend(self, task: Expr, part: Expr) -> None:
        """Visit one part of the pages that the rows see. A short context has fewer parts than the launch has blocks."""
        k, crews, (first, end) = self.k, self.tiling.crews, self.seen_pages()

        def shares(total: Expr, each: Expr) -> Expr:
            return k.let("rounded_up", total + each - 1, MOST_BLOCKS) // k.let("each", each, MOST_BLOCKS)

        pages = k.let("pages", maximum(end - first, 1))
        share = k.let("share", maximum(shares(pages, PARTS * crews), LEAST_SHARE))
        parts = k.let("parts", shares(pages, share * crews))
        with k.when(part < parts):
            first = k.let("first", first + (part * crews + self.crew) * share)
            self.end_page = k.let("end", minimum(first + share, end))
            self.prepare(first)
            self.accumulate(first, self.end_page)
            with self.recomputing():
                merger = Merger(k, self.attention, self.tiling, self.block, self.head, self.thread, task, part, parts)
                for row in self.rows():
                    merger.take(self.crew, self.first_row + self.warp_row(row), self.state(row), self.own_columns)
                merger.finish()

    def prepare(self, first_page: Expr) -> None:
        """Allocate the tile, start the copy of its first keys, and load its queries."""
        k, t = self.k, self.tiling
        self.allocate()
        self.queries = Stage.allocate(k, "queries", t.queries, t.rows, 1, lift(0))
        self.keys = Stage.allocate(k, "keys", t.keys, t.slots, t.crews * (1 if t.values else 2), self.crew)
        self.values = t.values and Stage.allocate(k, "values", t.values, t.slots, t.crews, self.crew)
        self.fetch_keys(first_page)

        def query(row: Expr, elements: Expr) -> Expr:
            later, head = self.locate_in_block(row)
            return self.attention.query(self.block.token + later, head, elements)

        self.queries.fill(k, query, lift(0), lift(t.rows), self.thread, t.threads, t.gpu)
        k.run(ptx.wait_for_copies(0))
        k.run(ptx.block_barrier())

    def query_row(self, warp_row: Expr) -> Expr:
        """Where one of the warp's rows lies among the staged queries."""
        return minimum(self.first_row + warp_row, self.tiling.rows - 1)

    @contextmanager
    def products(self, index: Expr, page: Page, seen: RowRanges) -> Iterator[None]:
        self.wait_for_stage()
        if self.values:
            self.fetch(self.values, index, are_keys=False)
        else:
            self.fetch_keys(index + 1)
        self.multiply_keys(self.keys_of(index), page)
        yield
        rises = (self.rescale[row].differs(1) for row in range(self.rescale.extents[0]))
        with self.k.when(reduce(operator.or_, rises)):  # Far into a context, a row's maximum seldom rises.
            for row in self.rows():
                for accumulator in self.own_accumulators(row):
                    self.k.store(accumulator, self.rescaled(row, accumulator))
        if self.values:
            self.wait_for_stage()
            self.fetch_keys(index + 1)
        self.multiply_values(self.values or self.keys_of(index), page, seen)

    def wait_for_stage(self) -> None:
        """Until the stage that was being filled is full, and the whole crew has left the other."""
        self.k.run(ptx.wait_for_copies(0))
        self.k.run(ptx.warp_barrier() if self.tiling.crews > 1 else ptx.block_barrier())

    def keys_of(self, index: Expr) -> Stage:
        return self.keys if self.values else replace(self.keys, number=2 * self.crew + index % 2)

    def fetch_keys(self, index: Expr) -> None:
        with self.k.when(index < self.end_page):
            self.fetch(self.keys_of(index), index, are_keys=True)

    def fetch(self, stage: Stage, index: Expr, are_keys: bool) -> None:
        """A copy may name any slot, as it reads only those that are seen. Loads take the nearest of those."""
        t, is_copied = self.tiling, bool(stage.staging.source)
        page = super().page(index) if is_copied else self.page(index)
        first, end = (self.k.let("limit", limit) for limit in self.seen_by_any(index * self.slots))
        with nullcontext() if is_copied else self.recomputing():
            stage.fill(
                self.k, page.key_rows if are_keys else page.values, first, end, self.thread, t.crew_threads, t.gpu
            )

    def seen_by_any(self, start: Expr) -> tuple[Expr, Expr]:
        """The first slot that any row sees of the page that begins at `start`, and the one after the last."""
        block = self.block
        first = self.slot_of(block.first_seen(lift(0)), start) if block.window else lift(0)
        return first, self.slot_of(block.end(block.tokens - 1), start)

    def nearest_seen(self, start: Expr, slot: Expr) -> Expr:
        """A slot that may be read. Others may lie out of bounds, or hold stale scales."""
        first, end = self.seen_by_any(start)
        return minimum(maximum(slot, first) if self.block.window else slot, end - 1)

    def page(self, index: Expr) -> Page:
        return super().page(index).at(partial(self.nearest_seen, index * self.slots))

    def score(self, start: Expr, page: Page, seen: RowRanges) -> None:
        """Most pages are wholly seen by every row, and need no mask."""
        block, self.start = self.block, start
        with self.k.when((block.first_seen(block.tokens - 1) <= start) & (start + self.slots <= block.end(lift(0)))):
            super().score(start, page, self.whole_page)
        with self.k.otherwise(), self.recomputing():
            super().score(start, page, seen)

    def masked_scores(self, row: Expr, seen: RowRanges) -> Iterator[tuple[Load, Expr, Expr | None]]:
        for place, slots in self.own_scores(row, seen):
            if seen is self.whole_page:
                yield place, slots, None
            else:
                yield (
                    place,
                    self.nearest_seen(self.start, slots),
                    is_between(slots, seen.first(row), seen.end(row), self.thread),
                )

    def computed(self, score: Expr, is_seen: Expr | None) -> Expr:
        """Its slots are the nearest that are seen, so it needs no masked loads."""
        return score

    def own_columns(self) -> Iterator[Expr]:
        for turn in self.k.unrolled(self.accumulators.extents[1], "turn"):
            columns = self.first_column + self.warp_columns(turn)
            with self.k.when(self.first_lane(columns) < self.heads.value_size):
                yield columns

    def first_lane(self, columns: Expr) -> Expr:
        return substitute(columns, {iota(self.accumulators.dtype.lanes): lift(0)})

    def rows(self) -> Iterator[Expr]:
        return self.k.unrolled(self.scores.extents[0], "row")

    def locate(self, row: Expr) -> tuple[Expr, Expr]:
        return self.locate_in_block(self.first_row + self.warp_row(row))

    def locate_in_block(self, row: Expr) -> tuple[Expr, Expr]:
        return minimum(row // self.tiling.heads, self.block.tokens - 1), self.head + row % self.tiling.heads

    def own_accumulators(self, row: Expr) -> Iterator[Load]:
        return (self.accumulators[row, turn] for turn in self.k.unrolled(self.accumulators.extents[1], "turn"))

    def accumulator(self, row: Expr, column: Expr) -> Load:
        of_first_thread = substitute(self.first_lane(column), {self.thread: lift(0), self.warp: lift(0)})
        return self.accumulators[row, simplify(of_first_thread // self.columns_per_turn)]

    def own_scores(self, row: Expr, seen: RowRanges) -> Iterator[tuple[Load, Expr]]:
        turns = self.k.unrolled(self.scores.extents[1], "score")
        return ((self.scores[row, turn], self.own_slots(turn)) for turn in turns)

    def reduce_row(self, op: Op, part: Expr) -> Expr:
        return across_warp(self.k, op, self.k.let("own", Fold(op, part) if part.lanes > 1 else part), self.team)
