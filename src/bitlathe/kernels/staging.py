"""Bringing attention's keys and values near: copied to scratch as its register tiles read them, or prefetched."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from bitlathe.dsl.builder import Builder, loop_variable
from bitlathe.ir.expr import Expr, Load, ceil_div, iota, minimum, round_up
from bitlathe.ir.types import f32
from bitlathe.ir.walk import loads, masked
from bitlathe.kernels.nests import gathers
from bitlathe.kernels.transpose import transpose
from bitlathe.solver.attention import AttentionSchedule, Heads
from bitlathe.targets.cpu import Cpu

Matrix: TypeAlias = Callable[[Expr, Expr], Expr]  # An element, from its row and its column.


@dataclass(frozen=True, slots=True)
class Stager:
    k: Builder
    heads: Heads
    schedule: AttentionSchedule
    cpu: Cpu

    def keys(self, keys: Matrix, slots: Expr) -> Matrix:
        """Slots past the last repeat it, or are zero."""
        k, size, page_size, lanes = self.k, self.heads.size, self.heads.page_size, self.cpu.lanes
        staged = self._panels("keys", size, page_size)
        for vector in k.serial(page_size // lanes, "vector"):
            first, own = vector * lanes, vector * lanes + iota(lanes)
            if size < lanes or not self._is_transposed(keys, size, page_size):
                for element in k.serial(size, "element"):
                    k.store(staged(element, own), masked(keys(element, own), own < slots))
                continue
            for chunk in k.serial(ceil_div(size, lanes), "chunk"):
                square = k.registers("square", f32.vector(lanes), lanes)
                element = minimum(chunk * lanes, size - lanes)  # A ragged last chunk overlaps the one before.
                for lane in k.unrolled(lanes, "lane"):
                    k.store(square[lane], keys(element + iota(lanes), minimum(first + lane, slots - 1)))
                transpose(k, square)
                for lane in k.unrolled(lanes, "lane"):
                    k.store(staged(element + lane, own), square[lane])
        return staged

    def values(self, values: Matrix, slots: Expr) -> Matrix:
        """Each is padded to whole vectors."""
        k, size, lanes = self.k, self.heads.value_size, self.cpu.lanes
        staged = self._panels("values", self.heads.page_size, round_up(size, lanes))
        for slot in k.serial(slots, "slot"):
            for vector in k.unrolled(ceil_div(size, lanes), "vector"):
                column = vector * lanes + iota(lanes)
                k.store(staged(slot, column), masked(values(slot, column), column < size))
        return staged

    def prefetcher(self, matrix: Matrix, rows: int, columns: int) -> Callable[[Expr, int], None]:
        """It fetches so many elements from a place in the matrix, counted in the order of memory."""
        is_transposed = self._is_transposed(matrix, rows, columns)
        per_line = self.cpu.family.line_bytes // self.heads.dtype.nbytes

        def fetch(first: Expr, count: int) -> None:
            for line in self.k.unrolled(ceil_div(count, per_line)):
                place = first + line * per_line
                point = (place % rows, place // rows) if is_transposed else (place // columns, place % columns)
                for load in loads(matrix(*point)):
                    if not loads(
                        *load.indices
                    ):  # An index in memory would be read, and the place may be out of bounds.
                        self.k.prefetch(Load(load.buffer, load.indices, None), level=1)

        # With many rows, a page's wait is soon repaid, and every tile would ask again.
        return (lambda first, count: None) if self.schedule.stages_values else fetch

    def _panels(self, name: str, rows: int, columns: int) -> Callable[[Expr, Expr], Load]:
        width = min(columns, self.schedule.vectors * self.cpu.lanes)
        buffer = self.k.scratch(name, f32, ceil_div(columns, width), rows, width)
        return lambda row, column: buffer[column // width, row, column % width]

    def _is_transposed(self, matrix: Matrix, rows: int, columns: int) -> bool:
        """Whether it is better read down its columns."""

        def run(extent: int) -> Expr:
            return loop_variable("vector", extent // self.cpu.lanes) * self.cpu.lanes + iota(self.cpu.lanes)

        row, column = loop_variable("row", rows), loop_variable("column", columns)
        return gathers(matrix(run(rows), column)) < gathers(matrix(row, run(columns)))
