"""Where a piece's totals go: to the epilogue, by way of memory if other blocks have more of the same tile.

Each of those leaves its totals and takes a ticket. Whichever gets the last adds them all up, in the order of the sum.
So no block waits for another, and a result does not depend on which came last.
"""

from bitlathe.backends.gpu.gemm.cost import Tiling
from bitlathe.backends.gpu.gemm.multiply import Multiplier
from bitlathe.backends.gpu.gemm.product import SHARE, Work
from bitlathe.backends.gpu.launch import PARTIALS, TICKETS
from bitlathe.ir.expr import Buffer, Expr, Load, Op, iota, lift, minimum, pick, static
from bitlathe.ir.layout import Axis
from bitlathe.ir.stmt import Store
from bitlathe.ir.types import f32, i32
from bitlathe.ir.walk import masked, substitute
from bitlathe.targets import ptx
from bitlathe.targets.nvidia import Gpu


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
        k.run(ptx.device_fence())
        k.run(ptx.barrier(self.threads))
        with k.when(self.thread.equals(0)):
            k.store(self.ticket, ptx.take_ticket(TICKETS[first]))
        k.run(ptx.barrier(self.threads))
        k.store(missing, blocks.cast(i32) - 1 - self.ticket)
        with k.when(missing.equals(0)):
            k.run(ptx.device_fence())
            with k.when(self.thread.equals(0)):
                k.store(TICKETS[first], 0)
            for at in k.unrolled(count):
                k.store(totals[at], 0)
            for other in k.serial(blocks, "other"):
                for at in k.unrolled(count):
                    k.store(totals[at], partial(first + other, at), Op.ADD)

    def _store(self, multiplier: Multiplier, totals: Buffer) -> None:
        k, view, piece = self.k, self.work.view, multiplier.piece
        first, width = (
            (piece.strip + multiplier.warp) * self.work.w.shape[0] + multiplier.row,
            static(view.columns.size),
        )
        rows = k.let("rows", minimum(piece.end - piece.row, self.work.tiling.rows))
        with k.when(first < width):
            factor = k.let("factor", multiplier.last_factor())
            for at in k.unrolled(totals.extents[0]):
                row, columns = multiplier.row_of(at), first + iota(multiplier.lanes)
                total = totals[at] if factor is lift(1, f32) else totals[at] * factor
                if not view.columns.variables:  # Its one column is in the first lane, and moves no subscript.
                    total = pick(total, [0])
                parts = view.bind(
                    (view.epilogue.place, view.epilogue.value), piece.batch, piece.row + row, columns, lift(0)
                )
                store = Store(*substitute(parts, {view.epilogue.total: total}))
                with k.when(row < rows):
                    k.add(masked(store, columns < width) if width % multiplier.lanes else store)
