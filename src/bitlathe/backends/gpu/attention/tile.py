"""The attention skeleton on a GPU: rows lie in registers, and the threads that share a row reduce it by shuffles."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

from bitlathe.backends.attention import AttentionTile, Record, RowRanges
from bitlathe.backends.gpu.launch import MOST_BLOCKS, PARTIALS
from bitlathe.backends.gpu.loops import across_warp
from bitlathe.graph.attention import Attention
from bitlathe.ir.expr import Expr, Fold, Load, Op, Size, ceil_div, iota, lift, maximum, minimum, static
from bitlathe.ir.simplify import simplify
from bitlathe.ir.types import f32
from bitlathe.ir.walk import substitute
from bitlathe.targets.nvidia import WarpInstruction

PARTS: Final = Size("parts")  # How many blocks share the pages of the same rows.


@dataclass(frozen=True, slots=True)
class Rows:
    """The query rows that one thread block handles, and the instruction that multiplies them."""

    instruction: WarpInstruction
    heads: int
    tokens: int
    warps: int
    is_split: bool = False  # Whether several blocks share their pages.


@dataclass
class RegisterTile(AttentionTile):
    """One thread's part of a tile. A row past the last token repeats that one, so that no shuffle is under a branch."""

    shape: Rows
    head: Expr  # The first.
    thread: Expr

    def allocate(self, rows: int, team: int, lanes: int) -> None:
        """A thread has a part of so many rows. A `team` of threads shares each, `lanes` neighbouring columns apiece."""
        k, self.team, self.run = self.k, team, lanes
        self.scores, self.accumulators = (
            k.registers(name, f32.vector(lanes), rows, ceil_div(columns, team * lanes))
            for name, columns in (("scores", self.heads.page_size), ("accumulators", self.heads.value_size))
        )
        self.keep_state(k.registers, rows, f32)

    def attend(self, part: Expr, parts: Expr) -> None:
        """Visit one of so many equal parts of the pages that the rows see."""
        k, (first, end) = self.k, self.seen_pages()
        share = k.let("span", maximum(end - first, 0) + parts - 1, MOST_BLOCKS) // parts
        first = k.let("first", first + part * share)
        end = k.let("end", minimum(first + share, end))
        self.prepare(first, end)
        self.accumulate(first, end)
        for row in self.rows():
            state = self.state(row)
            with k.when(self.tile_row(row) // self.shape.heads < self.block.tokens):
                if self.shape.is_split:
                    partial_record(self.attention, *self.point(row), part).store(k, state, self.own_columns())
                else:
                    state.finish(k, self.attention, *self.point(row), self.own_columns())

    @abstractmethod
    def prepare(self, first_page: Expr, end_page: Expr) -> None:
        """Allocate the tile, and load its queries."""

    @abstractmethod
    def tile_row(self, row: Expr) -> Expr:
        """Which of the tile's rows one of this thread's is."""

    @abstractmethod
    def columns(self, turn: Expr) -> Expr:
        """The columns that one of this thread's registers holds of a row, be that of scores or of accumulators."""

    def own_columns(self) -> Iterator[Expr]:
        for turn in self.k.unrolled(self.accumulators.extents[1], "turn"):
            with self.k.when((turn * self.team + self.thread % self.team) * self.run < self.heads.value_size):
                yield self.columns(turn)

    def rows(self) -> Iterator[Expr]:
        return self.k.unrolled(self.scores.extents[0], "row")

    def locate(self, row: Expr) -> tuple[Expr, Expr]:
        row = self.tile_row(row)
        return minimum(row // self.shape.heads, self.block.tokens - 1), self.head + row % self.shape.heads

    def own_accumulators(self, row: Expr) -> Iterator[Load]:
        return (self.accumulators[row, turn] for turn in self.k.unrolled(self.accumulators.extents[1], "turn"))

    def accumulator(self, row: Expr, column: Expr) -> Load:
        first = substitute(column, {iota(self.run): lift(0)})
        return self.accumulators[row, simplify(first // (self.team * self.run))]

    def own_scores(self, row: Expr, seen: RowRanges) -> Iterator[tuple[Load, Expr]]:
        return ((self.scores[row, own], self.columns(own)) for own in self.k.unrolled(self.scores.extents[1], "score"))

    def reduce_row(self, op: Op, part: Expr) -> Expr:
        return across_warp(self.k, op, self.k.let("own", Fold(op, part) if part.lanes > 1 else part), self.team)

    def rescale_accumulators(self) -> None:
        for row in self.rows():
            for accumulator in self.own_accumulators(row):
                self.k.store(accumulator, self.rescaled(row, accumulator))


def partial_record(attention: Attention, token: Expr, head: Expr, part: Expr) -> Record:
    _, heads, size = attention.shape
    return Record(lambda at: PARTIALS[((token * heads + head) * PARTS + part) * (size + 2) + at], static(size))
