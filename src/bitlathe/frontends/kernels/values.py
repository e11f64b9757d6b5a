"""What a kernel computes with: numbers and blocks of them, each an expression of its own indices."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Final, TypeAlias

from numpy.lib.array_utils import normalize_axis_tuple

from bitlathe.analysis.accesses import Scope
from bitlathe.analysis.bounds_checks import TRUE, only_if
from bitlathe.analysis.dependences import may_repeat
from bitlathe.errors import KernelError, ShapeError
from bitlathe.frontends.kernels import numbers
from bitlathe.frontends.kernels.numbers import Number, Operand
from bitlathe.frontends.kernels.writer import Point, writer
from bitlathe.graph.graph import Graph
from bitlathe.ir.affine import bounds
from bitlathe.ir.builder import counter
from bitlathe.ir.expr import Buffer, Const, Expr, Load, Memory, Op, Reduce, Var, lift, select
from bitlathe.ir.layout import Layout
from bitlathe.ir.printer import show
from bitlathe.ir.simplify import simplify
from bitlathe.ir.types import DType, i64
from bitlathe.ir.walk import Tree, applied, loads, walk

_MOST_LEVELS: Final = 64  # Of an expression that a name stands for. The passes recurse through it.


class ShapeMismatch(KernelError, ShapeError):
    """The shapes of tiles, or of traced arrays, do not fit together."""


@dataclass(frozen=True, slots=True, eq=False)
class Values:
    """A block, as an expression of one index variable for each axis. A number is a block with no axes."""

    expr: Expr
    axes: tuple[Var, ...] = ()
    shape: Point = ()
    place: Load | None = None  # If they can be stored to.
    is_view: bool = False  # Whether a name for them follows the memory, as a name for one of NumPy's slices does.
    exists: Expr = TRUE  # Where a slice is inside what it was cut from.
    layout: Layout | None = None

    @staticmethod
    def over(shape: Point, element: Callable[[Point], Expr], layout: Layout | None = None) -> "Values":
        axes, w = axes_for(shape), writer()
        with w.within(scope_over(axes, shape)):
            return Values(element(axes), axes, shape, layout=layout)

    @staticmethod
    def of(buffer: Buffer, shape: Point | None = None, layout: Layout | None = None) -> "Values":
        """The whole of an array."""
        shape = buffer.shape if shape is None else shape
        axes = axes_for(shape)
        place = writer().element(buffer, axes) if layout else buffer[axes]
        return Values(place, axes, shape, None if buffer.format else place, is_view=True, layout=layout)

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    def at(self, point: Point, tree: Tree) -> Tree:
        """`tree`, an expression of this block's axes, at a point of a shape that the block broadcasts to."""
        own = zip(point[len(point) - len(self.axes) :], self.shape, strict=True)
        return applied(tree, self.axes, [lift(0) if extent is lift(1) else index for index, extent in own])

    def reindexed(self, axes: tuple[Var, ...], shape: Point, indices: Point) -> "Values":
        expr, exists = applied((self.expr, self.exists), self.axes, indices)
        place = None if self.place is None else applied(self.place, self.axes, indices)
        return Values(expr, axes, shape, place, self.is_view, exists)


Item: TypeAlias = Values | Number
Axes: TypeAlias = int | tuple[int, ...] | None


def axes_for(shape: Point) -> tuple[Var, ...]:
    return tuple(counter(f"axis{number}", extent) for number, extent in enumerate(shape))


def scope_over(axes: Sequence[Var], shape: Point) -> Scope:
    scope = writer().scope
    return replace(scope, loops=(*scope.loops, *zip(axes, shape, strict=True)))


def as_values(item: Item) -> Values:
    return item if isinstance(item, Values) else Values(numbers.converted(item, numbers.type_of(item)))


def as_index(item: Item, role: str) -> Expr:
    values = as_values(item)
    if values.shape or not values.dtype.is_integer:
        raise KernelError(f"{role} must be one integer, not {describe(values)}. Convert it with int().")
    return values.expr.cast(i64)


def as_extents(items: Sequence[Item]) -> Point:
    extents = simplify(tuple(as_index(item, "an extent") for item in items))
    if any(bounds(extent).high < 0 for extent in extents):
        raise KernelError(f"the shape {spelled(extents)} has a negative extent. Give each one in full.")
    return extents


def common_type(*items: Item) -> DType:
    return numbers.common_type(*(item.expr if isinstance(item, Values) else item for item in items))


def as_type(item: Item, dtype: DType) -> Values:
    return elementwise(lambda x: numbers.converted(x, dtype), item)


def describe(values: Values) -> str:
    return f"{values.dtype}{spelled(values.shape) * bool(values.shape)}"


