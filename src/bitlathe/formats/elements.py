"""What one code stands for: the interface of all elements, and the integers, floats and tables."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Final, Literal, TypeAlias, get_args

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
    return extended_type("bfloat16")


def extended_type(name: str) -> np.dtype[Any]:
    """One of the floats that NumPy itself lacks."""
    import ml_dtypes  # It takes most of a second to import, and a warm start needs none of it.

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


def whole(value: object, name: str) -> int:
    """NumPy's integers as Python's. Anything else is refused."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise FormatError(f"{name} is {value!r:.40}. Use a whole number.")
    return int(value)


def numbers(given: object, name: str, example: list[Any]) -> NDArray[np.float32]:
    """A user's list of numbers as f32. It must be nested as deeply as the `example`."""
    try:
        array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError):
        array = np.asarray(None)
    if array.ndim != np.ndim(example) or array.dtype.kind not in "fiu":
        kind = "a flat list of numbers" if np.ndim(example) == 1 else "lists of numbers, all of one length"
        raise FormatError(f"{name} is {given!r:.80}. Use {kind}, such as {example}.")
    if not (np.abs(array) < 1e30).all() or (array.size > 1 and np.ptp(array.astype(np.float32)) < 1e-30):
        raise FormatError(f"{name} is {given!r:.80}. Use values that differ, and are finite and below 1e30.")
    return array.astype(np.float32)


class Element(ABC):
    """How codes become values, before any scale. A code has `bits` bits, and stands for `size` neighbours in a row.

    A value is found by its *index* in the element's `table`. For a number, the index is the code itself.
    """

    if TYPE_CHECKING:  # Some have it as a field.

        @property
        def bits(self) -> int: ...

    @abstractmethod
    def table(self) -> NDArray[np.float32]:
        """The value of every index."""

    @property
    def is_wide(self) -> bool:
        """Whether it is a float of 16 bits or more, which is held as itself and has no table."""
        return False

    @property
    def is_scalar(self) -> bool:
        """Whether a code by itself gives one value, and the nearest code can be found without a search."""
        return True

    @property
    def size(self) -> int:
        return 1

    @property
    def run(self) -> int:
        """The neighbours whose codes are chosen together. A row's codes are those of whole runs."""
        return self.size

    @property
    def index_bits(self) -> int:
        return self.bits

    def code_count(self, columns: int) -> int:
        return -(-columns // self.run) * self.run // self.size

    def stored_bits(self, codes: int) -> int:
        """The bits that so many codes take when they follow each other."""
        return codes * self.bits

    def levels(self, codes: NDArray[Any]) -> NDArray[np.float32]:
        """The values of some rows of codes."""
        return codes.astype(np.float32) if self.is_wide else np.asarray(code_values(self)[codes])


@dataclass(frozen=True)
class Int(Element):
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

    def table(self) -> NDArray[np.float32]:
        """A code is its integer's distance from the lowest."""
        return np.arange(self.lowest, self.highest + 1, dtype=np.float32)

    def __str__(self) -> str:
        return f"{'' if self.signed else 'u'}int{self.bits}"


@dataclass(frozen=True)
class Float(Element):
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
    def is_wide(self) -> bool:
        return self.bits > 8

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

    def table(self) -> NDArray[np.float32]:
        """A code is the float's bits."""
        count, finite = 1 << self.bits, self.last_finite_code + 1
        values = np.full(count >> self.signed, np.nan, np.float32)
        values[:finite] = [self.magnitude(code) for code in range(finite)]
        if self.specials == "ieee":
            values[finite] = np.inf
        if self.signed:
            values = np.concatenate([values, -values])
        if self.specials == "fnuz":
            values[count // 2] = np.nan
        return values

    @property
    def numpy(self) -> np.dtype[Any]:
        assert self.is_wide, "a small float is held as its code"
        return bfloat16() if str(self) == "bf16" else np.dtype(f"float{self.bits}")

    def __str__(self) -> str:
        widths = self.exponent, self.mantissa
        if widths in _WIDE_FLOATS:
            return _WIDE_FLOATS[widths]
        suffix = "" if self.specials == _USUAL_SPECIALS.get(widths, "none") else self.specials
        return f"fp{self.bits}_e{self.exponent}m{self.mantissa}{suffix}" if self.signed else "e8m0"


@dataclass(frozen=True)
class Table(Element):
    """Any 2 to 256 values, as f32 and in any order. A code is a position in the table."""

    values: Sequence[float]

    def __post_init__(self) -> None:
        given = numbers(self.values, "a table", [-1, 0, 1])
        if not 2 <= len(given) <= 256:
            raise FormatError(f"a table has {len(given)} values. Use 2 to 256.")
        object.__setattr__(self, "values", tuple(given.tolist()))

    @property
    def bits(self) -> int:
        return (len(self.values) - 1).bit_length()

    @cached_property
    def step(self) -> float | None:
        """What each value adds to the one before it, if that is always the same, and positive."""
        steps = np.diff(self.values)
        return float(steps[0]) if steps[0] > 0 and (steps == steps[0]).all() else None

    def table(self) -> NDArray[np.float32]:
        """Codes past its end go on by its step if it has one, as TQ2_0's fourth does, or else repeat the last value."""
        spare = self.values[-1] + (self.step or 0) * np.arange(1, (1 << self.bits) - len(self.values) + 1)
        return np.concatenate([self.values, spare]).astype(np.float32)

    def __str__(self) -> str:
        """A built-in table's name, or else its length and a digest of its values."""
        digest = hashlib.sha256((np.array(self.values, "<f4") + 0).tobytes()).hexdigest()  # Adding 0 makes -0 into 0.
        return next((name for name, each in TABLES.items() if each == self), f"table{len(self.values)}_{digest[:12]}")


# fmt: off
TABLES: Final = {
    "binary": Table([-1, 1]),
    "ternary": Table([-1, 0, 1]),
    "nf4": Table([
        -1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0,
        0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1,
    ]),
    "iq4": Table([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]),
    # The least error on normal values, among integers that a CPU sums in 16 bits.
    "normal4": Table([-29, -22, -17, -13, -10, -7, -4, -1, 1, 4, 7, 10, 13, 17, 22, 29]),
    "normal5": Table([
        -32, -26, -22, -19, -17, -15, -13, -11, -9, -7, -6, -5, -4, -2, -1, 0,
        1, 2, 3, 4, 5, 6, 7, 9, 11, 13, 15, 17, 19, 22, 26, 31,
    ]),
    "fixed8": Table([code / 64 for code in range(-128, 128)]),
}
# fmt: on
E8M0: Final = Float(8, 0)


@lru_cache(maxsize=256)
def code_values(element: Element) -> NDArray[np.float32]:
    """An element's table, which is made once and is read-only."""
    values = element.table()
    values.flags.writeable = False
    return values


def declared_values(element: Element) -> NDArray[np.float32]:
    """An element's table without the spare codes past a `Table`'s end, which are decoded but never written."""
    return code_values(element)[: len(element.values) if isinstance(element, Table) else None]
