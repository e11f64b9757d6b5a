"""The attention template: grouped-query, with an online softmax.

A task takes one key head and a few tokens. Its rows are those tokens' query heads. Every row visits the positions in
order, a page at a time, and what it cannot see leaves it exactly as it was. So its bits depend on nothing but its own
query, keys and values.

Where those come from is left to the kinds of `Attention`, which give them as expressions.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Final

import numpy as np

from bitlathe.dsl.builder import Builder
from bitlathe.ir.expr import (
    Buffer,
    Expr,
    Fold,
    Op,
    Var,
    ceil_div,
    fma,
    iota,
    lift,
    maximum,
    minimum,
    pick,
    round_up,
    select,
)
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.layout import repeat
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.types import SHIFTER, f32, i32
from bitlathe.ir.walk import applied, masked
from bitlathe.kernels.nests import Sizes, Summary, needed_once
from bitlathe.kernels.staging import Matrix, Stager
from bitlathe.kernels.tiling import register_tiles, vectors
from bitlathe.solver.attention import AttentionSchedule, Heads, Step, attention_candidates, solve_attention
from bitlathe.targets.cpu import Cpu

_LOWEST: Final = float(np.finfo(np.float32).min)  # A peak stays finite, since a row may see nothing on a page.
_ABREAST: Final = 4  # Vectors in a trip of the loops between the products, to hide the latency of their long chains.
_POWER_OF_TWO: Final = (
    1.0,
    0.693146978,
    0.24022242,
    0.0555073377,
    0.00967151753,
    0.00132647352,
)  # Minimax, from -1/2 to 1/2.


@dataclass(frozen=True, slots=True)
class Task:
    sequence: Expr
    key_head: Expr
    token: Expr  # The first.
    tokens: Expr
    position: Expr | None  # The first token's, if a token sees no further than its own.
    positions: Expr
    window: int | None = None  # The most positions that a token sees.

    def first_seen(self, later: Expr) -> Expr:
        """The first position that is seen by the token so many after the first."""
        return lift(0) if self.window is None else maximum(self.end(later) - self.window, 0)

    def end(self, later: Expr) -> Expr:
        """The position after the last that it sees."""
        return self.positions if self.position is None else minimum(self.position + later + 1, self.positions)


@dataclass(frozen=True, slots=True)
class Page:
    """One key head's f32 matrices for a run of positions, which are its slots."""

    keys: Matrix  # [size, slots]
    values: Matrix  # [slots, value size]
    # From a slot and its product, or its weight, the same times any factor that its key, or its value, still lacks.
    with_key_factor: Callable[[Expr, Expr], Expr] = lambda slot, product: product
    with_value_factor: Callable[[Expr, Expr], Expr] = lambda slot, weight: weight


@dataclass(frozen=True, slots=True)
class _Range:
    """The steps of a sum that each row takes. Neither bound falls from one row to the next."""

    first: Callable[[Expr], Expr]
    end: Callable[[Expr], Expr]

    def holds(self, row: Expr, step: Expr) -> Expr:
        is_before_end = step < self.end(row)
        return is_before_end if self.first(row) is lift(0) else is_before_end & (step >= self.first(row))


