"""Any elements of a packed matrix, lane by lane: an embedding's row, or the scales of a strip."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from bitlathe.decode.lanewise import value_of
from bitlathe.decode.packing import Storage
from bitlathe.decode.scaling import Scaling
from bitlathe.formats.format import Format
from bitlathe.ir.expr import Buffer, Expr, lift
from bitlathe.ir.layout import Axis
from bitlathe.ir.types import DType, f32, float_type, u32


@dataclass(frozen=True, slots=True)
class Reader:
    """Reads any elements of a stored matrix, exactly as the reference decoder gives them."""

    storage: Storage
    plane: Buffer
    parts: dict[str, "Reader"]

    @staticmethod
    def of(storage: Storage, planes: Iterator[Buffer]) -> "Reader":
        return Reader(storage, next(planes), {role: Reader.of(part, planes) for role, part in storage.parts})

    @property
    def format(self) -> Format:
        """That of the values that it reads."""
        whole, parts = self.storage.format, {role: part.format for role, part in self.parts.items()}
        return Format(whole.element, whole.group if parts else None, **parts)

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
        if element.bits > 8:
            return self._stored(row, column, lift(0)).bitcast(float_type(element)).cast(f32)
        return self.scaling(row, column).value(value_of(self.code(row, column), element))

    def code(self, row: Expr, column: Expr) -> Expr:
        """That of an element of at most 8 bits, as u32."""
        return field_of(self.storage, column, lambda vector: self._stored(row, column, vector).cast(u32), u32, ones=1)

    def scaling(self, row: Expr, column: Expr) -> Scaling:
        """The scale and the offset of the group that holds an element."""
        height, width = self.storage.sharing
        return Scaling(**{role: part.element(row // height, column // width) for role, part in self.parts.items()})

    def _stored(self, row: Expr, column: Expr, vector: Expr) -> Expr:
        storage = self.storage
        return self.plane[
            row // storage.lanes, column // storage.span, vector, storage.tile.layout.offset((row, column))
        ]


def field_of(
    storage: Storage, column: Expr, words: Callable[[Expr], Expr], word: DType, ones: int, count: int = 1
) -> Expr:
    """A column's codes, from the `words` of each vector of its block. `ones` has a bit for each byte that counts.

    With a `count`, that many neighbouring fields are taken as one.
    """
    start = lift(storage.tile.layout.locate((lift(0), column))[Axis.FIELD] * storage.format.element.bits)
    bits = count * storage.format.element.bits
    shift, mask = (start % 8).cast(word), (1 << bits) - 1
    if 8 % bits == 0:
        return words(lift(0)) if bits == 8 else words(lift(0)) >> shift & mask * ones
    # Once the column is a constant, a field that lies in one byte takes nothing of `second`, and it is never loaded.
    first, second = words(start // 8) >> shift, words((start + bits - 1) // 8) << (8 - shift & 7)
    low = lift(0xFF, word) >> shift & mask
    return first & low * ones | second & (low ^ mask) * ones
