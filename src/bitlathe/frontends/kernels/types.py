"""The types of elements, by their names in NumPy, and the types of arrays."""

from dataclasses import dataclass
from typing import Final

from bitlathe.ir import types
from bitlathe.ir.expr import Expr
from bitlathe.ir.printer import show
from bitlathe.ir.types import DType

ELEMENTS: Final = {dtype.numpy_name: dtype for dtype in vars(types).values() if isinstance(dtype, DType)}


@dataclass(frozen=True, slots=True, repr=False)
class ArrayType:
    dtype: DType
    shape: tuple[Expr, ...]

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(show, self.shape))}]"
