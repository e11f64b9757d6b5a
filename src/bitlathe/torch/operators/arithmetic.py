"""Sums, products, quotients and powers of elements, rounded where PyTorch rounds them."""

import operator

from bitlathe.ir import functions as f
from bitlathe.ir.expr import Buffer, Expr, lift, sqrt
from bitlathe.ir.types import DType, bf16, boolean, f16, f64
from bitlathe.torch.operators import scalars as s
from bitlathe.torch.operators.scalars import Number, fitting, number, of_singles, single
from bitlathe.torch.operators.table import Operand, Site, aten, overloads, rule
from bitlathe.torch.values import Unsupported


@rule(*overloads("add"))
def _add(site: Site, a: Operand, b: Operand, alpha: Number) -> Buffer:
    # A skip connection around a calibrated convolution reads its rounded input, so that no floats are stored for it.
    if isinstance(a, Buffer) and isinstance(b, Buffer):
        a, b = (site.rounded.get(each, each) for each in (a, b))
    return site.map(lambda x, y: x + (y if alpha == 1 else fitting(alpha, site.dtype) * y), a, b)


@rule(*overloads("sub"))
def _subtract(site: Site, a: Operand, b: Operand, alpha: Number) -> Buffer:
    return site.map(operator.sub, a, b) if alpha == 1 else _add(site, a, b, -alpha)


@rule(*overloads("rsub"))
def _subtract_from(site: Site, a: Operand, b: Operand, alpha: Number) -> Buffer:
    return _subtract(site, b, a, alpha)


def _second_type(site: Site, b: Operand) -> DType:
    """The type in which to read a factor or a divisor. PyTorch does not round a scalar one to 16 bits."""
    is_number = not isinstance(b, Buffer) or all(extent is lift(1) for extent in b.shape)
    return s.wide(site.dtype) if is_number else site.dtype


@rule(*overloads("mul"))
def _multiply(site: Site, a: Operand, b: Operand) -> Buffer:
    return site.compute(lambda *i: site.read(a, i) * site.read(b, i, _second_type(site, b)))


@rule(*overloads("div", "Tensor", "Scalar", "Tensor_mode", "Scalar_mode"), aten.true_divide.Tensor)
def _divide(site: Site, a: Operand, b: Operand, mode: str | None = None) -> Buffer:
    dtype = _second_type(site, b)

    def quotient(x: Expr, y: Expr) -> Expr:
        match mode:
            case "floor" if dtype != s.wide(dtype):
                raise Unsupported("PyTorch rounds each step of this division to 16 bits")
            case "floor":
                return f.floor_divide(single(x), y)
            case "trunc":
                return f.trunc(s.rounded(x / y, dtype)) if dtype.is_float else f.trunc_divide(x, y)
        return x / y

    _forbid_zero(site, b)
    return site.compute(lambda *i: quotient(site.read(a, i), site.read(b, i, dtype)))


@rule(*overloads("floor_divide", "default", "Scalar"))
def _floor_divide(site: Site, a: Operand, b: Operand) -> Buffer:
    return _divide(site, a, b, "floor")


@rule(*overloads("remainder", "Tensor", "Scalar", "Scalar_Tensor"))
def _remainder(site: Site, a: Operand, b: Operand) -> Buffer:
    _forbid_zero(site, b)
    return site.map(of_singles(f.remainder), a, b)


@rule(*overloads("fmod"))
def _fmod(site: Site, a: Operand, b: Operand) -> Buffer:
    _forbid_zero(site, b)
    return site.map(of_singles(f.fmod), a, b)


def _forbid_zero(site: Site, divisor: Operand) -> None:
    if site.dtype == boolean:
        raise Unsupported("truth values cannot be divided")
    if site.dtype.is_float or site.on_gpu:  # There PyTorch lets it pass too.
        return
    if isinstance(divisor, Buffer):
        site.forbid(divisor.shape, lambda *i: s.converted(divisor[i], site.dtype).equals(0))
    elif isinstance(divisor, Expr) or number(divisor, site.dtype) is lift(0, site.dtype):
        site.forbid((), lambda: number(divisor, site.dtype).equals(0))


@rule(aten.pow.Tensor_Tensor)
def _power_of_tensors(site: Site, base: Buffer, exponent: Buffer) -> Buffer:
    """A tensor to a tensor's power. With dynamic shapes, PyTorch turns `size ** -0.5` into this, in float64."""
    source = site.node.args[1]
    if exponent.dtype == f64 and source.target is aten.scalar_tensor.default and isinstance(source.args[0], float):
        return _constant_power(site, base, source.args[0])
    return _power(site, base, exponent)


@rule(aten.pow.Scalar)
def _power(site: Site, base: Operand, exponent: Operand) -> Buffer:
    if not site.dtype.is_float:
        raise Unsupported("an integer's power is implemented only for a constant exponent")
    return site.map(of_singles(f.pow), base, exponent)


@rule(aten.pow.Tensor_Scalar)
def _constant_power(site: Site, base: Buffer, exponent: Number) -> Buffer:
    match exponent:
        case 3 if site.dtype == bf16:  # PyTorch rounds its square.
            return site.map(lambda x: s.rounded(x * x, bf16) * x, base)
        case -2 if site.dtype == bf16:
            return site.map(lambda x: 1 / s.rounded(x * x, bf16), base)
        case -2 | -1 | 0 | 1 | 2 | 3 if site.dtype.is_float:
            return site.map(lambda x: f.pow(x, exponent), base)
        case int() if site.dtype.is_integer and exponent >= 0:
            return site.map(lambda x: f.pow(x, exponent), base)
        case 0.5 if site.dtype != f16:  # There PyTorch takes no root, which shows at -0.0 and minus infinity.
            return site.map(sqrt, base)
        case -0.5 if site.dtype != f16:
            return site.map(f.rsqrt, base)
    return _power(site, base, exponent)