def spelled(shape: Point) -> str:
    return f"[{', '.join(map(show, shape))}]"


def broadcast_shape(*shapes: Point) -> Point:
    result = []
    for axis in range(-max(map(len, shapes), default=0), 0):
        extents = {simplify(shape[axis]) for shape in shapes if len(shape) >= -axis} - {lift(1)}
        if len(extents) > 1:
            shown = " and ".join(map(spelled, shapes))
            raise ShapeMismatch(f"the shapes {shown} do not broadcast. Reshape or pad one.")
        result.append(extents.pop() if extents else lift(1))
    return tuple(result)


def elementwise(function: Callable[..., Expr], *items: Item) -> Values:
    """Apply a function to each element of blocks that broadcast. Python's numbers reach it as they are."""
    blocks = [item for item in items if isinstance(item, Values)]
    shape = broadcast_shape(*(block.shape for block in blocks))

    def element(point: Point) -> Expr:
        return function(*(item.at(point, item.expr) if isinstance(item, Values) else item for item in items))

    return Values.over(shape, element, common_layout(shape, blocks)) if shape else Values(element(()))


def common_layout(shape: Point, blocks: Sequence[Values]) -> Layout | None:
    layouts = {block.layout for block in blocks if block.layout and block.shape == shape}
    if len(layouts) > 1:
        raise KernelError("these tiles have different layouts. `map` one to the other's.")
    return next(iter(layouts), None)


def chosen(condition: Operand, if_true: Operand, if_false: Operand) -> Expr:
    """`where` for one element. A load that could be out of bounds happens only where its side is chosen."""
    holds, dtype = numbers.as_condition(condition), numbers.common_type(if_true, if_false)
    yes, no = (
        only_if(where, numbers.converted(side, dtype), writer().scope)
        for where, side in ((holds, if_true), (~holds, if_false))
    )
    return select(holds, yes, no)


def fresh(
    name: str, dtype: DType, shape: Point, memory: Memory = Memory.SCRATCH, layout: Layout | None = None
) -> Values:
    if layout:
        require_cover(layout, shape)
    return Values.of(writer().allocate(name, dtype, shape, memory, layout), shape, layout)


def require_cover(layout: Layout, shape: Point) -> None:
    if (own := tuple(map(lift, layout.shape))) != shape:
        raise KernelError(
            f"a layout of {spelled(own)} does not cover a tile of {spelled(shape)}. "
            "Change its repeat, or slice or pad the tile."
        )


def assign(target: Values, item: Item) -> None:
    """`target[...] = item`. All is read before any is written, and where places repeat, the last value stays."""
    values = item if isinstance(item, Values) else Values(numbers.converted(item, _place_of(target).dtype))
    repeats = _may_repeat(target)
    _store(target, _read_first(target, values, repeats), repeats)


def update(target: Values, function: Callable[..., Expr], operand: Item) -> None:
    """`target += operand`, or another operator. Where places repeat, each takes all its updates, as in `np.add.at`."""
    repeats = _may_repeat(target)
    operand = _read_first(target, operand, repeats) if isinstance(operand, Values) else operand
    _store(target, elementwise(function, target, operand), repeats)


def _place_of(target: Values) -> Load:
    if target.place is None:
        raise KernelError("this is a value or a packed weight, not memory to store to. Use an array or lang.registers.")
    return target.place


def _may_repeat(target: Values) -> bool:
    """Whether two points of a block may have the same place, as they can where it is indexed by another block."""
    if target.is_view or not target.shape:
        return False
    return may_repeat(_place_of(target), scope_over(target.axes, target.shape), writer().scope, target.axes)


def _read_first(target: Values, values: Values, repeats: bool) -> Values:
    """The values, copied if the store of one point to `target` could change that of another."""
    _require_fit(target, values)
    own, expr = target.at(target.axes, _place_of(target)), values.at(target.axes, values.expr)
    meets = any(load.buffer is own.buffer and (repeats or load.indices != own.indices) for load in loads(expr))
    return settled(values, "before") if target.shape and meets else values


def _require_fit(target: Values, values: Values) -> None:
    if broadcast_shape(target.shape, values.shape) != broadcast_shape(target.shape):
        raise KernelError(f"{describe(values)} does not fit a place of {spelled(target.shape)}. Reduce or slice it.")


def _store(target: Values, values: Values, in_order: bool) -> None:
    place = _place_of(target)
    own = target.at(target.axes, place)
    if target.shape and any(load.buffer is own.buffer and load.indices != own.indices for load in loads(*own.children)):
        raise KernelError(f"{own.buffer.name} is written at places that it gives itself. Give those a name first.")

    def sides(point: Point) -> tuple[Load, Expr]:
        return target.at(point, place), values.at(point, values.expr).cast(place.dtype)

    writer().assign(target.shape, common_layout(target.shape, [target, values]), sides, in_order)


