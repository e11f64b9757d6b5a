"""The CPU's attention kernel: the skeleton's rows lie in scratch, and a vector takes some positions of one row.

A task takes one key head and a few tokens. Its rows are those tokens' query heads. Every row visits the positions in
order, a page at a time, and what it cannot see leaves it exactly as it was. Segments start at fixed positions, and
are merged in order, here or by another kernel. So a row's bits depend on nothing but its own query, keys and values.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Final, Generic, TypeVar

from bitlathe.analysis.access_patterns import Sizes, needed_once
from bitlathe.backends.attention import AttentionTile, Record, RowRanges, SoftmaxState
from bitlathe.backends.cpu.attention.cost import AttentionSchedule, attention_candidates, solve_attention
from bitlathe.backends.cpu.attention.pages import Stager
from bitlathe.backends.cpu.attention.ragged_product import RaggedProduct
from bitlathe.backends.cpu.summary import Summary
from bitlathe.graph.attention import Attention, AttentionSizes, Page, QueryBlock
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Buffer, Expr, Fold, Load, Op, ceil_div, iota, lift, maximum, minimum, round_up, select
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.types import f32, i32
from bitlathe.schedule.loops import vectors
from bitlathe.targets.cpu import Cpu

A = TypeVar("A", bound=Attention)

_ABREAST: Final = 4  # Vectors in a trip of the loops between the products, to hide the latency of their long chains.


@dataclass(frozen=True, slots=True)
class Part:
    """A task may take only one of the segments that its token sees, and leave its softmax states for another kernel."""

    is_split: Expr  # If not, it takes them all.
    index: Expr  # Among those segments.
    record: Callable[[Expr], Record]  # By head.


@dataclass(frozen=True, slots=True)
class AttentionKernel(Composite, ABC, Generic[A]):
    """An attention's kernel. Its kinds differ in how they share out tasks, and in what they prefetch."""

    attention: A

    name = "attention"

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.attention.writes

    @property
    @abstractmethod
    def segment_pages(self) -> int | None:
        """The pages after which the accumulators start afresh, if they do. Tasks can share a context by these."""

    @property
    @abstractmethod
    def samples(self) -> tuple[AttentionSizes, ...]:
        """The steps that its schedule is chosen for."""

    def step(self, sizes: Sizes) -> AttentionSizes:
        return self.attention.step(sizes)

    @abstractmethod
    def tasks(self, k: Builder, length: int) -> Iterator[tuple[QueryBlock, Expr, Part | None]]:
        """The parallel loop. Each task has a block of up to `length` tokens, a key head, and perhaps only a part."""

    def page_after(self, k: Builder, block: QueryBlock, key_head: Expr, index: Expr, pages: Expr) -> Page:
        """The page that this thread is likely to want next. It is only prefetched."""
        return self.attention.page(k, block, key_head, minimum(index + 1, pages - 1))

    def build(self, target: Cpu) -> Kernel:
        k, schedule = Builder(), solve_attention(self.attention.heads, self.samples, target)
        for block, key_head, part in self.tasks(k, schedule.tokens):
            _VectorTile(k, self.attention, block, key_head, self, schedule, target).attend(part)
        return k.kernel("attention")

    def summary(self, sizes: Sizes, target: Cpu) -> Summary:
        heads, step = self.attention.heads, self.step(sizes)
        s = solve_attention(heads, self.samples, target)
        chosen = attention_candidates(heads, s, s.tokens, step, target)
        staged = {"keys": not heads.has_transposed_keys, "values": s.stages_values}
        reading = (
            f"{name} {'copied a page at a time' if copied else 'read in place'}" for name, copied in staged.items()
        )
        return Summary(
            "attention",
            target.fma,
            f"{', '.join(reading)}, in {self.attention.stored_as}",
            {
                "registers": {"row": s.rows, "position": s.vectors * target.lanes},
                "task": {"row": min(s.tokens, step.tokens) * heads.group, "position": heads.page_size},
            },
            chosen,
            replace(chosen.nest, accesses=needed_once(chosen.nest.accesses)),
            2 * (heads.size + heads.value_size) * step.key_heads * heads.group * step.tokens * step.seen(1),
        )


