"""A quantised matrix in its portable, unpacked form, and the reference decoder."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from bitlathe.errors import FormatError
from bitlathe.formats.elements import Element, Float, code_values
from bitlathe.formats.format import PARTS, Format, Shape
from bitlathe.formats.rotation import rotated

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True, slots=True)
class Encoded:
    """A matrix's codes and parts. A code is an unsigned integer of `code_type`, or else the wide float itself."""

    format: Format
    codes: Array  # [rows, the element's `code_count`]
    scale: "Encoded | None" = None
    zero: "Encoded | None" = None
    minimum: "Encoded | None" = None
    table: "Encoded | None" = None
    columns: int | None = None  # Unless they are all that the codes stand for.

    def __post_init__(self) -> None:
        expected = {role: (part, self.format.part_shape(self.shape)) for role, part in self.format.parts.items()}
        assert {role: (part.format, part.shape) for role, part in self.parts.items()} == expected, "parts do not fit"
        element = self.format.element
        assert element.is_wide or self.codes.dtype == code_type(element), "codes are of the wrong type"
        assert self.codes.shape[1] == element.code_count(self.shape[1]), "codes do not fit"

    @property
    def shape(self) -> Shape:
        rows, codes = self.codes.shape
        return rows, codes * self.format.element.size if self.columns is None else self.columns

    @property
    def parts(self) -> dict[str, "Encoded"]:
        return {role: part for role in PARTS if (part := getattr(self, role)) is not None}

    def rows(self, start: int, stop: int) -> "Encoded":
        """A range of rows with their parts. `start` must be a multiple of `format.rows_together`."""
        height = self.format.block(self.shape)[0]
        parts = {role: part.rows(start // height, -(-stop // height)) for role, part in self.parts.items()}
        return encoded_as(self.format, self.codes[start:stop], parts, self.columns)


def encoded_as(format: Format, codes: Array, parts: Mapping[str, Encoded], columns: int | None = None) -> Encoded:
    """An `Encoded` from its parts by their roles."""
    scale, zero, minimum, table = map(parts.get, PARTS)
    return Encoded(format, codes, scale, zero, minimum, table, columns)


def code_type(element: Element) -> np.dtype[Any]:
    return np.dtype(np.uint8 if element.bits <= 8 else np.uint32)


def decode(encoded: Encoded) -> NDArray[np.float32]:
    """Dequantise, and undo any rotation."""
    return rotated(stored_values(encoded), encoded.format.rotation_block(encoded.shape[1]), inverse=True)


def stored_values(encoded: Encoded) -> NDArray[np.float32]:
    """`(element - zero) * scale + minimum`, with each operation rounded to f32."""
    element, codes = encoded.format.element, encoded.codes
    if encoded.table:
        codes = codes | spread(encoded.table.codes, encoded.format, encoded.shape) << element.bits
    values = element.levels(codes)[:, : encoded.shape[1]]
    with np.errstate(over="ignore", invalid="ignore"):
        for part, apply in ((encoded.zero, np.subtract), (encoded.scale, np.multiply), (encoded.minimum, np.add)):
            if part:
                apply(values, spread(decode(part), encoded.format, encoded.shape), out=values)
    return values


def spread(shared: Array, format: Format, shape: Shape) -> Array:
    """Repeat an entry for each block, such as its scale, into one for each element."""
    height, width = format.block(shape)
    return shared.repeat(height, axis=0)[: shape[0]].repeat(width, axis=1)[:, : shape[1]]


def check_finite(values: Array, name: str) -> None:
    if not np.isfinite(values).all():
        kind = "NaN" if np.isnan(values).any() else "infinite"
        raise FormatError(f"{name} holds {kind} values. Replace them, or get an undamaged copy of the weights.")


def check_codes(encoded: Encoded, name: str) -> Encoded:
    """Refuse a weight that holds NaN or infinity, since kernels do not look for those codes."""
    element = encoded.format.element
    if element.is_wide:
        check_finite(encoded.codes, name)
    elif isinstance(element, Float) and element.specials != "none":
        is_special = ~np.isfinite(code_values(element))
        check_finite(code_values(element)[encoded.codes[is_special[encoded.codes]]], name)
    for role, part in encoded.parts.items():
        check_codes(part, f"the {role} of {name}")
    return encoded
