"""Sums, extremes and variances along some axes."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, Final

from bitlathe.graph.ops.arrays import Point, reduce_axes, without
from bitlathe.ir.affine import bounds
from bitlathe.ir.expr import Buffer, Expr, Op, flatten, lift, maximum, select, sqrt
from bitlathe.ir.functions import fabs, is_nan
from bitlathe.ir.types import boolean, f32, f64
from bitlathe.torch.operators import scalars as s
from bitlathe.torch.operators.table import Site, aten, axes_of, rule
from bitlathe.torch.values import Unsupported

_LONGEST_SINGLE_SUM: Final = 4096  # On a GPU. A CPU's kernels sum in blocks, and so keep their digits at any length.

Dims = int | Sequence[int] | None


def count(shape: Point, axes: Collection[int]) -> Expr:
    return math.prod((shape[axis] for axis in axes), start=lift(1))


def total(site: Site, shape: Point, axes: Collection[int], term: Callable[..., Expr]) -> Buffer:
    """A sum, in the type of its terms, and as accurate however long it is."""
    dtype = term(*shape).dtype
    if not (site.on_gpu and dtype == f32 and bounds(count(shape, axes)).high > _LONGEST_SINGLE_SUM):
        return reduce_axes(site.g, site.name, Op.ADD, shape, axes, term)
    sums = reduce_axes(site.g, site.name, Op.ADD, shape, axes, lambda *i: term(*i).cast(f64))
    return site.g.compute(site.name, sums.shape, lambda *i: sums[i].cast(dtype))


def average(site: Site, shape: Point, axes: Collection[int], term: Callable[..., Expr]) -> Buffer:
    sums = total(site, shape, axes, term)
    return site.g.compute("mean", sums.shape, lambda *i: sums[i] / count(shape, axes).cast(sums.dtype))


def _term(site: Site, x: Buffer) -> Callable[..., Expr]:
    return lambda *i: s.rounded(x[i], site.dtype)


@rule(aten.sum.dim_IntList)
def _sum(site: Site, x: Buffer, dims: Dims, *_: Any) -> Buffer:
    return total(site, x.shape, axes_of(dims, x), _term(site, x))


@rule(aten.mean.dim)
def _mean(site: Site, x: Buffer, dims: Dims, *_: Any) -> Buffer:
    return average(site, x.shape, axes_of(dims, x), lambda *i: s.converted(x[i], s.wide(site.dtype)))


@rule(aten.prod.dim_int)
def _product(site: Site, x: Buffer, dims: Dims, *_: Any) -> Buffer:
    return reduce_axes(site.g, site.name, Op.MUL, x.shape, axes_of(dims, x), _term(site, x))


def _truth(op: Op, site: Site, x: Buffer, dims: Dims = None, *_: Any) -> Buffer:
    axes = [] if dims == [] else axes_of(dims, x)
    return reduce_axes(site.g, site.name, op, x.shape, axes, lambda *i: s.converted(x[i], boolean))


def _extreme(op: Op, site: Site, x: Buffer, dims: Dims = None, *_: Any) -> Buffer:
    if count(x.shape, axes := axes_of(dims, x)) is lift(0):
        raise Unsupported("an empty axis has no extreme")
    return reduce_axes(site.g, site.name, op, x.shape, axes, lambda *i: s.widened(x[i]))


def _extreme_and_place(op: Op, site: Site, x: Buffer, dim: int | None, *_: Any) -> tuple[Buffer, Buffer]:
    """The maximum or minimum along an axis, and the index of its first occurrence."""
    extremes, axes = _extreme(op, site, x, dim), axes_of(dim, x)

    def place(*point: Expr) -> Expr:
        value = s.widened(x[point])
        position = flatten(tuple(point[axis] for axis in axes), tuple(x.shape[axis] for axis in axes))
        return select(value.equals(extremes[without(point, axes)]) | is_nan(value), position, count(x.shape, axes))

    return extremes, reduce_axes(site.g, "place", Op.MIN, x.shape, axes, place)


rule(aten.sum.default)(lambda site, x, _: _sum(site, x, None))
rule(aten.mean.default)(lambda site, x, _: _mean(site, x, None))
rule(aten.prod.default)(lambda site, x, _: _product(site, x, None))
rule(aten.any.default, aten.any.dim, aten.any.dims)(partial(_truth, Op.OR))
rule(aten.all.default, aten.all.dim, aten.all.dims)(partial(_truth, Op.AND))
rule(aten.amax.default, aten.max.default)(partial(_extreme, Op.NAN_MAX))
rule(aten.amin.default, aten.min.default)(partial(_extreme, Op.NAN_MIN))
rule(aten.max.dim)(partial(_extreme_and_place, Op.NAN_MAX))
rule(aten.min.dim)(partial(_extreme_and_place, Op.NAN_MIN))
rule(aten.argmax.default)(lambda *arguments: _extreme_and_place(Op.NAN_MAX, *arguments)[1])
rule(aten.argmin.default)(lambda *arguments: _extreme_and_place(Op.NAN_MIN, *arguments)[1])


@rule(aten.var_mean.correction)
def _variance_and_mean(site: Site, x: Buffer, dims: Dims, correction: s.Number | None, *_: Any) -> tuple[Buffer, ...]:
    """The variance and the mean, in two passes and in f64, so that a large mean costs no digits."""
    axes = axes_of(dims, x)
    means = average(site, x.shape, axes, lambda *i: s.converted(x[i], f64))

    def square(*point: Expr) -> Expr:
        deviation = s.converted(x[point], f64) - means[without(point, axes)]
        return deviation * deviation

    squares = total(site, x.shape, axes, square)
    freedom = maximum(count(x.shape, axes).cast(f64) - s.number(1 if correction is None else correction, f64), 0)
    return site.g.compute("variance", squares.shape, lambda *i: squares[i] / freedom), means


@rule(aten.std_mean.correction)
def _deviation_and_mean(site: Site, *arguments: Any) -> tuple[Buffer, ...]:
    variances, means = _variance_and_mean(site, *arguments)
    return site.compute(lambda *i: sqrt(variances[i]), variances.shape), means


rule(aten.var.correction)(lambda *arguments: _variance_and_mean(*arguments)[0])
rule(aten.std.correction)(lambda *arguments: _deviation_and_mean(*arguments)[0])


@rule(aten.linalg_vector_norm.default)
def _vector_norm(site: Site, x: Buffer, order: s.Number, dims: Dims, *_: Any) -> Buffer:
    if order not in (1, 2, math.inf):
        raise Unsupported("only the norms of order 1, 2 and infinity are implemented")

    def term(*point: Expr) -> Expr:
        value = s.rounded(x[point], site.dtype)
        return value * value if order == 2 else fabs(value)

    if order == math.inf:
        return _extreme(Op.NAN_MAX, site, site.compute(term, x.shape), dims)
    sums = total(site, x.shape, axes_of(dims, x), term)
    return site.compute(lambda *i: sqrt(sums[i]), sums.shape) if order == 2 else sums
