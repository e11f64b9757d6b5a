"""Products of matrices."""

from bitlathe.graph.ops.arrays import reduce_box
from bitlathe.ir.expr import Buffer, Expr, Op
from bitlathe.ir.types import f32
from bitlathe.torch.operators.scalars import Number, number, wide
from bitlathe.torch.operators.table import Site, aten, rule
from bitlathe.torch.values import Unsupported


def check_factors(*factors: Buffer) -> None:
    if any(wide(x.dtype) != f32 or x.dtype != factors[0].dtype for x in factors):
        raise Unsupported("products are implemented for factors that are all float32, float16 or bfloat16")


@rule(aten.mm.default, aten.bmm.default)
def _product(site: Site, a: Buffer, b: Buffer) -> Buffer:
    check_factors(a, b)

    def element(*point: Expr) -> Expr:
        *batch, m, n = point
        return reduce_box(Op.ADD, a.shape[-1:], lambda k: a[*batch, m, k].cast(f32) * b[*batch, k, n].cast(f32))

    return site.g.compute("product", site.shape, element)


@rule(aten.addmm.default, aten.baddbmm.default)
def _biased_product(site: Site, bias: Buffer, a: Buffer, b: Buffer, beta: Number, alpha: Number) -> Buffer:
    check_factors(bias, a, b)
    product = _product(site, a, b)

    def scaled(x: Expr, factor: Number) -> Expr:
        return x if factor == 1 else x * number(factor, f32)

    def element(*point: Expr) -> Expr:
        value = scaled(product[point], alpha)
        return value if beta == 0 else value + scaled(site.read(bias, point), beta)  # Zero hides even a NaN.

    return site.compute(element)
