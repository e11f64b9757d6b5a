import numpy as np
import pytest
import torch

from bitlathe.backends.cpu.attention.paged import Batch
from bitlathe.formats.codec import decode
from bitlathe.formats.encoder import encode
from bitlathe.formats.format import BF16, F16, F32
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops.cache import PagedCache, attention
from bitlathe.graph.pipeline import compile_graph, group_fused
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Size
from bitlathe.ir.types import f32, i64
from bitlathe.targets.host import find_target
from tests.support.arrays import guarded, normal
from tests.support.kernels import run_interpreted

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


@pytest.mark.parametrize(
    "shape", [(6, 2, 64, 64, F16), (2, 2, 6, 32, F32), (7, 1, 80, 64, BF16), (32, 1, 16, 64, F32)], ids=str
)
def test_a_mixed_batch_over_shuffled_pages_matches_pytorch(shape, target):
    attend(target, [(1, 1), (131, 131), (64, 1), (9, 0), (65, 1), (200, 37), (257, 1), (530, 9), (800, 1)], *shape)


def test_a_token_gets_the_same_bits_in_a_prompt_and_alone(target):
    shape = 6, 2, 64, 64, F16
    whole = attend(target, [(600, 600)], *shape)
    for length, new in ((1, 1), (64, 1), (65, 1), (70, 9), (256, 1), (257, 1), (600, 1), (520, 11)):
        np.testing.assert_array_equal(attend(target, [(length, new)], *shape, threads=1), whole[length - new : length])


def test_an_overflowed_value_cannot_reach_earlier_tokens(target):
    g, arrays, y, expected, _ = case([(9, 9)], 2, 2, 64, 64, F16)
    values = g.operations[0].values.codes
    arrays[values][:, :, 8] = np.inf
    compile_graph(g, "attention", find_target(target)).program(arrays, 1)
    np.testing.assert_allclose(arrays[y][:8], expected[:8], atol=1e-5)
    assert not np.isfinite(arrays[y][8]).any()


def test_the_interpreter_agrees_with_pytorch(target):
    g, arrays, y, expected, sizes = case([(19, 7), (3, 1)], 4, 2, 8, 16, F16)
    kernel = g.operations[0].build(find_target(target))
    np.testing.assert_allclose(run_interpreted(kernel, arrays | sizes)[y], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("heads", "key_heads", "format", "window"), [(2, 2, F16, 1), (6, 2, F32, 64), (7, 1, "int8", 100)]
)
def test_a_token_sees_only_its_window(heads, key_heads, format, window):
    sequences = [(1, 1), (131, 131), (64, 1), (9, 0), (65, 1), (200, 37), (163, 1), (164, 1), (1100, 2), (1030, 1)]
    attend(None, sequences, heads, key_heads, 16, 64, format, window)


def test_a_token_in_a_window_gets_the_same_bits_in_a_prompt_and_alone():
    shape = 3, 1, 16, 64, "int8", 300
    whole = attend(None, [(900, 900)], *shape)
    for length, new in ((300, 1), (301, 1), (555, 1), (556, 1), (769, 1), (900, 1), (820, 11)):
        np.testing.assert_array_equal(attend(None, [(length, new)], *shape), whole[length - new : length])


def test_an_overflowed_value_cannot_reach_tokens_whose_window_has_left_it():
    g, arrays, y, expected, _ = case([(9, 9)], 2, 2, 16, 64, F16, 1)
    arrays[g.operations[0].values.codes][:, :, 2] = np.inf
    compile_graph(g, "attention", find_target(None)).program(arrays, 1)
    np.testing.assert_allclose(np.delete(arrays[y], 2, 0), np.delete(expected, 2, 0), atol=1e-5)
    assert not np.isfinite(arrays[y][2]).any()


def test_a_long_context_of_one_key_head_is_many_tasks():
    g, arrays, y, expected, sizes = case([(3, 1), (150, 1), (70, 2)], 2, 1, 8, 16, F16)
    cpu = find_target(None)
    counting, attending, merging = group_fused(g, cpu).groups
    arrays |= {attending.split.total: np.array(-1), attending.records: np.full((6, 3, 2, 16), np.nan, np.float32)}
    for group in (counting, attending, merging):
        arrays |= run_interpreted(group.build(cpu), arrays | sizes)
    assert arrays[attending.split.total] == 2  # Beside the task for the last of its three segments.
    np.testing.assert_allclose(arrays[y], expected, atol=1e-5)
