"""Functions of one element at a time, comparisons and choices."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, Final

import torch

from bitlathe.ir import functions as f
from bitlathe.ir.expr import Buffer, Expr, Op, binary, lift, select, sqrt
from bitlathe.ir.types import boolean
from bitlathe.torch.operators import scalars as s
from bitlathe.torch.operators.scalars import fitting, number, of_singles
from bitlathe.torch.operators.table import Operand, Site, aten, mapping, overloads, rule
from bitlathe.torch.values import dtype_of


def _sign(x: Expr) -> Expr:
    return x if x.dtype == boolean else (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)


def clipped(x: Expr, low: Expr | None, high: Expr | None) -> Expr:
    x = x if low is None else f.nan_maximum(x, low)
    return x if high is None else f.nan_minimum(x, high)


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
    rule(_operator)(mapping(of_singles(_function)))
for _operator, _function in _ARITHMETIC.items():
    rule(_operator)(mapping(_function))
for _operator, _function in _TESTS.items():
    rule(_operator)(partial(_test, _function))
for _name, _function in _COMPARISONS.items():
    rule(*overloads(_name))(partial(_compare, _function))
for _name, _function in _BITWISE.items():
    rule(*overloads(f"bitwise_{_name}", "Tensor", "Scalar", "Scalar_Tensor"))(mapping(_function))
    rule(*overloads(f"logical_{_name}", "default"))(mapping(_function, boolean))
for _name, _method, _op in (("left", "__lshift__", Op.SHL), ("right", "__rshift__", Op.SHR)):
    _shifts = overloads(f"bitwise_{_name}_shift", "Tensor", "Tensor_Scalar", "Scalar_Tensor")
    rule(*_shifts, *overloads(_method))(mapping(partial(binary, _op)))
rule(*overloads("copysign"))(mapping(f.copy_sign))
rule(aten.logical_not.default)(mapping(operator.invert, boolean))


@rule(*overloads("clamp", "default", "Tensor"), *overloads("clamp_min", "default", "Tensor"), aten.hardtanh.default)
def _clamp(site: Site, x: Buffer, low: Operand | None, high: Operand | None = None) -> Buffer:
    def limit(value: Operand | None, point: tuple[Expr, ...]) -> Expr | None:
        if isinstance(value, Buffer):
            return site.read(value, point)
        return None if value is None else fitting(value, site.dtype)

    return site.compute(lambda *i: clipped(site.read(x, i), limit(low, i), limit(high, i)))


@rule(*overloads("clamp_max", "default", "Tensor"))
def _clamp_above(site: Site, x: Buffer, high: Operand) -> Buffer:
    return _clamp(site, x, None, high)


@rule(aten.where.self)
def _where(site: Site, condition: Buffer, a: Operand, b: Operand) -> Buffer:
    return site.compute(lambda *i: select(site.read(condition, i, boolean), site.read(a, i), site.read(b, i)))


@rule(*overloads("masked_fill"))
def _masked_fill(site: Site, x: Buffer, mask: Buffer, value: Operand) -> Buffer:
    return _where(site, mask, value if isinstance(value, Buffer) else fitting(value, site.dtype), x)
