"""The contraction template in which one thread drives the copy engine, and groups of four warps multiply.

Stages form a ring, which runs on from piece to piece, so the next one's copies overlap this one's epilogue. Each stage
has a barrier that the copy engine fills, and one that the multiplying warps empty. They empty it early in the next
step, once its products have ended, so the tensor cores never run dry between steps. By then those products have also
taken every weight that was read from it, which is why no fence comes before the engine writes it again.
"""

from functools import partial
from typing import Final

from bitlathe.backends.gpu.gemm.finish import Finisher
from bitlathe.backends.gpu.gemm.multiply import PipelineStep, WgmmaMultiplier
from bitlathe.backends.gpu.gemm.product import Work
from bitlathe.backends.gpu.gemm.stages import Stages
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Expr, Memory, Op, lift, select
from bitlathe.ir.types import u8, u64
from bitlathe.targets import ptx
from bitlathe.targets.nvidia import REGISTERS

ROWS_MAP: Final = array("rows_map", u8, ptx.TENSOR_MAP_BYTES, memory=Memory.PARAMETER)
_PRODUCER_REGISTERS: Final = 40
_NONE: Final = -1
_MANY_ROWS: Final = 32  # With this many, a thread needs more than an even share of the registers.


class _Ring:
    def __init__(self, work: Work) -> None:
        self.k, self.size = work.k, work.tiling.stages
        self.full, self.empty = (self.k.shared(name, u64, self.size) for name in ("full", "empty"))
        self.next, self.parity = self.k.variable("next", 0), self.k.variable("parity", 0)
        self.held = self.k.variable("held", _NONE)

    def stage(self) -> Expr:
        return self.k.let("stage", self.next, below=self.size)

    def release(self, is_leader: Expr) -> None:
        """Release the stage before the next, if the warp still holds it. One thread arrives for each warp."""
        with self.k.when(is_leader & self.held.differs(_NONE)):
            self.k.run(ptx.arrive(self.empty[self.held]))

    def advance(self) -> None:
        self.k.store(self.held, self.next)
        wraps = self.k.let("wraps", self.next.equals(self.size - 1))
        self.k.store(self.parity, wraps.cast(self.parity.dtype), Op.XOR)
        self.k.store(self.next, select(wraps, 0, self.next + 1))


def wgmma_pipeline(work: Work, block: Expr, thread: Expr) -> None:
    k, tiling, stages, ring = work.k, work.tiling, Stages(work), _Ring(work)
    finisher, consumers = Finisher(work, block, thread), tiling.warps * work.instruction.warp
    with k.when(thread.equals(0)):
        for stage in k.unrolled(tiling.stages):
            k.run(ptx.initialise_barrier(ring.full[stage], 1))
            k.run(ptx.initialise_barrier(ring.empty[stage], tiling.warps))
        k.run(ptx.fence_copy_engine())
    k.run(ptx.block_barrier())

    producers = tiling.threads - consumers
    moves_registers = tiling.resident == 1 and consumers > producers and tiling.rows >= _MANY_ROWS
    with k.when(ptx.uniform(thread // work.instruction.warp) >= tiling.warps):
        if moves_registers:
            k.run(ptx.keep_registers(_PRODUCER_REGISTERS, is_more=False))
        with k.when(thread.equals(consumers)):
            _produce(work, stages, ring, block)
    with k.otherwise():
        if moves_registers:
            launched = REGISTERS // tiling.threads // 8 * 8 * tiling.threads
            k.run(ptx.keep_registers((launched - _PRODUCER_REGISTERS * producers) // consumers // 8 * 8, is_more=True))
        release = partial(ring.release, (thread % work.instruction.warp).equals(0))
        for piece in work.pieces(block):
            multiplier = WgmmaMultiplier(work, stages, piece, thread, release)
            k.store(ring.held, _NONE)
            for index in k.serial(piece.count, "step"):
                stage = ring.stage()
                k.run(ptx.wait_for_phase(ring.full[stage], ring.parity))
                multiplier.multiply(PipelineStep(work.small("step", piece.first + index), stage))
                ring.advance()
            multiplier.settle()
            release()
            finisher.finish(multiplier)


def _produce(work: Work, stages: Stages, ring: _Ring, block: Expr) -> None:
    """The copy engine swizzles the activations, and gives zeros for rows past the last. Weights move as plain bytes."""
    k, depth, width = work.k, work.tiling.depth, work.product.slab.shape[1]
    for piece in work.pieces(block):
        for index in k.serial(piece.count, "step"):
            stage, step = ring.stage(), k.let("step", piece.first + index)
            # On the first lap this names the phase before a barrier's first, which counts as ended.
            k.run(ptx.wait_for_phase(ring.empty[stage], ring.parity ^ 1))
            k.run(ptx.arrive(ring.full[stage], stages.nbytes))
            for slab in k.unrolled(depth // width):
                tile, column = stages.activation(stage, lift(0), slab * width), step * depth + slab * width
                k.run(ptx.copy_box(tile, ROWS_MAP[0], work.stored_row(piece, piece.row), column, ring.full[stage]))
            for warp in k.serial(work.tiling.warps, "warp"):
                strip = work.strip(piece, warp)
                for plane in stages.planes:
                    destination = plane.staged[stage, warp, 0]
                    k.run(ptx.copy_bytes(destination, plane.source(strip, step), plane.nbytes, ring.full[stage]))
            ring.advance()
