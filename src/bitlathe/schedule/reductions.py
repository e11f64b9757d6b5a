"""The order in which a reduction takes its terms on a CPU.

It follows from the reduction's own length and accesses, and from the target. So an element's bits do not depend on how
many others are computed with it.
"""

from typing import Final

from bitlathe.analysis.access_patterns import step
from bitlathe.ir.affine import bounds
from bitlathe.ir.builder import loop_variable
from bitlathe.ir.compute import reduce
from bitlathe.ir.expr import Const, Expr, Fold, Load, Op, Reduce, ceil_div, iota, lift, minimum, static
from bitlathe.ir.functions import where
from bitlathe.ir.reductions import identity
from bitlathe.ir.types import f32, f64
from bitlathe.ir.walk import loads, substitute, variables, walk

_FEWEST_TERMS: Final = 4  # For a reduction to take the lanes.
_BLOCK_IN_LANES: Final = 2048
_BLOCK_IN_TURN: Final = 32
_UNBLOCKED: Final = {_BLOCK_IN_LANES: 4096, _BLOCK_IN_TURN: 256}  # No longer than this, it is one block.


def suits_lanes(reduction: Reduce) -> bool:
    """Whether it is innermost, and most of its terms lie side by side."""
    if bounds(reduction.extent).high < _FEWEST_TERMS or any(isinstance(node, Reduce) for node in walk(reduction.body)):
        return False
    moving = [load for load in loads(reduction.body) if reduction.axis in variables(*load.indices)]
    in_order = [load for load in moving if step(load, reduction.axis) == 1]
    return 2 * len(in_order) > len(moving) and not any(_is_window(load, reduction) for load in in_order)


def _is_window(access: Load, reduction: Reduce) -> bool:
    """Whether the terms of neighbouring results overlap. Then those results lie closer together than the terms."""
    steps = (step(access, var) for var in variables(*access.indices) - {reduction.axis})
    return isinstance(reduction.extent, Const) and any(abs(each) < static(reduction.extent) for each in steps if each)


def in_blocks(reduction: Reduce) -> Expr:
    """A long reduction as one of blocks, which threads can share. A sum of f32 adds up its blocks in f64."""
    op, axis, extent, dtype = reduction.op, reduction.axis, reduction.extent, reduction.dtype
    size = _BLOCK_IN_LANES if suits_lanes(reduction) else _BLOCK_IN_TURN
    is_sum = (op, dtype) == (Op.ADD, f32)
    is_sum_of_blocks = (op, dtype, size) == (Op.ADD, f64, _BLOCK_IN_TURN)  # Or looks like one: keep its order.
    if bounds(extent).high <= _UNBLOCKED[size] or is_sum_of_blocks or (op is Op.MUL and dtype.is_float):
        return reduction

    def block(number: Expr) -> Expr:
        term = loop_variable(axis.name, size)
        length = lift(size) if extent % size is lift(0) else minimum(size, extent - number * size)
        total = Reduce(op, term, length, substitute(reduction.body, {axis: number * size + term}))
        return total.cast(f64) if is_sum else total

    return reduce(op, ceil_div(extent, size), block, "block").cast(dtype)


def in_lanes(reduction: Reduce, lanes: int) -> Expr:
    """Each lane takes every so many terms, and then a tree joins the lanes."""
    op, extent = reduction.op, reduction.extent

    def terms(trip: Expr) -> Expr:
        positions = trip * lanes + iota(lanes)
        values = substitute(reduction.body, {reduction.axis: positions})
        return values if extent % lanes is lift(0) else where(positions < extent, values, identity(op, values.dtype))

    return Fold(op, reduce(op, ceil_div(extent, lanes), terms, reduction.axis.name))
