"""The steps that a random graph is made of. Each takes the case and a buffer, and returns a new one.

Products and attention are in `layers.py`.
"""

import operator
from functools import reduce as fold
from math import prod

from bitlathe.formats.format import F32
from bitlathe.graph.ops import arrays, nn
from bitlathe.ir import functions as f
from bitlathe.ir.compute import reduce, scatter
from bitlathe.ir.expr import Const, Op, binary, lift, maximum, minimum, select, static
from bitlathe.ir.simplify import simplify
from bitlathe.ir.types import bf16, boolean, f16, f32, f64, i8, i16, i32, i64, u8
from tests.fuzzing.formats import random_format

TYPES = (f32, f32, f32, f32, f16, bf16, f64, i8, u8, i16, i32, i64, boolean)

_OF_A_FLOAT = (
    *(f.silu, f.gelu, f.gelu_tanh, f.tanh, f.sigmoid, f.fabs, f.floor, f.round_even, f.sin, operator.neg),
    lambda x: f.sqrt(select(x < -2.5, x, f.fabs(x))),  # A NaN in each row would hide any error in a sum.
    lambda x: maximum(x, 0),
    lambda x: f.nan_minimum(f.nan_maximum(x, -1), 0.5),
    lambda x: x * 0.5 + 1,
    lambda x: x * x,
    lambda x: f.exp(minimum(x, 3)),
    lambda x: f.log(x * x + 1),
    lambda x: select(x > 0.25, x, x * 0.1),
)
_OF_AN_INTEGER = (
    *(f.fabs, operator.neg),
    lambda x: x * 3 + 1,
    lambda x: x // 4,
    lambda x: x % 3,
    lambda x: x >> 2,
    lambda x: (x * 8 + 5) // 4 % 6,
    lambda x: minimum(maximum(x, 1), 6),
    lambda x: x + 1 > x,
)
_EITHER = (Op.ADD, Op.ADD, Op.MUL, Op.MUL, Op.MAX, Op.MIN, Op.LT, Op.LE, Op.NE)
_FLOAT_OPS = (*_EITHER, Op.ADD, Op.SUB, Op.SUB, Op.MUL, Op.DIV, Op.NAN_MAX)
_INTEGER_OPS = (*_EITHER, Op.SUB, Op.FLOOR_DIV, Op.MOD, Op.AND, Op.XOR, Op.SHL, Op.SHR, Op.EQ)


class Unfit(Exception):
    """The step cannot take this buffer."""


def need(condition):
    if not condition:
        raise Unfit


def is_static(*extents):
    return all(isinstance(extent, Const) for extent in extents)


def computable(x):
    return x.cast(f32) if x.dtype in (f16, bf16) else x


def any_axis(c, x):
    need(x.shape)
    return c.random.randrange(len(x.shape))


def unary(c, x):
    if x.dtype.is_integer:
        return nn.elementwise(c.graph, "unary", c.random.choice(_OF_AN_INTEGER), x)
    function, dtype = c.random.choice(_OF_A_FLOAT), x.dtype if x.dtype.is_float else f32
    return nn.elementwise(c.graph, "unary", lambda value: function(value.cast(f32)).cast(dtype), x)


def cast(c, x):
    dtype = c.random.choice(TYPES)
    scale = 3 if x.dtype.is_float and dtype.is_integer else 1
    return nn.elementwise(c.graph, "cast", lambda v: (v if scale == 1 else computable(v) * scale).cast(dtype), x)


def _partner(c, x, dtype=None):
    """An earlier value of the same shape, or a new input that broadcasts to it."""
    may_be_x = c.chance(0.15)  # Seldom, since `x - x` leaves later steps nothing to get wrong.
    earlier = [value for value in c.values if value.shape == x.shape and (may_be_x or value is not x)]
    if earlier and c.chance(0.5):
        return c.random.choice(earlier)
    shape = [extent if c.chance(0.7) else 1 for extent in x.shape[c.random.randint(0, len(x.shape)) * c.chance(0.6) :]]
    return c.input(shape, dtype or x.dtype)


def pairwise(c, x):
    choices = _FLOAT_OPS if x.dtype.is_float else _INTEGER_OPS if x.dtype.is_integer else (Op.AND, Op.OR, Op.XOR, Op.EQ)
    op, order = c.random.choice(choices), c.random.choice([1, 1, -1])

    def element(a, b):
        result = binary(op, *(computable(a), computable(b.cast(a.dtype)))[::order])
        return result if op.compares else result.cast(a.dtype)

    return arrays.broadcast(c.graph, "pair", x.shape, element, x, _partner(c, x))


