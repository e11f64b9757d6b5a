"""Attention over shuffled pages, against PyTorch."""

import numpy as np
import torch

from bitlathe.backends.compiled import compile_graph
from bitlathe.formats.codec import decode
from bitlathe.formats.encoder import encode
from bitlathe.graph.attention import Batch
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops.cache import PagedCache, attention
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Size
from bitlathe.ir.types import f32, i64
from bitlathe.targets.host import find_target
from tests.support.arrays import guarded, normal

PAGES = 24


def declared(heads, key_heads, size, page, format, pages=PAGES):
    tokens, count = Size("tokens"), Size("sequences")
    batch = Batch(array("starts", i64, count + 1), array("lengths", i64, count), array("table", i64, count, pages))
    return (
        array("q", f32, tokens, heads, size),
        PagedCache.declare("cache", pages, key_heads, size, page, format),
        batch,
    )


def stale(cache):
    """Every byte is all ones, which in a float is NaN."""
    return {b: np.full((*b.extents, b.dtype.nbytes), 255, np.uint8).view(b.dtype.numpy)[..., 0] for b in cache.buffers}


def by_slot(pages, arrays):
    """Views of the codes and of any scales, as [pages, slots, heads, the rest]."""
    codes = arrays[pages.codes].transpose((0, 3, 1, 2) if pages.is_transposed else (0, 2, 1, 3))
    return codes, arrays[pages.scales].transpose(0, 3, 1, 2) if pages.scales else None


def put(pages, arrays, where, rows, first=0):
    """Store rows from the `first` by the reference encoder, and return them all as the reference decoder has them."""
    encoded = encode(rows.reshape(-1, rows.shape[-1]), pages.format, "nearest")
    codes, scales = by_slot(pages, arrays)
    where = tuple(index[first:] for index in where)
    stored = encoded.codes.astype(int) - 128 if codes.dtype == np.int8 else encoded.codes
    codes[where] = stored.reshape(rows.shape)[first:]
    if encoded.scale:
        scales[where] = decode(encoded.scale).reshape(*rows.shape[:2], -1)[first:]
    return decode(encoded).reshape(rows.shape)


def case(sequences, heads, key_heads, size, page, format, window=None):
    """`sequences` are (length, new tokens). Pages are shuffled, and every slot that no token sees holds NaN.

    A page that no token sees has an impossible number.
    """
    pages = max(PAGES, sum(-(-length // page) for length, _ in sequences))
    g, (q, cache, batch) = Graph(), declared(heads, key_heads, size, page, format, pages)
    y = g.output(attention(g, q, cache, batch, window=window))

    free, table = list(np.random.default_rng(0).permutation(pages)), np.full((len(sequences), pages), 10**9)
    arrays, queries, expected = stale(cache), [], []
    for s, (length, new) in enumerate(sequences):
        first, positions = max(length - new + 1 - (window or length + 1), 0), np.arange(length)
        table[s, first // page : -(-length // page)] = [free.pop() for _ in range(first // page * page, length, page)]
        where = table[s, positions // page], positions % page
        k, v = (
            put(own, arrays, where, normal(length, key_heads, size, seed=10 * s + n), first)
            for n, own in enumerate((cache.keys, cache.values), 1)
        )
        queries.append(2 * normal(length, heads, size, seed=10 * s)[length - new :])
        inputs = (torch.from_numpy(a.astype(np.float64)).transpose(0, 1) for a in (queries[-1], k, v))
        behind = positions[length - new :, None] - positions
        mask = torch.from_numpy((behind >= 0) & (behind < (window or length)))
        attended = torch.nn.functional.scaled_dot_product_attention(*inputs, attn_mask=mask, enable_gqa=True)
        expected.append(attended.transpose(0, 1).numpy())
    lengths, new = np.array(sequences).T
    arrays |= {q: np.concatenate(queries), batch.block_table: table}
    arrays |= {batch.starts: np.cumsum([0, *new]), batch.lengths: lengths.copy(), y: np.full_like(arrays[q], np.nan)}
    return g, arrays, y, np.concatenate(expected), {q.shape[0]: new.sum(), batch.lengths.shape[0]: len(sequences)}


def attend(target, *arguments, threads=2):
    g, arrays, y, expected, _ = case(*arguments)
    arrays = {buffer: guarded(values) for buffer, values in arrays.items()}
    compile_graph(g, "attention", find_target(target)).program(arrays, threads)
    np.testing.assert_allclose(arrays[y], expected, atol=1e-5)
    return arrays[y]
