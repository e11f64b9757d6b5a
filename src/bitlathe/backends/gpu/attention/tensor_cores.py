"""Attention's two products on tensor cores.

Queries and weights take the place of a product's weights, and keys and values that of its activations. The scores
come out of one instruction in the threads that give them to the next, so they never leave the registers. Which thread
holds what follows from the instruction's layouts.
"""

from collections.abc import Callable

import numpy as np

from bitlathe.backends.attention import RowRanges
from bitlathe.backends.gpu.attention.stages import Stage
from bitlathe.backends.gpu.attention.tile import RegisterTile
from bitlathe.graph.attention import Page
from bitlathe.ir.expr import Buffer, Expr, Math, MathOp, iota, lift, pick
from bitlathe.ir.layout import Axis, Layout, repeat, spatial
from bitlathe.ir.types import u32
from bitlathe.ir.walk import rewrite
from bitlathe.targets import ptx


class MmaTile(RegisterTile):
    """The instruction's sums are [column, row]. A register holds the columns that a thread has of one row of those."""

    exp = staticmethod(ptx.quick_exp)

    def allocate(self) -> None:
        self.mma = mma = self.tiling.instruction
        self.sums, self.blocks = mma.sums.layout, self.tiling.warp_rows // mma.rows
        self.lanes, self.block_rows = self.sums.fragment.shape
        along_a_row = self.sums.only(Axis.THREAD).shape[0], self.lanes
        self.keep_rows(self.blocks * self.block_rows, along_a_row, along_a_row)
        # One load gives as many operands as the threads can name the rows of.
        self.words = mma.activations.layout.extent(Axis.LANE)
        self.loaded = spatial(mma.warp // (mma.height * self.words), 1) * mma.activations.layout

    def warp_row(self, row: Expr) -> Expr:
        return (repeat(1, self.blocks) * self.sums).held_by(self.lane, (lift(0), row))[1]

    def warp_columns(self, turn: Expr) -> Expr:
        return turn * self.sums.shape[0] + self.sums.held_by(self.lane, (iota(self.lanes), lift(0)))[0]

    own_slots = warp_columns

    def computed(self, score: Expr, is_seen: Expr | None) -> Expr:
        def quick(expr: Expr) -> Expr:
            return ptx.quick_tanh(*expr.operands) if isinstance(expr, Math) and expr.op is MathOp.TANH else expr

        return rewrite(super().computed(score, is_seen), quick)

    def multiply_keys(self, keys: Stage, page: Page) -> None:
        mma = self.mma

        def queries(block: int, step: Expr) -> Expr:
            row, element = self._named_row(mma.weights.layout)
            place = self.queries[self.query_row(block * mma.rows + row), step * mma.depth + element]
            return ptx.load_matrices(place, mma.weights.layout.extent(Axis.LANE))

        def right(first_slot: Expr, step: Expr) -> Expr:
            slot, element = self._named_row(self.loaded)
            place = keys[first_slot + slot, step * mma.depth + element]
            return ptx.load_matrices(place, self.loaded.extent(Axis.LANE))

        for row in self.rows():
            for place, _ in self.own_scores(row, self.whole_page):
                self.k.store(place, 0)
        self._multiply(self.scores, queries, right, self.tiling.queries.width)

    def multiply_values(self, values: Stage, page: Page, seen: RowRanges) -> None:
        mma, turns = self.mma, self.mma.depth // self.sums.shape[0]
        rows, slots = mma.weights.layout.fragment.contents()

        def weights(block: int, step: Expr) -> Expr:
            own = range(block * self.block_rows, (block + 1) * self.block_rows)
            held = [self.scores[row, step * turns + turn] for row in own for turn in range(turns)]
            return pick(held, rows * turns * self.lanes + slots).cast(mma.weights.element).bitcast(u32)

        def right(first_column: Expr, step: Expr) -> Expr:
            column, slot = self._named_row(self.loaded, is_transposed=True)
            place = values[step * mma.depth + slot, self.first_column + first_column + column]
            return ptx.load_matrices(place, self.loaded.extent(Axis.LANE), transposed=True)

        self._multiply(self.accumulators, weights, right, self.slots)

    def _named_row(self, layout: Layout, is_transposed: bool = False) -> tuple[Expr, Expr]:
        """The element whose address this thread gives to a load of an operand. Each word of that is a matrix."""
        matrix, line = self.lane // self.mma.height, self.lane % self.mma.height
        row, column = layout.coordinates({Axis.LANE: matrix})
        return (row, column + line) if is_transposed else (row + line, column)

    def _multiply(
        self, sums: Buffer, left: Callable[[int, Expr], Expr], right: Callable[[Expr, Expr], Expr], depth: int
    ) -> None:
        """Add a product. `left` gives an operand by its block of rows, and `right` several by their first column."""
        k, operands = self.k, self.loaded.shape[0] // self.mma.height
        columns, rows = self.sums.fragment.contents()
        order = rows * self.lanes + columns  # Where each of the instruction's sums lies in its rows' registers.
        for step in k.unrolled(depth // self.mma.depth, "step"):
            lefts = [k.let("left", left(block, step)) for block in range(self.blocks)]
            for load in k.unrolled(sums.extents[1] // operands, "load"):
                words = k.let("right", right(load * self.loaded.shape[0], step))
                for operand in range(operands):
                    b = pick(words, range(operand * self.words, (operand + 1) * self.words))
                    for block, a in enumerate(lefts):
                        first = block * self.block_rows
                        places = [sums[first + row, load * operands + operand] for row in range(self.block_rows)]
                        total = k.let("total", self.mma.multiply(pick(places, order), a, b))
                        for place, lanes in zip(places, np.argsort(order).reshape(len(places), -1), strict=True):
                            k.store(place, pick(total, lanes))
