"""Attention on tensor cores, for prompts.

A block's rows are the query heads of one key head for some tokens, 16 to a warp. Its warps share each page of keys and
values through shared memory, and the next page is copied meanwhile. The scores come out of `mma` in the very layout in
which the next `mma` takes its weights, so they never leave the registers.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Final

from bitlathe.backends.attention import RowRanges
from bitlathe.backends.gpu.activations import tensor_cores_for
from bitlathe.backends.gpu.attention.tile import RegisterTile, Rows
from bitlathe.formats.names import parse_format
from bitlathe.graph.attention import Attention, Page, PagedAttention
from bitlathe.ir.expr import Buffer, Expr, iota, join, lift, minimum, pick, select
from bitlathe.ir.layout import Axis
from bitlathe.ir.types import u32
from bitlathe.schedule.loops import shared_out
from bitlathe.targets import ptx
from bitlathe.targets.nvidia import Gpu

_ROWS: Final = 64
_LARGEST_HEAD: Final = 128  # The queries and accumulators of a larger one would not fit the registers.
_PIECE: Final = 8  # Elements in 16 bytes. Each row in shared memory has one spare, so that 8 rows use all the banks.


def rows_on_tensor_cores(attention: Attention, gpu: Gpu) -> Rows | None:
    heads = attention.heads
    fits = all(size % 16 == 0 and size <= _LARGEST_HEAD for size in (heads.size, heads.value_size))
    fits &= heads.has_transposed_keys or not heads.is_paged
    if not (attention.may_round and fits and heads.dtype.bits == 16 and heads.group <= _ROWS):
        return None
    mma = tensor_cores_for(parse_format(str(heads.dtype)).element, gpu)
    return Rows(mma, heads.group, _ROWS // heads.group, _ROWS // mma.rows) if mma else None


class MmaTile(RegisterTile):
    """A thread has the rows and columns that the layout of the instruction's accumulators gives it."""

    exp = staticmethod(ptx.quick_exp)

    def prepare(self, first_page: Expr, end_page: Expr) -> None:
        k, heads, mma = self.k, self.heads, self.shape.instruction
        self.mma, self.lane, self.end_page = mma, self.thread % mma.warp, end_page
        self.allocate(mma.sums.layout.extent(Axis.LANE), team=mma.height // mma.slots, lanes=mma.slots)
        self.keys = k.shared("keys", heads.dtype, 2, heads.size, heads.page_size + _PIECE)
        self.values = k.shared("values", heads.dtype, 2, heads.page_size, heads.value_size + _PIECE)
        self.queries = k.registers("queries", u32.vector(4), heads.size // mma.depth)
        self.fetch(first_page)
        for step in k.unrolled(self.queries.extents[0]):
            parts = self.fragment(step, lambda row, tile: self.query(row, self.columns(tile)).broadcast(self.run))
            k.store(self.queries[step], parts)

    def tile_row(self, row: Expr) -> Expr:
        _, own = self.mma.sums.layout.coordinates({Axis.THREAD: self.lane, Axis.LANE: row})
        return self.thread // self.mma.warp * self.mma.rows + own

    def columns(self, turn: Expr) -> Expr:
        own, _ = self.mma.sums.layout.coordinates({Axis.THREAD: self.lane, Axis.SLOT: iota(self.run)})
        return turn * self.mma.height + own

    def fragment(self, step: Expr, part: Callable[[Expr, Expr], Expr]) -> Expr:
        """The left operand of one step, from its parts by row and by tile of columns."""
        parts = [part(lift(row), 2 * step + tile) for tile in range(2) for row in range(2)]
        return join(parts).cast(self.heads.dtype).bitcast(u32)

    @contextmanager
    def products(self, index: Expr, page: Page, seen: RowRanges) -> Iterator[None]:
        k, mma = self.k, self.mma
        k.run(ptx.wait_for_copies(0))
        k.run(ptx.block_barrier())
        self.fetch(index + 1)
        for row in self.rows():
            for place, _ in self.own_scores(row, seen):
                k.store(place, 0)
        for step in k.unrolled(self.queries.extents[0]):
            self.multiply(self.scores, self.queries[step], self.keys, index % 2, step)
        yield
        self.rescale_accumulators()
        for step in k.unrolled(self.heads.page_size // mma.depth):
            weights = k.let("weights", self.fragment(step, lambda row, tile: self.scores[row, tile]))
            self.multiply(self.accumulators, weights, self.values, index % 2, step)

    def fetch(self, index: Expr) -> None:
        """Copy a page, if there is one. A value that no row sees may be infinite, so it is replaced by zero."""
        with self.k.when(index < self.end_page):
            start, block = index * self.heads.page_size, self.block
            first, end = block.first_seen(lift(0)) - start, block.end(block.tokens - 1) - start
            if isinstance(self.attention, PagedAttention):
                self.copy_cached(self.attention, index, first, end)
            else:
                self.copy_computed(index, end)

    def copy_cached(self, attention: PagedAttention, index: Expr, first: Expr, end: Expr) -> None:
        """A cache is laid out as shared memory is, so its bytes are copied asynchronously."""
        k, size, slots = self.k, self.heads.size, self.heads.page_size
        page = k.let("page", attention.batch.block_table[self.block.sequence, index])
        for element, slot in self.pieces(size, slots):
            source = attention.keys.code(page, self.key_head, slot, element)
            k.run(ptx.copy_16_bytes(self.keys[index % 2, element, slot], source))
        for slot, element in self.pieces(slots, self.heads.value_size):
            source = attention.values.code(page, self.key_head, slot, element)
            is_seen = (slot < end) & (slot >= first) if self.block.window else slot < end
            k.run(ptx.copy_16_bytes(self.values[index % 2, slot, element], source, is_seen))
        k.run(ptx.commit_copies())

    def copy_computed(self, index: Expr, end: Expr) -> None:
        """Keys and values that are any expressions pass through registers. Slots from `end` on are not read."""
        k, heads, page = self.k, self.heads, self.attention.page(self.k, self.block, self.key_head, index)
        for slot, first in self.pieces(heads.page_size, heads.size):
            key = page.keys(elements := first + iota(_PIECE), minimum(slot, end - 1))
            k.store(self.keys[index % 2, elements, slot], key.cast(heads.dtype))
        for slot, first in self.pieces(heads.page_size, heads.value_size):
            value = page.values(minimum(slot, end - 1), columns := first + iota(_PIECE))
            k.store(self.values[index % 2, slot, columns], select(slot < end, value.cast(heads.dtype), 0))

    def pieces(self, rows: int, columns: int) -> Iterator[tuple[Expr, Expr]]:
        """This thread's share of a matrix: the row and the first column of each piece."""
        for place in shared_out(self.k, rows * columns // _PIECE, self.thread, self.shape.warps * self.mma.warp):
            yield place * _PIECE // columns, place * _PIECE % columns

    def multiply(self, accumulators: Buffer, left: Expr, right: Buffer, stage: Expr, step: Expr) -> None:
        """Add `left` times 16 rows of `right`, which is in shared memory."""
        k, mma = self.k, self.mma
        for pair in k.unrolled(accumulators.extents[1] // 2):
            line = right[stage, step * 16 + self.lane % 16, pair * 16 + self.lane // 16 * _PIECE]
            words = k.let("right", ptx.load_matrices(line, 4, transposed=True))
            for half in range(2):
                places = [accumulators[row, 2 * pair + half] for row in range(2)]
                own = pick(words, (2 * half, 2 * half + 1))
                total = k.let("total", ptx.mma(mma.depth, mma.types, join(places), left, own))
                for row, place in enumerate(places):
                    k.store(place, pick(total, (2 * row, 2 * row + 1)))
