"""The keys, or the values, of one layer of a KV cache: how they are stored in their format, and read."""

from collections.abc import Callable
from dataclasses import dataclass

from bitlathe.decode.fields import bits_at
from bitlathe.decode.lanewise import level_of, nearest_code, nearest_integer, unit_of
from bitlathe.decode.recipe import fields_of
from bitlathe.formats.elements import Int
from bitlathe.formats.format import Format
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Buffer, Expr, Index, Load, ceil_div, lift, minimum, static
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.types import f32, float_type, i8, u8, u32


@dataclass(frozen=True, slots=True)
class Pages(Composite):
    """Each slot of a page holds a token's row for every head. A row has its own scales, so it is encoded only once.

    Codes of fewer than 8 bits are fields, as a weight's are. A row is cut into as many equal parts as there are fields
    in whole bytes, and the same element of each part makes one stream. So neighbouring elements have one shift.
    """

    format: Format
    codes: Buffer  # [pages, heads, slots, elements or bytes], or with the last two exchanged. int8 is stored as itself.
    scales: Buffer | None  # [pages, heads, groups, slots]
    is_transposed: bool
    size: int  # Of a row.

    @staticmethod
    def declare(
        name: str, pages: Index, heads: int, shape: tuple[int, int], format: Format, is_transposed: bool
    ) -> "Pages":
        """`shape` is the slots of a page, and the elements of a row."""
        dtype = float_type(format.element) if not format.is_scaled else i8 if format.element == Int(8) else u8
        groups, fields = format.part_shape(shape)[1], fields_of(format.element.bits)
        stored = shape[0], ceil_div(shape[1], fields) * fields * format.element.bits // dtype.bits
        codes = array(name, dtype, pages, heads, *(stored[::-1] if is_transposed else stored))
        scales = array(f"{name}.scales", f32, pages, heads, groups, shape[0]) if format.is_scaled else None
        return Pages(format, codes, scales, is_transposed, shape[1])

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
    def length(self) -> int:
        """What is stored of a row: its elements, or their bytes."""
        return static(self.codes.shape[3 - self.is_transposed])

    @property
    def _part(self) -> int:
        """The elements that have the same field."""
        return ceil_div(self.size, fields_of(self.format.element.bits))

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
        bits, part = self.format.element.bits, self._part

        def bytes_(number: Expr) -> Expr:
            return self.code(page, head, slot, number * part + element % part).cast(u32)

        if bits >= 8:
            code = self.code(page, head, slot, element)
            level = level_of(code.cast(u32), self.format.element) if code.dtype.scalar == u8 else code.cast(f32)
        elif 8 % bits == 0:
            level = level_of(
                bytes_(lift(0)) >> (element // part * bits).cast(u32) & (1 << bits) - 1, self.format.element
            )
        else:
            level = level_of(bits_at(element // part * bits, bits, bytes_), self.format.element)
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

    def packed(self, code_at: Callable[[Expr], Expr], place: Expr) -> Expr:
        """What is stored at a place in a row, given the row's `rounded` elements."""
        bits, part, byte = self.format.element.bits, self._part, lift(0, u32)
        if bits >= 8:
            return code_at(place)
        for field in range(fields_of(bits)):
            code = code_at(minimum(field * part + place % part, self.size - 1)).bitcast(u32) & (1 << bits) - 1
            up = field * bits - place // part * 8  # A negative count shifts every bit out.
            byte |= code << up.cast(u32) | code >> (0 - up).cast(u32)
        return byte

    @property
    def description(self) -> str:
        if not self.format.is_scaled:
            return str(self.format)
        how = "each token's scale goes on its score or its weight" if self.has_factors else "each times its scale"
        return f"{self.format}, {'converted' if self.codes.dtype == i8 else 'decoded'} in registers; {how}"
