"""The moves on a tile that keep its values: subscripts, reshaping, transposing, padding and mapping to a layout."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from bitlathe.analysis.bounds_checks import inside, only_if, with_mask
from bitlathe.errors import KernelError
from bitlathe.frontends.kernels import numbers
from bitlathe.frontends.kernels.barriers import Barrier
from bitlathe.frontends.kernels.values import (
    Item,
    ShapeMismatch,
    Values,
    as_extents,
    as_index,
    as_values,
    assign,
    axes_for,
    broadcast_shape,
    describe,
    fresh,
    is_settled,
    require_cover,
    scope_over,
    settled,
    spelled,
)
from bitlathe.frontends.kernels.writer import Point, writer
from bitlathe.graph.ops.arrays import reshaped_point
from bitlathe.ir.expr import (
    Binary,
    Cast,
    Const,
    Expr,
    Load,
    Memory,
    Op,
    Var,
    binary,
    ceil_div,
    lift,
    maximum,
    select,
    static,
)
from bitlathe.ir.layout import Layout
from bitlathe.ir.simplify import simplify
from bitlathe.ir.types import i64
from bitlathe.ir.walk import Tree, loads


def subscripted(values: Values, key: Sequence[Any]) -> Values:
    """`values[key]`, by NumPy's rules. An item of the key is None, an ellipsis, a slice, or integers."""
    items = _spelled_out(values, key)
    blocks = [position for position, item in enumerate(items) if isinstance(item, Values) and item.shape]
    integers = [position for position, item in enumerate(items) if not isinstance(item, slice | None)]
    if blocks and integers != [*range(integers[0], integers[-1] + 1)]:
        raise KernelError("a slice stands between the blocks or integers that index this. Use two subscripts.")
    gathered = broadcast_shape(*(items[position].shape for position in blocks))
    gather_axes = axes_for(gathered)
    is_view = values.is_view and not blocks and len(integers) < len(items)

    axes, shape, indices, exists = list[Var](), list[Expr](), list[Expr](), list[Expr]()
    extents = iter(values.shape)
    for position, item in enumerate(items):
        if item is None or isinstance(item, slice):
            start, step, length = (lift(0), 0, lift(1)) if item is None else _slice(item, extent := next(extents))
            (axis,) = axes_for((length,))
            axes, shape = [*axes, axis], [*shape, length]
            if item is None:
                continue
            index = start + axis * step
        else:
            if blocks and position == integers[0]:
                axes, shape = [*axes, *gather_axes], [*shape, *gathered]
            index = _index(item, extent := next(extents), gather_axes, is_view)
        indices.append(index)
        exists += [index >= 0, index < extent]

    result = values.reindexed(tuple(axes), tuple(shape), tuple(indices))
    for side in exists:
        result = replace(result, exists=simplify(result.exists & side))
    if isinstance(values.expr, Load) and values.expr.indices != values.axes:
        result = _confined(result, exists)
    is_whole = result.shape == values.shape and all(isinstance(item, slice) and item == slice(None) for item in items)
    return replace(result, is_view=is_view, layout=values.layout if is_whole else None)


def _confined(part: Values, sides: Sequence[Expr]) -> Values:
    """Send an index that is past the end of a slice out of the whole array, where the bounds checks will find it."""
    if not isinstance(place := part.expr, Load) or not place.indices or place.buffer in writer().layouts:
        return part
    scope = scope_over(part.axes, part.shape).given(inside(place))
    if not (unproved := [side for side in sides if not scope.proves(side)]):
        return part
    first, *others = place.indices
    place = Load(place.buffer, (select(reduce(operator.and_, unproved), first, -1), *others), place.mask)
    return replace(part, expr=place, place=None if part.place is None else place)


def transposed(values: Values, order: Sequence[int]) -> Values:
    return values.reindexed(tuple(values.axes[n] for n in order), tuple(values.shape[n] for n in order), values.axes)


