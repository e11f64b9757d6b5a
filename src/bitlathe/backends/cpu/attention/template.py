"""The attention template: grouped-query, with an online softmax.

A task takes one key head and a few tokens. Its rows are those tokens' query heads. Every row visits the positions in
order, a page at a time, and what it cannot see leaves it exactly as it was. Segments start at fixed positions, and
are merged in order, here or by another kernel. So a row's bits depend on nothing but its own query, keys and values.

Where those come from is left to the kinds of `AttentionKernel`, which give them as expressions.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from bitlathe.analysis.access_patterns import Sizes, needed_once
from bitlathe.backends.cpu.attention.cost import AttentionSchedule, attention_candidates, solve_attention
from bitlathe.backends.cpu.attention.pages import Page, Stager
from bitlathe.backends.cpu.attention.ragged_product import RaggedProduct, Steps
from bitlathe.backends.cpu.attention.softmax import ABREAST, LOWEST, Record, SoftmaxState, columns, weight
from bitlathe.backends.cpu.summary import Summary
from bitlathe.graph.attention import Attention, AttentionSizes, first_seen
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import (
    Buffer,
    Expr,
    Fold,
    Op,
    ceil_div,
    iota,
    lift,
    maximum,
    minimum,
    pick,
    round_up,
    select,
)
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.types import f32, i32
from bitlathe.ir.walk import applied, masked
from bitlathe.schedule.loops import vectors
from bitlathe.targets.cpu import Cpu

A = TypeVar("A", bound=Attention)


@dataclass(frozen=True, slots=True)
class Part:
    """A task may take only one of the segments that its token sees, and leave its sums for another kernel."""

    is_split: Expr  # If not, it takes them all.
    index: Expr  # Among those segments.
    record: Callable[[Expr], Record]  # By head.


@dataclass(frozen=True, slots=True)
class Task:
    sequence: Expr
    key_head: Expr
    token: Expr  # The first.
    tokens: Expr
    position: Expr | None  # The first token's, if a token sees no further than its own.
    positions: Expr
    window: int | None = None  # The most positions that a token sees.
    part: Part | None = None

    def first_seen(self, later: Expr) -> Expr:
        """The first position that is seen by the token so many after the first."""
        return first_seen(self.end(later), self.window)

    def end(self, later: Expr) -> Expr:
        """The position after the last that it sees."""
        return self.positions if self.position is None else minimum(self.position + later + 1, self.positions)


@dataclass(frozen=True, slots=True)
class AttentionKernel(Composite, ABC, Generic[A]):
    """The template, with the parts left open that depend on where keys and values lie."""

    attention: A

    @property
    def name(self) -> str:
        return self.attention.name

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.attention.writes

    @property
    def segment_pages(self) -> int | None:
        """If the sums start afresh every so many pages, so that tasks can share a context."""
        return None

    @property
    @abstractmethod
    def samples(self) -> tuple[AttentionSizes, ...]:
        """The steps that its schedule is chosen for."""

    def step(self, sizes: Sizes) -> AttentionSizes:
        return self.attention.step(sizes)

    @abstractmethod
    def tasks(self, k: Builder, length: int) -> Iterator[Task]:
        """The parallel loop, with up to `length` tokens to a task."""

    @abstractmethod
    def page(self, k: Builder, task: Task, index: Expr) -> Page: ...

    def page_after(self, k: Builder, task: Task, index: Expr, pages: Expr) -> Page:
        """The one that this thread is likely to want next. It is only prefetched."""
        return self.page(k, task, minimum(index + 1, pages - 1))

    @abstractmethod
    def score(self, product: Expr, token: Expr, head: Expr, position: Expr) -> Expr: ...

    @abstractmethod
    def store(self, k: Builder, point: tuple[Expr, Expr, Expr], total: Expr, norm: Expr) -> None:
        """The result at a token, a head and an element, from the sum of weighted values and that of the weights."""

    def build(self, target: Cpu) -> Kernel:
        k, schedule = Builder(), solve_attention(self.attention.heads, self.samples, target)
        for task in self.tasks(k, schedule.tokens):
            _Rows(k, self, task, schedule, target).attend()
        return k.kernel("attention")

    def summary(self, sizes: Sizes, target: Cpu) -> Summary:
        heads, step = self.attention.heads, self.step(sizes)
        s = solve_attention(heads, self.samples, target)
        chosen = attention_candidates(heads, s, s.tokens, step, target)
        staged = {"keys": not heads.is_paged, "values": s.stages_values}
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
class _Rows:
    """Those of one task."""

    k: Builder
    a: AttentionKernel[Any]
    task: Task
    schedule: AttentionSchedule
    target: Cpu

    def __post_init__(self) -> None:
        k, heads, self.lanes = self.k, self.a.attention.heads, self.target.lanes
        self.heads, self.count = heads, self.task.tokens * heads.group
        self.stager = Stager(k, heads, self.schedule, self.target)
        self.run = math.gcd(heads.page_size, ABREAST * self.lanes)
        rows = round_up(self.schedule.tokens * heads.group, self.lanes)
        self.queries = k.scratch("queries", f32, rows, heads.size)
        self.scores = k.scratch("scores", f32, rows, heads.page_size)
        width = round_up(heads.value_size, self.lanes) if self.schedule.stages_values else heads.value_size
        self.totals = k.scratch("totals", f32, rows, width)
        self.peaks, self.old_peaks, self.decays = (k.scratch(n, f32, rows) for n in ("peaks", "old_peaks", "decays"))
        self.norms = k.scratch("norms", f32.vector(min(self.run, self.lanes)), rows)  # Folded only at the end.

    def point(self, row: Expr) -> tuple[Expr, Expr]:
        """Its token and its head."""
        group = self.heads.group
        return self.task.token + row // group, self.task.key_head * group + row % group

    def attend(self) -> None:
        k, a, heads, task = self.k, self.a, self.heads, self.task
        first = k.let("first", task.first_seen(lift(0)) // heads.page_size)
        end = k.let("end", ceil_div(task.end(task.tokens - 1), heads.page_size))
        for row in k.serial(self.count, "row"):
            for column in columns(k, heads.size, self.lanes):
                k.store(
                    self.queries[row, column], applied(a.attention.value, a.attention.axes, (*self.point(row), column))
                )
        sums = self.in_segments(first, end, a.segment_pages) if a.segment_pages else self.gather(first, end, end)
        if task.part:
            with k.when(task.part.is_split):
                for row in k.serial(self.count, "row"):
                    task.part.record(self.point(row)[1]).set(k, sums(row), self.lanes)
        with k.otherwise() if task.part else nullcontext():
            for row in k.serial(self.count, "row"):
                norm = k.let("norm", sums(row).norm)
                for column in columns(k, heads.value_size, self.lanes):
                    a.store(k, (*self.point(row), column), sums(row).totals(column), norm)

    def in_segments(self, first: Expr, end: Expr, pages: int) -> Callable[[Expr], SoftmaxState]:
        k, size, part = self.k, self.heads.value_size, self.task.part
        merged = k.scratch("merged", f32, self.totals.extents[0], Record.length(size))
        earliest, count = first // pages, maximum(ceil_div(end, pages) - first // pages, 1)
        if part:
            earliest, count = earliest + part.index, select(part.is_split, 1, count)
        for index in k.serial(count, "segment"):
            start = k.let("start", (earliest + index) * pages)
            sums = self.gather(k.let("first", maximum(start, first)), minimum(start + pages, end), end)
            for row in k.serial(self.count, "row"):
                Record(merged, (row,), size).absorb(k, sums(row), index.equals(0), self.lanes)
        return lambda row: Record(merged, (row,), size).sums

    def gather(self, first: Expr, end: Expr, pages: Expr) -> Callable[[Expr], SoftmaxState]:
        """Each row's sums over a run of the sequence's `pages`."""
        k = self.k
        for rows in vectors(k, round_up(self.count, self.lanes), self.lanes):
            k.store(self.peaks[rows], LOWEST)
            k.store(self.old_peaks[rows], LOWEST)
        for row in k.serial(self.count, "row"):
            k.store(self.norms[row], 0)
            for column in columns(k, self.totals.extents[1], self.lanes):
                k.store(self.totals[row, column], 0)
        for step in k.serial(end - first, "page"):
            index = first + step
            page, following = self.a.page(k, self.task, index), self.a.page_after(k, self.task, index, pages)
            self.visit(index * self.heads.page_size, page, following)
        return lambda row: SoftmaxState(self.peaks[row], Fold(Op.ADD, self.norms[row]), lambda i: self.totals[row, i])

    def visit(self, start: Expr, page: Page, following: Page) -> None:
        k, heads, size = self.k, self.heads, self.heads.page_size

        def slot(position: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
            return lambda row: simplify(maximum(minimum(position(row // heads.group) - start, size), 0))

        seen = Steps(slot(self.task.first_seen) if self.task.window else lambda row: lift(0), slot(self.task.end))
        slots = k.let("slots", seen.end(self.count - 1))
        first_half, second_half = self.stager.prefetchers(following)
        RaggedProduct(
            self.scores,
            self.queries,
            page.keys if heads.is_paged else self.stager.keys(page.keys, slots),
            initial=lambda row, column: lift(0, f32),
            steps=Steps(lambda row: lift(0), lambda row: lift(heads.size)),
            width=lambda row: round_up(seen.end(row), self.run),
            meanwhile=first_half,
        ).write(k, self.count, self.schedule, self.target)
        self.weigh(start, page, seen)
        RaggedProduct(
            self.totals,
            self.scores,
            self.stager.values(page.values, slots) if self.schedule.stages_values else page.values,
            initial=lambda row, column: self.totals[row, column] * self.decays[row],
            steps=seen,
            width=lambda row: self.totals.shape[1],
            meanwhile=second_half,
        ).write(k, self.count, self.schedule, self.target)

    def weigh(self, start: Expr, page: Page, seen: Steps) -> None:
        """Turn the products into weights, and bring the peaks and the norms up to date."""
        k, run = self.k, self.run
        for row in k.serial(self.count, "row"):
            count, highest = k.let("seen", seen.end(row)), k.variable("highest", self.peaks[row].broadcast(run))
            for slots, is_seen in _runs(k, k.let("first", seen.first(row)), count, run):
                product = k.let("product", page.with_key_factor(slots, self.scores[row, slots]))
                score = self.a.score(product, *self.point(row), start + slots)
                if is_seen is not None:
                    score = select(is_seen, masked(score, is_seen), -math.inf)
                score = k.let("score", score)
                k.store(self.scores[row, slots], score)
                k.store(highest, maximum(score, highest))
            k.store(self.peaks[row], Fold(Op.MAX, highest))
        for rows in vectors(k, round_up(self.count, self.lanes), self.lanes):
            k.store(self.decays[rows], weight(self.old_peaks[rows] - self.peaks[rows]))
            k.store(self.old_peaks[rows], self.peaks[rows])
        for row in k.serial(self.count, "row"):
            peak, norm = k.let("peak", self.peaks[row]), k.variable("norm", self.norms[row] * self.decays[row])
            for slots in vectors(k, round_up(seen.end(row), run), run):
                weights = k.let("weights", weight(self.scores[row, slots] - peak))
                k.store(self.scores[row, slots], page.with_value_factor(slots, weights))
                for first in range(0, run, norm.lanes):
                    k.store(norm, pick(weights, range(first, first + norm.lanes)), Op.ADD)
            k.store(self.norms[row], norm)


def _runs(k: Builder, first: Expr, end: Expr, lanes: int) -> Iterator[tuple[Expr, Expr | None]]:
    """The indices below `end`, a vector at a time. One that may not lie wholly from `first` up to that has a mask."""
    lane = iota(lanes).cast(i32)  # As wide as f32.
    if first is not lift(0):
        for vector in k.serial(ceil_div(end, lanes), "vector"):
            low, high = ((bound - vector * lanes).cast(i32) for bound in (first, end))
            yield vector * lanes + iota(lanes), (lane >= low) & (lane < high)
        return
    for whole in vectors(k, end, lanes):
        yield whole, None
    with k.when(end % lanes > 0):
        yield end // lanes * lanes + iota(lanes), lane < (end % lanes).cast(i32)
