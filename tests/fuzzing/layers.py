"""The steps that templates take: products, convolutions and attention."""

from dataclasses import replace
from functools import partial

import numpy as np

from bitlathe.formats.format import F32
from bitlathe.formats.names import parse_format
from bitlathe.formats.stacked import stacked
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import arrays, nn
from bitlathe.graph.ops import convolution as windows
from bitlathe.graph.ops.attention import dense_attention
from bitlathe.graph.ops.einsum import Factor, contract
from bitlathe.graph.ops.experts import combine, grouped_linear
from bitlathe.graph.ops.quantized_convolution import quantized_convolution
from bitlathe.graph.ops.sorting import sort_into_runs
from bitlathe.ir.builder import array
from bitlathe.ir.compute import compute, reduce
from bitlathe.ir.expr import Op, lift, static
from bitlathe.ir.types import bf16, boolean, f16, f32, i64
from tests.fuzzing.formats import random_activations, random_format, rotated
from tests.fuzzing.oracle import Bounded, Reference
from tests.fuzzing.paged import paged_attention
from tests.fuzzing.steps import is_static, need, with_rank

_MOST_TERMS = 200_000


def _floats(c, x, types=(f32, f16, bf16)):
    return x if x.dtype in types else nn.elementwise(c.graph, "floats", lambda value: value.cast(f32), x)


