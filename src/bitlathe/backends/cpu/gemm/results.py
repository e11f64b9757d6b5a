"""Where the contraction template's totals go: through the epilogue to memory, or on into another format."""

from bitlathe.backends.cpu.encode import Span, encode_span
from bitlathe.backends.cpu.gemm.cost import Schedule
from bitlathe.backends.cpu.gemm.panels import Panel
from bitlathe.backends.cpu.gemm.steps import Source
from bitlathe.backends.cpu.gemm.view import View
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Expr, iota, lift, minimum, select, static
from bitlathe.ir.stmt import Store
from bitlathe.ir.types import boolean, f32
from bitlathe.ir.walk import masked, substitute
from bitlathe.schedule.loops import zero_unless


class Results:
    """The results of one task. If they are to be encoded, they wait in scratch until its last panel is done."""

    def __init__(self, k: Builder, view: View, schedule: Schedule, batch: Expr, row: Expr, column: Expr) -> None:
        self.k, self.c, self.schedule, self.cpu, self.row, self.column = k, view.c, schedule, view.cpu, row, column
        self.lanes, self.place = view.instruction.rows, view.c.epilogue.place
        self.w, self.has_partial_strips = view.w, view.w.has_partial_strips
        self.width = schedule.panels * schedule.vectors * self.lanes
        if self.c.epilogue.encoded:
            self.stored_row = k.let("stored_row", self.c.bind(self.place.indices[0], batch, row))
            results = k.scratch("results", f32, schedule.task_rows, self.width)
            self.place = results[self.c.rows.position - row, self.place.indices[1] - column]

    def finish(self, rows: Expr, row: Expr, panel: Panel, repeated: Expr, total: Source) -> None:
        """Apply the epilogue to a register tile, except for the strips that the panel before it has done."""
        k, c, lanes = self.k, self.c, self.lanes

        def store(m: Expr, vector: Expr, is_partial: bool) -> None:
            columns = (panel.strip + vector) * lanes + iota(lanes)
            sums = self.w.finished(total(m, vector), panel.block.batch, panel.strip + vector)
            parts = c.bind((self.place, c.epilogue.value), panel.block.batch, row + m, columns)
            whole = Store(*substitute(parts, {c.epilogue.total: sums}))
            k.add(masked(whole, c.columns.holds(columns)) if is_partial else whole)

        for m in k.serial(rows, "row"):
            for vector in k.unrolled(self.schedule.vectors, "vector"):
                with k.when(vector >= repeated):
                    # A masked store is slow on some cores, so only a strip that needs one gets one.
                    is_whole = c.columns.holds((panel.strip + vector + 1) * lanes - 1)
                    with k.when(is_whole if self.has_partial_strips else lift(1, boolean)):
                        store(m, vector, is_partial=False)
                    if self.has_partial_strips:
                        with k.otherwise():
                            store(m, vector, is_partial=True)

    def encode(self, rows: Expr, columns: Expr, is_last: Expr) -> None:
        """The last task of a row also writes the padding that the reader's weight has."""
        if not (output := self.c.epilogue.encoded):
            return
        k, padded, exact = self.k, output.layout.columns, static(self.c.columns.size)

        def value(row: Expr, column: Expr) -> Expr:
            result = self.place.buffer[row - self.stored_row, column - self.column]
            is_whole = exact == padded and padded % self.c.epilogue.granule == 0
            return result if is_whole else zero_unless(column < exact, result)

        count = k.let("count", select(is_last, padded - self.column, minimum(columns, padded - self.column)))
        for m in k.serial(rows, "row"):
            span = Span(self.stored_row + m, self.column, count, self.width + padded - exact)
            encode_span(k, output, span, value, self.cpu)
