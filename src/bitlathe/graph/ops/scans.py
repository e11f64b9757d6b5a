"""Scans of a recurrence: along an axis of an array, or through sequences whose state lasts from call to call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Final, TypeAlias

from bitlathe.graph.graph import Graph
from bitlathe.graph.ops.arrays import replaced, without
from bitlathe.graph.scan import Scan, Slots
from bitlathe.ir.affine import bounds
from bitlathe.ir.builder import array, loop_variable
from bitlathe.ir.compute import axes_of, reduce
from bitlathe.ir.expr import Buffer, Expr, Index, Memory, Op, Var, ceil_div, lift, maximum, minimum, select
from bitlathe.ir.simplify import simplify
from bitlathe.ir.types import DType, f32, f64

Element: TypeAlias = Callable[..., Expr]  # An element of an array, from its indices.

_RUN_LENGTH: Final = 256  # Of a running sum that is cut into runs.


@dataclass(frozen=True, slots=True)
class Recurrence:
    """One step of a column's state, which is a vector of `depth` rows. A point has an index for each axis of the scan.

    Without a `result`, the state itself is the result, along a new last axis.
    """

    depth: int
    update: Element  # A row of the new state, from the old state, that row's number and the point.
    result: Element | None = None  # From the new state and the point.
    dtype: DType = f32


@dataclass(frozen=True, slots=True)
class RecurrentCache:
    """The states that a model's scans keep. A slot holds one sequence's state at one position, in every layer."""

    slots: Index
    starts: Buffer  # [sequences + 1]: sequence s has the step's tokens starts[s] up to starts[s + 1].
    sources: Buffer  # [sequences]: the slot that it starts from. A slot of zeros starts a new sequence.
    targets: Buffer  # [tokens]: the slot that gets the state after each. Changing it midway leaves a snapshot.
    buffers: list[Buffer] = field(default_factory=list)  # The first axis of each is the slot.


def scan(
    g: Graph,
    name: str,
    shape: Sequence[Index],
    axis: int,
    recurrence: Recurrence,
    initial: Element | None = None,
    run_length: int | None = None,
) -> Buffer:
    """Scan along one axis. With a `run_length`, the state starts afresh after every so many steps.

    `initial` gives a row of the first state, from that row's number and the run's first point. It defaults to zero.
    """
    steps, point, row = lift(shape[axis]), axes_of(shape), loop_variable("row", recurrence.depth)
    runs = ceil_div(steps, run_length) if run_length else lift(1)
    run = loop_variable("run", runs)
    start, end = (run * run_length, minimum((run + 1) * run_length, steps)) if run_length else (lift(0), steps)
    first = initial(row, *replaced(point, axis, start)) if initial else lift(0, recurrence.dtype)
    return g.create(_scan(name, point, shape, axis, recurrence, row, (run, runs, start, end), first))


def scan_sequences(
    g: Graph, name: str, shape: Sequence[Index], recurrence: Recurrence, cache: RecurrentCache
) -> Buffer:
    """Scan each sequence's tokens, which lie along the first axis. The scan's state is added to `cache`."""
    point, row, sequences = axes_of(shape), loop_variable("row", recurrence.depth), cache.sources.shape[0]
    run, elements = loop_variable("sequence", sequences), Slots.elements([*map(lift, shape[1:])], recurrence.depth)
    cache.buffers.append(states := array(f"{name}.states", recurrence.dtype, cache.slots, elements))
    runs = run, sequences, cache.starts[run], cache.starts[run + 1]
    slots = Slots(states, cache.sources[run], cache.targets[point[0]])
    g.update(operation := _scan(name, point, shape, 0, recurrence, row, runs, slots))
    g.temporaries.add(operation.place.buffer)
    return operation.place.buffer


def _scan(
    name: str,
    point: tuple[Var, ...],
    shape: Sequence[Index],
    axis: int,
    recurrence: Recurrence,
    row: Var,
    runs: tuple[Var, Expr, Expr, Expr],
    initial: Expr | Slots,
) -> Scan:
    """`runs` is the variable that numbers them, their count, and the start and the end of one."""
    run, count, start, end = runs
    extents = tuple(map(lift, shape))
    axes, others = (run, *point[:axis], *point[axis + 1 :]), (count, *without(extents, [axis]))
    if axis == len(shape) - 1:  # Columns lie side by side in memory, so here each head has only one.
        axes, others = (*axes, loop_variable("column", 1)), (*others, lift(1))
    before, after = (array(n, recurrence.dtype, recurrence.depth, memory=Memory.REGISTER) for n in ("before", "after"))
    if recurrence.result:
        value = recurrence.result(after, *point)
        place = array(name, value.dtype, *shape)[point]
    else:
        value, place = after[row], array(name, recurrence.dtype, *shape, recurrence.depth)[*point, row]
    update = recurrence.update(before, row, *point)
    return Scan(axes, others, point[axis], extents[axis], start, end, row, before, after, initial, update, place, value)


def running_sum(g: Graph, shape: Sequence[Index], axis: int, term: Element, dtype: DType, levels: int = 2) -> Buffer:
    """`cumsum`, rounded to `dtype`. Floats are added in f64, so that a long sum does not drift.

    A long axis is cut into runs that are scanned side by side. Each starts from the running sum of the totals before
    it, which is found in the same way, to a depth of so many `levels`.
    """
    wide, length = f64 if dtype.is_float else term(*axes_of(shape)).dtype, lift(shape[axis])

    def update(total: Buffer, row: Expr, *point: Expr) -> Expr:
        return total[row] + term(*point).cast(wide)

    adding = Recurrence(1, update, lambda total, *_: total[0].cast(dtype), wide)
    if not levels or bounds(length).high <= 2 * _RUN_LENGTH:
        return scan(g, "cumsum", shape, axis, adding)

    def total(*point: Expr) -> Expr:
        first = point[axis] * _RUN_LENGTH
        count = minimum(length - first, _RUN_LENGTH)
        return reduce(Op.ADD, count, lambda at: term(*replaced(point, axis, first + at)).cast(wide))

    totals = g.compute("totals", replaced(tuple(map(lift, shape)), axis, ceil_div(length, _RUN_LENGTH)), total)
    ends = running_sum(g, totals.shape, axis, lambda *point: totals[point], wide, levels - 1)

    def earlier(row: Expr, *point: Expr) -> Expr:
        run = simplify(point[axis] // _RUN_LENGTH)
        return select(run > 0, ends[replaced(point, axis, maximum(run - 1, 0))], 0)

    return scan(g, "cumsum", shape, axis, adding, earlier, _RUN_LENGTH)
