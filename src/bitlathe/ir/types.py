"""The types of values in kernels: scalars and vectors of them."""

from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Any, Final

import numpy as np

from bitlathe.formats.elements import Element, extended_type
from bitlathe.locks import cached_property


class Kind(Enum):
    __hash__ = object.__hash__  # Enum's own is written in Python.

    BOOL = "bool"
    INT = "i"
    UINT = "u"
    FLOAT = "f"
    BFLOAT = "bf"
    E4M3 = "e4m3"  # It has no infinity.
    E5M2 = "e5m2"


_EXTENDED: Final = {Kind.BFLOAT: "bfloat16", Kind.E4M3: "float8_e4m3fn", Kind.E5M2: "float8_e5m2"}


class _Interning(type):
    """Equal types are one object, as they are compared at every step of every pass."""

    def __call__(cls, kind: Kind, bits: int, lanes: int = 1) -> Any:
        key = kind, bits, lanes
        return _TYPES.get(key) or _TYPES.setdefault(key, super().__call__(kind, bits, lanes))


_TYPES: Final[dict[tuple[Kind, int, int], "DType"]] = {}


@dataclass(frozen=True, eq=False)
class DType(metaclass=_Interning):
    kind: Kind
    bits: int
    lanes: int = 1

    def vector(self, lanes: int) -> "DType":
        return _TYPES.get((self.kind, self.bits, lanes)) or DType(self.kind, self.bits, lanes)

    @cached_property
    def scalar(self) -> "DType":
        return self.vector(1)

    @cached_property
    def is_float(self) -> bool:
        return self.kind is Kind.FLOAT or self.kind in _EXTENDED

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in (Kind.INT, Kind.UINT)

    @cached_property
    def nbytes(self) -> int:
        return max(self.bits // 8, 1) * self.lanes  # A truth value takes a byte.

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return extended_type(self.numpy_name) if self.kind in _EXTENDED else np.dtype(self.numpy_name)

    @property
    def numpy_name(self) -> str:
        plain = {Kind.FLOAT: "float", Kind.INT: "int", Kind.UINT: "uint"}.get(self.kind)
        return f"{plain}{self.bits}" if plain else _EXTENDED.get(self.kind, "bool")

    @cached_property
    def least(self) -> int:
        """The lowest value of this integer type."""
        return -(1 << self.bits - 1) if self.kind is Kind.INT else 0

    def holds(self, lowest: int, highest: int) -> bool:
        """Whether every integer in the closed range is a value of this integer type."""
        return self.least <= lowest and highest < self.least + (1 << self.bits)

    def wrapped(self, value: int) -> int:
        """The value of this integer type that has the same low bits."""
        return (value - self.least) % (1 << self.bits) + self.least

    def __reduce__(self) -> tuple[Any, ...]:
        return DType, (self.kind, self.bits, self.lanes)

    def __str__(self) -> str:
        name = "bool" if self.kind is Kind.BOOL else f"{self.kind.value}{self.bits}"
        name = f"f8{self.kind.value}" if self.is_float and self.bits == 8 else name
        return name if self.lanes == 1 else f"{name}x{self.lanes}"


boolean: Final = DType(Kind.BOOL, 1)
i8: Final = DType(Kind.INT, 8)
i16: Final = DType(Kind.INT, 16)
i32: Final = DType(Kind.INT, 32)
i64: Final = DType(Kind.INT, 64)  # The type of every index and size.
u8: Final = DType(Kind.UINT, 8)
u16: Final = DType(Kind.UINT, 16)
u32: Final = DType(Kind.UINT, 32)
u64: Final = DType(Kind.UINT, 64)
f16: Final = DType(Kind.FLOAT, 16)
bf16: Final = DType(Kind.BFLOAT, 16)
f8e4m3: Final = DType(Kind.E4M3, 8)
f8e5m2: Final = DType(Kind.E5M2, 8)
f32: Final = DType(Kind.FLOAT, 32)
f64: Final = DType(Kind.FLOAT, 64)

# Around this f32, neighbouring values are 1 apart: its low bits are an integer, for 2**22 either way.
SHIFTER: Final = 1.5 * 2**23


@cache
def llvm_type(dtype: DType) -> str:
    """A type in LLVM's spelling. Narrow floats are held as integers: nothing but a cast ever looks inside them."""
    scalar = {f32: "float", f64: "double"}.get(dtype.scalar, f"i{dtype.bits}")
    return scalar if dtype.lanes == 1 else f"<{dtype.lanes} x {scalar}>"


def float_type(element: Element) -> DType:
    """The IR's type for a format's element, which must be f32, f16 or bf16."""
    return next(dtype for dtype in (f32, f16, bf16) if str(dtype) == str(element))


def promoted(*dtypes: DType) -> DType:
    """The type that NumPy gives to arithmetic on arrays of these. bf16 ranks beside f16, and the two meet in f32."""
    dtypes = tuple(f32 if dtype in (f8e4m3, f8e5m2) else dtype for dtype in dtypes)  # They are only for storage.
    common = np.result_type(*((f16 if dtype == bf16 else dtype).numpy for dtype in dtypes))
    if common == np.float16 and bf16 in dtypes:
        return f32 if f16 in dtypes else bf16
    return boolean if common.kind == "b" else DType(Kind(common.kind), 8 * common.itemsize)
