"""Attention over a paged cache. It has no definition of its own, so the oracle gets dense attention over its pages."""

from dataclasses import replace
from random import Random

import numpy as np

from bitlathe.backends.registry import backend_for
from bitlathe.formats.elements import code_values
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import cache, nn
from bitlathe.graph.ops.attention import dense_attention
from bitlathe.graph.paged_attention import Batch
from bitlathe.ir.compute import reduce
from bitlathe.ir.expr import Op, ceil_div, static
from bitlathe.ir.types import f32, i64, u8
from bitlathe.runtime.sizes import evaluate
from tests.fuzzing.steps import is_static, need, with_rank

_FORMATS = ("f32", "f16", "f16", "bf16", "int8", "int8_g8", "fp8_e4m3", "mxfp8")


def paged_attention(c, x):
    q = nn.elementwise(c.graph, "queries", lambda value: value.cast(f32), with_rank(c, x, 3))
    need(is_static(*q.shape[1:]) and c.least(*q.shape))
    tokens, heads, size = q.shape[0], static(q.shape[1]), static(q.shape[2])
    backend, sequences = backend_for(c.target), c.random.randint(1, 3)
    slots = backend.page_size
    pages = ceil_div(c.most(tokens), slots) + c.random.choice([0, 0, 1, 2, 5, 9])
    need(c.most(*q.shape, pages * slots) < 400_000)
    key_heads = c.random.choice([n for n in range(1, heads + 1) if heads % n == 0])
    stored = key_heads, size, slots, c.random.choice(_FORMATS)
    held = cache.PagedCache.declare("cache", sequences * pages, *stored, transposes_keys=backend.transposes_keys)
    for each in (held.keys, held.values):
        _fill(c, each)
    batch, window = _batch(c, tokens, sequences, pages, slots), c.random.choice([None, None, 1, 7, 64, 100, 300])
    y = cache.attention(c.graph, q, held, batch, window=window)
    *steps, last = _as_dense(q, held, batch, window)
    return c.mean(-1, *steps, replace(last, place=y[last.axes]))


def _fill(c, pages):
    """With any codes that are numbers, and scales that bring them near 1."""
    if not pages.scales:
        c.adopt(pages.codes)
        return
    levels = code_values(pages.format.element)
    codes = np.flatnonzero(np.isfinite(levels)) if pages.codes.dtype == u8 else np.arange(-127, 128)
    c.adopt(pages.codes, make=lambda shape, _, numbers: numbers.choice(codes, shape))
    c.adopt(pages.scales, scale=2 / np.nanmax(levels))


def _batch(c, tokens, sequences, pages, slots):
    def split(sizes):
        """Where each sequence's tokens start, and its length."""
        random, count = Random(c.seed), evaluate(tokens, sizes)
        ends = sorted(random.choice([1, count - 1, random.randint(0, count)]) for _ in range(sequences - 1))
        starts = [0, *ends, count]
        return starts, [random.randint(max(new, 1), pages * slots) for new in np.diff(starts).tolist()]

    plain = {"may_be_constant": False, "may_be_strided": False}
    return Batch(
        c.input([sequences + 1], i64, **plain, make=lambda _, sizes, numbers: split(sizes)[0]),
        c.input([sequences], i64, **plain, make=lambda _, sizes, numbers: split(sizes)[1]),
        c.input([sequences, pages], i64, **plain, limit=sequences * pages, are_distinct=True),
    )


def _as_dense(q, held, batch, window):
    """Each token is a batch of its own."""
    g, (tokens, heads, size), slots = Graph(), q.shape, held.keys.slots
    sequences, pages = batch.block_table.shape
    owners = g.compute(
        "owners", [tokens], lambda t: reduce(Op.ADD, sequences, lambda s: (batch.starts[s + 1] <= t).cast(i64))
    )

    def rows(stored):
        def element(token, head, position, i):
            place = batch.block_table[owners[token], position // slots], head, position % slots
            return stored.factored(*place, stored.level(*place, i))

        return g.compute("rows", (tokens, stored.heads, pages * slots, size), element)

    def is_seen(token, _head, _query, position):
        own = batch.lengths[owners[token]] - (batch.starts[owners[token] + 1] - token)
        return (position <= own) & (position > own - (window or pages * slots))

    queries = g.compute("queries", (tokens, heads, 1, size), lambda token, head, _, i: q[token, head, i])
    seen = g.compute("seen", (tokens, 1, 1, pages * slots), is_seen)
    y = dense_attention(g, queries, rows(held.keys), rows(held.values), None, seen, is_causal=False)
    g.compute("attended", q.shape, lambda token, head, i: y[token, head, 0, i])
    return g.operations
