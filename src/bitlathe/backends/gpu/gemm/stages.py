"""The steps that shared memory holds: tiles of activations, and each warp's blocks of the packed weight."""

import math
from dataclasses import dataclass

from bitlathe.backends.gpu.gemm.product import Work
from bitlathe.ir.expr import Buffer, Expr, Load
from bitlathe.ir.walk import Tree, rewrite
from bitlathe.targets.nvidia import STRIP


@dataclass(frozen=True, slots=True)
class StagedPlane:
    stored: Buffer
    staged: Buffer  # [stages, warps, the elements of a step]
    blocks: int  # In a step.

    @property
    def nbytes(self) -> int:
        """For one warp."""
        return self.staged.extents[2] * self.staged.dtype.nbytes

    def source(self, strip: Expr, step: Expr, place: Expr | int = 0) -> Load:
        """A strip's blocks follow each other, so a place may run on into the next."""
        return self.stored[strip, step * self.blocks, 0, place]


class Stages:
    def __init__(self, work: Work) -> None:
        k, tiling, element = work.k, work.tiling, work.instruction.activations.element
        self.slab, self.per_piece = work.product.slab, 16 // element.nbytes
        self.slabs, self.is_swizzled = tiling.depth // self.slab, bool(work.instruction.types)
        self.rows = k.shared("rows", element, tiling.stages, self.slabs, tiling.rows, self.slab)
        self.planes: list[StagedPlane] = []
        if w := work.view.w.decoder:
            # The rest are scales that change seldom or serve all of a strip's rows, and come through the cache.
            for stored, plane in zip(w.planes, w.packing.planes, strict=True):
                if plane.covers[0] == STRIP and plane.block_bytes % 16 == 0 and tiling.depth % plane.covers[1] == 0:
                    blocks = tiling.depth // plane.covers[1]
                    length = blocks * math.prod(plane.shape[2:])
                    staged = k.shared(plane.name, plane.dtype, tiling.stages, tiling.warps, length)
                    self.planes.append(StagedPlane(stored, staged, blocks))

    @property
    def nbytes(self) -> int:
        """Of one stage."""
        buffers = (self.rows, *(plane.staged for plane in self.planes))
        return sum(math.prod(buffer.extents[1:]) * buffer.dtype.nbytes for buffer in buffers)

    def activation(self, stage: Expr, row: Expr, column: Expr) -> Load:
        """Eight rows are read at once, so a swizzle spreads each of their pieces of 16 bytes over all the banks."""
        piece = column % self.slab // self.per_piece
        piece = piece ^ row % 8 if self.is_swizzled else piece
        return self.rows[stage, column // self.slab, row, piece * self.per_piece + column % self.per_piece]

    def reading(self, tree: Tree, stage: Expr, warp: Expr, step: Expr) -> Tree:
        """A decoder's expressions, with each load from a staged plane taken from shared memory."""
        planes = {plane.stored: plane for plane in self.planes}

        def staged(expr: Expr) -> Expr:
            if not isinstance(expr, Load) or not (plane := planes.get(expr.buffer)):
                return expr
            (_, block, vector, place), (_, _, vectors, length) = expr.indices, plane.stored.extents
            return plane.staged[stage, warp, ((block - step * plane.blocks) * vectors + vector) * length + place]

        return rewrite(tree, staged)
