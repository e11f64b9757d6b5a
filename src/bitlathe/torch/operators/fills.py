"""Tensors that are made from numbers."""

from typing import Any, Final

from bitlathe.ir.expr import Buffer
from bitlathe.ir.types import f64, i64
from bitlathe.torch.operators import scalars as s
from bitlathe.torch.operators.scalars import Number, fitting, number
from bitlathe.torch.operators.table import Site, aten, rule
from bitlathe.torch.values import Unsupported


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
EMPTY: Final = (
    *(aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default),
    *(aten.empty_like.default, aten.new_empty.default, aten.new_empty_strided.default),
)
rule(*EMPTY)(_zeros)


@rule(aten.arange.start_step)
def _range(site: Site, start: Number, end: Number, step: Number, *_: Any) -> Buffer:
    if not site.dtype.is_float and any(map(s.is_real, (start, end, step))):
        raise Unsupported("a range of integers is given by floats")
    dtype = f64 if site.dtype.is_float else i64
    return site.compute(lambda i: number(start, dtype) + i.cast(dtype) * number(step, dtype))


rule(aten.arange.start)(lambda site, start, end, *_: _range(site, start, end, 1))
rule(aten.arange.default)(lambda site, end, *_: _range(site, 0, end, 1))
