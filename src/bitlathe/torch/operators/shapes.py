"""Views, casts, and operators that only move elements."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

from bitlathe.graph.ops import arrays
from bitlathe.graph.ops.arrays import Point, replaced, within, without
from bitlathe.ir.expr import Buffer, Expr, Index, lift, maximum, select
from bitlathe.ir.simplify import simplify
from bitlathe.torch.operators.scalars import Number, converted, fitting
from bitlathe.torch.operators.table import Site, aten, axes_of, axis_of, rule
from bitlathe.torch.values import Unsupported


@rule(aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default)
@rule(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
@rule(aten.clone.default, aten.lift_fresh_copy.default, aten.alias.default, aten.detach.default)
@rule(aten._to_copy.default, torch.ops.prims.convert_element_type.default)
def _same_elements(site: Site, x: Buffer, *_: Any) -> Buffer:
    """Reshapes, copies and casts: every rule's result is given the right shape and type afterwards."""
    return x


@rule(aten.expand.default)
def _expand(site: Site, x: Buffer, *_: Any) -> Buffer:
    return x if x.shape == site.shape else site.compute(lambda *i: arrays.broadcast_at(x, i, site.shape))


@rule(aten.permute.default)
def _permute(site: Site, x: Buffer, dims: Sequence[int]) -> Buffer:
    return arrays.permute(site.g, x, [axis_of(dim, x) for dim in dims])


@rule(aten.transpose.int, aten.t.default)
def _transpose(site: Site, x: Buffer, first: int = 0, second: int = -1) -> Buffer:
    swapped = {axis_of(first, x): axis_of(second, x), axis_of(second, x): axis_of(first, x)}
    return _permute(site, x, [swapped.get(axis, axis) for axis in range(len(x.shape))])


def _position(index: Expr | int | None, extent: Expr) -> Expr:
    """An index along an axis, counted from the end if it is negative. The result's shape bounds what follows it."""
    start = lift(0 if index is None else index)
    return simplify(select(start < 0, maximum(start + extent, 0), start))


@rule(aten.slice.Tensor)
def _slice(site: Site, x: Buffer, dim: int, start: Expr | int | None, end: Expr | int | None, step: Index) -> Buffer:
    axis = axis_of(dim, x)
    first = _position(start, x.shape[axis])
    if x.shape == site.shape and first is lift(0) and step == 1:
        return x
    return site.compute(lambda *i: x[replaced(i, axis, first + i[axis] * step)])


@rule(aten.select.int)
def _select(site: Site, x: Buffer, dim: int, index: Index) -> Buffer:
    axis = axis_of(dim, x)
    return site.compute(lambda *i: x[*i[:axis], _position(index, x.shape[axis]), *i[axis:]])


def _parts(site: Site, x: Buffer, axis: int, starts: Sequence[Index]) -> list[Buffer | None]:
    def part(start: Index, result: Buffer) -> Buffer:
        return site.compute(lambda *i: x[replaced(i, axis, i[axis] + start)], result.shape)

    return [result and part(start, result) for start, result in zip(starts, site.results, strict=True)]


@rule(aten.split.Tensor)
def _split(site: Site, x: Buffer, length: Index, dim: int) -> list[Buffer | None]:
    return _parts(site, x, axis_of(dim, x), [length * part for part in range(len(site.results))])


@rule(aten.split_with_sizes.default)
def _split_with_sizes(site: Site, x: Buffer, lengths: Sequence[Index], dim: int) -> list[Buffer | None]:
    return _parts(site, x, axis_of(dim, x), [*accumulate(map(lift, lengths[:-1]), initial=lift(0))])


@rule(aten.unbind.int)
def _unbind(site: Site, x: Buffer, dim: int) -> list[Buffer | None]:
    return [result and _select(site, x, dim, index) for index, result in enumerate(site.results)]


@rule(aten.diagonal.default)
def _diagonal(site: Site, x: Buffer, offset: int, first: int, second: int) -> Buffer:
    starts = {axis_of(first, x): max(-offset, 0), axis_of(second, x): max(offset, 0)}

    def element(*point: Expr) -> Expr:
        others = iter(point)
        return x[tuple(point[-1] + starts[axis] if axis in starts else next(others) for axis in range(len(x.shape)))]

    return site.compute(element)


@rule(aten.unfold.default)
def _unfold(site: Site, x: Buffer, dim: int, length: int, step: int) -> Buffer:
    axis = axis_of(dim, x)
    return site.compute(lambda *i: x[replaced(i[:-1], axis, i[axis] * step + i[-1])]) if x.shape else x


@rule(aten.flip.default)
def _flip(site: Site, x: Buffer, dims: Sequence[int]) -> Buffer:
    axes = axes_of(dims, x) if dims else []
    return site.compute(lambda *i: x[tuple(x.shape[a] - 1 - at if a in axes else at for a, at in enumerate(i))])


