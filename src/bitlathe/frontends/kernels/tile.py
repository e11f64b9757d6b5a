"""`Tile`: what every number, block and array is to the author of a kernel, and `Type`, that of its elements."""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, Final, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from bitlathe.errors import KernelError
from bitlathe.frontends.kernels import moves, numbers
from bitlathe.frontends.kernels.layouts import Layout, unwrapped
from bitlathe.frontends.kernels.reads import now
from bitlathe.frontends.kernels.types import ELEMENTS, ArrayType
from bitlathe.frontends.kernels.values import (
    Item,
    Values,
    as_index,
    as_values,
    assign,
    axes_for,
    describe,
    elementwise,
    product,
    reduced,
    update,
)
from bitlathe.frontends.kernels.writer import Point, is_writing, writer
from bitlathe.ir.affine import bounds
from bitlathe.ir.expr import Const, Expr, Op, flatten, lift, maximum, static, unflatten
from bitlathe.ir.functions import fabs
from bitlathe.ir.simplify import simplify
from bitlathe.ir.types import DType, boolean, f32, i64

MARK: Final = "\0"  # Around the number of a value in an f-string.
Axes = int | tuple[int, ...] | None


def _operator(function: Callable[..., Expr], is_reflected: bool = False) -> Callable[["Tile", Any], "Tile"]:
    return lambda self, other: applying(function, *((other, self) if is_reflected else (self, other)))


def _both(op: Op) -> tuple[Callable[["Tile", Any], "Tile"], Callable[["Tile", Any], "Tile"]]:
    return _operator(partial(numbers.arithmetic, op)), _operator(partial(numbers.arithmetic, op), is_reflected=True)


