"""Operators on one element at a time, casts, and tensors made from numbers."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, Final

import torch

from bitlathe.ir import functions as f
from bitlathe.ir.expr import Buffer, Expr, Op, binary, lift, select, sqrt
from bitlathe.ir.types import DType, bf16, boolean, f16, f64, i64
from bitlathe.torch.operators import scalars as s
from bitlathe.torch.operators.scalars import Number, fitting, number, single
from bitlathe.torch.operators.table import Operand, Site, aten, rule
from bitlathe.torch.values import Unsupported, dtype_of


def _overloads(name: str, *overloads: str) -> list[torch._ops.OpOverload]:
    return [getattr(getattr(aten, name), overload) for overload in overloads or ("Tensor", "Scalar")]


def _mapping(function: Callable[..., Expr], dtype: DType | None = None) -> Callable[..., Buffer]:
    """The rule that applies a function to operands of `dtype`, or of the result's type."""
    return lambda site, *operands: site.map(function, *operands, dtype=dtype)


def _of_singles(function: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda *operands: function(*map(single, operands))


def _sign(x: Expr) -> Expr:
    return x if x.dtype == boolean else (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)


def _clipped(x: Expr, low: Expr | None, high: Expr | None) -> Expr:
    x = x if low is None else f.nan_maximum(x, low)
    return x if high is None else f.nan_minimum(x, high)


def _gate(x: Expr) -> Expr:
    return _clipped(x + 3, lift(0, x.dtype), lift(6, x.dtype))


def _silu_slope(x: Expr) -> Expr:
    return f.sigmoid(x) * (1 + x * (1 - f.sigmoid(x)))


_TRANSCENDENTAL: Final[dict[torch._ops.OpOverload, Callable[..., Expr]]] = {
    aten.exp.default: f.exp,
    aten.exp2.default: f.exp2,
    aten.expm1.default: f.expm1,
    aten.log.default: f.log,
    aten.log2.default: f.log2,
    aten.log10.default: f.log10,
    aten.log1p.default: f.log1p,
    aten.sin.default: f.sin,
    aten.cos.default: f.cos,
    aten.tan.default: f.tan,
    aten.asin.default: f.asin,
    aten.acos.default: f.acos,
    aten.atan.default: f.atan,
    aten.atan2.default: f.atan2,
    aten.sinh.default: f.sinh,
    aten.cosh.default: f.cosh,
    aten.tanh.default: f.tanh,
    aten.asinh.default: f.asinh,
    aten.acosh.default: f.acosh,
    aten.atanh.default: f.atanh,
    aten.erf.default: f.erf,
    aten.sigmoid.default: f.sigmoid,
    aten.silu.default: f.silu,
    aten.silu_backward.default: lambda gradient, x: gradient * _silu_slope(x),
    aten.mish.default: lambda x: x * f.tanh(f.log1p(f.exp(x))),
}
_ARITHMETIC: Final[dict[torch._ops.OpOverload, Callable[..., Expr]]] = {
    aten.neg.default: operator.neg,
    aten.abs.default: f.fabs,
    aten.sign.default: _sign,
    aten.sgn.default: _sign,
    aten.square.default: lambda x: x * x,
    aten.sqrt.default: sqrt,
    aten.rsqrt.default: f.rsqrt,
    aten.reciprocal.default: lambda x: 1 / x,
    aten.floor.default: f.floor,
    aten.ceil.default: f.ceil,
    aten.trunc.default: f.trunc,
    aten.round.default: f.round_even,
    aten.frac.default: lambda x: x - f.trunc(x),
    aten.maximum.default: f.nan_maximum,
    aten.minimum.default: f.nan_minimum,
    aten.fmax.default: lambda a, b: select(f.is_nan(b) | (a > b), a, b),
    aten.fmin.default: lambda a, b: select(f.is_nan(b) | (a < b), a, b),
    aten.relu.default: lambda x: select(x < 0, 0, x),
    aten.hardsigmoid.default: lambda x: _gate(x) / 6,
    aten.hardswish.default: lambda x: x * _gate(x) / 6,
    aten.sigmoid_backward.default: lambda gradient, y: gradient * (1 - y) * y,
    aten.tanh_backward.default: lambda gradient, y: gradient * (1 - y * y),
    aten.bitwise_not.default: lambda x: ~x if x.dtype == boolean else x ^ number(-1, x.dtype),
}
_BITWISE: Final[dict[str, Callable[[Expr, Expr], Expr]]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}
_COMPARISONS: Final[dict[str, Callable[[Expr, Expr], Expr]]] = {
    "eq": Expr.equals,
    "ne": Expr.differs,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}
_TESTS: Final[dict[torch._ops.OpOverload, Callable[[Expr], Expr]]] = {
    aten.isnan.default: f.is_nan,
    aten.isinf.default: f.is_infinite,
    aten.isposinf.default: lambda x: x.equals(math.inf),
    aten.isneginf.default: lambda x: x.equals(-math.inf),
}


def _compare(test: Callable[[Expr, Expr], Expr], site: Site, a: Buffer, b: Operand) -> Buffer:
    def example(operand: Operand, given: Any) -> Any:
        if isinstance(operand, Buffer):
            return given.meta["val"]
        return operand if isinstance(operand, bool) else 1.0 if s.is_real(operand) else 1

    common = torch.result_type(*map(example, (a, b), site.node.args))
    return site.map(test, a, b, dtype=dtype_of(common))


def _test(test: Callable[[Expr], Expr], site: Site, x: Buffer) -> Buffer:
    return site.map(test, x, dtype=x.dtype) if x.dtype.is_float else site.compute(lambda *_: lift(0, boolean))


for _operator, _function in _TRANSCENDENTAL.items():
    rule(_operator)(_mapping(_of_singles(_function)))
for _operator, _function in _ARITHMETIC.items():
    rule(_operator)(_mapping(_function))
for _operator, _function in _TESTS.items():
    rule(_operator)(partial(_test, _function))
for _name, _function in _COMPARISONS.items():
    rule(*_overloads(_name))(partial(_compare, _function))
for _name, _function in _BITWISE.items():
    rule(*_overloads(f"bitwise_{_name}", "Tensor", "Scalar", "Scalar_Tensor"))(_mapping(_function))
    rule(*_overloads(f"logical_{_name}", "default"))(_mapping(_function, boolean))
for _name, _method, _op in (("left", "__lshift__", Op.SHL), ("right", "__rshift__", Op.SHR)):
    _shifts = _overloads(f"bitwise_{_name}_shift", "Tensor", "Tensor_Scalar", "Scalar_Tensor")
    rule(*_shifts, *_overloads(_method))(_mapping(partial(binary, _op)))
rule(*_overloads("copysign"))(_mapping(f.copy_sign))
rule(aten.logical_not.default)(_mapping(operator.invert, boolean))


@rule(*_overloads("add"))
def _add(site: Site, a: Operand, b: Operand, alpha: Number) -> Buffer:
    return site.map(lambda x, y: x + (y if alpha == 1 else fitting(alpha, site.dtype) * y), a, b)


@rule(*_overloads("sub"))
def _subtract(site: Site, a: Operand, b: Operand, alpha: Number) -> Buffer:
    return site.map(operator.sub, a, b) if alpha == 1 else _add(site, a, b, -alpha)


@rule(*_overloads("rsub"))
def _subtract_from(site: Site, a: Operand, b: Operand, alpha: Number) -> Buffer:
    return _subtract(site, b, a, alpha)


def _second_type(site: Site, b: Operand) -> DType:
    """A factor or a divisor that is one number is not rounded to a 16-bit type."""
    is_number = not isinstance(b, Buffer) or all(extent is lift(1) for extent in b.shape)
    return s.wide(site.dtype) if is_number else site.dtype


@rule(*_overloads("mul"))
def _multiply(site: Site, a: Operand, b: Operand) -> Buffer:
    return site.compute(lambda *i: site.read(a, i) * site.read(b, i, _second_type(site, b)))


@rule(*_overloads("div", "Tensor", "Scalar", "Tensor_mode", "Scalar_mode"), aten.true_divide.Tensor)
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


@rule(*_overloads("floor_divide", "default", "Scalar"))
def _floor_divide(site: Site, a: Operand, b: Operand) -> Buffer:
    return _divide(site, a, b, "floor")


@rule(*_overloads("remainder", "Tensor", "Scalar", "Scalar_Tensor"))
def _remainder(site: Site, a: Operand, b: Operand) -> Buffer:
    _forbid_zero(site, b)
    return site.map(_of_singles(f.remainder), a, b)


@rule(*_overloads("fmod"))
def _fmod(site: Site, a: Operand, b: Operand) -> Buffer:
    _forbid_zero(site, b)
    return site.map(_of_singles(f.fmod), a, b)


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
    """With dynamic shapes, PyTorch turns `size ** -0.5` into this, in float64."""
    source = site.node.args[1]
    if exponent.dtype == f64 and source.target is aten.scalar_tensor.default and isinstance(source.args[0], float):
        return _constant_power(site, base, source.args[0])
    return _power(site, base, exponent)


@rule(aten.pow.Scalar)
def _power(site: Site, base: Operand, exponent: Operand) -> Buffer:
    if not site.dtype.is_float:
        raise Unsupported("an integer's power is implemented only for a constant exponent")
    return site.map(_of_singles(f.pow), base, exponent)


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


@rule(*_overloads("clamp", "default", "Tensor"), *_overloads("clamp_min", "default", "Tensor"), aten.hardtanh.default)
def _clamp(site: Site, x: Buffer, low: Operand | None, high: Operand | None = None) -> Buffer:
    def limit(value: Operand | None, point: tuple[Expr, ...]) -> Expr | None:
        if isinstance(value, Buffer):
            return site.read(value, point)
        return None if value is None else fitting(value, site.dtype)

    return site.compute(lambda *i: _clipped(site.read(x, i), limit(low, i), limit(high, i)))


@rule(*_overloads("clamp_max", "default", "Tensor"))
def _clamp_above(site: Site, x: Buffer, high: Operand) -> Buffer:
    return _clamp(site, x, None, high)


@rule(aten.where.self)
def _where(site: Site, condition: Buffer, a: Operand, b: Operand) -> Buffer:
    return site.compute(lambda *i: select(site.read(condition, i, boolean), site.read(a, i), site.read(b, i)))


@rule(*_overloads("masked_fill"))
def _masked_fill(site: Site, x: Buffer, mask: Buffer, value: Operand) -> Buffer:
    return _where(site, mask, value if isinstance(value, Buffer) else fitting(value, site.dtype), x)


@rule(aten.leaky_relu.default)
def _leaky_relu(site: Site, x: Buffer, slope: Number) -> Buffer:
    return site.map(lambda y: select(y > 0, y, y * number(slope, y.dtype)), x)


@rule(aten.elu.default)
def _elu(site: Site, x: Buffer, *factors: Number) -> Buffer:
    alpha, scale, input_scale = (number(factor, s.wide(site.dtype)) for factor in factors)
    return site.map(lambda y: select(y < 0, f.expm1(single(y) * input_scale) * (alpha * scale), y * scale), x)


@rule(aten.softplus.default)
def _softplus(site: Site, x: Buffer, *numbers: Number) -> Buffer:
    beta, threshold = (number(value, s.wide(site.dtype)) for value in numbers)
    return site.map(lambda y: select(y * beta > threshold, y, f.log1p(f.exp(single(y) * beta)) / beta), x)


@rule(aten.threshold_backward.default)
def _threshold_backward(site: Site, gradient: Buffer, x: Buffer, threshold: Number) -> Buffer:
    return site.map(lambda slope, y: select(y <= number(threshold, y.dtype), 0, slope), gradient, x)


@rule(aten.gelu.default)
def _gelu(site: Site, x: Buffer, approximate: str) -> Buffer:
    return site.map(_of_singles(f.gelu if approximate == "none" else f.gelu_tanh), x)


@rule(aten.gelu_backward.default)
def _gelu_backward(site: Site, gradient: Buffer, x: Buffer, approximate: str) -> Buffer:
    def slope(y: Expr) -> Expr:
        if approximate == "none":
            return 0.5 * (1 + f.erf(y * math.sqrt(0.5))) + y * f.exp(y * y * -0.5) / math.sqrt(2 * math.pi)
        scale, cubic = math.sqrt(2 / math.pi), 0.044715
        t = f.tanh(scale * (y + cubic * (y * y * y)))
        return 0.5 * (1 + t) + 0.5 * y * (1 - t * t) * scale * (1 + 3 * cubic * (y * y))

    return site.map(lambda outer, y: outer * slope(single(y)), gradient, x)


@rule(
    aten._to_copy.default,
    aten.clone.default,
    aten.lift_fresh_copy.default,
    aten.alias.default,
    aten.detach.default,
    torch.ops.prims.convert_element_type.default,
)
def _same_elements(site: Site, x: Buffer, *_: Any) -> Buffer:
    return x


def _filled(site: Site, value: Number) -> Buffer:
    return site.compute(lambda *_: fitting(value, site.dtype))


def _zeros(site: Site, *_: Any) -> Buffer:
    return _filled(site, 0)


@rule(aten.fill.Tensor)
def _fill(site: Site, x: Buffer, value: Buffer) -> Buffer:
    return site.map(lambda y: y, value)


rule(aten.scalar_tensor.default)(lambda site, value, *_: _filled(site, value))
rule(aten.full.default, aten.full_like.default, aten.fill.Scalar)(lambda site, _, value, *__: _filled(site, value))
rule(aten.new_full.default)(lambda site, _, __, value, *___: _filled(site, value))
rule(aten.ones.default, aten.ones_like.default, aten.new_ones.default)(lambda site, *_: _filled(site, 1))
rule(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default, aten.zero.default)(_zeros)
rule(aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default)(_zeros)
rule(aten.empty_like.default, aten.new_empty.default, aten.new_empty_strided.default)(_zeros)


@rule(aten.arange.start_step)
def _range(site: Site, start: Number, end: Number, step: Number, *_: Any) -> Buffer:
    if not site.dtype.is_float and any(map(s.is_real, (start, end, step))):
        raise Unsupported("a range of integers is given by floats")
    dtype = f64 if site.dtype.is_float else i64
    return site.compute(lambda i: number(start, dtype) + i.cast(dtype) * number(step, dtype))


rule(aten.arange.start)(lambda site, start, end, *_: _range(site, start, end, 1))
rule(aten.arange.default)(lambda site, end, *_: _range(site, 0, end, 1))
