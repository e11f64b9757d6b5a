"""The contraction template: `y[m, n] = epilogue(sum(x[m, k] * w[n, k]))`, for every format and instruction.

    for each task: some rows by some panels              the totals and x stay in the second cache
        for each block of k, and each panel:             the panel stays in the first
            decode the panel into scratch, if staged
            for each register tile of rows:              the sums stay in registers
                multiply, step by step
        apply the epilogue to the totals

Each total receives its terms in the order of k under every schedule, so the schedule never changes a result's bits.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace

from bitlathe.decode.activations import Activations
from bitlathe.decode.decoder import Decoder
from bitlathe.dsl.builder import Builder, coordinates
from bitlathe.ir.expr import Buffer, Expr, Load, Var, ceil_div, fma, lift, minimum, round_up, select
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.layout import repeat
from bitlathe.ir.stmt import Kernel, Store
from bitlathe.ir.types import f32
from bitlathe.ir.walk import masked, substitute
from bitlathe.kernels.prefetch import Prefetcher
from bitlathe.kernels.tiling import register_tiles, vectors, window
from bitlathe.solver.contraction import Schedule, solve, unrolled_columns
from bitlathe.targets.target import Target


@dataclass(frozen=True, slots=True)
class Epilogue(Composite):
    """What becomes of the `total` at `row` and `column`."""

    row: Var
    column: Var
    total: Var
    place: Load
    value: Expr


@dataclass(frozen=True, slots=True)
class Contraction(Composite):
    activations: Activations
    weight: Decoder
    epilogue: Epilogue

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.epilogue.place.buffer,)

    def build(self, target: Target) -> Kernel:
        return self.instantiate(solve(self.weight.packing, self.activations.feed, target), target)

    def instantiate(self, schedules: tuple[Schedule, ...], target: Target) -> Kernel:
        """One kernel that picks among `schedules` by the number of rows that it is called with."""
        k = Builder()
        *smaller, largest = (_Variant(k, self, schedule, target) for schedule in schedules)
        count = largest.tasks
        for variant in reversed(smaller):
            count = select(variant.applies, variant.tasks, count)
        for task in k.parallel(count):
            with ExitStack() as other_branches:
                for variant in smaller:
                    with k.when(variant.applies):
                        variant.task(task)
                    other_branches.enter_context(k.otherwise())
                largest.task(task)
        return k.kernel("contraction")


@dataclass(frozen=True, slots=True)
class _Panel:
    """Some strips of the weight over some columns, and where their operands come from."""

    strip: Expr
    column: Expr
    depth: Expr
    operand: Callable[[Expr, Expr], Expr]  # Of a vector of the panel and a column in it.
    scale: Callable[[Expr, Expr], Expr]


class _Variant:
    """The template under one schedule."""

    def __init__(self, k: Builder, contraction: Contraction, schedule: Schedule, target: Target) -> None:
        self.k, self.schedule = k, schedule
        self.x, self.w, self.epilogue = contraction.activations, contraction.weight, contraction.epilogue
        self.feed, self.instruction = self.x.feed, self.x.feed.instruction
        self.m = self.x.values.shape[0]
        self.lanes = self.w.packing.lanes
        self.unrolled = unrolled_columns(self.w.packing, self.feed)
        self.prefetcher = Prefetcher(k, self.unrolled, target)
        self.task_strips = schedule.panels * schedule.vectors
        self.column_blocks = self.w.packing.tile.blocks[0] // self.task_strips
        self.row_blocks = ceil_div(self.m, schedule.task_rows)
        self.tasks = self.row_blocks * self.column_blocks

    @property
    def applies(self) -> Expr:
        assert self.schedule.up_to is not None, "only the last schedule has no limit"
        return self.m <= self.schedule.up_to

    def task(self, task: Expr) -> None:
        k, s, columns = self.k, self.schedule, self.feed.columns
        # Rows are dealt evenly, so that no task decodes the weight for the sake of a few.
        share = k.let("share", round_up((self.m + self.row_blocks - 1) // self.row_blocks, s.rows))
        first_row = k.let("first_row", task // self.column_blocks * share)
        rows = k.let("rows", minimum(self.m - first_row, share))
        first_strip = k.let("first_block", task % self.column_blocks) * self.task_strips

        width = self.task_strips * self.lanes
        totals = k.scratch("totals", f32, s.task_rows, width)
        for row in k.serial(rows, "row"):
            for column in vectors(k, width, self.lanes):
                k.store(totals[row, column], 0)

        for block in k.serial(ceil_div(columns, s.depth), "block"):
            start = block * s.depth
            depth = lift(s.depth) if columns % s.depth == 0 else k.let("depth", minimum(columns - start, s.depth))
            for index in k.serial(s.panels, "panel"):
                panel = self.packed_panel(first_strip + index * s.vectors, start, depth)
                panel = self.stage(panel) if s.staged else panel
                for row, size in register_tiles(k, rows, s.rows):
                    tile = window(totals, row, index * s.vectors * self.lanes)
                    self.multiply(size, first_row + row, panel, tile, self.prefetching(panel, index, row))

        for row in k.serial(rows, "row"):
            for column in vectors(k, width, self.lanes):
                self.finish(first_row + row, first_strip * self.lanes + column, totals[row, column])

    def packed_panel(self, strip: Expr, column: Expr, depth: Expr) -> _Panel:
        return _Panel(
            strip,
            column,
            depth,
            lambda vector, offset: self.w.operand(self.instruction, strip + vector, column + offset),
            lambda vector, offset: self.w.scale(self.w.strip_rows(strip + vector), column + offset),
        )

    def stage(self, packed: _Panel) -> _Panel:
        """Decode a panel once, into the order in which the register tiles read it."""
        k, s, step, segment = self.k, self.schedule, self.instruction.depth, self.feed.segment
        operands = k.scratch("operands", self.instruction.weights.vector, s.depth // step, s.vectors)
        for trip in k.serial(packed.depth // self.unrolled, "trip"):
            for _, (vector, index) in k.tasks(repeat(s.vectors, self.unrolled // step)):
                offset = trip * self.unrolled + index * step
                k.store(operands[offset // step, vector], packed.operand(vector, offset))
        staged = replace(packed, operand=lambda vector, offset: operands[offset // step, vector])
        if not self.instruction.is_integer:
            return staged
        scales = k.scratch("scales", f32.vector(self.lanes), s.depth // segment, s.vectors)
        for index in k.serial(packed.depth // segment, "segment"):
            for vector in k.unrolled(s.vectors):
                k.store(scales[index, vector], packed.scale(vector, index * segment))
        return replace(staged, scale=lambda vector, offset: scales[offset // segment, vector])

    def multiply(
        self, rows: int, row: Expr, panel: _Panel, total: Callable[[Expr, Expr], Load], prefetch: Callable[[Expr], None]
    ) -> None:
        """Add a panel's products to one register tile of the totals."""
        k, x, feed, instruction, width = self.k, self.x, self.feed, self.instruction, self.schedule.vectors
        mapping = repeat(rows, width) * instruction.sums.layout

        def accumulate(sums: Buffer, start: Expr, depth: Expr) -> None:
            for trip in k.serial(depth // self.unrolled, "trip"):
                prefetch(start + trip * self.unrolled)
                for step in k.unrolled(self.unrolled // instruction.depth, "step"):
                    offset = start + trip * self.unrolled + step * instruction.depth
                    weights = k.registers("weights", instruction.weights.vector, width)
                    for vector in k.unrolled(width):
                        k.store(weights[vector], panel.operand(vector, offset))
                    for m in k.unrolled(rows):
                        activations = k.let("activations", x.operand(row + m, panel.column + offset))
                        for vector in k.unrolled(width):
                            place = sums[m * width + vector]
                            k.store(place, instruction.apply(place, weights[vector], activations))

        def add_segments(place: Callable[[Expr], Load]) -> None:
            sums = k.registers("sums", instruction.sums.vector, rows * width)
            for index in k.serial(panel.depth // feed.segment, "segment"):
                start = index * feed.segment
                segment = (panel.column + start) // feed.segment
                for register, (m, _) in k.tasks(mapping):
                    k.store(sums[register], x.start(row + m, segment))
                accumulate(sums, start, lift(feed.segment))
                scales = k.registers("scales", f32.vector(self.lanes), width)
                for vector in k.unrolled(width):
                    k.store(scales[vector], panel.scale(vector, start))
                for m in k.unrolled(rows):
                    row_scale = k.let("row_scale", x.scales[row + m, segment])
                    for vector in k.unrolled(width):
                        register = m * width + vector
                        scaled = feed.scaled(sums[register], scales[vector])
                        k.store(place(register), fma(scaled, row_scale, place(register)))

        def in_scratch(register: Expr) -> Load:
            return total(*coordinates(mapping, register))

        if not self.schedule.holds_totals:
            add_segments(in_scratch)
            return
        held = k.registers("held", f32.vector(self.lanes), rows * width)
        for register in k.unrolled(rows * width):
            k.store(held[register], in_scratch(register))
        if instruction.is_integer:
            add_segments(lambda register: held[register])
        else:
            accumulate(held, lift(0), panel.depth)
        for register in k.unrolled(rows * width):
            k.store(in_scratch(register), held[register])

    def finish(self, row: Expr, column: Expr, total: Expr) -> None:
        e, (n, _) = self.epilogue, self.w.packing.shape
        store = Store(*substitute((e.place, e.value), {e.row: row, e.column: column, e.total: total}))
        self.k.add(masked(store, column < n))

    def prefetching(self, panel: _Panel, index: Expr, row: Expr) -> Callable[[Expr], None]:
        """What the register tile at `row` fetches of the weight, when it is at some column of panel `index`."""
        k, s, fetch = self.k, self.schedule, self.prefetcher
        if s.streams:
            return lambda offset: fetch.stream(self.w, panel.strip, s.vectors, panel.column + offset)
        # The tiles share out the strips of the panel that this thread will most likely take next.
        is_last = index.equals(s.panels - 1)
        returns = is_last & (panel.column + s.depth < self.feed.columns)  # To the task's first panel, further along k.
        share = ceil_div(s.vectors, ceil_div(s.task_rows, s.rows))
        first = panel.strip + s.vectors - select(returns, self.task_strips, 0)
        strip = k.let("next_strip", first + ceil_div(row, s.rows) * share % s.vectors)
        column = k.let("next_column", select(returns, panel.column + s.depth, select(is_last, 0, panel.column)))
        return lambda offset: fetch.strips(self.w, strip, share, column + offset, level=1)
