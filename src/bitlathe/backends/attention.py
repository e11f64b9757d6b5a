"""The attention skeleton: flash attention's online softmax, written once for every back end.

A tile of query rows visits the keys a page at a time. Each row keeps the maximum of its scores so far, and relative to
that the softmax's denominator and the accumulators of its weighted values. When the maximum rises, both are rescaled.
Segments of a long context may be visited apart and merged. A back end supplies the two tile products, and says which
lanes or threads hold a row and how they reduce it.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Final

import numpy as np

from bitlathe.graph.attention import Attention, Page, QueryBlock
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import (
    Buffer,
    Expr,
    Index,
    Load,
    Op,
    ceil_div,
    exp,
    fma,
    iota,
    lift,
    maximum,
    minimum,
    pick,
    select,
)
from bitlathe.ir.simplify import simplify
from bitlathe.ir.types import SHIFTER, DType, f32, i32
from bitlathe.ir.walk import masked

_LOWEST: Final = float(np.finfo(np.float32).min)  # A row maximum stays finite, since a row may see nothing of a page.
_EXP2: Final = (1.0, 0.693146978, 0.24022242, 0.0555073377, 0.00967151753, 0.00132647352)  # Minimax, within 1/2.


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def softmax_exp(x: Expr) -> Expr:
    """`exp(x)` for x <= 0, to 2e-7, in two thirds of the operations: only its error beside 1 matters to a softmax."""
    x, shifter = maximum(-88.0, x), SHIFTER + 127  # At -88 the exponent's bits are zero. A NaN passes through.
    shifted = fma(x, math.log2(math.e), shifter)
    fraction, series = fma(x, math.log2(math.e), shifter - shifted), lift(_EXP2[-1], f32)
    for coefficient in _EXP2[-2::-1]:
        series = fma(series, fraction, coefficient)
    return series * (shifted.bitcast(i32) << 23).bitcast(f32)


@dataclass(frozen=True, slots=True)
class SoftmaxState:
    """What one row has gathered from some positions, each with the weight `exp(score - row_max)`."""

    row_max: Expr
    denominator: Expr
    accumulator: Callable[[Expr], Expr]  # By column.

    def merged(self, k: Builder, *later: "SoftmaxState") -> "SoftmaxState":
        """The state of several segments together. One that saw nothing changes no bit of it."""
        row_max = k.let("row_max", functools.reduce(maximum, (state.row_max for state in later), self.row_max))
        maxima = self.row_max
        for lane, state in enumerate(later, 1):
            maxima = select(iota(1 + len(later)) < lane, maxima, state.row_max)
        rescales = k.let("rescales", softmax_exp(maxima - row_max))

        def total(term: Callable[[SoftmaxState], Expr]) -> Expr:
            result = term(self) * pick(rescales, [0])
            for lane, state in enumerate(later, 1):
                result = fma(term(state), pick(rescales, [lane]), result)
            return result

        return SoftmaxState(row_max, total(lambda s: s.denominator), lambda i: total(lambda s: s.accumulator(i)))

    def only_if(self, exists: Expr) -> "SoftmaxState":
        """This state, or else that of a segment that saw nothing."""
        row_max, denominator = select(exists, self.row_max, _LOWEST), select(exists, self.denominator, 0)
        return SoftmaxState(row_max, denominator, lambda column: select(exists, self.accumulator(column), 0))

    def finish(self, k: Builder, attention: Attention, token: Expr, head: Expr, columns: Iterable[Expr]) -> None:
        """Divide, and store the row's result. A fully masked row gives zeros if the attention says so, or else NaN."""
        denominator = k.let("denominator", self.denominator)
        if (sink := attention.sink(token, head)) is not None:  # If this overflows, the result is rightly zero.
            denominator += exp(sink - self.row_max)
        factor = k.let("factor", 1 / simplify(select(attention.gives_zeros(denominator), 1, denominator)))
        for column in columns:
            k.store(*attention.result(token, head, column, self.accumulator(column) * factor))


