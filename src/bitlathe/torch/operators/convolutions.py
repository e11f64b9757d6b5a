"""Convolution, plain and transposed, and its gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from bitlathe.graph.ops.arrays import Point
from bitlathe.graph.ops.convolution import convolution, filter_gradient, transposed_convolution
from bitlathe.ir.expr import Buffer, Const, Index, lift, static
from bitlathe.ir.types import f32
from bitlathe.torch.operators.products import check_factors
from bitlathe.torch.operators.reductions import total
from bitlathe.torch.operators.scalars import widened
from bitlathe.torch.operators.table import Site, aten, rule
from bitlathe.torch.values import Unsupported


def per_axis(values: Sequence[Index], axes: int) -> list[int]:
    if not all(isinstance(value, int | Const) for value in values):
        raise Unsupported("a window's size or step is symbolic")
    return [*map(static, values)] * (axes if len(values) == 1 else 1)


def in_wide_type(site: Site, x: Buffer) -> Buffer:
    return x if x.dtype.bits >= 32 else site.g.compute(x.name, x.shape, lambda *i: widened(x[i]))


class _Geometry(NamedTuple):
    strides: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int

    @staticmethod
    def of(x: Buffer, strides: Any, padding: Any, dilation: Any, groups: Index) -> "_Geometry":
        if lift(0) in x.shape:
            raise Unsupported("a convolution's input is empty")
        steps, margins, gaps = (per_axis(values, len(x.shape) - 2) for values in (strides, padding, dilation))
        return _Geometry(steps, margins, gaps, *per_axis([groups], 1))


def _applied(site: Site, x: Buffer, w: Buffer, image: Point, geometry: _Geometry, is_transposed: bool) -> Buffer:
    """A convolution in f32. A transposed one is told the `image` that it makes."""
    x, w = in_wide_type(site, x), in_wide_type(site, w)
    if is_transposed:
        per_axis(w.shape[2:], 1)  # The taps must be constant in number.
        return transposed_convolution(site.g, x, w, image, *geometry)
    return convolution(site.g, x, w, *geometry)


@rule(aten.convolution.default)
def _convolution(
    site: Site,
    x: Buffer,
    w: Buffer,
    bias: Buffer | None,
    strides: Sequence[Index],
    padding: Sequence[Index],
    dilation: Sequence[Index],
    is_transposed: bool,
    _: Any,
    groups: Index,
) -> Buffer:
    check_factors(x, w, *filter(None, [bias]))
    y = _applied(site, x, w, site.shape[2:], _Geometry.of(x, strides, padding, dilation, groups), is_transposed)
    return site.compute(lambda *i: y[i] + bias[i[1]].cast(f32)) if bias else y


@rule(aten.convolution_backward.default)
def _gradients(
    site: Site,
    slopes: Buffer,
    x: Buffer,
    w: Buffer,
    _: Any,
    strides: Sequence[Index],
    padding: Sequence[Index],
    dilation: Sequence[Index],
    is_transposed: bool,
    __: Any,
    groups: Index,
    ___: Any,
) -> tuple[Buffer, Buffer, Buffer]:
    """The gradients of x, w and the bias. Whichever is not used is dead code."""
    check_factors(slopes, x, w)
    geometry, slopes = _Geometry.of(x, strides, padding, dilation, groups), in_wide_type(site, slopes)
    of_x = _applied(site, slopes, w, x.shape[2:], geometry, not is_transposed)
    larger, smaller = (in_wide_type(site, each) for each in ((slopes, x) if is_transposed else (x, slopes)))
    return (
        site.g.compute(of_x.name, x.shape, lambda *i: of_x[i]),  # Padding of the output can make it longer.
        filter_gradient(site.g, larger, smaller, w.shape[2:], *geometry),
        total(site, slopes.shape, {*range(len(slopes.shape))} - {1}, lambda *i: slopes[i]),
    )


def fix_taps(graph: torch.fx.Graph) -> None:
    """Specialise the filters' sizes, which a transposed convolution needs constant. Reading a size adds a guard."""
    for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
        for extent in node.args[1].meta["val"].shape[2:]:
            int(extent)
