"""`Tile`: what every number, block and array is to the author of a kernel, and `Type`, that of its elements."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Final, NoReturn

import numpy as np

from bitlathe.errors import KernelError
from bitlathe.formats.format import Format
from bitlathe.formats.names import parse_format, weight_format
from bitlathe.frontends.kernels import moves, numbers
from bitlathe.frontends.kernels.formats import rounded
from bitlathe.frontends.kernels.layouts import Layout, unwrapped
from bitlathe.frontends.kernels.ndarray import NDArray
from bitlathe.frontends.kernels.reads import now
from bitlathe.frontends.kernels.types import ELEMENTS, ArrayType
from bitlathe.frontends.kernels.ufuncs import UFUNCS
from bitlathe.frontends.kernels.values import (
    Item,
    Values,
    as_extents,
    as_type,
    as_values,
    assign,
    describe,
    elementwise,
    product,
    update,
)
from bitlathe.frontends.kernels.writer import Point, is_writing, writer
from bitlathe.ir.expr import Const, Expr, static
from bitlathe.ir.types import DType, f32, float_type, i64

MARK: Final = "\0"  # Around the number of a value in an f-string.


def _in_place(*ufuncs: np.ufunc) -> list[Any]:
    return [lambda self, other, f=UFUNCS[ufunc]: self._updated(f, as_items((self, other))[1]) for ufunc in ufuncs]


class Tile(NDArray):
    """A number or an array whose values are known only when the kernel runs. Operators and subscripts are NumPy's."""

    def __init__(self, values: Values) -> None:
        self._unread, self._made = values, now()

    @property
    def shape(self) -> tuple["int | Tile", ...]:
        return tuple(static(n) if isinstance(n, Const) else Tile(Values(n)) for n in self._unread.shape)

    @property
    def dtype(self) -> "Type":
        return Type(self._unread.dtype)

    def pad(self, *shape: Any, fill: Any = 0) -> "Tile":
        """The tile, grown to `shape`. Past the edges of what it was cut from, it is `fill` and takes no stores."""
        return _tile(moves.padded(self._values, as_shape(shape[0] if len(shape) == 1 else shape), as_item(fill)))

    def map(self, layout: Layout) -> "Tile":
        """The same values, dealt to the threads by a layout."""
        return _tile(moves.mapped(self._values, unwrapped(layout)))

    def convert(self, dtype: Any) -> "Tile":
        """The same values in another type. Or rounded to a format, and then read as f32 as a quantised weight is."""
        wanted = _type_or_format(dtype)
        return converted(self, wanted) if isinstance(wanted, DType) else Tile(rounded(self._values, wanted))

    def bitcast(self, dtype: Any) -> "Tile":
        """The same bits, as another type of the same width."""
        own, wanted = self._values.dtype, as_dtype(dtype)
        if own.bits != wanted.bits:
            raise KernelError(
                f"{own} has {own.bits} bits and {wanted} has {wanted.bits}. Convert it, or shift and mask."
            )
        return applying(lambda x: x.bitcast(wanted), self)

    def __getitem__(self, key: Any) -> "Tile":
        return _tile(moves.subscripted(self._values, as_key(key)), (self, key))

    def __setitem__(self, key: Any, value: Any) -> None:
        item = as_item(value)
        if isinstance(value, Place) and value._subscript and all(map(operator.is_, value._subscript, (self, key))):
            if value._store_back:
                return value._store_back()
            if value._unread.is_view:
                return None  # It is this very memory.
        return assign(self[key]._values, item)

    __iadd__, __isub__, __imul__, __itruediv__ = _in_place(np.add, np.subtract, np.multiply, np.divide)
    __ifloordiv__, __imod__, __ipow__ = _in_place(np.floor_divide, np.remainder, np.power)
    __iand__, __ior__, __ixor__ = _in_place(np.bitwise_and, np.bitwise_or, np.bitwise_xor)
    __ilshift__, __irshift__ = _in_place(np.left_shift, np.right_shift)

    def __imatmul__(self, other: Any) -> "Tile":
        return self._updated(lambda _, product: product, as_item(self @ other))

    def __bool__(self) -> bool:
        if is_writing() and not self.shape and writer().scope.proves(numbers.as_condition(self._values.expr)):
            return True  # So tuples of symbolic sizes can be equal.
        raise KernelError("this value is known only at run time. Use lang.where, or `if` in a @lang.kernel.")

    def __index__(self) -> NoReturn:
        raise KernelError(
            "Python needs a constant here, but this value is known only at run time. "
            "Use lang's own functions on it, and pass any array that it indexes as an argument."
        )

    __float__ = __index__

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        self.__index__()

    def __format__(self, spec: str) -> str:
        formatted = writer().formatted
        formatted.append((self, spec))
        return f"{MARK}{len(formatted) - 1}{MARK}"

    def __repr__(self) -> str:
        return f"Tile({describe(self._unread)})"

    @property
    def _values(self) -> Values:
        if is_writing() and not self._unread.is_view:
            writer().reads.use(self._unread.expr, self._made, writer().source)
        return self._unread

    def _apply(self, name: str, function: Callable[..., Values], *operands: Any) -> Any:
        return _tile(function(*as_items(operands)))

    def _matmul(self, a: Any, b: Any) -> "Tile":
        return Tile(product(as_values(as_item(a)), as_values(as_item(b))))

    def _updated(self, function: Callable[..., Expr], operand: Item) -> "Tile":
        """The result of `+=` or its kin. A tile that is not memory gives a new value."""
        return Tile(elementwise(function, self._values, operand))


