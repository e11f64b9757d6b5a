"""The types of elements, by their names in NumPy, and the types of arrays."""

from dataclasses import dataclass
from typing import Final

from bitlathe.ir import types
from bitlathe.ir.expr import Expr
from bitlathe.ir.printer import show
from bitlathe.ir.types import DType

_NUMPY_NAMES: Final = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint"}
ELEMENTS: Final = {"bool": types.boolean} | {
    f"{_NUMPY_NAMES[dtype.kind.value]}{dtype.bits}": dtype
    for dtype in vars(types).values()
    if isinstance(dtype, DType) and dtype != types.boolean
}


@dataclass(frozen=True, slots=True, repr=False)
class ArrayType:
    dtype: DType
    shape: tuple[Expr, ...]

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(show, self.shape))}]"
