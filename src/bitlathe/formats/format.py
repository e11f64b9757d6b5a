"""A number format: an element, the size of the group that shares a scale, and the scale's own format."""

import math
from dataclasses import dataclass, replace
from typing import Any, Final, TypeAlias

import numpy as np

from bitlathe.errors import FormatError

GROUP_MULTIPLE: Final = 8  # A group fills whole 32-bit words, at every width of code.

_FLOAT_NAMES: Final = {(8, 23): "f32", (5, 10): "f16", (8, 7): "bf16"}


def bfloat16() -> np.dtype[Any]:
    import ml_dtypes  # It takes most of a second to import, and a warm start needs none of it.

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def _make_whole(declaration: object, *fields: str) -> None:
    """Take NumPy's integers as Python's, and refuse anything else."""
    for field in fields:
        value = getattr(declaration, field)
        if not isinstance(value, int | np.integer):
            raise FormatError(f"{field} is {value!r}. Use a whole number.")
        object.__setattr__(declaration, field, int(value))


@dataclass(frozen=True, slots=True)
class Int:
    """A signed integer of `bits` bits."""

    bits: int

    def __post_init__(self) -> None:
        _make_whole(self, "bits")
        if self.bits not in (4, 8):
            raise FormatError(f"integers of {self.bits!r} bits are not implemented. Use 4 or 8 bits.")

    @property
    def lowest(self) -> int:
        return -(1 << self.bits - 1)

    @property
    def highest(self) -> int:
        return (1 << self.bits - 1) - 1

    def __str__(self) -> str:
        return f"int{self.bits}"


@dataclass(frozen=True, slots=True)
class Float:
    """A floating-point number with a sign bit and the given widths of exponent and mantissa."""

    exponent: int
    mantissa: int

    def __post_init__(self) -> None:
        _make_whole(self, "exponent", "mantissa")
        if (self.exponent, self.mantissa) not in _FLOAT_NAMES:
            known = ", ".join(f"Float{widths} for {name}" for widths, name in _FLOAT_NAMES.items())
            raise FormatError(f"Float({self.exponent}, {self.mantissa}) is not implemented. Use {known}.")

    @property
    def bits(self) -> int:
        return 1 + self.exponent + self.mantissa

    @property
    def largest(self) -> float:
        return math.ldexp(2 - 2**-self.mantissa, (1 << self.exponent - 1) - 1)

    @property
    def numpy(self) -> np.dtype[Any]:
        return bfloat16() if str(self) == "bf16" else np.dtype(f"float{self.bits}")

    def __str__(self) -> str:
        return _FLOAT_NAMES[self.exponent, self.mantissa]


Element: TypeAlias = Int | Float


@dataclass(frozen=True, slots=True)
class Format:
    """How numbers are stored.

    Floats stand for themselves. Integers are multiplied by a scale, shared by `group` neighbours along the last
    axis, or by the whole row if `group` is None. `scale` defaults to f16 for weights and f32 for activations.
    """

    element: Element
    group: int | None = None
    scale: "Format | None" = None

    def __post_init__(self) -> None:
        if not isinstance(self.element, Element):
            raise FormatError(f"a format's element is an Int or a Float, not {self.element!r}. Try Format(Int(4)).")
        if not self.is_scaled and (self.group is not None or self.scale is not None):
            raise FormatError(f"{self.element} has no scale, so it takes no group or scale. Leave them out.")
        if self.group is not None:
            _make_whole(self, "group")
        if self.group is not None and (self.group <= 0 or self.group % GROUP_MULTIPLE):
            raise FormatError(
                f"groups of {self.group!r} are not possible. Use a positive multiple of {GROUP_MULTIPLE}, such as 32."
            )
        if self.scale is not None and (not isinstance(self.scale, Format) or self.scale.is_scaled):
            raise FormatError(f"a scale cannot be {self.scale!r}. Use a float format, such as Format(Float(5, 10)).")

    @property
    def is_scaled(self) -> bool:
        return isinstance(self.element, Int)

    @property
    def scale_element(self) -> Float:
        assert self.scale is not None and isinstance(self.scale.element, Float), f"{self} has no scale"
        return self.scale.element

    def with_default_scale(self, scale: "Format") -> "Format":
        return replace(self, scale=scale) if self.is_scaled and self.scale is None else self

    def groups(self, columns: int) -> int:
        """The number of scales in a row."""
        return 1 if self.group is None else -(-columns // self.group)

    def bits_per_element(self, columns: int) -> float:
        """With its share of a scale, in a row of so many."""
        sharing = max(min(self.group or columns, columns), 1)
        return self.element.bits + (self.scale_element.bits / sharing if self.is_scaled else 0)

    def nbytes(self, rows: int, columns: int) -> int:
        """The size of a matrix's codes and scales, with no padding."""
        scale_bits = self.groups(columns) * self.scale_element.bits if self.is_scaled else 0
        return rows * -(-(columns * self.element.bits + scale_bits) // 8)

    def __str__(self) -> str:
        return f"{self.element}_g{self.group}" if self.group else str(self.element)


F32: Final = Format(Float(8, 23))
F16: Final = Format(Float(5, 10))
BF16: Final = Format(Float(8, 7))
