"""Writes at indices, which are also the gradients of gathers. Sums of 16-bit floats are taken in f32."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Final

from bitlathe.graph.ops import arrays
from bitlathe.graph.ops.scatters import Places, update_at
from bitlathe.ir.expr import Buffer, Expr, Index, Op, lift, maximum, minimum, select
from bitlathe.ir.reductions import identity
from bitlathe.ir.types import boolean, f32, f64, i64
from bitlathe.torch.operators.indexing import checked, element_places, indexed_places, slice_places, with_an_axis
from bitlathe.torch.operators.scalars import Number, fitting, number, wide, widened
from bitlathe.torch.operators.table import Operand, Site, aten, overloads, rule
from bitlathe.torch.values import Unsupported

_REDUCTIONS: Final = {
    **dict.fromkeys(("add", "sum", "mean"), Op.ADD),
    **dict.fromkeys(("multiply", "prod"), Op.MUL),
    "amax": Op.NAN_MAX,
    "amin": Op.NAN_MIN,
}


def written(
    site: Site,
    x: Buffer,
    places: Places,
    value: Callable[..., Expr],
    reduction: str | None = None,
    includes_self: bool = True,
) -> Buffer:
    """A copy of `x`, with the values written or combined at their places."""
    if site.on_gpu:
        raise Unsupported("on a GPU, writes at indices are left to PyTorch's atomic kernels")
    op, dtype = (_REDUCTIONS[reduction], wide(x.dtype)) if reduction else (None, x.dtype)
    result = site.g.compute(site.name, x.shape, lambda *i: x[i].cast(dtype))
    if op and not includes_self:
        update_at(site.g, result, places, lambda *_: identity(op, dtype))
    update_at(site.g, result, places, value, op)
    if reduction != "mean":
        return result
    counts = _counts(site, x.shape, places, int(includes_self))
    divide = Expr.__truediv__ if dtype.is_float else Expr.__floordiv__
    return site.g.compute("mean", x.shape, lambda *i: divide(result[i], maximum(counts[i], 1).cast(dtype)))


def _counts(site: Site, shape: Sequence[Index], places: Places, start: int) -> Buffer:
    counts = site.g.compute("counts", shape, lambda *_: lift(start, i64))
    update_at(site.g, counts, places, lambda *_: lift(1, i64), Op.ADD)
    return counts


def _element(site: Site, source: Operand, is_whole: bool = False) -> Callable[..., Expr]:
    """A function from a point to the value to write there. With `is_whole`, a tensor's one element serves all."""
    if not isinstance(source, Buffer):
        value = fitting(source, site.dtype)
        return lambda *_: value
    own = arrays.reshape(site.g, source, ()) if is_whole else with_an_axis(site, source)
    return lambda *i: own[i[: len(own.shape)]]


@rule(*overloads("scatter", "src", "value", "reduce", "value_reduce"), aten.scatter_reduce.two)
def _scatter(site: Site, x: Buffer, dim: int, indices: Buffer, source: Operand, *reduction: Any) -> Buffer:
    if lift(0) in indices.shape:
        return x
    return written(site, *element_places(site, x, dim, indices), _element(site, source), *reduction)


rule(aten.scatter_add.default)(lambda site, *arguments: _scatter(site, *arguments, "sum"))


@rule(aten.index_copy.default, aten.index_reduce.default)
def _index_copy(site: Site, x: Buffer, dim: int, indices: Buffer, source: Buffer, *reduction: Any) -> Buffer:
    return written(site, *slice_places(site, x, dim, indices), _element(site, source), *reduction)


@rule(aten.index_add.default)
def _index_add(site: Site, x: Buffer, dim: int, indices: Buffer, source: Buffer, alpha: Number) -> Buffer:
    element = _element(site, source)

    def scaled(*point: Expr) -> Expr:
        return widened(element(*point)) * fitting(alpha, x.dtype)

    return written(site, *slice_places(site, x, dim, indices), element if alpha == 1 else scaled, "sum")


@rule(*overloads("index_fill", "int_Scalar", "int_Tensor"))
def _index_fill(site: Site, x: Buffer, dim: int, indices: Buffer, value: Operand) -> Buffer:
    return written(site, *slice_places(site, x, dim, indices, wraps=True), _element(site, value, is_whole=True))


@rule(aten.index_put.default, aten._unsafe_index_put.default)
def _index_put(site: Site, x: Buffer, indices: Sequence[Buffer | None], values: Buffer, adds: bool) -> Buffer:
    (first, mask), *others = ((axis, own) for axis, own in enumerate(indices) if own)
    if mask.dtype == boolean and not others and all(extent is lift(1) for extent in values.shape):
        value = _element(site, values, is_whole=True)()

        def element(*point: Expr) -> Expr:
            new = (widened(x[point]) + widened(value) if adds else value).cast(x.dtype)
            return select(mask[point[first : first + len(mask.shape)]], new, x[point])

        return site.compute(element)
    places = indexed_places(site, x, indices)
    values = arrays.reshape(site.g, values, values.shape[max(len(values.shape) - len(places.shape), 0) :])
    return written(site, x, places, lambda *i: arrays.broadcast_at(values, i, places.shape), "sum" if adds else None)


@rule(aten.histc.default)
def _histogram(site: Site, x: Buffer, bins: Index, low: Number, high: Number) -> Buffer:
    if (
        x.dtype not in (f32, f64)
        or isinstance(low, Expr)
        or isinstance(high, Expr)
        or not -math.inf < low < high < math.inf
    ):
        raise Unsupported("it is implemented for float32 and float64, between finite limits that are given")
    first, last, count = number(low, x.dtype), number(high, x.dtype), site.shape[0]

    def place(*point: Expr) -> tuple[Expr]:
        position = (x[point] - first) * count.cast(x.dtype) / (last - first)
        return (minimum(maximum(minimum(maximum(position, 0), count.cast(x.dtype)).cast(i64), 0), count - 1),)

    places = Places(x.shape, range(len(x.shape)), place)
    zeros = site.g.compute("counts", site.shape, lambda _: lift(0))
    return written(site, zeros, places, lambda *i: (x[i] >= first) & (x[i] <= last), "sum")


@rule(aten.embedding_dense_backward.default)
def _embedding_gradient(
    site: Site, slopes: Buffer, indices: Buffer, _: Index, padding: Index, divides_by_count: bool
) -> Buffer:
    rows, entries = checked(site, indices, site.shape[0]), range(len(indices.shape))
    counts = _counts(site, site.shape[:1], Places(rows.shape, entries, lambda *i: (rows[i],)), 0)

    def slope(*point: Expr) -> Expr:
        value, row = widened(slopes[point]), rows[point[:-1]]
        return select(row.equals(padding), 0, value / counts[row].cast(value.dtype) if divides_by_count else value)

    places = Places(slopes.shape, entries, lambda *i: (rows[i[:-1]], i[-1]))
    return written(site, site.compute(lambda *_: lift(0)), places, slope, "sum")