@rule(aten.repeat.default)
def _repeat(site: Site, x: Buffer, counts: Sequence[Index]) -> Buffer:
    added = len(counts) - len(x.shape)

    def own(index: Expr, extent: Expr, count: Index) -> Expr:
        return index if count == 1 else index % extent

    return site.compute(lambda *i: x[tuple(map(own, i[added:], x.shape, counts[added:]))])


@rule(aten.cat.default)
def _concatenate(site: Site, parts: Sequence[Buffer], dim: int) -> Buffer:
    filled = [site.promoted(x) for x in parts if lift(0) not in x.shape]
    return arrays.concatenate(site.g, filled, dim % len(site.shape))


@rule(aten.stack.default)
def _stack(site: Site, parts: Sequence[Buffer], dim: int) -> Buffer:
    shape = replaced(site.shape, dim % len(site.shape), 1)
    return _concatenate(site, [arrays.reshape(site.g, x, shape) for x in parts], dim)


@rule(aten.constant_pad_nd.default)
def _pad(site: Site, x: Buffer, margins: Sequence[Index], value: Number) -> Buffer:
    before = {len(x.shape) - 1 - place: margin for place, margin in enumerate(margins[::2])}
    fill = converted(fitting(value, site.dtype), site.dtype)
    return site.compute(lambda *i: within(x, tuple(at - before.get(a, 0) for a, at in enumerate(i)), before, fill))


def _sliced_in(
    site: Site, part: Buffer, axis: int, start: Expr | int | None, step: Index, base: Buffer | None
) -> Buffer:
    """`base`, or zeros, with `part` in place of a slice."""
    first = _position(start, site.shape[axis])
    source = site.promoted(part)

    def element(*point: Expr) -> Expr:
        distance, old = point[axis] - first, _or_zero(site, base, point)
        new = within(source, replaced(point, axis, distance // step), [axis], old)
        return new if step == 1 else select((distance % step).equals(0), new, old)

    return site.compute(element)


def _selected_in(site: Site, part: Buffer, dim: int, index: Index, base: Buffer | None) -> Buffer:
    axis = dim % len(site.shape)

    def element(*point: Expr) -> Expr:
        new = converted(part[without(point, [axis])], site.dtype)
        return select(point[axis].equals(_position(index, site.shape[axis])), new, _or_zero(site, base, point))

    return site.compute(element)


def _or_zero(site: Site, x: Buffer | None, point: Point) -> Expr:
    return x[point] if x else converted(fitting(0, site.dtype), site.dtype)


def _check_storage_is_unseen(site: Site) -> None:
    """Refuse a write in a graph that has `as_strided`, which could see that PyTorch copies the whole storage."""
    for operator in (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default):
        if site.node.graph.find_nodes(op="call_function", target=operator):
            raise Unsupported("as_strided may read the storage around its result")


@rule(aten.copy.default)
def _copy(site: Site, _: Buffer, source: Buffer, non_blocking: bool) -> Buffer:
    _check_storage_is_unseen(site)
    return site.compute(lambda *i: arrays.broadcast_at(source, i, site.shape))


@rule(aten.slice_scatter.default)
def _slice_scatter(
    site: Site, x: Buffer, part: Buffer, dim: int, start: Expr | int | None, _: Any, step: Index
) -> Buffer:
    _check_storage_is_unseen(site)
    return _sliced_in(site, part, axis_of(dim, x), start, step, x)


@rule(aten.slice_backward.default)
def _slice_backward(site: Site, gradient: Buffer, _: Any, dim: int, start: Index, end: Index, step: Index) -> Buffer:
    return _sliced_in(site, gradient, axis_of(dim, gradient), start, step, None)


@rule(aten.select_scatter.default)
def _select_scatter(site: Site, x: Buffer, part: Buffer, dim: int, index: Index) -> Buffer:
    _check_storage_is_unseen(site)
    return _selected_in(site, part, dim, index, x)


@rule(aten.select_backward.default)
def _select_backward(site: Site, gradient: Buffer, _: Any, dim: int, index: Index) -> Buffer:
    return _selected_in(site, gradient, dim, index, None)


@rule(aten.tril.default)
def _lower_triangle(site: Site, x: Buffer, diagonal: Index) -> Buffer:
    return site.compute(lambda *i: select(i[-1] <= i[-2] + diagonal, x[i], _or_zero(site, None, i)))


@rule(aten.triu.default)
def _upper_triangle(site: Site, x: Buffer, diagonal: Index) -> Buffer:
    return site.compute(lambda *i: select(i[-1] >= i[-2] + diagonal, x[i], _or_zero(site, None, i)))
