"""Tiles: matrices at some level of memory, and the four moves that make one from another.

    packed.slice(64, 256).convert(f32).map(layout, Memory.SCRATCH).slice(64, 1).map(operand, Memory.REGISTER)

A template describes each operand's way to its instruction as such a chain. It then allocates and addresses its buffers
by the chain's tiles, and `explain` prints the chain.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Final

from bitlathe.formats.format import Format
from bitlathe.ir.builder import Builder, array
from bitlathe.ir.expr import Buffer, Expr, Load, Memory, ceil_div, lift, round_up
from bitlathe.ir.layout import Layout, spatial
from bitlathe.ir.stmt import Allocate
from bitlathe.ir.types import DType

_ELEMENT: Final = spatial(1, 1)
_LEVELS: Final = {Memory.GLOBAL: "memory", Memory.REGISTER: "registers", Memory.SHARED: "shared memory"}


@dataclass(frozen=True, slots=True)
class Tile:
    """A matrix whose blocks each have the `layout`, and follow each other in row-major order."""

    shape: tuple[int, int]
    format: Format | DType  # Of its codes, or of plain numbers.
    layout: Layout = _ELEMENT
    level: Memory = Memory.GLOBAL
    move: str = field(default="", compare=False, repr=False)  # The move that made it from its `source`.
    source: "Tile | None" = field(default=None, compare=False, repr=False)

    def slice(self, rows: int, columns: int) -> "Tile":
        """The part that one step of a loop takes."""
        return self._after(f"slice {rows}x{columns}", shape=(rows, columns))

    def pad(self, rows: int, columns: int) -> "Tile":
        """Filled out to multiples of the given extents."""
        shape = round_up(self.shape[0], rows), round_up(self.shape[1], columns)
        return self._after(f"pad to {shape[0]}x{shape[1]}", shape=shape)

    def map(self, layout: Layout, level: Memory | None = None) -> "Tile":
        """The same values in another layout, at the same level of memory or at a nearer one."""
        assert all(extent % block == 0 for extent, block in zip(self.shape, layout.shape, strict=True)), "pad first"
        level, kind = level or self.level, "swizzled " if layout.is_swizzled else ""
        return self._after(f"map to {kind}{_LEVELS.get(level, level.value)}", layout=layout, level=level)

    def convert(self, format: Format | DType) -> "Tile":
        """The same values in another format: decoded, widened or rounded."""
        is_same = str(format) == str(self.format)  # A format of plain floats is their type.
        return replace(self, format=format) if is_same else self._after(f"convert to {format}", format=format)

    def _after(self, move: str, **changes: Any) -> "Tile":
        moved = replace(self, move=move, source=self, **changes)
        return self if moved == self else moved

    @property
    def blocks(self) -> tuple[int, int]:
        return ceil_div(self.shape[0], self.layout.shape[0]), ceil_div(self.shape[1], self.layout.shape[1])

    @property
    def chain(self) -> list["Tile"]:
        """Every tile from the first source to this one."""
        return [*self.source.chain, self] if self.source else [self]

    def at(self, level: Memory) -> "Tile | None":
        """The tile as it arrives at a level of memory, if its chain passes through that level."""
        return next((tile for tile in self.chain if tile.level is level), None)

    def __str__(self) -> str:
        first, *others = self.chain
        return ", ".join([f"{first.shape[0]}x{first.shape[1]} of {first.format}", *(tile.move for tile in others)])


@dataclass(frozen=True, slots=True)
class StoredTile:
    """A tile in a buffer of its own, which is read and written a `fragment` at a time: the inner part of its layout."""

    tile: Tile
    fragment: Layout
    buffer: Buffer

    @staticmethod
    def allocate(k: Builder, name: str, tile: Tile, fragment: Layout = _ELEMENT) -> "StoredTile":
        assert isinstance(tile.format, DType), "codes are decoded before they are staged"
        shape = *tile.blocks, tile.layout.length // fragment.length
        k.add(Allocate(buffer := array(name, tile.format.vector(fragment.length), *shape, memory=tile.level)))
        return StoredTile(tile, fragment, buffer)

    def __getitem__(self, point: tuple[Expr, Expr]) -> Load:
        """The fragment at a row and a column, which are counted in fragments."""
        digits = self.tile.layout.digits
        outer = Layout(2, digits[: len(digits) - len(self.fragment.digits)])
        blocks = (
            lift(0) if count == 1 else at // side
            for at, side, count in zip(point, outer.shape, self.tile.blocks, strict=True)
        )
        return self.buffer[*blocks, outer.offset(point)]
