"""Attention's two products on plain f32 units, which decode keys and values as they read them."""

import math
from typing import Final

from bitlathe.backends.attention import RowRanges
from bitlathe.backends.gpu.attention.stages import Stage
from bitlathe.backends.gpu.attention.tile import RegisterTile
from bitlathe.graph.attention import Page
from bitlathe.ir.expr import Expr, Op, ceil_div, fma, iota, lift, minimum, pick, select
from bitlathe.ir.types import f32
from bitlathe.schedule.loops import shared_out
from bitlathe.targets import ptx

_LANES: Final = ptx.COPY_BYTES // f32.nbytes


class PlainTile(RegisterTile):
    """A thread has all of its warp's rows: one slot's scores, and some columns of the accumulators.

    If a page has fewer slots than a warp has threads, those that share a slot divide its key.
    """

    def allocate(self) -> None:
        t, warp = self.tiling, self.tiling.gpu.warp
        self.lanes = math.gcd(t.warp_columns, _LANES, 1 << (ceil_div(t.warp_columns, warp) - 1).bit_length())
        self.keep_rows(t.warp_rows, (t.slots, 1), (warp, self.lanes))
        self.weights = self.k.shared("weights", f32, t.threads // warp, t.warp_rows, t.slots)

    def warp_row(self, row: Expr) -> Expr:
        return row

    def own_slots(self, turn: Expr) -> Expr:
        return self.lane % self.slots

    def warp_columns(self, turn: Expr) -> Expr:
        return (turn * self.tiling.gpu.warp + self.lane) * self.lanes + iota(self.lanes)

    def multiply_keys(self, keys: Stage, page: Page) -> None:
        k, piece, sharers = self.k, keys.staging.piece, self.tiling.gpu.warp // self.slots
        lanes = math.gcd(piece, _LANES)
        for row in self.rows():
            k.store(self.scores[row, 0], 0)
        for at in shared_out(k, self.heads.size // piece, self.lane // self.slots, sharers, unrolled=False):
            elements = at * piece + iota(piece)
            key = k.let("key", keys.read(page.key_rows, self.own_slots(lift(0)), elements))
            for row in self.rows():
                for first in range(0, piece, lanes):
                    query = self.queries[self.query_row(row), at * piece + first + iota(lanes)]
                    terms = [pick(key, [first + lane]) for lane in range(lanes)]
                    k.store(self.scores[row, 0], _dot(query, terms, self.scores[row, 0]))
        for bit in range(sharers.bit_length() - 1):
            for row in self.rows():
                k.store(self.scores[row, 0], ptx.exchange(self.scores[row, 0], self.slots << bit), Op.ADD)

    def multiply_values(self, values: Stage, page: Page, seen: RowRanges) -> None:
        k, lanes, turns, last = self.k, self.lanes, self.accumulators.extents[1], lift(self.tiling.warp_rows - 1)

        def value(slot: Expr, turn: Expr) -> Expr:
            vector = minimum(self.first_lane(self.warp_columns(turn)) // lanes, self.heads.value_size // lanes - 1)
            return k.let("value", values.read(page.values, slot, vector * lanes + iota(lanes)))

        with k.when(self.lane < self.slots):
            for row in self.rows():
                k.store(self.weights[self.warp, row, self.lane], self.scores[row, 0])
        k.run(ptx.warp_barrier())
        # The slots that every row sees, if they start with the first, go a vector of weights at a time.
        runs = k.let("runs", select(seen.first(last).equals(0), seen.end(lift(0)), 0) // _LANES)
        for run in k.serial(runs, "run"):
            for turn in k.unrolled(turns):
                terms = [value(run * _LANES + slot, turn) for slot in range(_LANES)]
                for row in self.rows():
                    total = self.accumulators[row, turn]
                    k.store(total, _dot(self.weights[self.warp, row, run * _LANES + iota(_LANES)], terms, total))
        # A zero weight would not do for a row that cannot see a value, since that may be infinite.
        for extra in k.serial(seen.end(last) - runs * _LANES, "extra"):
            for turn in k.unrolled(turns):
                slot = runs * _LANES + extra
                own = value(slot, turn)
                for row in self.rows():
                    total, weight = self.accumulators[row, turn], self.weights[self.warp, row, slot]
                    k.store(total, select(seen.holds(row, slot), fma(weight, own, total), total))


def _dot(vector: Expr, terms: list[Expr], total: Expr) -> Expr:
    for lane, term in enumerate(terms):
        total = fma(pick(vector, [lane]), term, total)
    return total
