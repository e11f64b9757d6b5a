import numpy as np
import pytest

from bitlathe.backends.compiled import compile_graph
from bitlathe.errors import ShapeError
from bitlathe.formats.format import BF16, F16, F32
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops.cache import append_to_cache, attention
from bitlathe.ir.builder import array
from bitlathe.ir.types import f32, i64
from bitlathe.targets.host import find_target
from tests.support.arrays import normal
from tests.support.kernels import run_interpreted
from tests.support.lowering import groups_of, kernel_for
from tests.support.paged_attention import VARIANTS, attend, case, declared, stale
from tests.support.sampling import sweep_over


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
    counting, attending, _ = groups_of(g, target)
    arrays |= {attending.split.total: np.array(-1), attending.records: np.zeros((6, 2, 4, 16), np.float32)}
    for group in (counting, attending):
        arrays |= run_interpreted(kernel_for(group, find_target(target)), arrays | sizes)
    np.testing.assert_allclose(arrays[y], expected, atol=1e-5)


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
    counting, attending, merging = groups_of(g, cpu)
    arrays |= {attending.split.total: np.array(-1), attending.records: np.full((6, 3, 2, 16), np.nan, np.float32)}
    for group in (counting, attending, merging):
        arrays |= run_interpreted(kernel_for(group, cpu), arrays | sizes)
    assert arrays[attending.split.total] == 2  # Beside the task for the last of its three segments.
    np.testing.assert_allclose(arrays[y], expected, atol=1e-5)


@sweep_over(("heads", "format", "options"), VARIANTS)
def test_each_variant_matches_pytorch_with_the_same_bits_in_a_prompt_and_alone(heads, format, options):
    whole = attend(None, [(530, 40), (3, 3), (9, 0), (70, 1)], *heads, 64, format, **options)
    for length, new in ((530, 1), (513, 1), (500, 7)):
        alone = attend(None, [(length, new)], *heads, 64, format, threads=1, **options)
        np.testing.assert_array_equal(alone, whole[length - new - 490 : length - 490])


def test_layers_that_share_a_latent_cache_wait_for_the_one_that_writes_it():
    g, (q, cache, batch) = Graph(), declared(2, 1, 24, 64, F32, pages=1, value_size=16, is_latent=True)
    slots, latents = array("slots", i64, q.shape[0]), array("latents", f32, q.shape[0], 1, 24)
    append_to_cache(g, cache, slots, latents)
    results = {scale: g.output(attention(g, q, cache, batch, scale=scale)) for scale in (0.1, 0.5)}
    assert len(cache.buffers) == 1
    arrays = stale(cache) | {q: normal(5, 2, 24), latents: normal(5, 1, 24, seed=1), slots: np.arange(5)}
    arrays |= {batch.starts: np.array([0, 5]), batch.lengths: np.array([5]), batch.block_table: np.array([[0]])}
    arrays |= {y: np.empty((5, 2, 16), np.float32) for y in results.values()}
    compile_graph(g, "shared", find_target(None)).program(arrays, 2)
    for scale, y in results.items():
        weights = np.tril(np.exp(scale * np.einsum("thi,pi->htp", arrays[q], arrays[latents][:, 0])))
        expected = weights @ arrays[latents][:, 0, :16] / weights.sum(2, keepdims=True)
        np.testing.assert_allclose(arrays[y], expected.swapaxes(0, 1), atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "options", "cause"),
    [
        ((3, 2, 8), {}, "3 query heads"),
        ((2, 2, 8), {"softcap": 0.0}, "capped at 0"),
        ((2, 2, 8), {"sinks": array("sinks", f32, 3)}, "one sink for each of the 2"),
    ],
)
def test_settings_that_mean_nothing_are_refused(shape, options, cause):
    with pytest.raises(ShapeError, match=cause):
        attention(Graph(), *declared(*shape, 64, F16), **options)