@dataclass
class _VectorTile(AttentionTile):
    kernel: AttentionKernel[Any]
    schedule: AttentionSchedule
    cpu: Cpu

    def attend(self, part: Part | None) -> None:
        k, heads, schedule, cpu = self.k, self.heads, self.schedule, self.cpu
        self.count, self.run = self.block.tokens * heads.group, math.gcd(heads.page_size, _ABREAST * cpu.lanes)
        rows = round_up(schedule.tokens * heads.group, cpu.lanes)
        self.queries = k.scratch("queries", f32, rows, heads.size)
        self.scores = k.scratch("scores", f32, rows, heads.page_size)
        width = round_up(heads.value_size, cpu.lanes) if schedule.stages_values else heads.value_size
        self.accumulators = k.scratch("accumulators", f32, rows, width)
        self.keep_state(k.scratch, rows, f32.vector(min(self.run, cpu.lanes)))
        first, self.end_page = self.seen_pages()
        for row in self.rows():
            # A longer vector would reach across RoPE's halves, and so be gathered.
            for element in vectors(k, heads.size, math.gcd(heads.size, cpu.lanes)):
                k.store(self.queries[row, element], self.attention.query(*self.point(row), element))
        if self.kernel.segment_pages:
            state = self.in_segments(first, self.end_page, self.kernel.segment_pages, part)
        else:
            self.accumulate(first, self.end_page)
            state = self.state
        if part:
            with k.when(part.is_split):
                for row in self.rows():
                    part.record(self.point(row)[1]).store(k, state(row), columns(k, heads.value_size, cpu))
        with k.otherwise() if part else nullcontext():
            for row in self.rows():
                state(row).finish(k, self.attention, *self.point(row), columns(k, heads.value_size, cpu))

    def in_segments(self, first: Expr, end: Expr, pages: int, part: Part | None) -> Callable[[Expr], SoftmaxState]:
        """Accumulate so many pages at a time, and give each row's merged state."""
        k, size = self.k, self.heads.value_size
        merged = k.scratch("merged", f32, self.accumulators.extents[0], record_length(size))
        earliest, count = first // pages, maximum(ceil_div(end, pages) - first // pages, 1)
        if part:
            earliest, count = earliest + part.index, select(part.is_split, 1, count)
        for index in k.serial(count, "segment"):
            start = k.let("start", (earliest + index) * pages)
            self.accumulate(k.let("first", maximum(start, first)), minimum(start + pages, end))
            for row in self.rows():
                absorb(k, record_in(merged, size, row), self.state(row), index.equals(0), size, self.cpu)
        return lambda row: record_in(merged, size, row)

    def rows(self) -> Iterator[Expr]:
        return self.k.serial(self.count, "row")

    def row_vectors(self) -> Iterator[Expr]:
        return vectors(self.k, round_up(self.count, self.cpu.lanes), self.cpu.lanes)

    def locate(self, row: Expr) -> tuple[Expr, Expr]:
        return row // self.heads.group, self.key_head * self.heads.group + row % self.heads.group

    def own_accumulators(self, row: Expr) -> Iterator[Load]:
        return (self.accumulators[row, column] for column in columns(self.k, self.accumulators.extents[1], self.cpu))

    def own_scores(self, row: Expr, seen: RowRanges) -> Iterator[tuple[Load, Expr]]:
        return ((self.scores[row, at], at) for at in vectors(self.k, round_up(seen.end(row), self.run), self.run))

    def masked_scores(self, row: Expr, seen: RowRanges) -> Iterator[tuple[Load, Expr, Expr | None]]:
        runs = _runs(self.k, seen.first(row), self.k.let("seen", seen.end(row)), self.run)
        return ((self.scores[row, slots], slots, mask) for slots, mask in runs)

    def reduce_row(self, op: Op, part: Expr) -> Expr:
        return Fold(op, part)

    @contextmanager
    def products(self, index: Expr, page: Page, seen: RowRanges) -> Iterator[None]:
        k, heads, stager = self.k, self.heads, Stager(self.k, self.heads, self.schedule, self.cpu)
        following = self.kernel.page_after(k, self.block, self.key_head, index, self.end_page)
        slots = k.let("slots", seen.end(self.count - 1))
        first_half, second_half = stager.prefetchers(following)
        RaggedProduct(
            self.scores,
            self.queries,
            page.keys if heads.has_transposed_keys else stager.keys(page.keys, slots),
            initial=lambda row, column: lift(0, f32),
            steps=RowRanges(lambda row: lift(0), lambda row: lift(heads.size)),
            width=lambda row: round_up(seen.end(row), self.run),
            meanwhile=first_half,
        ).write(k, self.count, self.schedule, self.cpu)
        yield
        RaggedProduct(
            self.accumulators,
            self.scores,
            stager.values(page.values, slots) if self.schedule.stages_values else page.values,
            initial=lambda row, column: self.rescaled(row, self.accumulators[row, column]),
            steps=seen,
            width=lambda row: self.accumulators.shape[1],
            meanwhile=second_half,
        ).write(k, self.count, self.schedule, self.cpu)


def columns(k: Builder, size: int, cpu: Cpu) -> Iterator[Expr]:
    return vectors(k, size, math.gcd(size, _ABREAST * cpu.lanes))


def record_length(size: int) -> int:
    return round_up(size + 2, 16)  # Whole lines, which no other thread writes.


def record_in(buffer: Buffer, size: int, *place: Expr) -> Record:
    return Record.packed(lambda element: buffer[*place, element], size)


def absorb(k: Builder, record: Record, later: SoftmaxState, is_first: Expr, size: int, cpu: Cpu) -> None:
    """Merge the next segment's state into a record."""
    with k.when(is_first):
        record.store(k, later, columns(k, size, cpu))
    with k.otherwise():
        record.store(k, record.merged(k, later), columns(k, size, cpu))


def _runs(k: Builder, first: Expr, end: Expr, lanes: int) -> Iterator[tuple[Expr, Expr | None]]:
    """The indices below `end`, a vector at a time. One that may not lie wholly from `first` up to that has a mask."""
    first, lane = k.let("first", first), iota(lanes).cast(i32)  # As wide as f32.
    if first is not lift(0):
        for vector in k.serial(ceil_div(end, lanes), "vector"):
            low, high = ((bound - vector * lanes).cast(i32) for bound in (first, end))
            yield vector * lanes + iota(lanes), (lane >= low) & (lane < high)
        return
    for whole in vectors(k, end, lanes):
        yield whole, None
    with k.when(end % lanes > 0):
        yield end // lanes * lanes + iota(lanes), lane < (end % lanes).cast(i32)
