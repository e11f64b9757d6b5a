import numpy as np
import pytest
import torch
from support import guarded, normal, run_interpreted

from bitlathe.dsl.builder import array
from bitlathe.formats.format import BF16, F16, F32
from bitlathe.graph import ops
from bitlathe.graph.compile import compile_graph
from bitlathe.graph.graph import Graph
from bitlathe.ir.expr import Size
from bitlathe.ir.types import f32, i64
from bitlathe.kernels.paged_attention import Batch
from bitlathe.targets.host import find_target

PAGES = 24


def case(sequences, heads, key_heads, size, page, format):
    """`sequences` are (length, new tokens). Pages are shuffled, and every slot that is not in use holds NaN."""
    g, tokens, count = Graph(), Size("tokens"), Size("sequences")
    q = array("q", f32, tokens, heads, size)
    cache = ops.PagedCache.declare("cache", PAGES, key_heads, size, page, format)
    batch = Batch(array("starts", i64, count + 1), array("lengths", i64, count), array("table", i64, count, PAGES))
    y = g.output(ops.attention(g, q, cache, batch))

    keys, values = (np.full(b.extents, np.nan, b.dtype.numpy) for b in (cache.keys, cache.values))
    free, table = list(np.random.default_rng(0).permutation(PAGES)), np.full((len(sequences), PAGES), 10**9)
    queries, expected = [], []
    for s, (length, new) in enumerate(sequences):
        k, v = (normal(length, key_heads, size, seed=10 * s + n).astype(keys.dtype) for n in (1, 2))
        table[s, : -(-length // page)] = [free.pop() for _ in range(0, length, page)]
        for p in range(length):
            keys[table[s, p // page], :, :, p % page], values[table[s, p // page], :, p % page] = k[p], v[p]
        queries.append(2 * normal(length, heads, size, seed=10 * s)[length - new :])
        inputs = (torch.from_numpy(a.astype(np.float64)).transpose(0, 1) for a in (queries[-1], k, v))
        mask = torch.ones(length, length, dtype=torch.bool).tril()[length - new :]
        attended = torch.nn.functional.scaled_dot_product_attention(*inputs, attn_mask=mask, enable_gqa=True)
        expected.append(attended.transpose(0, 1).numpy())
    lengths, new = np.array(sequences).T
    arrays = {q: np.concatenate(queries), cache.keys: keys, cache.values: values, batch.block_table: table}
    arrays |= {batch.starts: np.cumsum([0, *new]), batch.lengths: lengths.copy(), y: np.full_like(arrays[q], np.nan)}
    return g, arrays, y, np.concatenate(expected), {tokens: new.sum(), count: len(sequences)}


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
    attend(target, [(1, 1), (131, 131), (64, 1), (9, 0), (65, 1), (200, 37)], *shape)


def test_a_token_gets_the_same_bits_in_a_prompt_and_alone(target):
    shape = 6, 2, 64, 64, F16
    whole = attend(target, [(150, 150)], *shape)
    for length, new in ((1, 1), (64, 1), (65, 1), (150, 1), (70, 9)):
        np.testing.assert_array_equal(attend(target, [(length, new)], *shape, threads=1), whole[length - new : length])


def test_an_overflowed_value_cannot_reach_earlier_tokens(target):
    g, arrays, y, expected, _ = case([(9, 9)], 2, 2, 64, 64, F16)
    values = g.operations[0].values
    arrays[values][:, :, 8] = np.inf
    compile_graph(g, "attention", find_target(target)).program(arrays, 1)
    np.testing.assert_allclose(arrays[y][:8], expected[:8], atol=1e-5)
    assert not np.isfinite(arrays[y][8]).any()


def test_the_interpreter_agrees_with_pytorch(target):
    g, arrays, y, expected, sizes = case([(19, 7), (3, 1)], 4, 2, 8, 16, F16)
    kernel = g.operations[0].build(find_target(target))
    np.testing.assert_allclose(run_interpreted(kernel, arrays | sizes)[y], expected, atol=1e-5)
