"""The contraction template in which every warp both copies and multiplies.

for each piece:
    start the copies of its first steps
    for each step:
        wait for its copies, and for every warp to have left the step before
        start the copies of a later step, into the stage that the step before has freed
        multiply
    finish
"""

from bitlathe.backends.gpu.activations import source_column
from bitlathe.backends.gpu.gemm.finish import Finisher
from bitlathe.backends.gpu.gemm.multiply import MmaMultiplier, Multiplier, PipelineStep, PlainMultiplier
from bitlathe.backends.gpu.gemm.product import Work
from bitlathe.backends.gpu.gemm.stages import Stages
from bitlathe.backends.gpu.launch import MOST_BLOCKS
from bitlathe.ir.affine import bounds
from bitlathe.ir.expr import Expr, lift, minimum
from bitlathe.schedule.loops import shared_out
from bitlathe.targets import ptx


def mma_pipeline(work: Work, block: Expr, thread: Expr) -> None:
    k, stages, depth = work.k, Stages(work), work.tiling.stages
    finisher, kind = Finisher(work, block, thread), MmaMultiplier if work.instruction.types else PlainMultiplier
    for piece in work.pieces(block):
        multiplier = kind(work, stages, piece, thread)
        for early in k.serial(depth - 1, "early"):
            _fetch(multiplier, early)
        for index in k.serial(piece.count, "step"):
            k.run(ptx.wait_for_copies(depth - 2))
            k.run(ptx.block_barrier())
            _fetch(multiplier, index + depth - 1)
            multiplier.multiply(PipelineStep(work.small("step", piece.first + index), k.let("stage", index % depth)))
        k.run(ptx.block_barrier())  # Before the next piece's copies.
        finisher.finish(multiplier)


def _fetch(multiplier: Multiplier, index: Expr) -> None:
    """A group is committed even if it is empty, so that a wait always counts back by the same number."""
    k, work, piece = multiplier.k, multiplier.work, multiplier.piece
    with k.when(index < piece.count):
        step = PipelineStep(work.small("later", piece.first + index), k.let("free", index % work.tiling.stages))
        (_copy_rows if work.view.x.layout else _gather_rows)(multiplier, step)
        for plane in multiplier.stages.planes:
            for place in shared_out(k, plane.nbytes // ptx.COPY_BYTES, multiplier.lane, work.instruction.warp):
                place *= ptx.COPY_BYTES // plane.staged.dtype.nbytes
                source = plane.source(multiplier.strip, step.number, place)
                k.run(ptx.copy_16_bytes(plane.staged[step.stage, multiplier.warp, place], source))
    k.run(ptx.commit_copies())


def _copy_rows(multiplier: Multiplier, step: PipelineStep) -> None:
    work, stages, fields = multiplier.work, multiplier.stages, multiplier.instruction.fields
    (rows, depth), length = stages.layout.shape, ptx.COPY_BYTES // stages.rows.dtype.nbytes * fields
    for place in shared_out(work.k, rows * depth // length, multiplier.thread, work.tiling.threads):
        row, column = place * length // depth, place * length % depth
        source = work.activations.values[multiplier.stored_row(row), (step.number * depth + column) // fields]
        work.k.run(ptx.copy_16_bytes(stages.activation(step.stage, row, column), source))
    if stages.scales:
        groups = stages.scales.extents[2]
        for row in shared_out(work.k, rows, multiplier.thread, work.tiling.threads):
            source = work.activations.scales[multiplier.stored_row(row), step.number * groups]
            work.k.run(ptx.copy_few_bytes(stages.scales[step.stage, row, 0], source, groups))


def _gather_rows(multiplier: Multiplier, step: PipelineStep) -> None:
    """Through their index map, so that a convolution needs no matrix of patches."""
    k, work, piece = multiplier.k, multiplier.work, multiplier.piece
    most_rows = int(min(bounds(piece.end).high, MOST_BLOCKS))
    for place in shared_out(
        k, work.tiling.rows * work.tiling.depth, multiplier.thread, work.tiling.threads, unrolled=False
    ):
        row, slot = place // work.tiling.depth, place % work.tiling.depth
        column = step.number * work.tiling.depth + source_column(slot, work.instruction, work.product.gpu)
        own_row = k.let("row", minimum(piece.row + row, piece.end - 1), below=most_rows)
        value = work.gathered(work.view.x, piece, own_row, lift(0), column)
        k.store(multiplier.stages.activation(step.stage, row, slot), value.cast(multiplier.stages.rows.dtype))
