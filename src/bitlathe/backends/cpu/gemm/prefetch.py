"""Fetching a contraction's panels, and the places of its results, before it needs them."""

from collections.abc import Callable

from bitlathe.analysis.access_patterns import gathers
from bitlathe.backends.cpu.gemm.cost import Schedule
from bitlathe.backends.cpu.gemm.panels import ArrayPanels, PackedPanels, Panel, Reading
from bitlathe.backends.cpu.gemm.steps import Steps, in_lanes_along, nothing
from bitlathe.backends.cpu.gemm.view import View
from bitlathe.decode.decoder import Decoder
from bitlathe.ir.expr import Expr, ceil_div, lift, minimum, round_up, select
from bitlathe.ir.layout import repeat
from bitlathe.ir.walk import loads, variables


class Prefetcher:
    def __init__(self, steps: Steps, view: View, schedule: Schedule) -> None:
        self.k, self.c, self.w, self.schedule = steps.k, view.c, view.w, schedule
        self.cpu, self.family, self.trip, self.lanes = view.cpu, view.cpu.family, steps.round, view.instruction.rows

    def for_tile(self, panel: Panel, index: Expr, panels: Expr, row: Expr) -> Callable[[Expr], None]:
        """What the register tile at `row` fetches in each trip, given its offset. The panel is one of a task's."""
        k, s, w, batch, start = self.k, self.schedule, self.w, panel.block.batch, panel.block.start
        tile, tiles = ceil_div(row, s.rows), ceil_div(s.task_rows, s.rows)
        if isinstance(w, ArrayPanels):
            ahead = ceil_div(self.family.prefetch_bytes, s.depth * s.vectors * self.family.vector_bytes)
            self._lines(w, batch, *self._later(panel, index, panels, ahead), tile, tiles)
            return nothing
        assert isinstance(w, PackedPanels)
        weight = w.w.decoder
        if s.streams:
            return lambda offset: self._stream(weight, w.stored_strip(batch, panel.strip), s.vectors, start + offset)
        first, column = self._later(panel, index, panels, 1)
        # The tiles share out its strips. If they are many, they also share each one's length, and so fetch evenly.
        share, parts = ceil_div(s.vectors, tiles), self._parts(weight, tiles // s.vectors)
        strip = k.let("next_strip", w.stored_strip(batch, first) + tile // parts * share % s.vectors)
        done = tile % parts * panel.block.depth if parts > 1 else lift(0)
        return lambda offset: self._strips(
            weight, strip, share, column + (done + offset) // parts, self.trip // parts, 1
        )

    def _parts(self, weight: Decoder, most: int) -> int:
        """The register tiles that share one strip's fetches: a power of two that leaves each trip at least a line."""
        if weight.packing.format.is_scaled or not self.c.has_fixed_rows:
            return 1
        lines = self.trip * self.lanes * weight.packing.format.element.bits // 8 // self.cpu.line_bytes
        return 1 << max(min(most, lines), 1).bit_length() - 1

    def results(self, panel: Panel, row: Expr, rows: int) -> None:
        """What a register tile's epilogue will read and write, where that is a run of its own in each row."""
        k, c, width = self.k, self.c, self.schedule.vectors * self.lanes
        for place in () if self.schedule.streams else loads(c.epilogue.place, c.epilogue.value):
            in_rows = not variables(place).isdisjoint(c.rows.variables)
            is_affine = variables(*loads(*place.indices)).isdisjoint((c.rows + c.columns).variables)
            if in_rows and is_affine and not gathers(in_lanes_along(place, c.columns, self.cpu)):
                per_line = self.cpu.line_bytes // place.buffer.dtype.nbytes
                for _, (m, line) in k.tasks(repeat(rows, ceil_div(width, per_line))):
                    column = panel.strip * self.lanes + width - 1 - line * per_line
                    k.prefetch(c.bind(place, panel.block.batch, row + m, column), level=0)

    def _later(self, panel: Panel, index: Expr, panels: Expr, ahead: int) -> tuple[Expr, Expr]:
        """The first strip and the start of the panel that this thread will most likely take so many after this one."""
        k, s, blocks = self.k, self.schedule, ceil_div(self.c.length, self.schedule.depth)
        passes = k.let("passes", (index + ahead) // panels)
        block = k.let("later_block", panel.block.start // s.depth + passes)
        moved = ahead + (block // blocks - passes) * panels
        return k.let("later_strip", panel.strip + moved * s.vectors), block % blocks * s.depth

    def _stream(self, weight: Decoder, strip: Expr, strips: int, column: Expr) -> None:
        """Stay ahead in every strip of a panel, and at its end run on into the next panel."""
        packing = weight.packing
        columns = packing.tile.shape[1]
        bytes_per_column = ceil_div(strips * packing.planes[0].block_bytes, packing.span)
        column += min(round_up(self.family.prefetch_bytes // bytes_per_column, self.trip), columns)
        # Past its end, a strip's address is in the next strip already.
        strip += self.k.let("skip", select(column >= columns, strips - 1, 0))
        self._strips(weight, strip, strips, column, self.trip, 0)

    def _strips(self, weight: Decoder, strip: Expr, strips: int, column: Expr, length: int, level: int) -> None:
        for buffer, plane in zip(weight.planes, weight.packing.planes, strict=True):
            (rows, columns), line_bytes = plane.covers, self.cpu.line_bytes
            if rows > self.lanes or plane.shape[1] == 1:  # It is tiny, and read in order.
                continue
            lines = ceil_div(ceil_div(length, columns) * plane.block_bytes, line_bytes)
            for _, (vector, line) in self.k.tasks(repeat(strips, lines)):
                place = line * (line_bytes // plane.dtype.nbytes)
                self.k.prefetch(buffer[strip + vector, column // columns, 0, place], level)

    def _lines(self, w: ArrayPanels, batch: Expr, strip: Expr, start: Expr, tile: Expr, tiles: int) -> None:
        """One tile's share of a panel that lies in runs, each too short for the hardware's own prefetcher."""
        places, width, depth = loads(w.value), self.schedule.vectors * self.lanes, self.schedule.depth
        if len(places) != 1 or w.reading is Reading.GATHERED:  # An index may itself be loaded, and out of bounds.
            return
        # Runs go a group at a time, within which their subscripts differ by constants.
        is_transposed = w.reading is Reading.TRANSPOSED
        runs, group, length = (width, 1, depth) if is_transposed else (depth, self.trip, width)
        k, groups, per_line = self.k, ceil_div(runs, group), self.cpu.line_bytes // places[0].buffer.dtype.nbytes
        share = ceil_div(groups, tiles)
        for own in k.serial(minimum(groups - tile * share, share), "group"):
            for line in k.serial(ceil_div(length, per_line), "line"):
                for run in k.unrolled(group, "run"):
                    # Counted from a run's end. If it starts inside a line, the panel before has fetched that one.
                    across, along = (tile * share + own) * group + run, length - 1 - line * per_line
                    column, step = (across, along) if is_transposed else (along, across)
                    place = self.c.bind(places[0], batch, 0, strip * self.lanes + column, start + step)
                    k.prefetch(place, level=1)
