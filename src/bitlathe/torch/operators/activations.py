"""Activation functions and their gradients."""

import math
from collections.abc import Callable
from typing import Final

import torch

from bitlathe.ir import functions as f
from bitlathe.ir.expr import Buffer, Expr, lift, select
from bitlathe.torch.operators import scalars as s
from bitlathe.torch.operators.elementwise import clipped
from bitlathe.torch.operators.scalars import Number, number, of_singles, single
from bitlathe.torch.operators.table import Site, aten, mapping, rule


def _gate(x: Expr) -> Expr:
    return clipped(x + 3, lift(0, x.dtype), lift(6, x.dtype))


def _silu_slope(x: Expr) -> Expr:
    return f.sigmoid(x) * (1 + x * (1 - f.sigmoid(x)))


_TRANSCENDENTAL: Final[dict[torch._ops.OpOverload, Callable[..., Expr]]] = {
    aten.sigmoid.default: f.sigmoid,
    aten.silu.default: f.silu,
    aten.silu_backward.default: lambda gradient, x: gradient * _silu_slope(x),
    aten.mish.default: lambda x: x * f.tanh(f.log1p(f.exp(x))),
}
_ARITHMETIC: Final[dict[torch._ops.OpOverload, Callable[..., Expr]]] = {
    aten.relu.default: lambda x: select(x < 0, 0, x),
    aten.hardsigmoid.default: lambda x: _gate(x) / 6,
    aten.hardswish.default: lambda x: x * _gate(x) / 6,
    aten.sigmoid_backward.default: lambda gradient, y: gradient * (1 - y) * y,
    aten.tanh_backward.default: lambda gradient, y: gradient * (1 - y * y),
}

for _operator, _function in _TRANSCENDENTAL.items():
    rule(_operator)(mapping(of_singles(_function)))
for _operator, _function in _ARITHMETIC.items():
    rule(_operator)(mapping(_function))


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
    return site.map(of_singles(f.gelu if approximate == "none" else f.gelu_tanh), x)


@rule(aten.gelu_backward.default)
def _gelu_backward(site: Site, gradient: Buffer, x: Buffer, approximate: str) -> Buffer:
    def slope(y: Expr) -> Expr:
        if approximate == "none":
            return 0.5 * (1 + f.erf(y * math.sqrt(0.5))) + y * f.exp(y * y * -0.5) / math.sqrt(2 * math.pi)
        scale, cubic = math.sqrt(2 / math.pi), 0.044715
        t = f.tanh(scale * (y + cubic * (y * y * y)))
        return 0.5 * (1 + t) + 0.5 * y * (1 - t * t) * scale * (1 + 3 * cubic * (y * y))

    return site.map(lambda outer, y: outer * slope(single(y)), gradient, x)
