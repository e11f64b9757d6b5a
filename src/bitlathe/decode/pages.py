"""The keys, or the values, of one layer of a KV cache: how they are stored in their format, and read."""

from dataclasses import dataclass

from bitlathe.decode.lanewise import level_of, nearest_code, nearest_integer, unit_of
from bitlathe.formats.elements import Int
from bitlathe.formats.format import Format
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Buffer, Expr, Index, Load, static
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.types import f32, float_type, i8, u8, u32


@dataclass(frozen=True, slots=True)
class Pages(Composite):
    """Each slot of a page holds a token's row for every head. A row has its own scales, so it is encoded only once."""

    format: Format
    codes: Buffer  # [pages, heads, slots, elements], or with the last two exchanged. An Int is stored as itself.
    scales: Buffer | None  # [pages, heads, groups, slots]
    is_transposed: bool

    @staticmethod
    def declare(
        name: str, pages: Index, heads: int, shape: tuple[int, int], format: Format, is_transposed: bool
    ) -> "Pages":
        """`shape` is the slots of a page, and the elements of a row."""
        dtype = float_type(format.element) if not format.is_scaled else i8 if isinstance(format.element, Int) else u8
        groups = format.part_shape(shape)[1]
        codes = array(name, dtype, pages, heads, *(shape[::-1] if is_transposed else shape))
        scales = array(f"{name}.scales", f32, pages, heads, groups, shape[0]) if format.is_scaled else None
        return Pages(format, codes, scales, is_transposed)

    @property
    def planes(self) -> tuple[Buffer, ...]:
        return (self.codes,) if self.scales is None else (self.codes, self.scales)

    @property
    def heads(self) -> int:
        return static(self.codes.shape[1])

    @property
    def slots(self) -> int:
        return static(self.codes.shape[2 + self.is_transposed])

    @property
    def size(self) -> int:
        return static(self.codes.shape[3 - self.is_transposed])

    @property
    def group(self) -> int:
        return self.format.block((1, self.size))[1]

    @property
    def has_factors(self) -> bool:
        """Whether a row has one scale, which can wait until the row has been multiplied."""
        return self.format.is_scaled and self.group == self.size

    def code(self, page: Expr, head: Expr, slot: Expr, element: Expr) -> Load:
        return self.codes[page, head, *((element, slot) if self.is_transposed else (slot, element))]

    def scale(self, page: Expr, head: Expr, slot: Expr, group: Index) -> Load:
        assert self.scales
        return self.scales[page, head, group, slot]

    def level(self, page: Expr, head: Expr, slot: Expr, element: Expr) -> Expr:
        """An element as f32, but for its row's factor."""
        code = self.code(page, head, slot, element)
        level = level_of(code.cast(u32), self.format.element) if code.dtype.scalar == u8 else code.cast(f32)
        if self.format.is_scaled and not self.has_factors:
            return level * self._step(page, head, slot, element // self.group)
        return level

    def factored(self, page: Expr, head: Expr, slot: Expr, x: Expr) -> Expr:
        """`x` times a row's factor."""
        return x * self._step(page, head, slot, 0) if self.has_factors else x

    def _step(self, page: Expr, head: Expr, slot: Expr, group: Index) -> Expr:
        """What a level of 1 is worth."""
        scale, unit = self.scale(page, head, slot, group), unit_of(self.format.element)
        return scale if unit == 1 else scale * unit

    def rounded(self, ratio: Expr) -> Expr:
        """What to store for a value over its scale."""
        return (nearest_integer if self.codes.dtype == i8 else nearest_code)(ratio, self.format.element)

    @property
    def description(self) -> str:
        if not self.format.is_scaled:
            return str(self.format)
        how = "each token's scale goes on its score or its weight" if self.has_factors else "each times its scale"
        return f"{self.format}, {'converted' if self.codes.dtype == i8 else 'decoded'} in registers; {how}"