def _room(c, *extents):
    """For one more loop around these."""
    return min(_MOST_TERMS // (8 if c.on_gpu else 1) // max(c.most(*extents), 1), 130)


def linear(c, x):
    """With a packed weight, or two that share their input."""
    x = _floats(c, with_rank(c, x, 2))
    need(is_static(x.shape[1]))
    activations, shape = random_activations(c.random), (c.number(_room(c, *x.shape)), static(x.shape[1]))
    converted = nn.convert(c.graph, x, activations)

    def layer():
        w, seen, steps = _weight_for(c, x, converted, shape, random_format(c.random, not c.is_derived))
        y = nn.linear(c.graph, converted, w)
        if steps:
            product = c.graph.operations[-1]
            c.mean(
                -1, *steps, product.with_loads(lambda load: seen[load.indices] if load.buffer is converted else load)
            )
        return nn.add(c.graph, y, c.input(shape[:1])) if c.chance(0.3) else y

    return nn.swiglu(c.graph, layer(), layer()) if c.chance(0.1) else layer()


def _weight_for(c, x, converted, shape, format):
    """A weight, the activations that it meets, and the oracle's steps to those: they are rotated before they round."""
    multiplied = parse_format(str(x.dtype)) if converted.format == F32 else converted.format
    w = c.weight(shape, format, multiplied, meets_rotated=True)
    if not format.rotation:
        return w, converted, []
    g, turned = Graph(), array("turned", f32, *x.shape)
    seen = nn.convert(g, turned, multiplied if c.on_gpu else converted.format)
    return w, seen, [Reference(turned, (x,), partial(rotated, format)), *g.operations]


def experts(c, x):
    """Each row goes to a few of several matrices, which are multiplied in groups."""
    x = _floats(c, with_rank(c, x, 2), [f32])
    need(is_static(x.shape[1]) and static(x.shape[1]))
    count, choices = c.random.choice([1, 2, 3, 8, 20]), c.random.randint(1, 3)
    outputs, converted = c.number(_room(c, *x.shape, choices), 1), nn.convert(c.graph, x, random_activations(c.random))
    format, interval = stacked(random_format(c.random), (outputs, static(x.shape[1])))
    need(count * interval * static(x.shape[1]) < 400_000)
    w, seen, steps = _weight_for(c, x, converted, (count * interval, static(x.shape[1])), format)
    keys = c.input((x.shape[0], choices), i64, False, False, limit=count)
    shares, first = c.input(keys.shape), len(c.graph.operations)
    runs = sort_into_runs(c.graph, keys, count)
    y = combine(c.graph, grouped_linear(c.graph, converted, w, outputs, runs, False), shares, runs)

    def element(row, n):
        def term(choice):
            return reduce(Op.ADD, x.shape[1], lambda k: seen[row, k] * w[keys[row, choice] * interval + n, k])

        return reduce(Op.ADD, choices, lambda choice: term(choice) * shares[row, choice])

    meaning = compute("mixed", y.shape, element)
    return c.mean(first, *steps, replace(meaning, place=y[meaning.axes]))


def matmul(c, x):
    need(x.shape)
    x, columns, is_transposed = _floats(c, x), c.extent(_room(c, *x.shape)), c.chance(0.5)
    *rows, depth = x.shape
    batch = rows[: c.random.randint(0, len(rows))] if c.chance(0.4) else []
    w = c.factor((*batch, *((columns, depth) if is_transposed else (depth, columns))), x.dtype, depth)
    order = c.random.choice([1, 1, 1, -1])

    def element(*i):
        def term(k):
            own = (i[-1], k) if is_transposed else (k, i[-1])
            a, b = (x[*i[:-1], k].cast(f32), w[*i[: len(batch)], *own].cast(f32))[::order]
            return a * b

        return reduce(Op.ADD, depth, term)

    return c.graph.compute("product", (*rows, columns), element)


def einsum(c, x):
    need(x.shape and is_static(*x.shape) and not c.weights)
    x, loops = _floats(c, x), "abcdef"[: len(x.shape)]
    sizes, factors = dict(zip(loops, x.extents, strict=True)), [Factor.plain(x, loops)]
    for new in "xy"[: c.random.choice([1, 1, 1, 2])]:
        sizes[new] = c.number(min(_room(c, *sizes.values()), 40), 1)
        own = c.random.sample([*sizes], c.random.randint(1, min(len(sizes), 3)))
        own += own[: c.chance(0.05)]  # A diagonal.
        shape = [sizes[loop] for loop in own]
        need(c.most(*shape) <= 2 * _MOST_TERMS)
        if len(own) == 2 and c.chance(0.2):
            factors.append(
                Factor.plain(c.weight(tuple(shape), random_format(c.random), parse_format(str(x.dtype))), own)
            )
        else:
            factors.append(Factor.plain(c.input(shape, x.dtype), own))
    present = [loop for loop in sizes if any(loop in factor.loops for factor in factors)]
    output = c.random.sample(present, c.random.randint(0, min(len(present), 4)))
    need(0 not in sizes.values())
    return contract(c.graph, "einsum", factors, output, sizes)


def convolution(c, x):
    x = _floats(c, with_rank(c, x, len(x.shape) if len(x.shape) in (3, 4) else c.random.randint(3, 4)), [f32])
    need(is_static(x.shape[1]) and static(x.shape[1]))
    channels, image = static(x.shape[1]), x.shape[2:]
    groups = c.random.choice([1, 1, 1, channels, 2 if channels % 2 == 0 else 1])
    taps, strides, padding, dilation = (
        [c.random.choice(choices) for _ in image] for choices in ((1, 2, 3, 3), (1, 1, 2), (0, 1, 1, 2), (1, 1, 1, 2))
    )
    spans = zip(image, taps, padding, dilation, strict=True)
    need(all(c.least(length) + 2 * margin > (count - 1) * apart for length, count, margin, apart in spans))
    filters = groups * c.number(min(_room(c, *x.shape, *taps), 40 if groups < channels else 2), 1)
    window, depth = (strides, padding, dilation, groups), c.most(channels // groups, *taps)
    if c.chance(0.75):
        return windows.convolution(
            c.graph, x, c.factor((filters, channels // groups, *taps), f32, depth, 1, groups), *window
        )
    activations = F32 if c.on_gpu else random_activations(c.random)
    weight = c.weight((filters, depth), random_format(c.random, False), activations)
    return quantized_convolution(c.graph, x, weight, (filters, *taps, channels // groups), activations, *window)


def attention(c, x):
    q = _floats(c, with_rank(c, x, 4))
    batch, heads, tokens, size = q.shape
    sharing = c.random.choice([n for n in (1, 2, 3) if static(heads) % n == 0]) if is_static(heads) else 1
    length = tokens if c.chance(0.3) else c.extent(_room(c, *q.shape) // 2)
    k = c.input((batch, heads // sharing, length, size), q.dtype, False)
    v = c.input((*k.shape[:3], size if c.chance(0.7) else lift(c.number(40))), q.dtype, False)
    if length is tokens and sharing == 1 and c.chance(0.3):
        k = arrays.permute(c.graph, arrays.permute(c.graph, q, (0, 2, 1, 3)), (0, 2, 1, 3))
    shape = [extent if c.chance(0.7) else 1 for extent in (batch, heads, tokens)][c.random.randint(0, 2) :]
    bias = c.input((*shape, length), c.random.choice([boolean, q.dtype])) if c.chance(0.4) else None
    if c.on_gpu and q.dtype.bits == 16:  # Tensor cores round the weights of the values.
        step, least = (2**-8, 0) if q.dtype == bf16 else (2**-11, 2**-24)
        c.seen_by[v] = lambda x: Bounded(x.values, x.errors + step * np.abs(np.nan_to_num(x.values)) + least)
    return dense_attention(c.graph, q, k, v, c.random.choice([None, None, 0.3]), bias, c.chance(0.5))


# With the most that each axis of a fitting input may have.
LAYERS = (
    *[(linear, (40, 300))] * 4,
    (linear, (130, 64)),
    (linear, (5, 2100)),
    (experts, (40, 130)),
    (experts, (300, 33)),
    (matmul, (70, 130)),
    (matmul, (5, 520)),
    (matmul, (4, 33, 65)),
    (einsum, (9, 17, 33)),
    (einsum, (40, 40)),
    (convolution, (2, 48, 24)),
    (convolution, (2, 33, 9, 12)),
    (convolution, (2, 5, 17, 17)),
    (attention, (2, 4, 40, 33)),
    (attention, (1, 6, 9, 64)),
    (paged_attention, (9, 6, 64)),
)
