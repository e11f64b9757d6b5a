"""Any elements of a packed matrix, lane by lane: an embedding's row, or the scales of a strip."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from bitlathe.decode.fields import digit_of, field_number, field_of, window_of, word_field
from bitlathe.decode.lanewise import value_of
from bitlathe.decode.packing import Storage
from bitlathe.decode.scaling import Scaling
from bitlathe.decode.vectors import level_at
from bitlathe.formats.codebooks import Radix, Trellis
from bitlathe.formats.format import Format
from bitlathe.ir.expr import Buffer, Expr, lift
from bitlathe.ir.types import f32, float_type, u32


@dataclass(frozen=True, slots=True)
class Reader:
    """Reads any elements of a stored matrix, exactly as `stored_values` gives them."""

    storage: Storage
    plane: Buffer
    parts: dict[str, "Reader"]

    @staticmethod
    def of(storage: Storage, planes: Iterator[Buffer]) -> "Reader":
        return Reader(storage, next(planes), {role: Reader.of(part, planes) for role, part in storage.parts})

    @property
    def format(self) -> Format:
        """The format of the values that it reads, less any scale that was `factored` out."""
        whole, parts = self.storage.format, {role: part.format for role, part in self.parts.items()}
        return whole.with_parts(whole.group if parts else None, parts)

    def factored(self, row: Expr) -> "tuple[Reader, Expr] | None":
        """If a scale at any level multiplies all of a row: a reader of the matrix without that scale, and the scale."""
        (height, width), others = self.storage.sharing, dict(self.parts)
        if (scales := others.pop("scale", None)) is None or "minimum" in others:
            return None
        if width >= self.storage.tile.shape[1]:
            return replace(self, parts=others), scales.element(row // height, lift(0))
        inner = scales.factored(row // height)
        return inner and (replace(self, parts={"scale": inner[0]} | others), inner[1])

    def element(self, row: Expr, column: Expr) -> Expr:
        element = self.storage.format.element
        if element.is_wide:
            return self._stored(row, column, lift(0)).bitcast(float_type(element)).cast(f32)
        return self.scaling(row, column).value(self.level(row, column))

    def level(self, row: Expr, column: Expr) -> Expr:
        """An element as f32, before it is scaled."""
        storage, element = self.storage, self.storage.format.element
        if isinstance(element, Trellis) and not storage.in_words:
            return value_of(window_of(element, column, partial(self.code, row)), element)
        code, table = self.code(row, column), self.table(row, column)
        return level_at(code if table is None else code | table, element, column)

    def code(self, row: Expr, column: Expr) -> Expr:
        """The code of an element that is not wide, as u32. A trellis that is packed in words gives its whole window."""
        storage, element = self.storage, self.storage.format.element

        def words(vector: Expr) -> Expr:
            return self._stored(row, column, vector).cast(u32)

        if storage.in_words:
            return word_field(storage, column, words)
        if isinstance(element, Radix):
            return digit_of(element, field_number(storage, column), words)
        return field_of(storage, column, words, u32, ones=1)

    def table(self, row: Expr, column: Expr) -> Expr | None:
        """The bits that its group's table adds to an element's index, if there are several tables."""
        (height, width), tables = self.storage.sharing, self.parts.get("table")
        return tables.code(row // height, column // width) << self.storage.format.element.bits if tables else None

    def scaling(self, row: Expr, column: Expr) -> Scaling:
        """The scale and the offset of the group that holds an element."""
        (height, width), parts = self.storage.sharing, (each for each in self.parts.items() if each[0] != "table")
        return Scaling(**{role: part.element(row // height, column // width) for role, part in parts})

    def _stored(self, row: Expr, column: Expr, vector: Expr) -> Expr:
        storage = self.storage
        return self.plane[
            row // storage.lanes, column // storage.span, vector, storage.tile.layout.offset((row, column))
        ]