def reshaped(values: Values, *extents: Item) -> Values:
    """The values in another shape, in row-major order. One extent may be -1, which stands for what is left."""
    rest = as_extents([n for n in extents if n != -1])
    free = Values(_size(values.shape) // simplify(maximum(_size(rest), 1)))
    shape = as_extents([free if n == -1 and len(rest) == len(extents) - 1 else n for n in extents])
    if _size(shape) is not _size(values.shape):
        given = spelled(tuple(as_index(n, "an extent") for n in extents))
        raise ShapeMismatch(f"cannot reshape {describe(values)} to {given}. Keep the number of its elements.")
    axes = axes_for(shape)
    return values.reindexed(axes, shape, reshaped_point(axes, shape, values.shape))


def _size(shape: Point) -> Expr:
    return simplify(math.prod(shape, start=lift(1)))


def padded(values: Values, shape: Point, fill: Item) -> Values:
    """A block, grown to `shape`, that reads as `fill` and takes no stores past the edges of what it was cut from."""
    shape = shape or values.shape
    sizes = zip(shape, values.shape, strict=False)
    if len(shape) != len(values.shape) or not all(
        new is old or writer().scope.proves(old <= new) for new, old in sizes
    ):
        raise KernelError(f"cannot pad {describe(values)} to {spelled(shape)}. Give an extent as large for each axis.")
    axes = axes_for(shape)
    result = values.reindexed(axes, shape, axes)
    exists = result.exists
    for axis, extent, old in zip(axes, shape, values.shape, strict=True):
        exists = exists if extent is old else exists & (axis < old)
    return masked(replace(result, exists=lift(1, exists.dtype)), Values(exists, axes, shape), fill)


def masked(values: Values, mask: Values, fill: Item) -> Values:
    if broadcast_shape(values.shape, mask.shape, as_values(fill).shape) != broadcast_shape(values.shape):
        raise KernelError(f"a mask of {spelled(mask.shape)} does not fit {describe(values)}. Index with its shape.")
    holds = simplify(numbers.as_condition(mask.at(values.axes, mask.expr)))
    if isinstance(holds, Const) and holds.value:
        return values
    other = numbers.converted(fill.at(values.axes, fill.expr) if isinstance(fill, Values) else fill, values.dtype)
    reads_zero = isinstance(values.expr, Load) and not isinstance(fill, Values) and str(float(fill)) == "0.0"
    expr = _only_where(holds, values.expr) if reads_zero else select(holds, _only_where(holds, values.expr), other)
    place = None if values.place is None else _only_where(holds, values.place)
    is_view = values.is_view and is_settled(mask) and is_settled(as_values(fill))
    return replace(values, expr=expr, place=place, is_view=is_view)


def mapped(values: Values, layout: Layout) -> Values:
    """The same values in another layout. Elements that other threads hold come by way of shared memory."""
    require_cover(layout, values.shape)
    w = writer()
    is_elsewhere = values.layout != layout if values.layout else not w.team
    if is_elsewhere and any(load.buffer in w.layouts for load in loads(values.expr)):
        exchange = fresh("exchange", values.dtype, values.shape, Memory.SHARED)
        meet = [Barrier()] if w.team else []
        assign(exchange, values)
        for barrier in meet:
            w.add(barrier)
        result = settled(replace(exchange, layout=layout), "mapped")
        for barrier in meet:  # Before any thread comes round to write it again.
            w.add(barrier)
        return result
    return replace(values, layout=layout)


def _only_where(holds: Expr, tree: Tree) -> Tree:
    """Mask the outermost load of an expression, and any other that could be out of bounds, with `holds`."""
    if not isinstance(tree, Load):
        return only_if(holds, tree, writer().scope)
    indices = only_if(holds, tree.indices, writer().scope)
    return with_mask(Load(tree.buffer, indices, tree.mask), holds)  # type: ignore[return-value]


def _spelled_out(values: Values, key: Sequence[Any]) -> list[Any]:
    given, ellipses = sum(item is not None and item is not ... for item in key), sum(item is ... for item in key)
    if given > len(values.shape) or ellipses > 1:
        raise KernelError(
            f"{describe(values)} has {len(values.shape)} axes, and this gives {given}. Give one for each."
        )
    rest = [slice(None)] * (len(values.shape) - given)
    return [part for item in (*key, *[...] * (not ellipses)) for part in (rest if item is ... else [item])]


def _index(item: Item, extent: Expr, point: Point, is_kept: bool) -> Expr:
    if isinstance(item, int) and not isinstance(item, bool):
        index = lift(item) if item >= 0 else extent + item
        if isinstance(extent, Const) and not 0 <= static(index) < extent.value:
            raise KernelError(f"index {item} is outside an extent of {extent.value}. Use one from 0 up to that.")
        return index
    values = as_values(item)
    if not values.dtype.is_integer:
        raise KernelError(f"an index must be an integer, not {describe(values)}. Convert it, or use a mask with load.")
    values = _kept(values) if is_kept else values
    return values.at(point, values.expr).cast(i64)


def _kept(index: Values) -> Values:
    """An index that later stores cannot change, so that a view stays where it was cut."""
    return index if is_settled(index) or writer().is_pure else settled(index, "start")


def _distributed(index: Expr) -> Expr:
    """A sum of 32-bit offsets, taken in 64 bits. Then `x[o : o + 64]` has a constant length."""
    match index:
        case Cast(Binary(Op.ADD | Op.SUB | Op.MUL as op, a, b)) if a.dtype.bits == 32 and a.dtype.is_integer:
            return binary(op, *(_distributed(each.cast(i64)) for each in (a, b)))
        case Cast(Const(value, dtype)) if dtype.is_integer:
            return lift(value)
    return index


def _slice(item: slice, extent: Expr) -> tuple[Expr, int, Expr]:
    """A slice's start, step and length. It is clipped, as in NumPy, only if its ends and the extent are constants."""
    step = 1 if item.step is None else item.step
    if not isinstance(step, int) or not step:
        raise KernelError("a slice's step must be a constant, and not zero.")
    if isinstance(extent, Const) and all(isinstance(end, int | None) for end in (item.start, item.stop)):
        taken = range(static(extent))[item]
        return lift(taken.start), step, lift(len(taken))
    if step < 0 and item.start is None and item.stop is None:
        return extent - 1, step, simplify(ceil_div(extent, -step))
    if step < 0:
        raise KernelError(
            "a slice can run backwards only between constants, or from end to end. Index with i - arange(n)."
        )

    def end(given: Any, default: Expr) -> Expr:
        if isinstance(given, int) and given < 0:
            return extent + given
        return default if given is None else _distributed(as_index(given, "the end of a slice"))

    start, stop = end(item.start, lift(0)), end(item.stop, extent)
    length = _kept(Values(simplify(maximum((stop - start + step - 1) // step, 0))))
    return _kept(Values(start)).expr, step, length.expr
