"""The stand-in that a traced function gets for each array. It follows NumPy, as far as it goes."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Final, NoReturn, TypeVar, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin

from bitlathe.errors import BitlatheError, ShapeError
from bitlathe.frontends.arrays import NATIVE_TYPES
from bitlathe.frontends.einsum import einsum
from bitlathe.frontends.kernels.numbers import converted, implemented, widened
from bitlathe.frontends.kernels.tile import Tile
from bitlathe.frontends.kernels.types import ELEMENTS
from bitlathe.frontends.kernels.values import Values
from bitlathe.frontends.kernels.writer import is_writing
from bitlathe.frontends.trace import StandIn, Trace
from bitlathe.frontends.ufuncs import ARITHMETIC, CONDITIONS, LOGICAL, power
from bitlathe.frontends.weight import Weight
from bitlathe.graph.ops import arrays
from bitlathe.ir.expr import Buffer, Expr, Op, select
from bitlathe.ir.types import DType, boolean, f32, f64

Method = TypeVar("Method", bound=Callable[..., Any])
Axes = int | tuple[int, ...] | None


def _refuse(what: str) -> NoReturn:
    known = sorted({ufunc.__name__ for ufunc in ARITHMETIC} | {function.__name__ for function in _FUNCTIONS})
    raise BitlatheError(
        f"{what} cannot be traced. Use lang.compute, bitlathe.linear, bitlathe.einsum, operators, comparisons, slices, "
        f"and NumPy's {', '.join(known)}."
    )


def _taking_only_its_own(function: Method, name: str = "") -> Method:
    """NumPy's has more arguments."""

    @wraps(function)
    def checked(*arguments: Any, **options: Any) -> Any:
        try:
            inspect.signature(function).bind(*arguments, **options)
        except TypeError:
            _refuse(f"{name or function.__name__} with {', '.join(options) or 'these arguments'}")
        return function(*arguments, **options)

    return cast(Method, checked)


