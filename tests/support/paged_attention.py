"""Attention over shuffled pages, against PyTorch."""

import numpy as np
import torch

from bitlathe.backends.compiled import compile_graph
from bitlathe.backends.registry import backend_for
from bitlathe.formats.codec import decode
from bitlathe.formats.format import BF16, F16, F32
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops.cache import PagedCache, attention
from bitlathe.graph.paged_attention import Batch
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Size
from bitlathe.ir.types import f32, i64
from bitlathe.quantisers.encoder import encode
from bitlathe.targets.host import find_target
from tests.support.arrays import guarded, normal

PAGES = 24
# The heads, the key heads and the size of a key; the cache's format; and what differs from plain attention.
VARIANTS = [
    ((4, 2, 32), F16, {"scale": 0.3, "softcap": 2.0, "sinks": [-np.inf, 0.5, 4, 200], "value_size": 48}),
    ((5, 1, 80), "int8", {"value_size": 64, "is_latent": True, "window": 290}),
    ((4, 1, 576), BF16, {"value_size": 512, "is_latent": True, "scale": 0.05}),
    ((3, 1, 22), "fp8_e4m3_g8", {"value_size": 12, "is_latent": True, "sinks": [1, 2, 3]}),
    ((2, 2, 192), "mxfp8", {"value_size": 128}),
    ((2, 1, 256), F16, {"softcap": 3.0, "window": 20}),
    ((2, 1, 512), F32, {}),
]


def declared(heads, key_heads, size, page, format, pages=PAGES, value_size=None, is_latent=False, target=None):
    tokens, count = Size("tokens"), Size("sequences")
    batch = Batch(array("starts", i64, count + 1), array("lengths", i64, count), array("table", i64, count, pages))
    if is_latent:
        cache = PagedCache.latent("cache", pages, size, value_size, page, format)
    else:
        transposes = backend_for(find_target(target)).transposes_keys
        cache = PagedCache.declare("cache", pages, key_heads, size, page, format, value_size, transposes)
    return array("q", f32, tokens, heads, size), cache, batch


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


def reference(q, k, v, mask, scale, softcap, sinks):
    """Of [heads, length, size]. PyTorch's own operator has no cap and no sinks, so transformers writes those out."""
    if softcap is None and sinks is None:
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[2] ** -0.5)
    scores = (softcap * torch.tanh(scores / softcap) if softcap else scores).masked_fill(~mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, torch.tensor(sinks).double()[:, None, None].expand(*q.shape[:2], 1)], 2)
    return scores.softmax(2)[..., : k.shape[1]] @ v


def case(
    sequences, heads, key_heads, size, page, format, window=None, *,
    scale=None, softcap=None, sinks=None, may_round=False, **layout,
):  # fmt: skip
    """`sequences` are (length, new tokens). Pages are shuffled, and every slot that no token sees holds NaN.

    A page that no token sees has an impossible number.
    """
    pages = max(PAGES, sum(-(-length // page) for length, _ in sequences))
    g, (q, cache, batch) = Graph(), declared(heads, key_heads, size, page, format, pages, **layout)
    given = None if sinks is None else array("sinks", f32, heads)
    y = g.output(attention(g, q, cache, batch, may_round, window, scale=scale, softcap=softcap, sinks=given))

    free, table = list(np.random.default_rng(0).permutation(pages)), np.full((len(sequences), pages), 10**9)
    arrays, queries, expected = stale(cache), [], []
    for s, (length, new) in enumerate(sequences):
        first, positions = max(length - new + 1 - (window or length + 1), 0), np.arange(length)
        table[s, first // page : -(-length // page)] = [free.pop() for _ in range(first // page * page, length, page)]
        where = table[s, positions // page], positions % page
        held = {
            own: put(own, arrays, where, normal(length, key_heads, own.size, seed=10 * s + n), first)
            for n, own in enumerate(dict.fromkeys((cache.keys, cache.values)), 1)
        }
        k, v = held[cache.keys], held[cache.values][..., : cache.value_size]
        queries.append(2 * normal(length, heads, size, seed=10 * s)[length - new :])
        inputs = (torch.from_numpy(a.astype(np.float64)).transpose(0, 1) for a in (queries[-1], k, v))
        behind = positions[length - new :, None] - positions
        mask = torch.from_numpy((behind >= 0) & (behind < (window or length)))
        expected.append(reference(*inputs, mask, scale, softcap, sinks).transpose(0, 1).numpy())
    lengths, new = np.array(sequences).T
    arrays |= {q: np.concatenate(queries), batch.block_table: table}
    arrays |= {batch.starts: np.cumsum([0, *new]), batch.lengths: lengths.copy()}
    arrays[y] = np.full((new.sum(), heads, cache.value_size), np.nan, np.float32)
    arrays |= {given: np.array(sinks, np.float32)} if given else {}
    return g, arrays, y, np.concatenate(expected), {q.shape[0]: new.sum(), batch.lengths.shape[0]: len(sequences)}


def attend(target, *arguments, threads=2, atol=1e-5, **options):
    g, arrays, y, expected, _ = case(*arguments, target=target, **options)
    arrays = {buffer: guarded(values) for buffer, values in arrays.items()}
    compile_graph(g, "attention", find_target(target)).program(arrays, threads)
    np.testing.assert_allclose(arrays[y], expected, atol=atol)
    return arrays[y]
