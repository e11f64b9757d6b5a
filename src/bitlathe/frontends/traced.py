"""The stand-in that a traced function gets for each array. Each operation on it adds to the graph."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, ClassVar, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from bitlathe.errors import BitlatheError, ShapeError
from bitlathe.frontends.einsum_graph import traced_einsum
from bitlathe.frontends.kernels import moves, numbers
from bitlathe.frontends.kernels.ndarray import NDArray
from bitlathe.frontends.kernels.tile import Tile, as_items, as_key
from bitlathe.frontends.kernels.values import Item, Values, as_type, common_type, describe, in_graph
from bitlathe.frontends.kernels.writer import is_writing
from bitlathe.frontends.trace import StandIn, WeightStandIn
from bitlathe.frontends.weight import Weight
from bitlathe.graph.ops import arrays, nn
from bitlathe.graph.ops.scans import running_sum
from bitlathe.graph.ops.sorting import sorting_order
from bitlathe.ir.types import DType, boolean, f32, i64


class Traced(StandIn, NDArray):
    """An array in a graph. An operation on it is that on a tile, computed into a new buffer of NumPy's type."""

    has_views = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.buffer.extents

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.buffer.dtype.numpy

    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        if (name := np.dtype(dtype).name) not in (*self.trace.types, "float64"):
            self._refuse(f"a conversion to {name}")
        return self._cast(self, self.trace.types.get(name, f32))

    def cumsum(self, axis: int | None = None) -> "Traced":
        if axis is None:
            return self.flatten().cumsum(0)
        x = self.buffer if self.buffer.dtype.is_float else self._cast(self, i64).buffer
        axis = normalize_axis_index(axis, self.ndim)
        return Traced(self.trace, running_sum(self.trace.graph, x.shape, axis, lambda *i: x[i], x.dtype))

    def argsort(self, axis: int | None = -1) -> "Traced":
        if axis is None:
            return self.flatten().argsort()
        rows = self.swapaxes(axis, -1)
        places = sorting_order(self.trace.graph, rows.reshape(-1, rows.shape[-1]).buffer, is_falling=False)
        return Traced(self.trace, places).reshape(rows.shape).swapaxes(axis, -1)

    def __getitem__(self, key: Any) -> Any:
        if is_writing():  # An element, for a compute.
            return self._as_tile()[key]
        items = key if isinstance(key, tuple) else (key,)
        if not all(isinstance(item, int | np.integer | slice | None | type(...)) for item in items):
            self._refuse("indexing by an array")
        return self._apply(self.buffer.name, partial(moves.subscripted, key=as_key(key)), self)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        self._refuse("assignment to part of an array")

    @classmethod
    def __torch_function__(cls, function: Any, *arguments: Any, **options: Any) -> NoReturn:
        cls._refuse(f"PyTorch's {function.__name__} (convert its tensors with .numpy())")

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise BitlatheError(
            "the function needs the values of an array, which are unknown while it is traced. "
            "Keep it an array, and choose with np.where."
        )

    __bool__ = __float__ = __int__ = __array__

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"an array that is being traced has no {name!r}. Use one of NumPy's functions.")

    def __repr__(self) -> str:
        return f"Traced({describe(Values.of(self.buffer))})"

    def _apply(self, name: str, function: Callable[..., Values], *operands: Any) -> Any:
        if tiles := [x for x in operands if isinstance(x, Tile)]:  # It is part of a compute's element.
            return tiles[0]._apply(name, function, *operands)
        with self.trace.writer(self.trace.graph).active():
            items = self._items(operands)
            values = function(*items)
            self.has_views |= values.is_view
            kept = {*self.trace.types.values(), *(item.dtype for item in items if isinstance(item, Values))}
            buffer = in_graph(self.trace.graph, name, values if values.dtype in kept else as_type(values, f32))
            if numbers.is_weak(values.expr):
                self.trace.weak.add(buffer)
        return Traced(self.trace, buffer)

    def _calculate(self, name: str, function: Callable[..., Values], *operands: Any) -> Any:
        def rounded(*items: Item) -> Values:
            """As in NumPy, 16-bit floats give their type to the numbers beside them, and to the result."""
            if numbers.widened(dtype := common_type(*items)) == dtype:
                values = function(*items)
                if dtype == boolean and values.dtype.is_integer and name != "sum":
                    self._refuse(f"np.{name} of conditions alone")  # A tile would count, and NumPy would not.
                return values
            values = function(*(x if isinstance(x, Values) else float(dtype.numpy.type(x)) for x in items))
            return as_type(values, dtype) if values.dtype.is_float else values

        return self._apply(name, function if any(isinstance(x, Tile) for x in operands) else rounded, *operands)

    def _cast(self, array: Any, dtype: DType) -> "Traced":
        buffer = self.trace.buffer(array)
        return Traced(self.trace, nn.elementwise(self.trace.graph, "cast", lambda x: x.cast(dtype), buffer))

    def _items(self, operands: Sequence[Any]) -> list[Item]:
        """The operands as values and numbers. An array that is no stand-in becomes a constant of the graph."""
        if any(isinstance(operand, Weight) for operand in operands):
            raise BitlatheError("a quantised weight is no array. Give it to bitlathe.linear or bitlathe.einsum.")
        number = int | float | np.number | np.bool_
        return as_items([x if isinstance(x, number) else Tile(Values.of(self.trace.buffer(x))) for x in operands])

    def _as_tile(self) -> Tile:
        return Tile(Values.of(self.trace.buffer(self)))

    def _matmul(self, a: Any, b: Any) -> Any:
        if isinstance(a, Weight) or isinstance(b, Weight):
            self._refuse("`@` with a quantised weight")
        row, column = ("i" if np.ndim(a) > 1 else ""), ("j" if np.ndim(b) > 1 else "")
        return traced_einsum(self, f"...{row}k,...k{column}->...{row}{column}", (a, b))

    def _concatenate(self, parts: Sequence[Any], axis: int | None = 0) -> "Traced":
        if axis is None:
            return self._concatenate([np.reshape(part, -1) for part in parts])
        with self.trace.writer().active():
            dtype = common_type(*self._items(parts))
        buffers = [self._cast(part, dtype).buffer for part in parts]
        axis = normalize_axis_index(axis, self.ndim)
        if len({(*x.extents[:axis], len(x.shape), *x.extents[axis + 1 :]) for x in buffers}) > 1:
            shapes = ", ".join(str(buffer.extents) for buffer in buffers)
            raise ShapeError(f"cannot join the shapes {shapes} along axis {axis}. Make their other axes equal.")
        return Traced(self.trace, arrays.concatenate(self.trace.graph, buffers, axis))

    _functions: ClassVar[dict[Callable[..., Any], Callable[..., Any]]] = NDArray._functions | {
        np.concatenate: _concatenate,
        np.einsum: lambda self, subscripts, *operands, optimize=None: traced_einsum(self, subscripts, operands),
    }


class Made(Traced):
    """An array that a kernel may write, as long as no view of it has been taken."""

    is_blank = False


def stand_in_among(operands: Sequence[Any]) -> StandIn | None:
    """A stand-in that gives a call its trace and its class of result. None if the call has only real operands."""
    traced = (x for x in operands if isinstance(x, StandIn))
    weights = (Traced(x.trace, x.buffer) for x in operands if isinstance(x, WeightStandIn))
    return next(chain(traced, weights), None)
