"""The launches of attention on a GPU.

A thread block's rows are some query heads of one key head, for a few tokens, and they share each key and value that it
reads. When tokens are too few to fill the machine, as in decoding, a sequence's pages are split among several blocks.
Each leaves its rows' softmax states, and a second kernel merges them.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Final

from bitlathe.backends.attention import NOTHING_SEEN, Record, RowRanges
from bitlathe.backends.cpu.cost import divisors
from bitlathe.backends.gpu.attention.tensor_cores import MmaTile, rows_on_tensor_cores
from bitlathe.backends.gpu.attention.tile import PARTS, RegisterTile, Rows, partial_record
from bitlathe.backends.gpu.launch import MOST_BLOCKS, PARTIALS, Launch
from bitlathe.graph.attention import Attention, Heads, Matrix, Page
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Expr, Load, ceil_div, fma, iota, lift, minimum, pick, select, unflatten
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.types import f32
from bitlathe.schedule.loops import shared_out
from bitlathe.targets import ptx
from bitlathe.targets.nvidia import Gpu

_MOST_ROWS: Final = 16
_MOST_ACCUMULATORS: Final = 64  # In a thread's registers.
_RESIDENT: Final = 8  # Warps on a multiprocessor.
_MOST_PARTS: Final = 64


def attention_launches(attention: Attention, size: Callable[[Expr], int], gpu: Gpu) -> list[Launch]:
    heads, (tokens, count, columns) = attention.heads, map(size, attention.shape)
    sequences, pages = map(size, attention.context)
    if not tokens * count:
        return []
    is_prompt = tokens > sequences
    rows = (rows_on_tensor_cores(attention, gpu) if is_prompt else None) or _rows_on_a_warp(heads, is_prompt, gpu)
    if rows.instruction.types and heads.is_paged:
        pages = 1  # A block table may be far wider than a prompt is long.
    warps = ceil_div(tokens, rows.tokens) * count // rows.heads * rows.warps
    parts = max(min(gpu.multiprocessors * _RESIDENT // warps, pages // rows.warps, _MOST_PARTS), 1)
    tiles = {"block": {"token": rows.tokens, "head": rows.heads}, "blocks that share a sequence": {"page": parts}}
    sizes = {PARTS: parts, PARTIALS.shape[0]: (parts > 1) * tokens * count * parts * (columns + 2)}
    launch = Launch(_kernel(attention, replace(rows, is_split=parts > 1)), rows.instruction.name, tiles, sizes)
    return [launch, Launch(_merge(attention, gpu.warp), gpu.fma.name, {}, sizes)] if parts > 1 else [launch]


def _rows_on_a_warp(heads: Heads, is_prompt: bool, gpu: Gpu) -> Rows:
    most = max(min(_MOST_ACCUMULATORS // ceil_div(max(heads.size, heads.value_size), gpu.warp), _MOST_ROWS), 1)
    together = max(divisor for divisor in divisors(heads.group) if divisor <= most)
    return Rows(gpu.fma, together, most // together if is_prompt else 1, warps=1)


@lru_cache(maxsize=64)
def _merge(attention: Attention, warp: int) -> Kernel:
    """Each thread merges the parts of one element of the result."""
    k, shape = Builder(), attention.shape
    elements = math.prod(shape, start=lift(1))
    for block, thread in k.grid(ceil_div(elements, warp), warp):
        with k.when(block * warp + thread < elements):
            token, head, column = unflatten(block * warp + thread, shape)
            whole = Record(k.registers("merged", f32, 3).__getitem__, 1)
            whole.store(k, NOTHING_SEEN, [lift(0)])
            for part in k.serial(PARTS, "part"):
                later = partial_record(attention, token, head, part).state.at(column)
                whole.store(k, whole.state.merged(k, later), [lift(0)])
            whole.state.at(lift(0)).finish(k, attention, token, head, [column])
    return k.kernel("merge")


@lru_cache(maxsize=64)
def _kernel(attention: Attention, rows: Rows) -> Kernel:
    k, blocks, across = Builder(), attention.blocks(rows.tokens), attention.shape[1] // rows.heads
    sharing, tile = PARTS if rows.is_split else lift(1), MmaTile if rows.instruction.types else _WarpTile
    for index, thread in k.grid(blocks * across * sharing, rows.warps * rows.instruction.warp):
        number, parts = k.let("number", index, MOST_BLOCKS), k.let("parts", sharing, MOST_BLOCKS)
        task = k.let("task", number // parts, MOST_BLOCKS)
        # The last tokens have the most to attend to, so they start first.
        for block in attention.block(k, k.let("block", blocks - 1 - task // across, MOST_BLOCKS), rows.tokens):
            head = k.let("head", task % across * rows.heads)
            key_head = k.let("key_head", head // attention.heads.group)
            tile(k, attention, block, key_head, rows, head, thread).attend(number % parts, parts)
    return replace(k.kernel("attention"), resident=_RESIDENT // rows.warps)


class _WarpTile(RegisterTile):
    """One warp's multiply-adds, in f32. A thread takes one slot of a page, and some columns of the accumulators."""

    def prepare(self, first_page: Expr, end_page: Expr) -> None:
        k, self.count = self.k, self.shape.tokens * self.shape.heads
        self.allocate(self.count, team=self.shape.instruction.warp, lanes=1)
        self.queries = k.shared("queries", f32, self.count, self.heads.size)
        self.weights = k.shared("weights", f32, self.count, self.team)
        for row in k.serial(self.count, "row"):
            for element in shared_out(k, self.heads.size, self.thread, self.team):
                k.store(self.queries[row, element], self.query(row, element))

    def tile_row(self, row: Expr) -> Expr:
        return row

    def columns(self, turn: Expr) -> Expr:
        return turn * self.team + self.thread

    def masked_scores(self, row: Expr, seen: RowRanges) -> Iterator[tuple[Load, Expr, Expr | None]]:
        return ((place, self.existing(slot, seen), mask) for place, slot, mask in super().masked_scores(row, seen))

    def existing(self, slot: Expr, seen: RowRanges) -> Expr:
        """A slot that may be read. Only a cache has whole pages."""
        return slot if self.heads.is_paged else minimum(slot, seen.end(lift(self.count - 1)) - 1)

    @contextmanager
    def products(self, index: Expr, page: Page, seen: RowRanges) -> Iterator[None]:
        self.k.run(ptx.warp_barrier())
        self.multiply_keys(page, seen)
        yield
        for row in self.rows():
            self.k.store(self.weights[row, self.thread], self.scores[row, 0])
        self.rescale_accumulators()
        self.k.run(ptx.warp_barrier())
        self.multiply_values(page, seen)

    def multiply_keys(self, page: Page, seen: RowRanges) -> None:
        k, size = self.k, self.heads.size
        width, lanes = math.gcd(size, 16), math.gcd(size, 4)  # A `width` of loads is on its way at once.
        for row in self.rows():
            k.store(self.scores[row, 0], 0)
        for trip in k.serial(size // width, "trip"):
            matrix = page.keys if self.heads.is_paged else self.staged(page.keys, trip * width, width, seen)
            for vector in k.unrolled(width // lanes):
                first = trip * width + vector * lanes
                keys = [k.let("key", matrix(first + i, self.thread)) for i in range(lanes)]
                for row in self.rows():
                    score = self.scores[row, 0]
                    k.store(score, _dot(self.queries[row, first + iota(lanes)], keys, score))

    def staged(self, keys: Matrix, first: Expr, width: int, seen: RowRanges) -> Matrix:
        """Some elements of each key, transposed through shared memory so that neighbouring threads load neighbours."""
        k, staged = self.k, self.k.shared("keys", f32, self.team, width | 1)  # An odd stride reaches every bank.
        k.run(ptx.warp_barrier())
        for place in shared_out(k, self.team * width, self.thread, self.team):
            slot, element = place // width, place % width
            k.store(staged[slot, element], keys(first + element, self.existing(slot, seen)))
        k.run(ptx.warp_barrier())
        return lambda element, slot: staged[slot, element - first]

    def multiply_values(self, page: Page, seen: RowRanges) -> None:
        k, turns, last = self.k, self.accumulators.extents[1], lift(self.count - 1)

        def value(slot: Expr, turn: Expr) -> Expr:
            return k.let("value", page.values(slot, minimum(self.columns(turn), self.heads.value_size - 1)))

        # The slots that every row sees, if they start with the first, go four at a time.
        fours = k.let("fours", select(seen.first(last).equals(0), seen.end(lift(0)), 0) // 4)
        for four in k.serial(fours, "four"):
            for turn in k.unrolled(turns):
                values = [value(four * 4 + slot, turn) for slot in range(4)]
                for row in self.rows():
                    total = self.accumulators[row, turn]
                    k.store(total, _dot(self.weights[row, four * 4 + iota(4)], values, total))
        # A zero weight would not do for a row that cannot see a value, since that may be infinite.
        for extra in k.serial(seen.end(last) - fours * 4, "extra"):
            for turn in k.unrolled(turns):
                slot = fours * 4 + extra
                own = value(slot, turn)
                for row in self.rows():
                    total = self.accumulators[row, turn]
                    k.store(total, select(seen.holds(row, slot), fma(self.weights[row, slot], own, total), total))


def _dot(vector: Expr, scalars: list[Expr], total: Expr) -> Expr:
    for lane, scalar in enumerate(scalars):
        total = fma(pick(vector, [lane]), scalar, total)
    return total