class Place(Tile):
    """A tile that stands for memory, so that `+=` and its kin update that, in plain functions too.

    Python runs `x[key] += y` as `x[key] = x[key].__iadd__(y)`. A view is updated by the operator. Any other subscript
    is a copy, as in NumPy, so its update waits for the assignment, which finds it here.
    """

    def __init__(
        self, values: Values, subscript: tuple[Tile, Any] | None = None, store_back: Callable[[], None] | None = None
    ) -> None:
        super().__init__(values)
        self._subscript, self._store_back = subscript, store_back

    def _updated(self, function: Callable[..., Expr], operand: Item) -> Tile:
        store = partial(update, self._values, function, operand)
        if self._unread.is_view:
            store()
            return self
        result = elementwise(function, self._values, operand)
        return Tile(result) if self._store_back else Place(result, self._subscript, store)


def _tile(values: Values, subscript: tuple[Tile, Any] | None = None) -> Tile:
    return Place(values, subscript) if values.is_view or values.place is not None else Tile(values)


@dataclass(frozen=True, slots=True, repr=False)
class Type:
    """An element's type. `f32(x)` converts, and `f32[m, n]` is the type of an array."""

    _dtype: DType

    def __call__(self, value: Any) -> Tile:
        return converted(value, self._dtype)

    def __getitem__(self, shape: Any) -> ArrayType:
        return ArrayType(self._dtype, as_shape(shape))

    def __repr__(self) -> str:
        return str(self._dtype)


def as_dtype(given: Any) -> DType:
    """An element type from one of ours, of NumPy's or of PyTorch's, or from the name of one."""
    if isinstance(given, Type):
        return given._dtype
    name = given.__name__ if isinstance(given, type) else str(given).removeprefix("torch.")
    known = ELEMENTS | {str(dtype): dtype for dtype in ELEMENTS.values()} | {"float": f32, "int": i64}
    if name not in known:
        raise KernelError(f"{given!r:.40} is no type of element. Use one of {', '.join(map(str, ELEMENTS.values()))}.")
    return known[name]


def _type_or_format(given: Any) -> DType | Format:
    """A format with no group and no parts rounds each element alone, unless its name asks for a scale in each row."""
    if not isinstance(given, Format):
        try:
            return as_dtype(given)
        except KernelError:
            if not isinstance(given, str):
                raise
    format, scaled = parse_format(given), weight_format(given)
    if format.element.is_wide:
        return float_type(format.element)
    if format.rotation or not format.element.is_scalar:
        raise KernelError(f"a kernel cannot round to {format}. Pass a weight that `quantize` has made in it.")
    is_by_row = isinstance(given, str) and given.strip().lower().endswith("_row")
    return scaled if format.group or format.parts or is_by_row else format


def as_item(value: Any) -> Item:
    if isinstance(value, Tile):
        return value._values
    value = value.item() if isinstance(value, np.generic | np.ndarray) and not value.ndim else value
    if isinstance(value, bool | int | float):
        return value
    if hasattr(type(value), "_as_tile"):  # An array of a function that is being traced.
        return as_item(value._as_tile())
    remedy = "Pass it as an argument." if hasattr(value, "shape") else "Use one of those."
    raise KernelError(f"a {type(value).__name__} is not a number or a tile. {remedy}")


def as_items(operands: Sequence[Any]) -> list[Item]:
    """The operands of one operation. NumPy's scalars are as weak as Python's, except beside an array of integers."""
    items = [*map(as_item, operands)]
    blocks = [item.expr for item in items if isinstance(item, Values)]
    if any(x.dtype.is_float for x in blocks) or not any(map(numbers.is_typed_integer, blocks)):
        return items
    pairs = zip(operands, items, strict=True)
    return [as_type(item, as_dtype(x.dtype)) if isinstance(x, np.number) else item for x, item in pairs]


def as_key(key: Any) -> list[Any]:
    """The parts of a subscript, with items in the place of its numbers and tiles."""

    def plain(part: Any) -> Any:
        if isinstance(part, slice):
            return slice(*map(plain, (part.start, part.stop, part.step)))
        return part if part is None or part is ... else as_item(part)

    return [*map(plain, key if isinstance(key, tuple) else (key,))]


def applying(function: Callable[..., Expr], *operands: Any) -> Tile:
    return Tile(elementwise(function, *as_items(operands)))


def converted(value: Any, dtype: DType) -> Tile:
    return Tile(as_type(as_item(value), dtype))


def as_shape(shape: Any) -> Point:
    return as_extents([*map(as_item, shape if isinstance(shape, tuple | list) else (shape,))])
