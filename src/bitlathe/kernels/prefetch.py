"""Fetching a packed weight before a contraction needs it."""

from dataclasses import dataclass

from bitlathe.decode.decoder import Decoder
from bitlathe.dsl.builder import Builder
from bitlathe.ir.expr import Buffer, Expr, ceil_div, minimum, round_up, select
from bitlathe.ir.layout import repeat
from bitlathe.targets.target import Target


@dataclass(frozen=True, slots=True)
class Prefetcher:
    k: Builder
    weight: Decoder
    strips: int  # In a panel.
    target: Target

    def stream(self, strip: Expr, column: Expr, count: int) -> None:
        """For a loop that takes `count` columns a trip: stay ahead in every strip, then run on into the next panel."""
        k, packing = self.k, self.weight.packing
        columns = packing.tile.shape[1]
        bytes_per_column = self.strips * packing.lanes * packing.format.element.bits // 8
        lead = round_up(self.target.family.prefetch_bytes // bytes_per_column, count)
        column += min(lead, columns)
        # Past its end, a strip's address is in the next strip already.
        strip += k.let("skip", select(column >= columns, self.strips - 1, 0))
        for plane in self.weight.planes:
            per_position, per_line = self._spans(plane)
            for _, (vector, line) in k.tasks(repeat(self.strips, ceil_div(count, per_position * per_line))):
                k.prefetch(plane[strip + vector, column // per_position + line * per_line, 0], level=0)

    def share(self, strip: Expr, column: Expr, count: int, first: Expr, parts: int, all_parts: Expr) -> None:
        """Fetch `parts` out of `all_parts` of a panel of `count` columns, starting at the part `first`."""
        k = self.k
        for plane in self.weight.planes:
            per_position, per_line = self._spans(plane)
            lines = ceil_div(count, per_position * per_line)
            per_part = (lines + all_parts - 1) // all_parts
            start = k.let("start", first * per_part)
            for line in k.serial(minimum(parts * per_part, lines - start), "line"):
                for vector in k.unrolled(self.strips):
                    k.prefetch(plane[strip + vector, column // per_position + (start + line) * per_line, 0], level=1)

    def _spans(self, plane: Buffer) -> tuple[int, int]:
        """The columns at one position along a strip, and the positions in a cache line."""
        _, positions, lanes = plane.extents
        per_line = max(self.target.family.line_bytes // (lanes * plane.dtype.nbytes), 1)
        return self.weight.packing.tile.shape[1] // positions, per_line
