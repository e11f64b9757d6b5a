"""Where a piece's totals go: to the epilogue, by way of memory if other blocks have more of the same tile.

Each of those leaves its totals and takes a ticket. Whichever gets the last adds them all up, in the order of the sum.
So no block waits for another, and a result does not depend on which came last.
"""

import math
from typing import Final

from bitlathe.backends.gpu.gemm.cost import Tiling
from bitlathe.backends.gpu.gemm.multiply import Multiplier
from bitlathe.backends.gpu.gemm.product import SHARE, Work
from bitlathe.backends.gpu.launch import PARTIALS, TICKETS
from bitlathe.backends.gpu.tickets import if_last
from bitlathe.graph.contraction import Epilogue
from bitlathe.ir.expr import Buffer, Expr, Load, Op, ceil_div, iota, lift, minimum, pick, static
from bitlathe.ir.layout import Axis
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import Store
from bitlathe.ir.types import f32, i32
from bitlathe.ir.walk import applied, masked
from bitlathe.targets.nvidia import Gpu

_ROWS_IN_FLIGHT: Final = 4


def partials_per_block(tiling: Tiling, gpu: Gpu) -> int:
    """Only a block's first piece and its last can be parts of tiles. The threads of a strip's row keep a sum each."""
    return 2 * tiling.warps * gpu.fma.rows * max(tiling.rows, gpu.fma.weights.layout.only(Axis.THREAD).shape[1])


class Finisher:
    def __init__(self, work: Work, block: Expr, thread: Expr) -> None:
        self.k, self.work, self.block, self.thread = work.k, work, block, thread
        self.threads, self.ticket = work.tiling.warps * work.instruction.warp, work.k.shared("ticket", i32, 1)[0]

    def finish(self, multiplier: Multiplier) -> None:
        k, values = self.k, multiplier.totals()
        totals, missing = (
            k.registers("totals", f32.vector(multiplier.lanes), len(values)),
            k.variable("missing", lift(0, i32)),
        )
        for at, value in enumerate(values):
            k.store(totals[at], value)
        if self.work.steps > 1:
            with k.when(multiplier.piece.count < self.work.steps):
                self._combine(multiplier.piece.tile, totals, missing)
        with k.when(missing.equals(0)):
            self._store(multiplier, totals)

    def _combine(self, tile: Expr, totals: Buffer, missing: Load) -> None:
        k, work, (count,) = self.k, self.work, totals.extents
        start, share = work.small("start", tile * work.steps), work.small("share", SHARE)
        first = work.small("first_block", start // share)
        blocks = k.let("blocks", work.small("end", start + work.steps - 1) // share - first + 1)

        def partial(block: Expr, at: Expr) -> Load:
            slot = 2 * block + (block * SHARE < start).cast(block.dtype)
            return PARTIALS[
                ((slot * count + at) * self.threads + self.thread) * totals.dtype.lanes + iota(totals.dtype.lanes)
            ]

        for at in k.unrolled(count):
            k.store(partial(self.block, at), totals[at])
        k.store(missing, 1)
        with if_last(k, TICKETS[first], blocks, self.ticket, self.thread, self.threads):
            k.store(missing, 0)
            for at in k.unrolled(count):
                k.store(totals[at], 0)
            for other in k.serial(blocks, "other"):
                for at in k.unrolled(count):
                    k.store(totals[at], partial(first + other, at), Op.ADD)

    def _store(self, multiplier: Multiplier, totals: Buffer) -> None:
        k, view, lanes = self.k, self.work.view, multiplier.lanes
        first = (multiplier.piece.strip + multiplier.warp) * self.work.w.shape[0] + multiplier.row
        for epilogue in view.epilogues:
            section = epilogue.section or range(static(view.columns.size))
            with k.when((first >= section.start) & (first < section.stop)):
                vectors = ceil_div(section.stop - section.start, lanes)
                vector = k.let("vector", simplify((first - section.start) // lanes), below=vectors)
                runs = vector * (lanes // section.step) + iota(lanes // section.step)
                mask = runs < len(section) if section.stop % lanes else None
                self._apply(epilogue, multiplier, totals, runs, mask)

    def _apply(self, epilogue: Epilogue, multiplier: Multiplier, totals: Buffer, runs: Expr, mask: Expr | None) -> None:
        """Several rows are computed before any is stored, so that what they load is on its way together."""
        k, view, piece, (count,) = self.k, self.work.view, multiplier.piece, totals.extents
        rows = k.let("rows", minimum(piece.end - piece.row, self.work.tiling.rows))
        factor, together = k.let("factor", multiplier.last_factor()), math.gcd(count, _ROWS_IN_FLIGHT)
        names = epilogue.total, *epilogue.neighbours

        def computed(at: Expr) -> tuple[Expr, Store]:
            row, total = multiplier.row_of(at), totals[at] if factor is lift(1, f32) else totals[at] * factor
            # With no loop over the columns, the only one is in the first lane, and moves no subscript.
            lanes = range(multiplier.lanes if view.columns.variables else 1)
            own = [pick(total, lanes[place :: len(names)]) for place in range(len(names))]
            read = minimum(row, rows - 1)  # A row past the last stores nothing.
            place = view.bind(epilogue.place, piece.batch, piece.row + row, runs)
            value = applied(view.bind(epilogue.value, piece.batch, piece.row + read, runs), names, own)
            place, value = (place, value) if mask is None else masked((place, value), mask)
            return row, Store(place, k.let("result", value))

        for turn in k.unrolled(count // together, "turn"):
            for row, store in [computed(turn * together + at) for at in range(together)]:
                with k.when(row < rows):
                    k.add(store)
