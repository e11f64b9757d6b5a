"""Fetching a packed weight before a contraction needs it. Each call serves one trip of its inner loop."""

from dataclasses import dataclass

from bitlathe.decode.decoder import Decoder
from bitlathe.dsl.builder import Builder
from bitlathe.ir.expr import Expr, ceil_div, round_up, select
from bitlathe.ir.layout import repeat
from bitlathe.targets.target import Target


@dataclass(frozen=True, slots=True)
class Prefetcher:
    k: Builder
    trip: int  # The columns in one trip.
    target: Target

    def stream(self, weight: Decoder, strip: Expr, strips: int, column: Expr) -> None:
        """Stay ahead in every strip of a panel, and at its end run on into the next panel."""
        packing = weight.packing
        columns, bytes_per_column = packing.tile.shape[1], strips * packing.lanes * packing.format.element.bits // 8
        column += min(round_up(self.target.family.prefetch_bytes // bytes_per_column, self.trip), columns)
        # Past its end, a strip's address is in the next strip already.
        strip += self.k.let("skip", select(column >= columns, strips - 1, 0))
        self.strips(weight, strip, strips, column, level=0)

    def strips(self, weight: Decoder, strip: Expr, strips: int, column: Expr, level: int) -> None:
        for plane in weight.planes:
            _, positions, lanes = plane.extents
            per_position = weight.packing.tile.shape[1] // positions
            per_line = max(self.target.family.line_bytes // (lanes * plane.dtype.nbytes), 1)
            for _, (vector, line) in self.k.tasks(repeat(strips, ceil_div(self.trip, per_position * per_line))):
                self.k.prefetch(plane[strip + vector, column // per_position + line * per_line, 0], level)
