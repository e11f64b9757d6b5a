"""The types of values in kernels: scalars and vectors of them."""

from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Any, Final

import numpy as np

from bitlathe.formats.elements import Element, bfloat16
from bitlathe.locks import cached_property


class Kind(Enum):
    __hash__ = object.__hash__  # Enum's own is written in Python.

    BOOL = "bool"
    INT = "i"
    UINT = "u"
    FLOAT = "f"
    BFLOAT = "bf"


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
        return self.kind in (Kind.FLOAT, Kind.BFLOAT)

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in (Kind.INT, Kind.UINT)

    @cached_property
    def nbytes(self) -> int:
        return max(self.bits // 8, 1) * self.lanes  # A truth value takes a byte.

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.kind is Kind.BOOL:
            return np.dtype(np.bool_)
        return bfloat16() if self.kind is Kind.BFLOAT else np.dtype(f"{self.kind.value}{self.bits // 8}")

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
f32: Final = DType(Kind.FLOAT, 32)
f64: Final = DType(Kind.FLOAT, 64)

# Around this f32, neighbouring values are 1 apart: its low bits are an integer, for 2**22 either way.
SHIFTER: Final = 1.5 * 2**23


@cache
def llvm_type(dtype: DType) -> str:
    """A type in LLVM's spelling. 16-bit floats are held as integers: nothing but a cast ever looks inside them."""
    scalar = {f32: "float", f64: "double"}.get(dtype.scalar, f"i{dtype.bits}")
    return scalar if dtype.lanes == 1 else f"<{dtype.lanes} x {scalar}>"


def float_type(element: Element) -> DType:
    """The IR's type for a format's element, which must be f32, f16 or bf16."""
    return next(dtype for dtype in (f32, f16, bf16) if str(dtype) == str(element))


def promoted(*dtypes: DType) -> DType:
    """The type that NumPy gives to arithmetic on arrays of these. bf16 ranks beside f16, and the two meet in f32."""
    common = np.result_type(*((f16 if dtype == bf16 else dtype).numpy for dtype in dtypes))
    if common == np.float16 and bf16 in dtypes:
        return f32 if f16 in dtypes else bf16
    return boolean if common.kind == "b" else DType(Kind(common.kind), 8 * common.itemsize)