class Tile:
    """A number or an array whose values are known only when the kernel runs. Operators and subscripts are NumPy's."""

    __array_ufunc__ = None  # NumPy's scalars then leave their operators to ours.

    def __init__(self, values: Values) -> None:
        self._unread, self._made = values, now()

    @property
    def shape(self) -> tuple["int | Tile", ...]:
        return tuple(static(extent) if isinstance(extent, Const) else Tile(Values(extent)) for extent in self._shape)

    @property
    def dtype(self) -> "Type":
        return Type(self._unread.dtype)

    @property
    def T(self) -> "Tile":
        values = self._values
        return _tile(values.reindexed(values.axes[::-1], values.shape[::-1], values.axes))

    def reshape(self, *shape: Any) -> "Tile":
        given = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        rest, size = [n for n in given if not _is_free(n)], _size(self._shape)
        if len(rest) == len(given) - 1:
            free = Tile(Values(size // simplify(maximum(_size(as_shape(rest)), 1))))
            given = [free if _is_free(n) else n for n in given]
        if _size(new := as_shape(given)) is not size:
            raise KernelError(f"cannot reshape {describe(self._values)} to {shape}. Keep the number of its elements.")
        axes = axes_for(new)
        return _tile(self._values.reindexed(axes, new, simplify(unflatten(flatten(axes, new), self._shape))))

    def pad(self, *shape: Any, fill: Any = 0) -> "Tile":
        """The tile, grown to `shape`. Past the edges of what it was cut from, it is `fill` and takes no stores."""
        return _tile(moves.padded(self._values, as_shape(shape[0] if len(shape) == 1 else shape), as_item(fill)))

    def map(self, layout: Layout) -> "Tile":
        """The same values, dealt to the threads by a layout."""
        return _tile(moves.mapped(self._values, unwrapped(layout)))

    def convert(self, dtype: Any) -> "Tile":
        """The same values in another type."""
        return converted(self, as_dtype(dtype))

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> "Tile":
        return self._reduced(Op.ADD, axis, keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> "Tile":
        return self._reduced(Op.NAN_MAX, axis, keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> "Tile":
        return self._reduced(Op.NAN_MIN, axis, keepdims)

    def __getitem__(self, key: Any) -> "Tile":
        def plain(item: Any) -> Any:
            if isinstance(item, slice):
                return slice(*map(plain, (item.start, item.stop, item.step)))
            return item if item is None or item is ... else as_item(item)

        items = [*map(plain, key if isinstance(key, tuple) else (key,))]
        return _tile(moves.subscripted(self._values, items), (self, key))

    def __setitem__(self, key: Any, value: Any) -> None:
        item = as_item(value)
        if isinstance(value, Place) and value._subscript and all(map(operator.is_, value._subscript, (self, key))):
            if value._store_back:
                return value._store_back()
            if value._unread.is_view:
                return None  # It is this very memory.
        return assign(self[key]._values, item)

    def __len__(self) -> int:
        if not self.shape or not isinstance(length := self.shape[0], int):
            raise KernelError(f"{describe(self._values)} has no fixed length. Use its shape.")
        return length

    def __iter__(self) -> Iterator["Tile"]:
        return (self[index] for index in range(len(self)))

    def __matmul__(self, other: Any) -> "Tile":
        return Tile(product(self._values, as_values(as_item(other))))

    __add__, __radd__ = _both(Op.ADD)
    __sub__, __rsub__ = _both(Op.SUB)
    __mul__, __rmul__ = _both(Op.MUL)
    __truediv__, __rtruediv__ = _both(Op.DIV)
    __floordiv__, __rfloordiv__ = _both(Op.FLOOR_DIV)
    __mod__, __rmod__ = _both(Op.MOD)
    __and__, __rand__ = _both(Op.AND)
    __or__, __ror__ = _both(Op.OR)
    __xor__, __rxor__ = _both(Op.XOR)
    __lshift__, __rlshift__ = _both(Op.SHL)
    __rshift__, __rrshift__ = _both(Op.SHR)
    __lt__, __gt__ = _both(Op.LT)
    __le__, __ge__ = _both(Op.LE)
    __eq__, __ne__ = _both(Op.EQ)[0], _both(Op.NE)[0]  # type: ignore[assignment]
    __pow__, __rpow__ = _operator(numbers.power), _operator(numbers.power, is_reflected=True)

    def __neg__(self) -> "Tile":
        return applying(numbers.negated, self)

    def __pos__(self) -> "Tile":
        return self

    def __abs__(self) -> "Tile":
        return applying(fabs, self)

    def __invert__(self) -> "Tile":
        return applying(lambda x: ~x if x.dtype == boolean else numbers.arithmetic(Op.XOR, x, lift(-1, x.dtype)), self)

    def __bool__(self) -> bool:
        if is_writing() and not self._shape and writer().scope.proves(numbers.as_condition(self._values.expr)):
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
    def _shape(self) -> Point:
        return self._unread.shape

    @property
    def _values(self) -> Values:
        if is_writing() and not self._unread.is_view:
            writer().reads.use(self._unread.expr, self._made, writer().source)
        return self._unread

    def _reduced(self, op: Op, axis: Axes, keepdims: bool) -> "Tile":
        rank = len(self._shape)
        return Tile(
            reduced(op, self._values, range(rank) if axis is None else normalize_axis_tuple(axis, rank), keepdims)
        )


def _in_place(function: Callable[..., Expr]) -> Callable[["Place", Any], Tile]:
    return lambda self, other: self._updated(function, as_item(other))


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

    __iadd__, __isub__, __imul__, __itruediv__, __ifloordiv__, __imod__ = (
        _in_place(partial(numbers.arithmetic, op)) for op in (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.FLOOR_DIV, Op.MOD)
    )
    __iand__, __ior__, __ixor__, __ilshift__, __irshift__ = (
        _in_place(partial(numbers.arithmetic, op)) for op in (Op.AND, Op.OR, Op.XOR, Op.SHL, Op.SHR)
    )
    __ipow__ = _in_place(numbers.power)

    def __imatmul__(self, other: Any) -> Tile:
        return self._updated(lambda _, product: product, as_item(self @ other))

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


def as_item(value: Any) -> Item:
    if isinstance(value, Tile):
        return value._values
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, bool | int | float):
        return value
    if hasattr(type(value), "_as_tile"):  # An array of a function that is being traced.
        return as_item(value._as_tile())
    remedy = "Pass it as an argument." if hasattr(value, "shape") else "Use one of those."
    raise KernelError(f"a {type(value).__name__} is not a number or a tile. {remedy}")


def applying(function: Callable[..., Expr], *operands: Any) -> Tile:
    return Tile(elementwise(function, *map(as_item, operands)))


def converted(value: Any, dtype: DType) -> Tile:
    return applying(lambda x: numbers.converted(x, dtype), value)


def _size(shape: Point) -> Expr:
    return simplify(math.prod(shape, start=lift(1)))


def _is_free(extent: Any) -> bool:
    return isinstance(extent, Integral) and int(extent) == -1


def as_shape(shape: Any) -> Point:
    extents = tuple(as_index(as_item(n), "an extent") for n in (shape if isinstance(shape, tuple | list) else (shape,)))
    if any(bounds(extent).high < 0 for extent in extents):
        raise KernelError(f"the shape {shape} has a negative extent. Give each one in full.")
    return simplify(extents)