class Traced(StandIn, NDArrayOperatorsMixin):
    def __init__(self, trace: Trace, buffer: Buffer, is_condition: bool = False) -> None:
        super().__init__(trace, buffer)
        self.is_condition = is_condition or buffer.dtype == boolean
        self.shape, self.ndim, self.size = buffer.extents, len(buffer.shape), math.prod(buffer.extents)
        self.dtype = np.dtype(bool) if is_condition else buffer.dtype.numpy

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if "out" in options:  # Views of the array would not see the change.
            raise BitlatheError("an update in place cannot be traced. Write `x = x + y` for `x += y`.")
        if method != "__call__" or options:
            _refuse(f"np.{ufunc.__name__} with {', '.join(options) or method}")
        are_conditions = _are_conditions(operands)
        if meaning := CONDITIONS.get(LOGICAL.get(ufunc, ufunc) if are_conditions else ufunc):
            truths = self._mapped(ufunc.__name__, meaning, operands, f32, numbers=self._common_type(operands))
            return Traced(self.trace, truths, is_condition=True)
        if ufunc is np.matmul:
            return _matmul(*operands)
        meaning, dtype = ARITHMETIC.get(ufunc), self._common_type(operands)
        if meaning and dtype.is_integer:  # A quotient or a root of integers is a float.
            dtype = widened(ELEMENTS[ufunc.resolve_dtypes((*[dtype.numpy] * ufunc.nin, None))[-1].name])
        divides = ufunc is np.reciprocal
        if ufunc is np.power and (meaning := power(operands[1])):
            divides, operands = operands[1] < 0, operands[:1]
        if not meaning or are_conditions or (divides and dtype.is_integer):
            _refuse(
                f"np.{ufunc.__name__} of these operands" if meaning or ufunc is np.power else f"np.{ufunc.__name__}"
            )
        return Traced(self.trace, self._mapped(ufunc.__name__, meaning, operands, dtype))

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function not in _FUNCTIONS:
            _refuse(f"np.{function.__name__}")
        return _taking_only_its_own(_FUNCTIONS[function], f"np.{function.__name__}")(*arguments, **options)

    @classmethod
    def __torch_function__(cls, function: Any, *arguments: Any, **options: Any) -> NoReturn:
        _refuse(f"PyTorch's {function.__name__} (convert its tensors with .numpy())")

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise BitlatheError(
            "the function needs the values of an array, which are unknown while it is traced. "
            "Keep it an array, and choose with np.where."
        )

    __bool__ = __float__ = __int__ = __array__

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"an array that is being traced has no {name!r}. Use one of NumPy's functions.")

    def __len__(self) -> int:
        return len(self._shape_alone())

    def __getitem__(self, key: Any) -> Any:
        if is_writing():  # An element, for a compute.
            return self._as_tile()[key]
        items = key if isinstance(key, tuple) else (key,)
        plain = int | np.integer | slice | None | type(...)
        if any(not isinstance(item, plain) or isinstance(item, bool) for item in items):
            _refuse("indexing by an array")
        shape, given = np.shape(self._shape_alone()[key]), [item for item in items if item is not None]
        at = next((place for place, item in enumerate(given) if item is ...), len(given))
        after = given[at + 1 :]
        slices = [*given[:at], *[slice(None)] * (self.ndim - at - len(after)), *after]
        ranges = [
            range(extent)[item if isinstance(item, slice) else slice(item, item + 1 or None)]
            for extent, item in zip(self.shape, slices, strict=True)
        ]
        return self._view(arrays.take_ranges(self.trace.graph, self.buffer, ranges)).reshape(shape)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        _refuse("assignment to part of an array")

    @_taking_only_its_own
    def reshape(self, *shape: Any) -> "Traced":
        return self._view(arrays.reshape(self.trace.graph, self.buffer, self._shape_alone().reshape(*shape).shape))

    def flatten(self) -> "Traced":
        return self.reshape(-1)

    def transpose(self, *axes: Any) -> "Traced":
        order = np.empty(range(self.ndim)).transpose(*axes).shape
        return self._view(arrays.permute(self.trace.graph, self.buffer, order))

    @property
    def T(self) -> "Traced":
        return self.transpose()

    def swapaxes(self, first: int, second: int) -> "Traced":
        return self.transpose(np.empty(range(self.ndim)).swapaxes(first, second).shape)

    def astype(self, dtype: Any, *, copy: bool = True) -> "Traced":
        name = np.dtype(dtype).name
        if name not in (*self.trace.types, "float64"):
            _refuse(f"a conversion to {name}")
        return Traced(self.trace, self._mapped("cast", lambda x: x, [self], self.trace.types.get(name, f32)))

    @_taking_only_its_own
    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> "Traced":
        dtype = (
            self.buffer.dtype
            if self.dtype.kind not in "biu"
            else self.trace.types.get(np.zeros(0, self.dtype).sum().dtype.name, f32)
        )
        return self._reduced(Op.ADD, axis, keepdims, dtype).astype(dtype.numpy)

    @_taking_only_its_own
    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> "Traced":
        dtype = f64 if self.buffer.dtype.is_integer else f32 if self.is_condition else self.buffer.dtype
        total = self._reduced(Op.ADD, axis, keepdims, dtype)
        return (total / (self.size // total.size)).astype(dtype.numpy)  # type: ignore[no-any-return]

    @_taking_only_its_own
    def var(self, axis: Axes = None, *, keepdims: bool = False) -> "Traced":
        deviations: Traced = (self - self.mean(axis, keepdims=True)) ** 2
        return deviations.mean(axis, keepdims=keepdims)

    @_taking_only_its_own
    def max(self, axis: Axes = None, *, keepdims: bool = False) -> "Traced":
        return self._extreme(Op.NAN_MAX if not self.buffer.dtype.is_integer else Op.MAX, axis, keepdims)

    @_taking_only_its_own
    def min(self, axis: Axes = None, *, keepdims: bool = False) -> "Traced":
        return self._extreme(Op.NAN_MIN if not self.buffer.dtype.is_integer else Op.MIN, axis, keepdims)

    def _extreme(self, op: Op, axis: Axes, keepdims: bool) -> "Traced":
        dtype = f32 if self.is_condition else self.buffer.dtype
        return self._view(self._reduced(op, axis, keepdims, dtype).astype(dtype.numpy).buffer)

    def _reduced(self, op: Op, axis: Axes, keepdims: bool, dtype: DType) -> "Traced":
        axes = range(self.ndim) if axis is None else normalize_axis_tuple(axis, self.ndim)
        x = self.buffer
        total = arrays.reduce_axes(
            self.trace.graph,
            op.name.lower().removeprefix("nan_"),
            op,
            x.shape,
            axes,
            lambda *i: x[i].cast(widened(dtype)),
        )
        kept = [1 if place in axes else extent for place, extent in enumerate(self.shape)]
        return Traced(self.trace, total).reshape(kept if keepdims else total.extents)

    def _mapped(
        self,
        name: str,
        meaning: Callable[..., Expr],
        operands: Sequence[Any],
        dtype: DType,
        numbers: DType | None = None,
    ) -> Buffer:
        """An elementwise function, computed in the type of its result unless `numbers` gives another."""
        if any(isinstance(operand, Weight) for operand in operands):
            raise BitlatheError("a quantised weight is no array. Give it to bitlathe.linear or bitlathe.einsum.")
        inputs = {
            at: self.trace.buffer(x) for at, x in enumerate(operands) if not isinstance(x, int | float | np.number)
        }

        own = numbers or dtype

        def constant(number: Any) -> Expr:
            if own.is_integer:
                return converted(int(number), own)
            return converted(float(np.array(number, float).astype(own.numpy)), widened(own))

        def element(*values: Expr) -> Expr:
            read = dict(zip(inputs, values, strict=True))
            wide = (read[at].cast(widened(own)) if at in read else constant(x) for at, x in enumerate(operands))
            return implemented(meaning(*wide)).cast(dtype)

        try:
            shape = np.broadcast_shapes(*(buffer.extents for buffer in inputs.values()))
        except ValueError:
            shapes = " and ".join(str(buffer.extents) for buffer in inputs.values())
            raise ShapeError(f"{name} cannot broadcast the shapes {shapes}. Reshape one of them.") from None
        return arrays.broadcast(self.trace.graph, name, shape, element, *inputs.values())

    def _common_type(self, operands: Sequence[Any]) -> DType:
        """NumPy's, except that any number beside an array of floats takes its type, as conditions do."""
        scalars = [x for x in operands if isinstance(x, int | float | np.number)]
        given = (x for x in operands if not (isinstance(x, int | float | np.number | Weight) or _are_conditions([x])))
        types = {self.trace.buffer(x).dtype for x in given} - {boolean}
        if types <= {*NATIVE_TYPES.values()}:
            return types.pop() if len(types) == 1 else f32
        numbers = () if any(dtype.is_float for dtype in types) else scalars
        return ELEMENTS[np.result_type(*(widened(dtype).numpy for dtype in types), *numbers).name]

    def _as_tile(self) -> Tile:
        whole = Tile(Values.of(self.trace.buffer(self)))
        return whole != 0 if self.is_condition and self.buffer.dtype != boolean else whole

    def _view(self, buffer: Buffer) -> "Traced":
        return Traced(self.trace, buffer, self.is_condition)

    def _shape_alone(self) -> np.ndarray:
        """An array that takes no memory, for NumPy to check arguments and work out shapes on."""
        return np.broadcast_to(False, self.shape)


def _are_conditions(operands: Sequence[Any]) -> bool:
    return all(getattr(operand, "dtype", type(operand)) in (bool, np.dtype(bool)) for operand in operands)


def _among(values: Sequence[Any]) -> Traced:
    return next(value for value in values if isinstance(value, Traced))


def _matmul(a: Any, b: Any) -> Any:
    if isinstance(a, Weight) or isinstance(b, Weight):
        _refuse("`@` with a quantised weight")
    row, column = ("i" if np.ndim(a) > 1 else ""), ("j" if np.ndim(b) > 1 else "")
    return _einsum(f"...{row}k,...k{column}->...{row}{column}", a, b)


def _einsum(subscripts: str, *operands: Any, optimize: object = None) -> Any:
    if _are_conditions(operands):
        _refuse("a product of conditions alone")
    return einsum(subscripts, *operands)


def _where(condition: Any, if_true: Any, if_false: Any) -> Traced:
    some = _among((condition, if_true, if_false))
    holds = condition if _are_conditions([condition]) else np.not_equal(condition, 0)
    operands, dtype = (holds, if_true, if_false), some._common_type((if_true, if_false))
    chosen = some._mapped("where", lambda c, a, b: select(c.differs(0), a, b), operands, dtype)
    return Traced(some.trace, chosen, _are_conditions(operands[1:]))


def _concatenate(parts: Sequence[Any], axis: int | None = 0) -> Traced:
    if axis is None:
        return _concatenate([np.reshape(part, -1) for part in parts])
    some = _among(parts)
    dtype = some._common_type(parts)
    buffers = [some._mapped("part", lambda x: x, [x], dtype) for x in parts]
    axis = normalize_axis_index(axis, some.ndim)
    if len({(*x.extents[:axis], len(x.shape), *x.extents[axis + 1 :]) for x in buffers}) > 1:
        shapes = ", ".join(str(buffer.extents) for buffer in buffers)
        raise ShapeError(f"cannot join the shapes {shapes} along axis {axis}. Make their other axes equal.")
    return Traced(some.trace, arrays.concatenate(some.trace.graph, buffers, axis), _are_conditions(parts))


def _clip(x: Any, a_min: Any = None, a_max: Any = None) -> Any:
    raised = x if a_min is None else np.maximum(x, a_min)
    return raised if a_max is None else np.minimum(raised, a_max)


_FUNCTIONS: Final[dict[Callable[..., Any], Callable[..., Any]]] = {
    np.sum: Traced.sum,
    np.mean: Traced.mean,
    np.var: Traced.var,
    np.max: Traced.max,
    np.min: Traced.min,
    np.reshape: lambda x, shape: x.reshape(shape),
    np.transpose: lambda x, axes=None: x.transpose(axes),
    np.swapaxes: Traced.swapaxes,
    np.shape: lambda x: x.shape,
    np.ndim: lambda x: x.ndim,
    np.where: _where,
    np.clip: _clip,
    np.concatenate: _concatenate,
    np.einsum: _einsum,
}
