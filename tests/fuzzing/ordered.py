"""The steps whose order matters: scans, writes at indices that repeat, and sorting. NumPy says what each means."""

import numpy as np

from bitlathe.graph.ops import arrays, nn, scans, scatters, sorting
from bitlathe.ir.compute import axes_of, reduce
from bitlathe.ir.expr import Op, static
from bitlathe.ir.types import f32, i32, i64
from tests.fuzzing.oracle import ULP, Bounded, InOrder, Reference
from tests.fuzzing.steps import any_axis, computable, is_static, need, with_rank


def cumsum(c, x):
    axis, dtype, first = any_axis(c, x), x.dtype if x.dtype.is_float else i64, len(c.graph.operations)

    def term(*i):
        return x[i] if x.dtype.is_float else x[i].cast(i64)

    def summed(x):
        if not dtype.is_float:
            return Bounded(x.values.astype(np.int64).cumsum(axis), x.errors.cumsum(axis))
        values, slack = x.values.astype(float), x.errors.cumsum(axis)
        slack += 1e-11 * np.nan_to_num(np.abs(values), posinf=0).cumsum(axis)
        return Bounded.rounded(values.cumsum(axis), slack, dtype.numpy)

    y = scans.running_sum(c.graph, x.shape, axis, term, dtype)
    return c.mean(first, Reference(y, (x,), summed))


def recurrence(c, x):
    """Each column has a few sums that decay, and they may start afresh after some steps."""
    axis, depth, first = any_axis(c, x), c.random.choice([1, 2, 3, 4, 16, 20]), len(c.graph.operations)
    need(c.most(x.shape[axis]) < 600 and c.most(*x.shape, depth) < 100_000)
    decays = c.input([depth], make=lambda shape, _, numbers: numbers.uniform(-0.9, 0.9, shape))
    starts, run = c.input([depth]), c.random.choice([None, None, 3, 16])

    def update(state, row, *i):
        return state[row] * decays[row] + x[i].cast(f32)

    def stepped(x, decays, starts):
        values, errors = (np.moveaxis(part.astype(float), axis, 0)[..., None] for part in (x.values, x.errors))
        y, slack, rates = np.zeros(values.shape[:-1]), np.zeros(values.shape[:-1]), decays.values
        for t, (value, error) in enumerate(zip(values, errors, strict=True)):
            if t % (run or len(values)) == 0:
                state, bound = starts.values.astype(float), 0
            bound = abs(rates) * bound + error + 2 * ULP * np.nan_to_num(abs(state) + abs(value), posinf=0)
            state = state * rates + value
            y[t], slack[t] = state.sum(-1), (bound + depth * ULP * np.nan_to_num(abs(state), posinf=0)).sum(-1)
        return Bounded.rounded(np.moveaxis(y, 0, axis), np.moveaxis(slack, 0, axis), np.float32)

    carried = scans.Recurrence(depth, update, lambda state, *_: reduce(Op.ADD, depth, lambda row: state[row]))
    y = scans.scan(c.graph, "scanned", x.shape, axis, carried, lambda row, *_: starts[row], run)
    return c.mean(first, Reference(y, (x, decays, starts), stepped))


def scatter(c, x):
    """Into a copy of a new array, by an index for each element or for each slice."""
    axis, is_whole = any_axis(c, x), c.chance(0.4)
    dtype, shape = computable(x[axes_of(x.shape)]).dtype, arrays.replaced(x.shape, axis, c.extent(40, 1))
    need(dtype.bits > 1)
    indices = c.input(x.shape if is_whole else [x.shape[axis]], c.random.choice([i64, i32]), False, limit=shape[axis])
    y = nn.elementwise(c.graph, "scattered", lambda value: value, c.input(shape, dtype))
    combine, first = (
        c.random.choice([None, Op.ADD, Op.ADD, Op.NAN_MAX if dtype.is_float else Op.MAX]),
        len(c.graph.operations),
    )

    def place(*i):
        return arrays.replaced(i, axis, indices[i if is_whole else i[axis]].cast(i64))

    scatters.update_at(c.graph, y, scatters.Places(x.shape, range(axis, axis + 1), place), lambda *i: x[i], combine)
    axes = axes_of(x.shape)
    return c.mean(first, InOrder(axes, x.shape, y[place(*axes)], x[axes].cast(dtype), combine))


def sort(c, x):
    """The elements of each row in order, or its largest few. A sort moves none further than the worst's error."""
    x = with_rank(c, x, 2)
    is_top = x.dtype == f32 and is_static(x.shape[1]) and static(x.shape[1]) and (c.on_gpu or c.chance(0.5))
    need(is_top or not c.on_gpu)
    count, is_falling = c.number(min(static(x.shape[1]), 33), 1) if is_top else None, is_top or c.chance(0.5)
    first = len(c.graph.operations)
    order = sorting.top_k(c.graph, x, count) if is_top else sorting.sorting_order(c.graph, x, is_falling)
    y = c.graph.compute("sorted", order.shape, lambda i, j: x[i, order[i, j]])

    def in_order(x):
        places = np.argsort(x.values.astype(float) if x.values.dtype.kind == "V" else x.values, 1)
        values = np.take_along_axis(x.values, places[:, :: -1 if is_falling else 1][:, :count], 1)
        return Bounded(values, np.zeros(values.shape) + x.errors.max(1, initial=0, keepdims=True))

    return c.mean(first, Reference(y, (x,), in_order))


ORDERED = (cumsum, cumsum, recurrence, scatter, scatter, sort)
