"""What one code stands for: an integer, a float or an entry of a table."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Final, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from bitlathe.errors import FormatError
from bitlathe.locks import cached_property

Specials: TypeAlias = Literal["ieee", "fn", "fnuz", "none"]

_WIDE_FLOATS: Final = {(8, 23): "f32", (5, 10): "f16", (8, 7): "bf16"}
_USUAL_SPECIALS: Final[dict[tuple[int, int], Specials]] = {
    **dict.fromkeys(_WIDE_FLOATS, "ieee"),
    (5, 2): "ieee",
    (4, 3): "fn",
    (8, 0): "fn",
}


def bfloat16() -> np.dtype[Any]:
    import ml_dtypes  # It takes most of a second to import, and a warm start needs none of it.

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def whole(value: object, name: str) -> int:
    """NumPy's integers as Python's. Anything else is refused."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise FormatError(f"{name} is {value!r:.40}. Use a whole number.")
    return int(value)


@dataclass(frozen=True)
class Int:
    """An integer of 1 to 8 bits. A signed one has the range of two's complement."""

    bits: int
    _: KW_ONLY
    signed: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "bits", whole(self.bits, "bits"))
        if not 1 <= self.bits <= 8:
            raise FormatError(f"integers of {self.bits} bits are not implemented. Use 1 to 8 bits.")
        if not isinstance(self.signed, bool):
            raise FormatError(f"signed is {self.signed!r:.40}. Use True or False.")

    @property
    def lowest(self) -> int:
        return -(1 << self.bits - 1) if self.signed else 0

    @property
    def highest(self) -> int:
        return self.lowest + (1 << self.bits) - 1

    def __str__(self) -> str:
        return f"{'' if self.signed else 'u'}int{self.bits}"


@dataclass(frozen=True)
class Float:
    """A float with a sign bit: any of 3 to 8 bits, or f16, bf16 or f32. `Float(8, 0)` is e8m0, which has no sign.

    `specials` says which codes are not numbers. With "ieee", the last exponent holds infinity and NaN. With "fn", only
    the last code is NaN. With "fnuz", NaN takes the place of -0, and the bias is one more. The default is "fn" for
    e4m3, "ieee" for e5m2, and "none" for the other small floats.
    """

    exponent: int
    mantissa: int
    _: KW_ONLY
    specials: Specials | None = None

    def __post_init__(self) -> None:
        widths = whole(self.exponent, "exponent"), whole(self.mantissa, "mantissa")
        usual = _USUAL_SPECIALS.get(widths, "none")
        for field, value in zip(("exponent", "mantissa", "specials"), (*widths, self.specials or usual), strict=True):
            object.__setattr__(self, field, value)
        is_small = self.exponent >= 1 and self.mantissa >= 0 and 2 <= sum(widths) <= 7
        if not is_small and widths not in _USUAL_SPECIALS:
            wide = ", ".join(f"Float{widths} for {name}" for widths, name in _WIDE_FLOATS.items())
            raise FormatError(f"Float{widths} is not implemented. Use 3 to 8 bits, the sign included, or {wide}.")
        possible = [kind for kind in get_args(Specials) if kind != "ieee" or self.exponent > 1] if is_small else [usual]
        if self.specials not in possible:
            choices = " or ".join(map(repr, possible))
            raise FormatError(f"Float{widths} cannot have specials={self.specials!r:.40}. Use {choices}.")

    @property
    def signed(self) -> bool:
        return (self.exponent, self.mantissa) != (8, 0)

    @property
    def bits(self) -> int:
        return self.signed + self.exponent + self.mantissa

    @property
    def bias(self) -> int:
        return (1 << self.exponent - 1) - (self.specials != "fnuz")

    @property
    def last_finite_code(self) -> int:
        reserved = {"ieee": 1 << self.mantissa, "fn": 1}.get(str(self.specials), 0)
        return (1 << self.exponent + self.mantissa) - 1 - reserved

    @property
    def largest(self) -> float:
        return self.magnitude(self.last_finite_code)

    def magnitude(self, code: int) -> float:
        """The value of a finite code that has no sign bit."""
        exponent, fraction = divmod(code, 1 << self.mantissa)
        if exponent == 0 and self.signed:
            return math.ldexp(fraction, 1 - self.bias - self.mantissa)
        return math.ldexp((1 << self.mantissa) + fraction, exponent - self.bias - self.mantissa)

    @property
    def numpy(self) -> np.dtype[Any]:
        assert self.bits > 8, "a small float is held as its code"
        return bfloat16() if str(self) == "bf16" else np.dtype(f"float{self.bits}")

    def __str__(self) -> str:
        widths = self.exponent, self.mantissa
        if widths in _WIDE_FLOATS:
            return _WIDE_FLOATS[widths]
        suffix = "" if self.specials == _USUAL_SPECIALS.get(widths, "none") else self.specials
        return f"fp{self.bits}_e{self.exponent}m{self.mantissa}{suffix}" if self.signed else "e8m0"


