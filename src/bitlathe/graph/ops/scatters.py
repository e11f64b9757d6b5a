"""Writes at indices that may repeat. They happen in order, so the result does not depend on the threads."""

import math
from collections.abc import Callable
from typing import Final, NamedTuple

from bitlathe.graph.graph import Graph
from bitlathe.graph.kernel_call import KernelCall
from bitlathe.graph.ops.arrays import Point
from bitlathe.ir.builder import MOST_TASKS, Builder
from bitlathe.ir.compute import axes_of
from bitlathe.ir.expr import Buffer, Const, Expr, Op, lift, minimum, static, unflatten
from bitlathe.ir.stmt import LoopKind
from bitlathe.ir.walk import loads, variables

_MOST_PARTS: Final = 8  # Of a row. Each part reads the indices again.
_SHORTEST_PART: Final = 64


class Places(NamedTuple):
    """Where each point of a box writes. Two points have the same place only if they differ in no axis but `ordered`."""

    shape: Point
    ordered: range
    at: Callable[..., Point]  # The caller promises that these are in bounds, unless the array is empty.


def update_at(g: Graph, x: Buffer, places: Places, value: Callable[..., Expr], combine: Op | None = None) -> None:
    """Write into `x`, in place. Tasks share out the axes before the ordered ones, and parts of the one after them."""
    shape, ordered, k = places.shape, places.ordered, Builder()
    if lift(0) in shape:
        return
    lines, row = shape[: ordered.start], shape[ordered.stop :]
    is_static = all(isinstance(extent, Const) for extent in row)
    parts = _parts(row) if row and is_static else 1
    part_shape = (*(extent // parts for extent in row[:1]), *row[1:])
    point = axes_of(shape)
    is_block = is_static and variables(*loads(*places.at(*point))).isdisjoint(point[ordered.stop :])
    count = math.prod(lines, start=lift(parts))
    tasks = minimum(minimum(count, MOST_TASKS), math.prod(x.shape, start=lift(1)))
    for _, item in k.in_tasks(count, tasks):
        *line, part = (k.let("line", index) for index in unflatten(item, (*lines, lift(parts))))
        for entry in k.box(shape[ordered.start : ordered.stop], LoopKind.SERIAL):
            for inner in k.box(part_shape, LoopKind.BLOCK if is_block else LoopKind.SERIAL):
                own = (*line, *entry, *(at + part * part_shape[0] for at in inner[:1]), *inner[1:])
                k.store(x[places.at(*own)], value(*own).cast(x.dtype), combine)
    g.update(KernelCall("scatter", k.block()))


def _parts(row: Point) -> int:
    most = min(math.prod(map(static, row)) // _SHORTEST_PART, _MOST_PARTS)
    return max((parts for parts in range(1, most + 1) if static(row[0]) % parts == 0), default=1)
