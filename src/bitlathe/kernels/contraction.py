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
from dataclasses import dataclass

from bitlathe.decode.activations import Activations
from bitlathe.decode.decoder import Decoder
from bitlathe.dsl.builder import Builder
from bitlathe.ir.expr import Buffer, Expr, Load, Var, ceil_div, fma, lift, minimum, round_up, select
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.layout import Layout, repeat
from bitlathe.ir.stmt import Kernel, Store
from bitlathe.ir.types import f32
from bitlathe.ir.walk import masked, substitute
from bitlathe.kernels.tiling import register_tiles, vectors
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
        first, *larger = variants = [_Variant(k, self, schedule, target) for schedule in schedules]
        count = variants[-1].tasks
        for variant in reversed(variants[:-1]):
            count = select(variant.applies, variant.tasks, count)

        def dispatch(task: Expr, variant: _Variant, *others: _Variant) -> None:
            if not others:
                variant.task(task)
                return
            with k.when(variant.applies):
                variant.task(task)
            with k.otherwise():
                dispatch(task, *others)

        for task in k.parallel(count):
            dispatch(task, first, *larger)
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
        self.k, self.schedule, self.target = k, schedule, target
        self.x, self.w, self.epilogue = contraction.activations, contraction.weight, contraction.epilogue
        self.feed, self.instruction = self.x.feed, self.x.feed.instruction
        self.m = self.x.values.shape[0]
        self.lanes = self.w.packing.lanes
        self.unrolled = unrolled_columns(self.w.packing, self.feed)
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
                    if not s.streams:
                        self.prefetch_next_panel(panel, index, row, size, rows)
                    mapping = repeat(size, s.vectors) * self.instruction.sums.layout
                    origin = index * s.vectors * self.lanes
                    self.multiply(mapping, first_row + row, panel, lambda m, n: totals[row + m, origin + n])  # noqa: B023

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
        scale = packed.scale
        if self.instruction.is_integer:
            scales = k.scratch("scales", f32.vector(self.lanes), s.depth // segment, s.vectors)
            for index in k.serial(packed.depth // segment, "segment"):
                for vector in k.unrolled(s.vectors):
                    k.store(scales[index, vector], packed.scale(vector, index * segment))
            scale = lambda vector, offset: scales[offset // segment, vector]  # noqa: E731
        return _Panel(packed.strip, packed.column, packed.depth, lambda v, offset: operands[offset // step, v], scale)

    def multiply(self, mapping: Layout, row: Expr, panel: _Panel, total: Callable[[Expr, Expr], Load]) -> None:
        """Add a panel's products to one register tile of the totals."""
        k, x, instruction, width = self.k, self.x, self.instruction, self.schedule.vectors
        rows = mapping.shape[0]
        sums = k.registers("sums", instruction.sums.vector, rows * width)

        def accumulate(start: Expr, depth: Expr) -> None:
            for trip in k.serial(depth // self.unrolled, "trip"):
                if self.schedule.streams:
                    self.prefetch_ahead(panel, start + trip * self.unrolled)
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

        if not instruction.is_integer:
            for register, (m, n) in k.tasks(mapping):
                k.store(sums[register], total(m, n))
            accumulate(lift(0), panel.depth)
            for register, (m, n) in k.tasks(mapping):
                k.store(total(m, n), sums[register])
            return

        for index in k.serial(panel.depth // self.feed.segment, "segment"):
            start = index * self.feed.segment
            segment = (panel.column + start) // self.feed.segment
            for register, (m, _) in k.tasks(mapping):
                k.store(sums[register], x.start(row + m, segment))
            accumulate(start, lift(self.feed.segment))
            scales = k.registers("scales", f32.vector(self.lanes), width)
            for vector in k.unrolled(width):
                k.store(scales[vector], panel.scale(vector, start))
            for register, (m, n) in k.tasks(mapping):
                scaled = self.feed.scaled(sums[register], scales[register % width])
                k.store(total(m, n), fma(scaled, x.scales[row + m, segment], total(m, n)))

    def finish(self, row: Expr, column: Expr, total: Expr) -> None:
        e, (n, _) = self.epilogue, self.w.packing.shape
        store = Store(*substitute((e.place, e.value), {e.row: row, e.column: column, e.total: total}))
        self.k.add(masked(store, column < n))

    def prefetch_ahead(self, panel: _Panel, offset: Expr) -> None:
        """Keep every strip's stream ahead of its use. At a strip's end, run on into the next panel."""
        k, columns, width = self.k, self.feed.columns, self.schedule.vectors
        bytes_per_column = self.lanes * self.w.packing.format.element.bits // 8
        lead = round_up(
            self.target.family.prefetch_bytes // (width * bytes_per_column),
            self.w.packing.group if self.w.packing.group < columns else self.unrolled,
        )
        column = panel.column + offset + min(lead, columns)
        strip = panel.strip + k.let("skip", select(column >= columns, width - 1, 0))
        for plane in self.w.planes:
            positions = plane.extents[1]
            per_line = self.positions_per_line(plane)
            lines = ceil_div(ceil_div(self.unrolled * positions, columns), per_line)
            for _, (vector, line) in k.tasks(repeat(width, lines)):
                k.prefetch(plane[strip + vector, column // (columns // positions) + line * per_line, 0], level=0)

    def prefetch_next_panel(self, panel: _Panel, index: Expr, row: Expr, size: int, rows: Expr) -> None:
        """Each register tile fetches its share of the panel that this thread will most likely take next."""
        k, s, columns = self.k, self.schedule, self.feed.columns
        at_edge, at_end = index.equals(s.panels - 1), panel.column + s.depth >= columns
        strip = panel.strip + select(
            at_edge & (panel.column + s.depth < columns), s.vectors - self.task_strips, s.vectors
        )
        column = select(at_edge, select(at_end, 0, panel.column + s.depth), panel.column)
        for plane in self.w.planes:
            per_position, per_line = columns // plane.extents[1], self.positions_per_line(plane)
            per_row = (ceil_div(s.depth, per_position * per_line) + rows - 1) // rows
            first, count = k.let("first", row * per_row), size * per_row
            for line in k.serial(minimum(count, ceil_div(s.depth, per_position * per_line) - first), "line"):
                for vector in k.unrolled(s.vectors):
                    k.prefetch(plane[strip + vector, column // per_position + (first + line) * per_line, 0], level=1)

    def positions_per_line(self, plane: Buffer) -> int:
        return max(self.target.family.line_bytes // (self.lanes * plane.dtype.nbytes), 1)