@dataclass(frozen=True, slots=True)
class Attention(Composite, ABC):
    """For each token and head, `softmax(score(query @ keys)) @ values` over the positions that it sees."""

    axes: tuple[Var, ...]  # The token, the head and the element of it.
    value: Expr  # The query: the fused prologue.
    output: Buffer

    @property
    def name(self) -> str:
        return "attention"

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.output,)

    @property
    @abstractmethod
    def sources(self) -> tuple[Buffer, ...]:
        """What it reads besides the query."""

    @property
    @abstractmethod
    def heads(self) -> Heads: ...

    @property
    def stored_as(self) -> str:
        return str(self.heads.dtype)

    @property
    @abstractmethod
    def samples(self) -> tuple[Step, ...]:
        """The steps that its schedule is chosen for."""

    @abstractmethod
    def step(self, sizes: Sizes) -> Step: ...

    @abstractmethod
    def tasks(self, k: Builder, length: int) -> Iterator[Task]:
        """The parallel loop, with up to `length` tokens to a task."""

    @abstractmethod
    def page(self, k: Builder, task: Task, index: Expr) -> Page: ...

    @abstractmethod
    def score(self, product: Expr, token: Expr, head: Expr, position: Expr) -> Expr: ...

    @abstractmethod
    def store(self, k: Builder, point: tuple[Expr, Expr, Expr], total: Expr, norm: Expr) -> None:
        """The result at a token, a head and an element, from the sum of weighted values and that of the weights."""

    def build(self, target: Cpu) -> Kernel:
        k, schedule = Builder(), solve_attention(self.heads, self.samples, target)
        for task in self.tasks(k, schedule.tokens):
            _Rows(k, self, task, schedule, target).attend()
        return k.kernel("attention")

    def summary(self, sizes: Sizes, target: Cpu) -> Summary:
        heads, step, s = self.heads, self.step(sizes), solve_attention(self.heads, self.samples, target)
        chosen = attention_candidates(heads, s, s.tokens, step, target)
        staged = {"keys": not heads.is_paged, "values": s.stages_values}
        reading = (
            f"{name} {'copied a page at a time' if copied else 'read in place'}" for name, copied in staged.items()
        )
        return Summary(
            "attention",
            target.fma,
            f"{self.stored_as} {', '.join(reading)}",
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
    a: Attention
    task: Task
    schedule: AttentionSchedule
    target: Cpu

    def __post_init__(self) -> None:
        k, heads, self.lanes = self.k, self.a.heads, self.target.lanes
        self.heads, self.count = heads, self.task.tokens * heads.group
        self.stager, self.run = (
            Stager(k, heads, self.schedule, self.target),
            math.gcd(heads.page_size, _ABREAST * self.lanes),
        )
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
        k, a, heads = self.k, self.a, self.heads
        for rows in vectors(k, round_up(self.count, self.lanes), self.lanes):
            k.store(self.peaks[rows], _LOWEST)
            k.store(self.old_peaks[rows], _LOWEST)
        for row in k.serial(self.count, "row"):
            k.store(self.norms[row], 0)
            for column in self.columns(heads.size):
                k.store(self.queries[row, column], applied(a.value, a.axes, (*self.point(row), column)))
            for column in self.columns(self.totals.extents[1]):
                k.store(self.totals[row, column], 0)

        pages = k.let("pages", ceil_div(self.task.end(self.task.tokens - 1), heads.page_size))
        skipped = k.let("skipped", self.task.first_seen(lift(0)) // heads.page_size)
        for step in k.serial(pages - skipped, "page"):
            index = skipped + step
            page, following = (a.page(k, self.task, at) for at in (index, minimum(index + 1, pages - 1)))
            self.visit(index * heads.page_size, page, following)

        for row in k.serial(self.count, "row"):
            norm = k.let("norm", Fold(Op.ADD, self.norms[row]))
            for column in self.columns(heads.value_size):
                a.store(k, (*self.point(row), column), self.totals[row, column], norm)

    def columns(self, size: int) -> Iterator[Expr]:
        return vectors(self.k, size, math.gcd(size, _ABREAST * self.lanes))

    def visit(self, start: Expr, page: Page, following: Page) -> None:
        k, heads, size = self.k, self.heads, self.heads.page_size

        def slot(position: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
            return lambda row: simplify(maximum(minimum(position(row // heads.group) - start, size), 0))

        seen = _Range(slot(self.task.first_seen) if self.task.window else lambda row: lift(0), slot(self.task.end))
        slots = k.let("slots", seen.end(self.count - 1))
        self.product(
            self.scores,
            self.queries,
            page.keys if heads.is_paged else self.stager.keys(page.keys, slots),
            initial=lambda row, column: lift(0, f32),
            steps=_Range(lambda row: lift(0), lambda row: lift(heads.size)),
            width=lambda row: round_up(seen.end(row), self.run),
            meanwhile=self.stager.prefetcher(page.values, size, heads.value_size),
        )
        self.weigh(start, page, seen)
        self.product(
            self.totals,
            self.scores,
            self.stager.values(page.values, slots) if self.schedule.stages_values else page.values,
            initial=lambda row, column: self.totals[row, column] * self.decays[row],
            steps=seen,
            width=lambda row: self.totals.shape[1],
            meanwhile=self.stager.prefetcher(following.keys, heads.size, size),
        )

    def weigh(self, start: Expr, page: Page, seen: _Range) -> None:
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
            k.store(self.decays[rows], _weight(self.old_peaks[rows] - self.peaks[rows]))
            k.store(self.old_peaks[rows], self.peaks[rows])
        for row in k.serial(self.count, "row"):
            peak, norm = k.let("peak", self.peaks[row]), k.variable("norm", self.norms[row] * self.decays[row])
            for slots in vectors(k, round_up(seen.end(row), run), run):
                weights = k.let("weights", _weight(self.scores[row, slots] - peak))
                k.store(self.scores[row, slots], page.with_value_factor(slots, weights))
                for first in range(0, run, norm.lanes):
                    k.store(norm, pick(weights, range(first, first + norm.lanes)), Op.ADD)
            k.store(self.norms[row], norm)

    def product(
        self,
        result: Buffer,
        left: Buffer,
        right: Matrix,
        initial: Matrix,
        steps: _Range,
        width: Callable[[Expr], Expr],
        meanwhile: Callable[[Expr, int], None],
    ) -> None:
        """`result = initial + left @ right`, each row over its own `steps`, and to at least its own `width`."""
        k, s, columns = self.k, self.schedule, result.extents[1]
        lanes = math.gcd(columns, self.lanes)

        def tile(first: Expr, count: int, origin: Expr, across: int) -> None:
            mapping, last = repeat(count, across).spatial(1, lanes), first + count - 1
            sums = k.registers("sums", f32.vector(lanes), count * across)

            def ragged(start: Expr, end: Expr) -> None:
                """Steps that only some rows take. A zero weight would not do, since a value may be infinite."""
                for offset in k.serial(end - start, "extra"):
                    for register, (m, n) in k.tasks(mapping):
                        row, step = first + m, start + offset
                        factor = left[row, minimum(step, maximum(steps.end(row) - 1, 0))]
                        total = fma(factor, right(step, origin + n), sums[register])
                        k.store(sums[register], select(steps.holds(row, step), total, sums[register]))

            start = k.let("start", steps.first(last))
            end = k.let("end", steps.end(first) if start is lift(0) else maximum(steps.end(first), start))
            for register, (m, n) in k.tasks(mapping):
                k.store(sums[register], initial(first + m, origin + n))
            if steps.first(first) is not steps.first(last):
                ragged(steps.first(first), start)
            for offset in k.serial(end - start, "step"):
                step = start + offset
                meanwhile(origin * left.extents[1] + step * across * lanes, across * lanes)
                for register, (m, n) in k.tasks(mapping):
                    k.store(sums[register], fma(left[first + m, step], right(step, origin + n), sums[register]))
            if steps.end(first) is not steps.end(last):
                ragged(end, steps.end(last))
            for register, (m, n) in k.tasks(mapping):
                k.store(result[first + m, origin + n], sums[register])

        for first, count in register_tiles(k, self.count, s.rows, s.unit):
            across = min(columns // lanes, s.vectors_beside(count, self.target))
            blocks, rest = divmod(columns // lanes, across)
            for block in k.serial(minimum(ceil_div(width(first + count - 1), across * lanes), blocks), "block"):
                tile(first, count, block * across * lanes, across)
            if rest:
                tile(first, count, lift(columns - rest * lanes), rest)


def _weight(x: Expr) -> Expr:
    """`exp(x)` for x <= 0, to 2e-7, in two thirds of the operations: only its error beside 1 matters to a softmax."""
    x, shifter = maximum(-88.0, x), SHIFTER + 127  # There the exponent's bits are zero. A NaN passes through.
    shifted = fma(x, math.log2(math.e), shifter)
    fraction, series = fma(x, math.log2(math.e), shifter - shifted), lift(_POWER_OF_TWO[-1], f32)
    for coefficient in _POWER_OF_TWO[-2::-1]:
        series = fma(series, fraction, coefficient)
    return series * (shifted.bitcast(i32) << 23).bitcast(f32)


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