def settled(values: Values, name: str) -> Values:
    """A copy of the values, computed at this point of the kernel, that no later store can change."""
    if graph := writer().graph:
        return replace(Values.of(in_graph(graph, name, values)), place=None, is_view=False)
    copy = fresh(name, values.dtype, values.shape, layout=values.layout)
    assign(copy, values)
    assert copy.place is not None
    writer().settled.add(copy.place.buffer)
    return replace(copy, place=None, is_view=False)


def in_graph(graph: Graph, name: str, values: Values) -> Buffer:
    """A buffer that holds the values: a new operation's, unless they are already the whole of an array."""
    expr = values.at(values.axes, values.expr)
    for load in loads(expr):
        if load.buffer.shape == values.shape and expr is values.at(values.axes, load.buffer[values.axes]):
            return load.buffer
    return graph.compute(name, values.shape, lambda *point: values.at(point, values.expr))


def is_settled(values: Values) -> bool:
    """Whether a name can stand for the expression itself: it can never change, and is indices or a plain read."""
    read, is_plain = loads(values.expr), isinstance(values.expr, Load)
    if _is_deep(values.expr) or any(isinstance(node, Reduce) for node in walk(values.expr)):
        return False
    if not writer().settled.issuperset(load.buffer for load in read):
        return False
    return not read or is_plain or (not values.dtype.is_float and not any(load.indices for load in read))


def _is_deep(expr: Expr) -> bool:
    level = {expr}
    for _ in range(_MOST_LEVELS):
        level = {child for node in level for child in node.children if isinstance(child, Expr)}
    return bool(level)


def reduced(op: Op, values: Values, axis: Axes, keepdims: bool) -> Values:
    """The values combined along some axes, computed at this point."""
    rank = len(values.shape)
    axes = range(rank) if axis is None else sorted(normalize_axis_tuple(axis, rank))
    kept = [number for number in range(rank) if number not in axes]

    def element(point: Point) -> Expr:
        own = {n: counter("r" if writer().is_pure else f"axis{n}", values.shape[n]) for n in axes}
        indices: dict[int, Expr] = {**own, **dict(zip(kept, point, strict=True))}
        combine, total = numbers.as_term(op, values.at(tuple(indices[n] for n in range(rank)), values.expr))
        for n in reversed(axes):
            total = total if values.shape[n] is lift(1) else Reduce(combine, own[n], values.shape[n], total)
        return total

    name = op.name.lower().removeprefix("nan_")
    totals = settled(Values.over(tuple(values.shape[n] for n in kept), element), name)
    shape = tuple(lift(1) if n in axes else extent for n, extent in enumerate(values.shape))
    spread = axes_for(shape)
    return totals.reindexed(spread, shape, tuple(spread[n] for n in kept)) if keepdims else totals


def averaged(values: Values, axis: Axes, keepdims: bool) -> Values:
    total = reduced(Op.ADD, as_type(values, numbers.float_type(values.expr)), axis, keepdims)
    extents = values.shape if axis is None else [values.shape[n] for n in normalize_axis_tuple(axis, len(values.shape))]
    count = math.prod(extents, start=lift(1))
    return elementwise(lambda x: x / (count.value if isinstance(count, Const) else count.cast(x.dtype)), total)


def product(a: Values, b: Values) -> Values:
    if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[1] is not b.shape[0]:
        raise KernelError(f"cannot multiply {describe(a)} by {describe(b)}. Give matrices of [m, k] and [k, n].")
    if not writer().team:  # Each element is used many times.
        a, b = (x if _is_at_hand(x) else settled(replace(x, layout=None), "factor") for x in (a, b))

    def element(point: Point) -> Expr:
        k = counter("k", a.shape[1])
        x, y = a.at((point[0], k), a.expr), b.at((k, point[1]), b.expr)
        dtype = numbers.as_term(Op.ADD, numbers.converted(0, numbers.common_type(x, y)))[1].dtype
        return Reduce(Op.ADD, k, a.shape[1], x.cast(dtype) * y.cast(dtype))

    return settled(Values.over((a.shape[0], b.shape[1]), element), "product")


def _is_at_hand(values: Values) -> bool:
    expr = values.expr
    if not isinstance(expr, Load) or expr.mask is not None or loads(*expr.indices):
        return False
    return expr.buffer.memory in (Memory.SCRATCH, Memory.SHARED)
