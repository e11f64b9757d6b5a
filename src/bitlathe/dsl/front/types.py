"""The types that a kernel's author names."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Final

from bitlathe.errors import KernelError
from bitlathe.ir import types
from bitlathe.ir.expr import Expr
from bitlathe.ir.printer import show
from bitlathe.ir.types import DType

if TYPE_CHECKING:
    from bitlathe.dsl.front.tile import Tile

_NUMPY_NAMES: Final = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint"}
ELEMENTS: Final = {"bool": types.boolean} | {
    f"{_NUMPY_NAMES[dtype.kind.value]}{dtype.bits}": dtype
    for dtype in vars(types).values()
    if isinstance(dtype, DType) and dtype != types.boolean
}


@dataclass(frozen=True, slots=True, repr=False)
class Type:
    """An element's type. `f32(x)` converts, and `f32[m, n]` is the type of an array."""

    _dtype: DType

    def __call__(self, value: Any) -> "Tile":
        from bitlathe.dsl.front.tile import converted

        return converted(value, self._dtype)

    def __getitem__(self, shape: Any) -> "ArrayType":
        from bitlathe.dsl.front.tile import as_shape

        return ArrayType(self._dtype, as_shape(shape))

    def __repr__(self) -> str:
        return str(self._dtype)


@dataclass(frozen=True, slots=True, repr=False)
class ArrayType:
    dtype: DType
    shape: tuple[Expr, ...]

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(show, self.shape))}]"


def as_dtype(given: Any) -> DType:
    """One of ours, of NumPy's or of PyTorch's, or the name of one."""
    if isinstance(given, Type):
        return given._dtype
    name = given.__name__ if isinstance(given, type) else str(given).removeprefix("torch.")
    known = ELEMENTS | {str(dtype): dtype for dtype in ELEMENTS.values()} | {"float": types.f32, "int": types.i64}
    if name not in known:
        raise KernelError(f"{given!r:.40} is no type of element. Use one of {', '.join(map(str, ELEMENTS.values()))}.")
    return known[name]
