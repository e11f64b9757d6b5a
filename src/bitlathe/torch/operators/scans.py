"""Running sums, products and extremes along an axis."""

from functools import partial
from typing import Any

from bitlathe.graph.ops.scans import Element, Recurrence, running_sum, scan
from bitlathe.ir.expr import Buffer, Expr, Op, binary, select
from bitlathe.ir.functions import is_nan
from bitlathe.ir.reductions import identity
from bitlathe.ir.types import f64, i64
from bitlathe.torch.operators.indexing import with_an_axis
from bitlathe.torch.operators.scalars import rounded
from bitlathe.torch.operators.table import Site, aten, axis_of, rule


@rule(aten.cumsum.default)
def _running_sum(site: Site, x: Buffer, dim: int, *_: Any) -> Buffer:
    if not x.shape:
        return x
    return running_sum(site.g, x.shape, axis_of(dim, x), lambda *i: rounded(x[i], site.dtype), site.dtype)


def _running(site: Site, op: Op, x: Buffer, axis: int, term: Element) -> Buffer:
    """A scan by `op`, accumulated in 64 bits and rounded to the first result's type."""
    dtype = f64 if site.dtype.is_float else i64

    def update(state: Buffer, row: Expr, *point: Expr) -> Expr:
        return binary(op, state[row], term(*point).cast(dtype))

    recurrence = Recurrence(1, update, lambda state, *_: state[0].cast(site.dtype), dtype)
    return scan(site.g, site.name, x.shape, axis, recurrence, lambda *_: identity(op, dtype))


@rule(aten.cumprod.default)
def _running_product(site: Site, x: Buffer, dim: int, *_: Any) -> Buffer:
    x = with_an_axis(site, x)
    return _running(site, Op.MUL, x, axis_of(dim, x), lambda *i: rounded(x[i], site.dtype))


def _running_extreme(op: Op, site: Site, x: Buffer, dim: int) -> tuple[Buffer, Buffer]:
    """The extreme so far, and where it last occurred."""
    x, axis = with_an_axis(site, x), axis_of(dim, x)
    extremes = _running(site, op, x, axis, lambda *i: x[i])

    def update(place: Buffer, row: Expr, *point: Expr) -> Expr:
        value, extreme = (rounded(each[point], x.dtype) for each in (x, extremes))
        return select(value.equals(extreme) | is_nan(value), point[axis], place[row])

    return extremes, scan(site.g, "places", x.shape, axis, Recurrence(1, update, lambda place, *_: place[0], i64))


rule(aten.cummax.default)(partial(_running_extreme, Op.NAN_MAX))
rule(aten.cummin.default)(partial(_running_extreme, Op.NAN_MIN))
