"""NumPy's operators, methods and functions, written once for tiles and for the arrays of a traced function."""

import inspect
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any, ClassVar, Final, NoReturn, Self, TypeVar, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from bitlathe.errors import KernelError
from bitlathe.frontends.kernels import moves, order
from bitlathe.frontends.kernels.numbers import as_term
from bitlathe.frontends.kernels.ufuncs import UFUNCS
from bitlathe.frontends.kernels.values import Axes, Values, as_type, averaged, chosen, elementwise, reduced
from bitlathe.ir.expr import Op

Method = TypeVar("Method", bound=Callable[..., Any])


_METHODS: Final = np.sum, np.mean, np.var, np.max, np.min, np.argmax, np.argmin, np.argsort, np.cumsum


def _refusing_other_arguments(function: Method, name: str = "") -> Method:
    """Wrap a function so that it refuses, by name, the arguments that only NumPy's own takes."""

    @wraps(function)
    def checked(self: "NDArray", *arguments: Any, **options: Any) -> Any:
        try:
            inspect.signature(function).bind(self, *arguments, **options)
        except TypeError:
            self._refuse(f"{name or function.__name__} with {', '.join(options) or 'these arguments'}")
        return function(self, *arguments, **options)

    return cast(Method, checked)


def _clip(_: "NDArray", x: Any, a_min: Any = None, a_max: Any = None) -> Any:
    raised = x if a_min is None else np.maximum(x, a_min)
    return raised if a_max is None else np.minimum(raised, a_max)


def _method(name: str) -> Callable[..., Any]:
    return lambda _, x, *arguments, **options: getattr(x, name)(*arguments, **options)


class NDArray(NDArrayOperatorsMixin):
    """An array whose operations are functions of lazy `Values`. A subclass decides when those are computed."""

    # Each takes the array that NumPy dispatched on, and then the arguments of the call.
    _functions: ClassVar[dict[Callable[..., Any], Callable[..., Any]]] = {
        **{function: _method(function.__name__) for function in _METHODS},
        np.sort: lambda _, x, axis=-1: x._sorted(axis),
        np.reshape: lambda _, x, shape: x.reshape(shape),
        np.transpose: lambda _, x, axes=None: x.transpose(axes),
        np.swapaxes: lambda _, x, axis1, axis2: x.swapaxes(axis1, axis2),
        np.shape: lambda _, x: x.shape,
        np.ndim: lambda _, x: x.ndim,
        np.where: lambda self, holds, x, y: self._apply("where", partial(elementwise, chosen), holds, x, y),
        np.clip: _clip,
    }

    @abstractmethod
    def _apply(self, name: str, function: Callable[..., Values], *operands: Any) -> Self:
        """The array that `function` makes from the operands, which it is given as `Values` and Python's numbers."""

    def _calculate(self, name: str, function: Callable[..., Values], *operands: Any) -> Self:
        """`_apply` for arithmetic, whose result is f32 where the operands are 16-bit floats."""
        return self._apply(name, function, *operands)

    @abstractmethod
    def _matmul(self, a: Any, b: Any) -> Any: ...

    @abstractmethod
    def __getitem__(self, key: Any) -> Any: ...

    @property
    @abstractmethod
    def shape(self) -> tuple[Any, ...]: ...

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def T(self) -> Self:
        return self.transpose()

    def transpose(self, *axes: Any) -> Self:
        moved = np.empty(range(self.ndim)).transpose(*axes).shape  # NumPy checks the axes, on an empty array.
        return self._apply("transposed", partial(moves.transposed, order=moved), self)

    def swapaxes(self, first: int, second: int) -> Self:
        return self.transpose(np.empty(range(self.ndim)).swapaxes(first, second).shape)

    @_refusing_other_arguments
    def reshape(self, *shape: Any) -> Self:
        extents = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list | np.ndarray) else shape
        return self._apply("reshaped", moves.reshaped, self, *extents)

    def flatten(self) -> Self:
        return self._apply("flattened", lambda x: as_type(moves.reshaped(x, -1), x.dtype), self)

    @_refusing_other_arguments
    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> Self:
        return self._calculate("sum", lambda x: reduced(Op.ADD, x, axis, keepdims), self)

    @_refusing_other_arguments
    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Self:
        return self._calculate("max", lambda x: reduced(Op.NAN_MAX, x, axis, keepdims), self)

    @_refusing_other_arguments
    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Self:
        return self._calculate("min", lambda x: reduced(Op.NAN_MIN, x, axis, keepdims), self)

    @_refusing_other_arguments
    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> Self:
        return self._calculate("mean", lambda x: averaged(x, axis, keepdims), self)

    @_refusing_other_arguments
    def var(self, axis: Axes = None, *, keepdims: bool = False) -> Self:
        squares: Self = (self - self.mean(axis, keepdims=True)) ** 2
        return squares.mean(axis, keepdims=keepdims)

    @_refusing_other_arguments
    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Self:
        return self._apply("argmax", lambda x: order.place_of_extreme(Op.NAN_MAX, x, axis, keepdims), self)

    @_refusing_other_arguments
    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Self:
        return self._apply("argmin", lambda x: order.place_of_extreme(Op.NAN_MIN, x, axis, keepdims), self)

    @_refusing_other_arguments
    def argsort(self, axis: int | None = -1) -> Self:
        """The indices that sort it along an axis. Equal elements keep their order, and NaN is last."""
        return self._apply("argsort", lambda x: order.sorting_places(x, axis), self)

    @_refusing_other_arguments
    def cumsum(self, axis: int | None = None) -> Self:
        def sums(x: Values) -> Values:
            terms = elementwise(lambda term: as_term(Op.ADD, term)[1], x)
            return order.scanned(partial(elementwise, UFUNCS[np.add]), terms, axis)

        return self._calculate("sum", sums, self)

    def _sorted(self, axis: int | None) -> Self:
        return self._apply("sorted", partial(order.taken_along, axis=axis), self, self.argsort(axis))

    def __len__(self) -> int:
        if not self.shape or not isinstance(length := self.shape[0], int):
            raise KernelError(f"{self!r} has no fixed length. Use its shape.")
        return length

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if "out" in options:  # Views of the array would not see the change.
            raise KernelError("this update in place cannot be traced. Write `x = x + y` for `x += y`.")
        if method != "__call__" or options:
            self._refuse(f"np.{ufunc.__name__} with {', '.join(options) or method}")
        if ufunc is np.matmul:
            return self._matmul(*operands)
        if ufunc not in UFUNCS:
            self._refuse(f"np.{ufunc.__name__}")
        return self._calculate(ufunc.__name__, partial(elementwise, UFUNCS[ufunc]), *operands)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function not in self._functions:
            self._refuse(f"np.{function.__name__}")
        checked = _refusing_other_arguments(self._functions[function], f"np.{function.__name__}")
        return checked(self, *arguments, **options)

    @classmethod
    def _refuse(cls, what: str) -> NoReturn:
        known = ", ".join(sorted({f.__name__ for f in UFUNCS} | {f.__name__ for f in cls._functions}))
        raise KernelError(f"{what} cannot be traced. Use Bitlathe's own functions, slices, and NumPy's {known}.")
