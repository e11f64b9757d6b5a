"""The steps that shared memory holds: tiles of activations, and each warp's blocks of the packed weight."""

import math
from dataclasses import dataclass

from bitlathe.backends.gpu.gemm.product import Work
from bitlathe.decode.decoder import Decoder
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Buffer, Expr, Load, Memory
from bitlathe.ir.types import u8
from bitlathe.ir.walk import Tree, rewrite
from bitlathe.targets.ptx import COPY_BYTES


@dataclass(frozen=True, slots=True)
class StagedPlane:
    stored: Buffer
    staged: Buffer  # [stages, warps, the elements of a step]
    blocks: int  # In a step.

    @property
    def nbytes(self) -> int:
        """The bytes of one step, for one warp."""
        return self.staged.extents[2] * self.staged.dtype.nbytes

    def source(self, strip: Expr, step: Expr, place: Expr | int = 0) -> Load:
        """A strip's blocks follow each other, so a place may run on into the next."""
        return self.stored[strip, step * self.blocks, 0, place]


class StagedWeight:
    """The planes of a packed weight that pass through shared memory, for some strips by one step's columns."""

    def __init__(self, k: Builder, decoder: Decoder | None, stages: int, strips: int, strip: int, depth: int) -> None:
        self.planes: list[StagedPlane] = []
        for stored, plane in zip(decoder.planes, decoder.packing.planes, strict=True) if decoder else ():
            blocks, rest = divmod(depth, plane.covers[1])
            # The others are scales that change seldom or serve all of a strip's rows, and come through the cache.
            if plane.covers[0] == strip and not rest and plane.block_bytes % COPY_BYTES == 0:
                staged = k.shared(plane.name, plane.dtype, stages, strips, blocks * math.prod(plane.shape[2:]))
                self.planes.append(StagedPlane(stored, staged, blocks))

    def reading(self, tree: Tree, stage: Expr, warp: Expr, step: Expr) -> Tree:
        """A decoder's expressions, with each load from a staged plane taken from shared memory."""
        planes = {plane.stored: plane for plane in self.planes}

        def staged(expr: Expr) -> Expr:
            if not isinstance(expr, Load) or not (plane := planes.get(expr.buffer)):
                return expr
            (_, block, vector, place), (_, _, vectors, length) = expr.indices, plane.stored.extents
            return plane.staged[stage, warp, ((block - step * plane.blocks) * vectors + vector) * length + place]

        return rewrite(tree, staged)


class Stages(StagedWeight):
    """A buffer for each operand whose moves pass through shared memory, with its tile there once for each stage."""

    def __init__(self, work: Work) -> None:
        k, stages, x, w = work.k, work.tiling.stages, work.x.at(Memory.SHARED), work.w.at(Memory.SHARED)
        assert x
        element, scales = work.instruction.activations.element, work.instruction.scales
        self.layout, self.rows = x.layout, k.shared("rows", element, stages, x.layout.length)
        self.scales = scales and k.shared("scales", u8, stages, x.shape[0], x.shape[1] // scales.group)
        shape = (w.blocks[0], w.layout.shape[0], w.shape[1]) if w else (0, 0, 0)
        super().__init__(k, work.view.w.decoder, stages, *shape)

    @property
    def nbytes(self) -> int:
        """The bytes of one stage."""
        buffers = (self.rows, *(plane.staged for plane in self.planes))
        return sum(math.prod(buffer.extents[1:]) * buffer.dtype.nbytes for buffer in buffers)

    def activation(self, stage: Expr, row: Expr, column: Expr) -> Load:
        return self.rows[stage, self.layout.offset((row, column))]
