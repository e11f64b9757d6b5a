"""Products of matrices."""

from bitlathe.graph.ops.arrays import reduce_box
from bitlathe.ir.expr import Buffer, Expr, Op
from bitlathe.ir.types import DType, boolean, f32, i32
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


@rule(aten.addmm.default, aten.baddbmm.default)
def _biased_product(site: Site, bias: Buffer, a: Buffer, b: Buffer, beta: Number, alpha: Number) -> Buffer:
    dtype, product = _sum_type(site, bias, a, b), _product(site, a, b)

    def scaled(x: Expr, factor: Number) -> Expr:
        return x.cast(dtype) if factor == 1 else x.cast(dtype) * number(factor, dtype)

    def element(*point: Expr) -> Expr:
        value = scaled(product[point], alpha)
        return value if beta == 0 else value + scaled(site.read(bias, point), beta)  # Zero hides even a NaN.

    return site.compute(element)
