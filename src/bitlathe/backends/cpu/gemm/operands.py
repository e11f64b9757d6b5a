"""Where the contraction template's operands come from: read in place, or converted once into scratch."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

from bitlathe.backends.cpu.gemm.cost import Schedule
from bitlathe.backends.cpu.gemm.view import Reading, View
from bitlathe.backends.cpu.transpose import transpose
from bitlathe.decode.activations import Activations
from bitlathe.decode.decoder import Decoder
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Buffer, Expr, ceil_div, iota, lift, minimum
from bitlathe.ir.layout import repeat, spatial
from bitlathe.ir.types import f32
from bitlathe.ir.walk import masked
from bitlathe.schedule.loops import is_multiple, plain_loop
from bitlathe.targets.cpu import Cpu

Source: TypeAlias = Callable[[Expr, Expr], Expr]  # Of a row or a vector, and of a step from the start of the block.


def nothing(offset: Expr) -> None:
    """For a loop that has nothing to prefetch."""


@dataclass(frozen=True, slots=True)
class DepthBlock:
    """A range of the sum, in one batch."""

    batch: Expr
    start: Expr
    depth: Expr


@dataclass(frozen=True, slots=True)
class Panel:
    """Some strips of w over one block."""

    strip: Expr
    block: DepthBlock
    operand: Source
    factors: tuple[Source, ...] = ()  # Where sums are scaled: the scale, and any offset.


class Operands:
    def __init__(self, k: Builder, view: View, schedule: Schedule, cpu: Cpu) -> None:
        self.k, self.view, self.schedule, self.cpu = k, view, schedule, cpu
        self.instruction, self.reading, self.period = view.instruction(cpu), view.reading(cpu), view.period(cpu)
        self.stepper, self.chain = view.stepper(cpu), view.chain(cpu)
        self.trip = view.trip(cpu) if schedule.staged else self.period
        self.round = self.trip  # The columns between two branches.
        if segment := view.segment:
            self.trip = math.gcd(self.trip, segment)
            self.round = self.trip if self.trip < segment else math.lcm(segment, self.round)
        self.lanes = self.instruction.rows
        self.has_partial_strips = view.has_partial_strips(cpu)

    def steps(self, depth: Expr, length: int, each_trip: Callable[[Expr], None] = nothing) -> Iterator[Expr]:
        """The offset of each of the instruction's steps, unrolled in trips of some length."""
        loop = plain_loop if isinstance(self.view.x, Expr) else Builder.serial
        for trip in loop(self.k, depth // length, "trip"):
            each_trip(trip * length)
            for step in self.k.unrolled(length // self.instruction.depth, "step"):
                yield trip * length + step * self.instruction.depth
        if not is_multiple(self.view.length, length):
            yield from self.last_steps(depth, length)

    def segments(self, depth: Expr, segment: int, each_round: Callable[[Expr], None]) -> Iterator[Expr]:
        """The offset of each. Short ones are unrolled together."""
        together = max(self.round // segment, 1)
        for outer in self.k.serial(depth // (together * segment), "segment"):
            each_round(outer * together * segment)
            for inner in self.k.unrolled(together, "part"):
                yield (outer * together + inner) * segment

    def last_steps(self, depth: Expr, unit: int) -> Iterator[Expr]:
        done = self.k.let("done", depth // unit * unit)
        for step in self.k.serial(depth - done, "step"):
            yield done + step

    def rows(self, block: DepthBlock, first: Expr, count: Expr) -> Source:
        """The operands of a task's rows, which are counted from its first."""
        k, view, x = self.k, self.view, self.view.x
        if isinstance(x, Activations) and self.instruction.height > 1:
            return self._bands(x, block, first, count)
        if isinstance(x, Activations) and x.feed.is_ready:
            return lambda row, offset: x.operand(*view.stored_at(block.batch, first + row, block.start + offset))

        def element(row: Expr, offset: Expr) -> Expr:
            if isinstance(x, Activations):
                return x.element(*view.stored_at(block.batch, first + row, block.start + offset))
            return view.bind(x, block.batch, first + row, lift(0), block.start + offset)

        if not self.schedule.stages_rows:
            return lambda row, offset: element(row, offset).broadcast(self.lanes)
        per_line = self.cpu.family.line_bytes // view.dtype.nbytes
        lines = ceil_div(self.schedule.depth, per_line) | 1  # Rows an odd number of lines apart use different sets.
        packed = k.scratch("rows", view.dtype, self.schedule.task_rows, lines * per_line)
        is_aligned = self.schedule.depth % self.lanes == 0 and is_multiple(view.length, self.lanes)
        for row in k.serial(count, "row"):
            for vector in k.serial(block.depth // self.lanes, "vector"):
                offsets = vector * self.lanes + iota(self.lanes)
                k.store(packed[row, offsets], element(row, offsets))
            for offset in () if is_aligned else self.last_steps(block.depth, self.lanes):
                k.store(packed[row, offset], element(row, offset))
        return lambda row, offset: packed[row, offset].broadcast(self.lanes)

    def _bands(self, x: Activations, block: DepthBlock, first: Expr, count: Expr) -> Source:
        """Several rows to an operand. The last row stands in for any that follow it."""
        k, s, operand = self.k, self.schedule, self.instruction.activations
        height, step = operand.layout.shape
        packed = k.scratch("bands", operand.vector, s.task_rows // height, s.depth // step)
        for band in k.serial(ceil_div(count, height), "band"):
            rows = [k.let("row", first + minimum(band * height + row, count - 1)) for row in range(height)]
            for index in k.serial(block.depth // step, "step"):
                starts = (self.view.stored_at(block.batch, row, block.start + index * step) for row in rows)
                runs = [x.values[row, column + iota(step)] for row, column in starts]
                k.store(packed[band, index], operand.arranged(runs, spatial(height, step)))
        return lambda row, offset: packed[row // height, offset // step]

    def panel(self, block: DepthBlock, strip: Expr) -> Panel:
        panel = self._in_place(block, strip)
        return self._staged(panel) if self.schedule.staged else panel

    def packed_strip(self, batch: Expr, strip: Expr) -> Expr:
        w, batches = self.view.w, self.view.batch
        assert isinstance(w, Decoder)
        return batch * (w.packing.shape[0] // self.lanes // batches.size) + strip if batches.variables else strip

    def _in_place(self, block: DepthBlock, strip: Expr) -> Panel:
        w, start = self.view.w, block.start
        if isinstance(w, Decoder):
            first = self.packed_strip(block.batch, strip)

            def factor(which: int) -> Source:
                return lambda vector, offset: w.factors(first + vector, start + offset)[which].broadcast(self.lanes)

            count = len(w.factors(strip, start)) if self.view.segment else 0

            def decoded(vector: Expr, offset: Expr) -> Expr:
                stepper, wanted = self.stepper, self.instruction
                columns = (start + offset + column for column in range(0, wanted.depth, stepper.depth))
                steps = [w.operand(stepper, first + vector, column, not count) for column in columns]
                return wanted.weights.arranged(steps, repeat(1, len(steps)) * stepper.weights.layout)

            return Panel(strip, block, decoded, tuple(map(factor, range(count))))

        def operand(vector: Expr, offset: Expr) -> Expr:
            columns = (strip + vector) * self.lanes + iota(self.lanes)
            value = self.view.bind(w, block.batch, lift(0), columns, start + offset)
            return (masked(value, self.view.columns.holds(columns)) if self.has_partial_strips else value).broadcast(
                self.lanes
            )

        return Panel(strip, block, operand)

    def _staged(self, source: Panel) -> Panel:
        """In the order in which the register tiles read it."""
        k, s, step, depth = self.k, self.schedule, self.instruction.depth, source.block.depth
        operands = k.scratch("operands", self.instruction.weights.vector, s.depth // step, s.vectors)
        offsets = self.steps(depth, self.period)
        if self.reading is Reading.TRANSPOSED:
            self._transpose_into(operands, source)
            offsets = iter(()) if is_multiple(self.view.length, self.lanes) else self.last_steps(depth, self.lanes)
        for offset in offsets:
            for vector in k.unrolled(s.vectors):
                k.store(operands[offset // step, vector], source.operand(vector, offset))
        staged = replace(source, operand=lambda vector, offset: operands[offset // step, vector])
        return replace(staged, factors=tuple(self._staged_factor(factor, depth) for factor in source.factors))

    def _staged_factor(self, factor: Source, depth: Expr) -> Source:
        k, s, segment = self.k, self.schedule, self.view.segment
        assert segment
        staged = k.scratch("factors", f32.vector(self.lanes), s.depth // segment, s.vectors)
        for index in k.serial(depth // segment, "segment"):
            for vector in k.unrolled(s.vectors):
                k.store(staged[index, vector], factor(vector, index * segment))
        return lambda vector, offset: staged[offset // segment, vector]

    def _transpose_into(self, operands: Buffer, source: Panel) -> None:
        """A lane past the last column repeats one that exists. Its results are never stored."""
        k, view, block, lanes = self.k, self.view, source.block, self.lanes
        assert isinstance(view.w, Expr)
        for vector in k.serial(self.schedule.vectors, "vector"):
            for chunk in k.serial(block.depth // lanes, "chunk"):
                square = k.registers("square", view.dtype.vector(lanes), lanes)
                for lane in k.unrolled(lanes, "lane"):
                    column = (source.strip + vector) * lanes + lane
                    column = view.columns.nearest(column) if self.has_partial_strips else column
                    steps = block.start + chunk * lanes + iota(lanes)
                    k.store(square[lane], view.bind(view.w, block.batch, lift(0), column, steps))
                transpose(k, square)
                for step in k.unrolled(lanes, "step"):
                    k.store(operands[chunk * lanes + step, vector], square[step])
