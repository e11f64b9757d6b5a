"""A quantised matrix in its portable, unpacked form, and the reference decoder."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from bitlathe.errors import FormatError
from bitlathe.formats.elements import Float, code_values
from bitlathe.formats.format import PARTS, Format, Shape

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True, slots=True)
class Encoded:
    """A matrix's codes and parts. A code is a byte that indexes `code_values`, or else the wide float itself."""

    format: Format
    codes: Array  # [rows, columns]
    scale: "Encoded | None" = None
    zero: "Encoded | None" = None
    minimum: "Encoded | None" = None

    def __post_init__(self) -> None:
        expected = {role: (part, self.format.part_shape(self.shape)) for role, part in self.format.parts.items()}
        assert {role: (part.format, part.shape) for role, part in self.parts.items()} == expected, "parts do not fit"
        assert (self.codes.dtype == np.uint8) == (self.format.element.bits <= 8), "codes are of the wrong type"

    @property
    def shape(self) -> Shape:
        rows, columns = self.codes.shape
        return rows, columns

    @property
    def parts(self) -> dict[str, "Encoded"]:
        return {role: part for role in PARTS if (part := getattr(self, role)) is not None}

    def rows(self, start: int, stop: int) -> "Encoded":
        """A range of rows with their parts. `start` must be a multiple of `format.rows_together`."""
        height = self.format.block(self.shape)[0]
        parts = {role: part.rows(start // height, -(-stop // height)) for role, part in self.parts.items()}
        return Encoded(self.format, self.codes[start:stop], **parts)


def decode(encoded: Encoded) -> NDArray[np.float32]:
    """Dequantise: `(element - zero) * scale + minimum`, with each operation rounded to f32."""
    element = encoded.format.element
    values = encoded.codes.astype(np.float32) if element.bits > 8 else code_values(element)[encoded.codes]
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
    if element.bits > 8:
        check_finite(encoded.codes, name)
    elif isinstance(element, Float) and element.specials != "none":
        is_special = ~np.isfinite(code_values(element))
        check_finite(code_values(element)[encoded.codes[is_special[encoded.codes]]], name)
    for role, part in encoded.parts.items():
        check_codes(part, f"the {role} of {name}")
    return encoded
