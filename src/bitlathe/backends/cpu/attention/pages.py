"""Bringing attention's keys and values near: copied to scratch as its register tiles read them, or prefetched."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Final, TypeAlias

from bitlathe.analysis.access_patterns import gathers
from bitlathe.backends.cpu.attention.cost import AttentionSchedule
from bitlathe.backends.cpu.transpose import transpose
from bitlathe.graph.attention import Heads, Matrix, Page
from bitlathe.ir.builder import Builder, loop_variable
from bitlathe.ir.expr import Expr, Load, ceil_div, iota, lift, minimum, round_up
from bitlathe.ir.types import f32
from bitlathe.ir.walk import loads, masked
from bitlathe.targets.cpu import Cpu

Fetch: TypeAlias = Callable[[Expr, int, int], None]  # Prefetches a share: from where, how much, and out of how much.

# In each matrix. With one, a core's own prefetcher stays too near to use all of memory's bandwidth.
_STREAMS: Final = 2


@dataclass(frozen=True, slots=True)
class Stager:
    k: Builder
    heads: Heads
    schedule: AttentionSchedule
    cpu: Cpu

    def keys(self, keys: Matrix, slots: Expr) -> Matrix:
        """Copy a page's keys to scratch. Slots past the last repeat it, or are zero."""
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
        """Copy a page's values to scratch, each padded to whole vectors."""
        k, size, lanes = self.k, self.heads.value_size, self.cpu.lanes
        staged = self._panels("values", self.heads.page_size, round_up(size, lanes))
        for slot in k.serial(slots, "slot"):
            for vector in k.unrolled(ceil_div(size, lanes), "vector"):
                column = vector * lanes + iota(lanes)
                k.store(staged(slot, column), masked(values(slot, column), column < size))
        return staged

    def prefetchers(self, page: Page) -> tuple[Fetch, Fetch] | tuple[None, None]:
        """A prefetcher for each half of a page. With many rows there is none, since every tile would ask again."""

        def fetch(half: int, first: Expr, count: int, whole: int) -> None:
            self._fetch_share(page, half * whole + first, count, 2 * whole)

        if self.schedule.stages_values:
            return None, None
        self._fetch_factors(page)
        return partial(fetch, 0), partial(fetch, 1)

    def _fetch_share(self, page: Page, first: Expr, count: int, whole: int) -> None:
        """The same share of every stream. Each is a part of a matrix, in the order of memory."""
        heads, per_line = self.heads, self.cpu.line_bytes // self.heads.dtype.nbytes
        shapes = (heads.size, heads.page_size), (heads.page_size, heads.value_size)
        for matrix, (rows, columns) in zip((page.keys, page.values), shapes, strict=True):
            length, is_transposed = rows * columns // _STREAMS, self._is_transposed(matrix, rows, columns)
            start = self.k.let("start", first * length // whole)
            for line in self.k.unrolled(ceil_div(count * length, whole * per_line), "line"):
                for stream in self.k.unrolled(_STREAMS, "stream"):
                    at = stream * length + start + line * per_line
                    self._fetch(matrix(at % rows, at // rows) if is_transposed else matrix(at // columns, at % columns))

    def _fetch_factors(self, page: Page) -> None:
        per_line, one = self.cpu.line_bytes // f32.nbytes, lift(1, f32)
        for slot in map(lift, range(0, self.heads.page_size, per_line)):
            self._fetch(page.with_key_factor(slot, one), page.with_value_factor(slot, one))

    def _fetch(self, *values: Expr) -> None:
        heads = self.heads
        two_pages = 2 * heads.page_size * (heads.size + heads.value_size) * heads.dtype.nbytes
        level = int(two_pages > self.cpu.capacity(0))  # The next must not evict the one in use.
        for load in loads(*values):
            if not loads(*load.indices):  # An index in memory would be read, and the place may be out of bounds.
                self.k.prefetch(Load(load.buffer, load.indices, None), level)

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