def choose(c, x):
    def element(a, condition, b):
        return select(condition.cast(boolean), a, b.cast(a.dtype))

    return arrays.broadcast(c.graph, "chosen", x.shape, element, x, _partner(c, x, boolean), _partner(c, x))


def triangle(c, x):
    need(len(x.shape) > 1)
    a, b = c.random.sample(range(len(x.shape)), 2)
    offset, period = c.random.randint(-3, 3), c.random.choice([0, 0, 3, 16])

    def element(*i):
        return select((i[a] % period if period else i[a]) + offset <= i[b], x[i], 0)

    return c.graph.compute("triangle", x.shape, element)


def band(c, x):
    """A constant outside a box, which may be empty or reach past the ends."""
    limits = {any_axis(c, x): (c.random.randint(-1, 6), c.random.randint(-1, 4)) for _ in range(c.random.randint(1, 2))}
    is_from_end, fill = c.chance(0.6), c.random.choice([0, 1])

    def element(*i):
        ends = {axis: x.shape[axis] - last if is_from_end else 4 * last for axis, (_, last) in limits.items()}
        tests = [(i[axis] >= first) & (i[axis] < ends[axis]) for axis, (first, _) in limits.items()]
        return select(fold(operator.and_, tests), x[i], fill)

    return c.graph.compute("band", x.shape, element)


