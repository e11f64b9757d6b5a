"""Where the contraction template's totals go: through the epilogue to memory, or on into another format."""

from bitlathe.backends.cpu.encode import Span, encode_span
from bitlathe.backends.cpu.gemm.cost import Schedule
from bitlathe.backends.cpu.gemm.operands import Panel, Source
from bitlathe.backends.cpu.gemm.view import View
from bitlathe.decode.decoder import Decoder
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Expr, iota, lift, minimum, select, static
from bitlathe.ir.stmt import Store
from bitlathe.ir.types import boolean, f32
from bitlathe.ir.walk import masked, substitute
from bitlathe.schedule.loops import zero_unless
from bitlathe.targets.cpu import Cpu


class Results:
    """Those of one task. If they are to be encoded, they wait in scratch until its last panel is done."""

    def __init__(self, k: Builder, view: View, schedule: Schedule, cpu: Cpu, row: Expr, column: Expr) -> None:
        self.k, self.view, self.schedule, self.cpu, self.row, self.column = k, view, schedule, cpu, row, column
        self.lanes, self.place = view.instruction(cpu).rows, view.epilogue.place
        self.unit = view.w.unit(view.instruction(cpu)) if isinstance(view.w, Decoder) else 1
        self.width = schedule.panels * schedule.vectors * self.lanes
        if view.epilogue.encoded:
            m, n = self.place.indices
            self.place = k.scratch("results", f32, schedule.task_rows, self.width)[m - row, n - column]

    def finish(self, rows: Expr, row: Expr, panel: Panel, repeated: Expr, total: Source) -> None:
        """Apply the epilogue to a register tile, except for the strips that the panel before it has done."""
        k, view, lanes = self.k, self.view, self.lanes

        def store(m: Expr, vector: Expr, is_partial: bool) -> None:
            columns, sums = (panel.strip + vector) * lanes + iota(lanes), total(m, vector)
            parts = view.bind((self.place, view.epilogue.value), panel.block.batch, row + m, columns, lift(0))
            whole = Store(*substitute(parts, {view.epilogue.total: sums if self.unit == 1 else sums * self.unit}))
            k.add(masked(whole, view.columns.holds(columns)) if is_partial else whole)

        for m in k.serial(rows, "row"):
            for vector in k.unrolled(self.schedule.vectors, "vector"):
                with k.when(vector >= repeated):
                    # A masked store is slow on some cores, so only a strip that needs one gets one.
                    is_whole = view.columns.holds((panel.strip + vector + 1) * lanes - 1)
                    with k.when(is_whole if view.has_partial_strips(self.cpu) else lift(1, boolean)):
                        store(m, vector, is_partial=False)
                    if view.has_partial_strips(self.cpu):
                        with k.otherwise():
                            store(m, vector, is_partial=True)

    def encode(self, rows: Expr, columns: Expr, is_last: Expr) -> None:
        """The last task of a row also writes the padding that the reader's weight has."""
        if not (output := self.view.epilogue.encoded):
            return
        k, padded, exact = self.k, output.feed.columns, static(self.view.columns.size)

        def value(row: Expr, column: Expr) -> Expr:
            result = self.place.buffer[row - self.row, column - self.column]
            is_whole = exact == padded and padded % self.view.epilogue.granule == 0
            return result if is_whole else zero_unless(column < exact, result)

        count = k.let("count", select(is_last, padded - self.column, minimum(columns, padded - self.column)))
        for m in k.serial(rows, "row"):
            span = Span(self.row + m, self.column, count, self.width + padded - exact)
            encode_span(k, output, span, value, self.cpu)
