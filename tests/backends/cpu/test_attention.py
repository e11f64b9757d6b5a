import numpy as np
import pytest

from bitlathe.backends.compiled import compile_graph
from bitlathe.formats.format import BF16, F16, F32
from bitlathe.targets.host import find_target
from tests.support.kernels import run_interpreted
from tests.support.lowering import groups_of, kernel_for
from tests.support.paged_attention import attend, case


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
