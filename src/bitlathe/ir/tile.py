"""Tiles: a matrix as it lies in memory."""

from dataclasses import dataclass, replace

from bitlathe.formats.format import Format
from bitlathe.ir.expr import ceil_div, round_up
from bitlathe.ir.layout import Layout, spatial


@dataclass(frozen=True, slots=True)
class Tile:
    """`layout` arranges one block of the tile; the blocks follow each other in row-major order.

    Two moves lead from a matrix as it is given to one that is stored for an instruction.
    """

    shape: tuple[int, int]
    format: Format
    layout: Layout = spatial(1, 1)  # noqa: RUF009

    def pad(self, rows: int, columns: int) -> "Tile":
        """Filled out with zeros to multiples of the given extents."""
        return replace(self, shape=(round_up(self.shape[0], rows), round_up(self.shape[1], columns)))

    def map(self, layout: Layout) -> "Tile":
        """The same values in another layout."""
        assert all(extent % block == 0 for extent, block in zip(self.shape, layout.shape, strict=True)), "pad first"
        return replace(self, layout=layout)

    @property
    def blocks(self) -> tuple[int, int]:
        return ceil_div(self.shape[0], self.layout.shape[0]), ceil_div(self.shape[1], self.layout.shape[1])
