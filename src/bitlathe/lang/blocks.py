"""Operations on whole blocks, whose layouts the compiler chooses."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bitlathe.errors import KernelError
from bitlathe.frontends.kernels import numbers
from bitlathe.frontends.kernels.moves import masked
from bitlathe.frontends.kernels.order import scanned
from bitlathe.frontends.kernels.tile import Tile, as_dtype, as_item, as_shape
from bitlathe.frontends.kernels.values import Values, as_index, as_values, assign, elementwise, product
from bitlathe.frontends.kernels.writer import writer


def program_id(axis: int = 0) -> Tile:
    """Which of the programs of `kernel[grid](...)` this is, along one axis of the grid."""
    programs = writer().programs
    if not isinstance(axis, int) or not 0 <= axis < len(programs):
        raise KernelError(f"the grid has {len(programs)} axes, so no axis {axis}. Call it as kernel[grid](...).")
    return Tile(Values(programs[axis]))


def arange(start: Any, stop: Any = None) -> Tile:
    """The integers from `start` up to `stop`, or from zero up to `start`."""
    start, stop = (0, start) if stop is None else (start, stop)
    first = as_index(as_item(start), "the start of a range")
    return Tile(Values.over(as_shape(stop - start), lambda point: first + point[0]))


def full(shape: Any, value: Any, dtype: Any = "f32") -> Tile:
    blank = Values.over(as_shape(shape), lambda point: numbers.converted(0, as_dtype(dtype)))
    return Tile(elementwise(lambda _, x: numbers.converted(x, blank.dtype), blank, as_item(value)))


def zeros(shape: Any, dtype: Any = "f32") -> Tile:
    return full(shape, 0, dtype)


def load(place: Tile, mask: Any = True, other: Any = 0) -> Tile:
    """The values of a subscript such as `x[offsets]`. Where the mask is false nothing is read, and they are `other`."""
    values = masked(as_values(as_item(place)), as_values(as_item(mask)), as_item(other))
    return Tile(Values(values.expr, values.axes, values.shape, layout=values.layout))


def store(place: Tile, value: Any, mask: Any = True) -> None:
    """Write to a subscript such as `x[offsets]`, wherever the mask is true."""
    assign(masked(as_values(as_item(place)), as_values(as_item(mask)), 0), as_item(value))


def dot(a: Tile, b: Tile) -> Tile:
    """`a @ b`, of two matrices. Floats are summed in f32 at least, and integers in i32."""
    return Tile(product(as_values(as_item(a)), as_values(as_item(b))))


def scan(combine: Callable[[Tile, Tile], Any], tile: Any, axis: int = -1) -> Any:
    """Each element combined with all before it along an axis. `combine(earlier, later)` must be associative."""

    def combined(earlier: Values, later: Values) -> Values:
        return as_values(as_item(combine(Tile(earlier), Tile(later))))

    return tile._apply("scanned", lambda x: scanned(combined, x, axis), tile)


def sort(tile: Any, axis: int = -1) -> Any:
    """In rising order along an axis, with NaN last."""
    return np.sort(tile, axis)