@dataclass(frozen=True, slots=True)
class Record(SoftmaxState):
    """A state in memory."""

    row_max: Load
    denominator: Load
    accumulator: Callable[[Expr], Load]

    @staticmethod
    def packed(at: Callable[[Index], Load], size: int) -> "Record":
        """In one array: `size` accumulators, then the row maximum, then the denominator."""
        return Record(at(size), at(size + 1), at)

    def store(self, k: Builder, state: SoftmaxState, columns: Iterable[Expr]) -> None:
        for column in columns:
            k.store(self.accumulator(column), state.accumulator(column))
        k.store(self.row_max, state.row_max)
        k.store(self.denominator, state.denominator)


@dataclass(frozen=True, slots=True)
class RowRanges:
    """A range of indices for each row of a tile. Neither bound falls from one row to the next."""

    first: Callable[[Expr], Expr]
    end: Callable[[Expr], Expr]

    def holds(self, row: Expr, index: Expr) -> Expr:
        is_before_end = index < self.end(row)
        return is_before_end if self.first(row) is lift(0) else is_before_end & (index >= self.first(row))


@dataclass
class AttentionTile(ABC):
    """The query rows of one task: some heads that share a key head, for each token of a block."""

    k: Builder
    attention: Attention
    block: QueryBlock
    key_head: Expr

    accumulators: Buffer = field(init=False)  # By row first.
    run: int = field(init=False)  # The lanes of each of `own_scores`.

    exp = staticmethod(softmax_exp)

    def __post_init__(self) -> None:
        self.heads = self.attention.heads
        self.slots = self.heads.page_size  # A tile may take smaller pages than the attention has.

    @staticmethod
    def greater(a: Expr, b: Expr) -> Expr:
        """The greater of two scores. It may drop a NaN, which still reaches its row through the denominator."""
        return maximum(a, b)

    def page(self, index: Expr) -> Page:
        parts = self.heads.page_size // self.slots
        whole = self.attention.page(self.k, self.block, self.key_head, index // parts)
        return whole if parts == 1 else whole.at(lambda slot: index % parts * self.slots + slot)

    def keep_state(self, allocate: Callable[..., Buffer], rows: int, partial_sum: DType) -> None:
        """Allocate each row's statistics. Every lane or thread keeps its own part of a denominator, until the end."""
        self.row_max, self.previous_max, self.rescale = (allocate(n, f32, rows) for n in ("max", "old_max", "rescale"))
        self.denominators = allocate("denominators", partial_sum, rows)

    @abstractmethod
    def rows(self) -> Iterator[Expr]:
        """Loop over the rows that this thread has a part of."""

    def row_vectors(self) -> Iterator[Expr]:
        """Loop over the same rows, as many at a time as a vector takes."""
        return self.rows()

    @abstractmethod
    def locate(self, row: Expr) -> tuple[Expr, Expr]:
        """A row's token, counted from the block's first, and its head."""

    @abstractmethod
    def own_accumulators(self, row: Expr) -> Iterator[Load]:
        """Loop over this thread's accumulators of a row, padding included."""

    def accumulator(self, row: Expr, column: Expr) -> Load:
        return self.accumulators[row, column]

    @abstractmethod
    def own_scores(self, row: Expr, seen: RowRanges) -> Iterator[tuple[Load, Expr]]:
        """Loop over this thread's scores of a row, as far as the row sees at least, each with its slots in the page."""

    @abstractmethod
    def masked_scores(self, row: Expr, seen: RowRanges) -> Iterator[tuple[Load, Expr, Expr | None]]:
        """Loop over the same scores, each also with whether it is seen, unless it surely is."""

    def computed(self, score: Expr, is_seen: Expr | None) -> Expr:
        """A score as the back end computes it. Where it is not seen, it must read no bias or mask out of bounds."""
        return score if is_seen is None else masked(score, is_seen)

    @abstractmethod
    def reduce_row(self, op: Op, part: Expr) -> Expr:
        """Combine the parts of a row that its lanes or threads hold."""

    @abstractmethod
    def products(self, index: Expr, page: Page, seen: RowRanges) -> AbstractContextManager[None]:
        """On entry, `scores = queries @ keys`. On exit, `accumulators = rescaled(accumulators) + scores @ values`."""

    def point(self, row: Expr) -> tuple[Expr, Expr]:
        """A row's token and head."""
        later, head = self.locate(row)
        return self.block.token + later, head

    def rescaled(self, row: Expr, value: Expr) -> Expr:
        return value * self.rescale[row]

    def state(self, row: Expr) -> SoftmaxState:
        denominator = self.reduce_row(Op.ADD, self.denominators[row])
        return SoftmaxState(self.row_max[row], denominator, lambda column: self.accumulator(row, column))

    def seen_pages(self) -> tuple[Expr, Expr]:
        """The first page that any row sees, and the one after the last."""
        block, size = self.block, self.slots
        first = self.k.let("first", block.first_seen(lift(0)) // size)
        return first, self.k.let("end", ceil_div(block.end(block.tokens - 1), size))

    def accumulate(self, first: Expr, end: Expr) -> None:
        """Start afresh, and visit the pages from `first` up to `end` in order."""
        k = self.k
        for rows in self.row_vectors():
            k.store(self.row_max[rows], _LOWEST)
            k.store(self.previous_max[rows], _LOWEST)
        for row in self.rows():
            k.store(self.denominators[row], 0)
            for accumulator in self.own_accumulators(row):
                k.store(accumulator, 0)
        for step in k.serial(end - first, "page"):
            index = first + step
            start, page = index * self.slots, self.page(index)
            seen = self._seen_slots(start)
            with self.products(index, page, seen):
                self.score(start, page, seen)
                self._exponentiate(page, seen)

    def slot_of(self, position: Expr, start: Expr) -> Expr:
        """A limit on positions, as one on the slots of the page that begins at `start`."""
        return simplify(maximum(minimum(position - start, self.slots), 0))

    def _seen_slots(self, start: Expr) -> RowRanges:
        """The causal and window limits of each row, within the page that begins at position `start`."""

        def slot(position: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
            return lambda row: self.slot_of(position(self.locate(row)[0]), start)

        return RowRanges(slot(self.block.first_seen) if self.block.window else lambda _: lift(0), slot(self.block.end))

    def score(self, start: Expr, page: Page, seen: RowRanges) -> None:
        """Turn the products into masked scores, and raise the row maxima."""
        k = self.k
        for row in self.rows():
            scores = self.masked_scores(row, seen)
            highest = k.variable("highest", self.row_max[row].broadcast(self.run))
            for place, slots, is_seen in scores:
                product = k.let("product", page.with_key_factor(slots, place))
                score = self.computed(self.attention.score(product, *self.point(row), start + slots), is_seen)
                score = k.let("score", score if is_seen is None else select(is_seen, score, -math.inf))
                k.store(place, score)
                k.store(highest, self.greater(score, highest))
            k.store(self.row_max[row], self.reduce_row(Op.MAX, highest))

    def _exponentiate(self, page: Page, seen: RowRanges) -> None:
        """Turn the scores into weights, and add them to the rescaled denominators."""
        k = self.k
        for rows in self.row_vectors():
            k.store(self.rescale[rows], self.exp(self.previous_max[rows] - self.row_max[rows]))
            k.store(self.previous_max[rows], self.row_max[rows])
        for row in self.rows():
            row_max = k.let("row_max", self.row_max[row])
            denominator = k.variable("denominator", self.rescaled(row, self.denominators[row]))
            for place, slots in self.own_scores(row, seen):
                weights = k.let("weights", self.exp(place - row_max))
                k.store(place, page.with_value_factor(slots, weights))
                for lane in range(0, weights.lanes, denominator.lanes):
                    k.store(denominator, pick(weights, range(lane, lane + denominator.lanes)), Op.ADD)
            k.store(self.denominators[row], denominator)