@dataclass(frozen=True)
class Table:
    """Any 2 to 256 values, as f32 and in any order. A code is a position in the table."""

    values: Sequence[float]

    def __post_init__(self) -> None:
        try:
            given = np.asarray(self.values)
        except (TypeError, ValueError, RuntimeError):
            given = np.asarray(None)
        if given.ndim != 1 or given.dtype.kind not in "fiu":
            raise FormatError(f"a table is {self.values!r:.80}. Use a flat list of numbers, such as [-1, 0, 1].")
        if not 2 <= len(given) <= 256:
            raise FormatError(f"a table has {len(given)} values. Use 2 to 256.")
        if not (np.abs(given) < 1e30).all() or np.ptp(given.astype(np.float32)) < 1e-30:
            raise FormatError(f"a table is {self.values!r:.80}. Use values that differ, and are finite and below 1e30.")
        object.__setattr__(self, "values", tuple(given.astype(np.float32).tolist()))

    @property
    def bits(self) -> int:
        return (len(self.values) - 1).bit_length()

    @cached_property
    def step(self) -> float | None:
        """What each value adds to the one before it, if that is always the same, and positive."""
        steps = np.diff(self.values)
        return float(steps[0]) if steps[0] > 0 and (steps == steps[0]).all() else None

    def __str__(self) -> str:
        """A built-in table's name, or else its length and a digest of its values."""
        digest = hashlib.sha256((np.array(self.values, "<f4") + 0).tobytes()).hexdigest()  # Adding 0 makes -0 into 0.
        return next((name for name, each in TABLES.items() if each == self), f"table{len(self.values)}_{digest[:12]}")


Element: TypeAlias = Int | Float | Table

# fmt: off
TABLES: Final = {
    "binary": Table([-1, 1]),
    "ternary": Table([-1, 0, 1]),
    "nf4": Table([
        -1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0,
        0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1,
    ]),
    "iq4": Table([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]),
    "fixed8": Table([code / 64 for code in range(-128, 128)]),
}
# fmt: on
E8M0: Final = Float(8, 0)


def code_values(element: Element) -> NDArray[np.float32]:
    """The value of every code of an element of at most 8 bits.

    An integer's code is its distance from the lowest, and a float's is its bits. Codes past the end of a table go on by
    its step if it has one, as TQ2_0's fourth code does, and otherwise repeat its last value.
    """
    count = 1 << element.bits
    if isinstance(element, Int):
        return np.arange(element.lowest, element.highest + 1, dtype=np.float32)
    if isinstance(element, Table):
        spare = element.values[-1] + (element.step or 0) * np.arange(1, count - len(element.values) + 1)
        return np.concatenate([element.values, spare]).astype(np.float32)
    finite = element.last_finite_code + 1
    values = np.full(count >> element.signed, np.nan, np.float32)
    values[:finite] = [element.magnitude(code) for code in range(finite)]
    if element.specials == "ieee":
        values[finite] = np.inf
    if element.signed:
        values = np.concatenate([values, -values])
    if element.specials == "fnuz":
        values[count // 2] = np.nan
    return values