def _index(c, variables, depth=3):
    """Any arithmetic of some indices."""
    if not depth or c.chance(0.2):
        return c.random.choice(variables)
    a, n, kind = _index(c, variables, depth - 1), c.random.choice([1, 2, 3, 4, 5, 8, 16, 32]), c.random.randrange(9)
    if kind < 6:
        return (a * n, a + n, n - a, a // n, a % n, c.random.choice([minimum, maximum])(a, n))[kind]
    b = _index(c, variables, depth - 1)
    return (a + b, a * n - b, select(a < b, a, b + n))[kind - 6]


def count(c, x):
    """Adds something made of its indices alone."""
    need(x.shape and x.dtype != boolean)

    def element(*i):
        return (computable(x[i]) + (_index(c, i) % 7).cast(computable(x[i]).dtype)).cast(x.dtype)

    return c.graph.compute("counted", x.shape, element)


def scramble(c, x):
    """An index that is wrapped, clamped or masked into bounds."""
    axis, way = any_axis(c, x), c.random.randrange(3)
    need(c.least(x.shape[axis]))

    def element(*i):
        index, n = _index(c, [i[axis], *i]), x.shape[axis]
        point = arrays.replaced(i, axis, (index % n, minimum(maximum(index, 0), n - 1), index)[way])
        return arrays.within(x, point, [axis], lift(0, x.dtype)) if way == 2 else x[point]

    return c.graph.compute("scrambled", x.shape, element)


def rescale(c, x):
    """As batch norm does."""
    shape = [x.shape[axis := any_axis(c, x)], *[1] * (len(x.shape) - 1 - axis)]

    def powers_of_two(own, _, numbers):
        """A gain may be folded into a weight before that is rounded, and these leave it exact."""
        return numbers.choice([-2, -0.5, 0.25, 1, 4], own)

    makers = None, powers_of_two if c.weights else None, None
    mean, gain, bias = (c.input(shape, is_constant=c.is_staged, make=make) for make in makers)
    return arrays.broadcast(
        c.graph, "scaled", x.shape, lambda v, m, g, b: (v.cast(f32) - m) * g + b, x, mean, gain, bias
    )


def reduction(c, x):
    axes = {any_axis(c, x) for _ in range(c.random.randint(1, 3))}
    choices = (Op.ADD, Op.NAN_MAX, Op.NAN_MIN) if x.dtype.is_float else (Op.MUL, Op.AND, Op.OR, Op.XOR)
    op = c.random.choice((Op.ADD, Op.ADD, Op.MAX, Op.MIN, *choices))
    y = arrays.reduce_axes(c.graph, "reduced", op, x.shape, axes, lambda *i: computable(x[i]))
    if c.chance(0.6):
        return y
    return c.graph.compute("spread", x.shape, lambda *i: maximum(computable(x[i]), y[arrays.without(i, axes)]))


def statistics(c, x):
    """Reductions inside one definition: side by side, nested, and repeated by the loops around them."""
    axis, other, is_nested = any_axis(c, x), any_axis(c, x), c.chance(0.4)
    need(c.most(*x.shape, x.shape[axis], x.shape[other] if is_nested else 1) < 200_000)

    def along(op, axis, i, term=lambda i: x[i].cast(f32)):
        return reduce(op, x.shape[axis], lambda r: term(arrays.replaced(i, axis, r)))

    def centred(i):
        return x[i].cast(f32) - (along(Op.NAN_MAX, other, i) if is_nested else 1)

    def element(*i):
        return x[i].cast(f32) * along(Op.NAN_MIN, axis, i) + along(Op.ADD, axis, i, lambda i: centred(i) * centred(i))

    return c.graph.compute("statistics", x.shape, element)


def running_sum(c, x):
    axis = any_axis(c, x)
    need(c.most(*x.shape, x.shape[axis]) < 100_000)

    def element(*i):
        return reduce(Op.ADD, i[axis] + 1, lambda r: computable(x[arrays.replaced(i, axis, r)]))

    return c.graph.compute("running", x.shape, element)


def softmax(c, x):
    g, axes = c.graph, {any_axis(c, x) if c.chance(0.4) else len(x.shape) - 1}
    need(x.shape)
    peaks = arrays.reduce_axes(g, "peaks", Op.NAN_MAX, x.shape, axes, lambda *i: x[i].cast(f32))
    weights = g.compute("weights", x.shape, lambda *i: f.exp(x[i].cast(f32) - peaks[arrays.without(i, axes)]))
    norms = arrays.reduce_axes(g, "norms", Op.ADD, x.shape, axes, lambda *i: weights[i])
    return g.compute("shares", x.shape, lambda *i: weights[i] / norms[arrays.without(i, axes)])


def norm(c, x):
    need(x.shape and is_static(x.shape[-1]) and x.dtype == f32)
    if c.chance(0.5):
        return nn.rms_norm(c.graph, x, c.input(x.shape[-1:]), 1e-5)
    return nn.layer_norm(c.graph, x, c.input(x.shape[-1:]), c.input(x.shape[-1:]), 1e-5)


def pool(c, x):
    axis, taps, stride = any_axis(c, x), c.random.randint(2, 4), c.random.randint(1, 3)
    margin, op = c.random.randint(0, taps // 2), c.random.choice([Op.ADD, Op.NAN_MAX])
    need(x.dtype.is_float and c.least(x.shape[axis]) + 2 * margin >= taps)
    shape = arrays.replaced(x.shape, axis, simplify((x.shape[axis] + 2 * margin - taps) // stride + 1))

    def tap(i, r):
        point = arrays.replaced(i, axis, i[axis] * stride + r - margin)
        return computable(arrays.within(x, point, [axis], lift(0, x.dtype)))

    return c.graph.compute("pooled", shape, lambda *i: reduce(op, taps, lambda r: tap(i, r)))


def with_rank(c, x, rank):
    """Reshaped, by joining and splitting axes."""
    shape = list(x.shape)
    while len(shape) > rank:
        at = c.random.randrange(len(shape) - 1) if rank and c.chance(0.4) else 0
        shape[at : at + 2] = [prod(shape[at : at + 2], start=lift(1))]
    while len(shape) < rank:
        at = c.random.randrange(len(shape)) if shape else 0
        whole = static(shape[at]) if shape and is_static(shape[at]) else 1
        part = c.random.choice([n for n in range(1, whole + 1) if whole % n == 0] or [1])
        shape[at : at + 1] = [lift(part), *(extent // part for extent in shape[at : at + 1])]
    return arrays.reshape(c.graph, x, shape)


def reshape(c, x):
    return with_rank(c, with_rank(c, x, c.random.randint(1, 4)), c.random.randint(1, 4))


def permute(c, x):
    need(len(x.shape) > 1)
    return arrays.permute(c.graph, x, c.random.sample(range(len(x.shape)), len(x.shape)))


def cut(c, x):
    axis, step = any_axis(c, x), c.random.choice([1, 1, 2, 3])
    first, last = (c.random.randint(0, c.least(x.shape[axis]) // 2) for _ in range(2))
    shape = arrays.replaced(x.shape, axis, simplify((x.shape[axis] - first - last + step - 1) // step))
    return c.graph.compute("cut", shape, lambda *i: x[arrays.replaced(i, axis, first + i[axis] * step)])


def reorder(c, x):
    """Reversed, rotated or repeated."""
    axis, by = any_axis(c, x), c.random.randint(2, 5)
    n = x.shape[axis]
    choices = (
        (n, lambda i: n - 1 - i),
        (n, lambda i: (i + by) % n),
        (n * by, lambda i: i // by),
        (n * 2, lambda i: i % n),
    )
    length, source = c.random.choice(choices)
    shape = arrays.replaced(x.shape, axis, length)
    return c.graph.compute("reordered", shape, lambda *i: x[arrays.replaced(i, axis, source(i[axis]))])


def expand(c, x):
    need(len(x.shape) < 4)
    at = c.random.randint(0, len(x.shape))
    return c.graph.compute(
        "expanded", (*x.shape[:at], c.extent(17), *x.shape[at:]), lambda *i: x[*i[:at], *i[at + 1 :]]
    )


def pad(c, x):
    margins = {any_axis(c, x): c.random.choices([0, 0, 1, 1, 2, 3, 17, 150], k=2) for _ in range(2)}
    shape = [simplify(extent + sum(margins.get(axis, ()))) for axis, extent in enumerate(x.shape)]
    fill = lift(c.random.choice([0, 0, 1]), x.dtype)

    def element(*i):
        point = tuple(index - margins.get(axis, (0,))[0] for axis, index in enumerate(i))
        return arrays.within(x, point, margins, fill)

    return c.graph.compute("padded", shape, element)


def concatenate(c, x):
    axis = any_axis(c, x)
    parts = [x, x if c.chance(0.2) else c.input(arrays.replaced(x.shape, axis, c.extent(33)), x.dtype)]
    return arrays.concatenate(
        c.graph, c.random.sample(parts + parts[: c.chance(0.2)], 2) + parts[: c.chance(0.3)], axis
    )


def gather(c, x):
    axis = any_axis(c, x)
    need(c.least(x.shape[axis]))
    shape, is_whole = arrays.replaced(x.shape, axis, c.extent(40)), c.chance(0.3)
    indices = c.input(shape if is_whole else [shape[axis]], c.random.choice([i64, i32]), False, limit=x.shape[axis])

    def element(*i):
        return x[arrays.replaced(i, axis, indices[i if is_whole else i[axis]].cast(i64))]

    return c.graph.compute("gathered", shape, element)


def embed(c, x):
    """Rows of a packed weight."""
    x = with_rank(c, x, 2)
    need(is_static(x.shape[1]))
    table = c.weight((c.number(70, 1), static(x.shape[1])), random_format(c.random), F32)
    rows = nn.take_rows(c.graph, table, c.input(x.shape[:1], i64, False, limit=table.shape[0]))
    return nn.add(c.graph, rows, x) if c.chance(0.5) else rows


def update(c, x):
    """Writes x into part of an array of the caller's, which is read before and after."""
    axis = any_axis(c, x)
    state = c.input(arrays.replaced(x.shape, axis, x.shape[axis] + c.random.randint(0, 3)), x.dtype, False, False)
    before = nn.elementwise(c.graph, "before", lambda value: value, state)
    slots = c.input([x.shape[axis]], i64, False, False, limit=state.shape[axis], are_distinct=True)
    is_indexed = c.chance(0.5)

    def place(*i):
        return state[arrays.replaced(i, axis, slots[i[axis]]) if is_indexed else i]

    c.graph.update(scatter(x.shape, place, lambda *i: x[i]))
    return nn.elementwise(c.graph, "after", lambda a, b: computable(a) * computable(b), state, before)


def overwrite(c, x):
    """An input changes, after earlier steps have read it."""
    state = c.values[0]
    need(c.inputs[state].layout is None and state.shape and c.least(state.shape[0]))
    source = c.random.choice([value for value in c.values if value.shape == state.shape])
    shape = arrays.replaced(state.shape, 0, 1) if c.chance(0.3) else state.shape
    c.graph.update(scatter(shape, lambda *i: state[i], lambda *i: source[i].cast(f32) * 0.5))
    return pairwise(c, x)


ELEMENTWISE = (unary, unary, unary, cast, pairwise, pairwise, pairwise, choose, triangle, band, count, rescale)
VIEWS = (reshape, reshape, permute, permute, cut, reorder, scramble, expand, pad, pad, concatenate, gather, embed)
UPDATES = (update, overwrite)
REDUCTIONS = (reduction, reduction, reduction, reduction, statistics, running_sum, softmax, norm, pool)
