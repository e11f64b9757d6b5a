"""The contraction template's inner loops: a few rows by one panel, with their sums in registers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from bitlathe.backends.cpu.gemm.broadcast import EncodedBroadcaster
from bitlathe.backends.cpu.gemm.cost import Schedule
from bitlathe.backends.cpu.gemm.panels import Panel
from bitlathe.backends.cpu.gemm.steps import Source, Steps, nothing
from bitlathe.backends.cpu.gemm.view import View
from bitlathe.ir.expr import Buffer, Expr, Load, Op, ceil_div, iota, lift, maximum, minimum, select
from bitlathe.ir.layout import repeat, spatial
from bitlathe.ir.tile import StoredTile, Tile
from bitlathe.ir.types import DType, f32
from bitlathe.targets.instruction import Instruction


@dataclass(frozen=True, slots=True)
class Accumulators:
    """Rows of vectors. Those that one instruction makes lie together, so that it can load and store them whole."""

    buffer: Buffer
    height: int
    first: Expr  # The row that these are counted from.

    @staticmethod
    def allocate(
        allocate: Callable[..., Buffer], name: str, dtype: DType, rows: int, vectors: int, instruction: Instruction
    ) -> "Accumulators":
        height = instruction.height
        return Accumulators(allocate(name, dtype, rows // height, vectors, height * instruction.rows), height, lift(0))

    def starting_at(self, row: Expr) -> "Accumulators":
        return replace(self, first=row)

    def vector(self, row: Expr, vector: Expr) -> Load:
        lanes = self.buffer.extents[2] // self.height
        band = self.first // self.height + row // self.height
        return self.buffer[band, vector, row % self.height * lanes + iota(lanes)]

    def operand(self, band: Expr, vector: Expr) -> Load:
        return self.buffer[self.first // self.height + band, vector, iota(self.buffer.extents[2])]


@dataclass(frozen=True, slots=True)
class Rows:
    """The rows of a register tile: whole *bands*, each of as many as its instruction takes at once."""

    task: Expr  # The task's first.
    first: Expr  # Counted from that.
    size: int
    present: Expr  # Only the last band can lack any. Their sums are computed from another row, and never used.


class TaskLoops(NamedTuple):
    """What all the register tiles of one schedule share."""

    steps: Steps
    view: View
    schedule: Schedule
    x_tile: Tile
    w_tile: Tile


class RegisterTile:
    def __init__(self, loops: TaskLoops, rows: Rows, x: Source, panel: Panel, totals: Accumulators) -> None:
        self.steps, self.view, self.schedule, self.x_tile, self.w_tile = loops
        self.k = self.steps.k
        self.rows, self.x, self.panel, self.totals = rows, x, panel, totals
        self.instruction, self.width = self.view.instruction, self.schedule.vectors
        self.bands = rows.size // self.instruction.height

    def clear(self) -> None:
        for _, (band, vector) in self._each():
            self.k.store(self.totals.operand(band, vector), 0)

    def multiply(self, prefetch: Callable[[Expr], None], wide: Accumulators | None) -> None:
        """Add the panel's products to the totals. A long sum moves them to the `wide` ones at the end of each chain."""
        k, block, chain, length = self.k, self.panel.block, self.view.chain, self.view.c.length
        if not (chain and wide):
            self._add_steps(lift(0), block.depth, prefetch)
            return
        unit, first = self.view.unit, block.start // chain
        is_inside = chain % self.schedule.depth == 0  # Then no block lies across two chains.
        for later in [lift(0)] if is_inside else k.serial(ceil_div(block.start + block.depth, chain) - first, "chain"):
            number = k.let("number", first + later)
            chain_end = k.let("chain_end", minimum((number + 1) * chain, length))
            start, depth = lift(0), block.depth
            if not is_inside:
                start = k.let("units", maximum(number * chain - block.start, 0) // unit) * unit
                depth = k.let("depth", minimum(chain_end - block.start, block.depth) - start, below=chain + 1)
            self._add_steps(start, depth, prefetch)
            with k.when((chain_end <= block.start + block.depth) & (length > chain)):
                self._end_chain(wide, number < 1, chain_end >= length)

    def _end_chain(self, wide: Accumulators, is_first: Expr, is_last: Expr) -> None:
        k = self.k
        for row in k.serial(self.rows.size, "row"):
            for vector in k.unrolled(self.width):
                total, whole = self.totals.vector(row, vector), wide.vector(row, vector)
                with k.when(is_first):
                    k.store(whole, 0)
                k.store(whole, total.cast(whole.dtype), Op.ADD)
                k.store(total, select(is_last, whole.cast(total.dtype), 0))

    def _add_steps(self, start: Expr, depth: Expr, prefetch: Callable[[Expr], None]) -> None:
        k, instruction = self.k, self.instruction
        if not self.view.c.segment:
            sums, row_major = self._registers(), spatial(instruction.height, instruction.rows)
            for at, place in self._each():
                k.store(sums[at], instruction.sums.arranged([self.totals.operand(*place)], row_major))
            self._accumulate(sums, start, depth, prefetch)
            self._store(sums, self.totals)
        elif self.schedule.holds_totals:
            held = Accumulators.allocate(k.registers, "held", f32, self.rows.size, self.width, instruction)
            self._copy(self.totals, held)
            self._add_segments(held, start, depth, prefetch)
            self._copy(held, self.totals)
        else:
            self._add_segments(self.totals, start, depth, prefetch)

    def _accumulate(self, sums: Buffer, start: Expr, depth: Expr, each_trip: Callable[[Expr], None]) -> None:
        k, instruction, width = self.k, self.instruction, self.width
        rows = replace(self.x_tile, shape=(self.rows.size, instruction.depth))
        for offset in self.steps.each(depth, self.steps.trip, lambda trip: each_trip(start + trip)):
            weights, first = StoredTile.allocate(k, "weights", self.w_tile, instruction.weights.layout), lift(0)
            bands = StoredTile.allocate(k, "activations", rows, rows.layout)
            for vector in k.unrolled(width):
                k.store(weights[vector, first], self.panel.operand(vector, start + offset))
            for band in k.unrolled(self.bands):
                k.store(x := bands[band, first], self.x(self.rows.first + band * instruction.height, start + offset))
                for vector in k.unrolled(width):
                    place = sums[band * width + vector]
                    k.store(place, instruction.apply(place, weights[vector, first], x))

    def _add_segments(self, totals: Accumulators, origin: Expr, depth: Expr, prefetch: Callable[[Expr], None]) -> None:
        k, x, panel, width = self.k, self.view.x, self.panel, self.width
        assert isinstance(x, EncodedBroadcaster), "only encoded activations have segments"
        encoded = x.x.activations
        length, sums, first = encoded.layout.segment, self._registers(), self.rows.task + self.rows.first
        each_round, each_trip = (nothing, prefetch) if self.steps.trip < length else (prefetch, nothing)
        is_tall = self.instruction.height > 1  # Its rows start at different sums, which are cheaper added afterwards.
        for offset in self.steps.segments(depth, length, lambda offset: each_round(origin + offset)):
            start = origin + offset

            def stored(row: Expr, start: Expr = start) -> tuple[Expr, Expr]:
                at, column = x.stored_at(panel.block, first + row, start)
                return at, column // length

            for at, (band, _) in self._each():
                k.store(sums[at], 0 if is_tall else encoded.start(*stored(band)))
            self._accumulate(sums, start, lift(length), each_trip)
            by_row = self._by_row(sums)
            factors = k.registers("factors", f32.vector(self.instruction.rows), len(panel.factors), width)
            for vector in k.unrolled(width):
                for which, factor in enumerate(panel.factors):
                    k.store(factors[which, vector], factor(vector, start))
            for m, source in self._rows():
                for vector in k.unrolled(width):
                    value = by_row(m, vector)
                    value = value + encoded.start(*stored(source)) if is_tall else value
                    place, own = totals.vector(m, vector), [factors[at, vector] for at in range(len(panel.factors))]
                    k.store(place, encoded.added(place, value, own, *stored(source)))

    def _by_row(self, sums: Buffer) -> Source:
        instruction = self.instruction
        if instruction.height == 1:
            return lambda row, vector: sums[row * self.width + vector]
        allocate = self.k.scratch if instruction.tiles else self.k.registers
        rows = Accumulators.allocate(
            allocate, "by_row", instruction.sums.element, self.rows.size, self.width, instruction
        )
        self._store(sums, rows)
        return rows.vector

    def _rows(self) -> Iterator[tuple[Expr, Expr]]:
        """Each row whose sums are scaled, and the row of activations that they came from."""
        k, size, present = self.k, self.rows.size, self.rows.present
        if self.instruction.tiles:
            yield from ((row, row) for row in k.serial(present, "row"))
            return
        certain = size - self.instruction.height + 1
        yield from ((row, row) for row in k.unrolled(certain))
        yield from ((lift(row), minimum(row, present - 1)) for row in range(certain, size))

    def _store(self, sums: Buffer, rows: Accumulators) -> None:
        for at, place in self._each():
            self.k.store(rows.operand(*place), self.instruction.sums.rows(sums[at]))

    def _copy(self, source: Accumulators, destination: Accumulators) -> None:
        for _, place in self.k.tasks(repeat(self.rows.size, self.width)):
            self.k.store(destination.vector(*place), source.vector(*place))

    def _registers(self) -> Buffer:
        return self.k.registers("sums", self.instruction.sums.vector, self.bands * self.width)

    def _each(self) -> Iterator[tuple[Expr, tuple[Expr, ...]]]:
        """Each operand of sums: its register, and its band and vector."""
        return self.k.tasks(repeat(self.bands, self.width))
