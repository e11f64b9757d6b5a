"""Products of matrices."""

from typing import Any

from bitlathe.graph.ops.arrays import reduce_box
from bitlathe.graph.ops.sorting import sort_into_runs
from bitlathe.graph.runs import MOST_KEYS
from bitlathe.ir.expr import Buffer, Const, Expr, Op, lift, select, static
from bitlathe.ir.types import DType, boolean, f32, i32, i64
from bitlathe.torch.operators.scalars import Number, number, wide
from bitlathe.torch.operators.table import Site, aten, rule
from bitlathe.torch.values import Unsupported


def check_factors(*factors: Buffer) -> None:
    if any(wide(x.dtype) != f32 or x.dtype != factors[0].dtype for x in factors):
        raise Unsupported("it is implemented for factors that are all float32, float16 or bfloat16")


def _sum_type(site: Site, *factors: Buffer) -> DType:
    """Integers wrap, so narrow ones may as well be summed in 32 bits."""
    dtype = factors[0].dtype
    if site.on_gpu or dtype == boolean or wide(dtype) == f32 or any(x.dtype != dtype for x in factors):
        check_factors(*factors)
    return dtype if dtype.bits == 64 else f32 if dtype.is_float else i32


@rule(aten.mm.default, aten.bmm.default, aten._int_mm.default)
def _product(site: Site, a: Buffer, b: Buffer) -> Buffer:
    dtype = _sum_type(site, a, b)

    def element(*point: Expr) -> Expr:
        *batch, m, n = point
        return reduce_box(Op.ADD, a.shape[-1:], lambda k: a[*batch, m, k].cast(dtype) * b[*batch, k, n].cast(dtype))

    return site.g.compute("product", site.shape, element)


@rule(aten._grouped_mm.default, "transformers::grouped_mm_fallback")
def _grouped_product(
    site: Site, x: Buffer, w: Buffer, ends: Buffer | None, bias: Buffer | None = None, *_: Any
) -> Buffer:
    """Each run of rows times its own matrix. Any rows after the last run are zeros."""
    check_factors(x, w)
    is_plain = (len(x.shape), len(w.shape)) == (2, 3) and not bias and not site.on_gpu and lift(0) not in w.shape
    if not (is_plain and ends and isinstance(w.shape[0], Const) and (count := static(w.shape[0])) <= MOST_KEYS):
        raise Unsupported(f"it is implemented on a CPU, for runs of rows, with no bias and up to {MOST_KEYS} matrices")

    def key(row: Expr, _: Expr) -> Expr:
        return reduce_box(Op.ADD, [count - 1], lambda run: (ends[run].cast(i64) <= row).cast(i64))

    def element(row: Expr, n: Expr) -> Expr:
        return reduce_box(Op.ADD, x.shape[1:], lambda k: x[row, k].cast(f32) * w[keys[row].cast(i64), k, n].cast(f32))

    keys = sort_into_runs(site.g, site.g.compute("keys", (x.shape[0], 1), key), count).keys
    y = site.g.compute("product", site.shape, element)
    return site.compute(lambda row, n: select(row < ends[count - 1].cast(i64), y[row, n], 0))


@rule(aten.addmm.default, aten.baddbmm.default)
def _biased_product(site: Site, bias: Buffer, a: Buffer, b: Buffer, beta: Number, alpha: Number) -> Buffer:
    dtype, product = _sum_type(site, bias, a, b), _product(site, a, b)

    def scaled(x: Expr, factor: Number) -> Expr:
        return x.cast(dtype) if factor == 1 else x.cast(dtype) * number(factor, dtype)

    def element(*point: Expr) -> Expr:
        value = scaled(product[point], alpha)
        return value if beta == 0 else value + scaled(site.read(bias, point), beta)  # Zero hides even a NaN.

    return site.compute(element)
