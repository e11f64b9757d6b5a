"""Attention over a paged cache on a GPU."""

from dataclasses import replace

import numpy as np
import pytest

from bitlathe.backends.compiled import compile_graph
from bitlathe.backends.gpu.attention.merge import PARTS
from bitlathe.backends.gpu.findings import launches_at
from bitlathe.backends.gpu.program import device_of
from bitlathe.errors import ShapeError
from bitlathe.formats.format import BF16, F16, F32
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops.cache import attention
from bitlathe.targets.host import find_target
from bitlathe.targets.nvidia import GPUS
from tests.support.gpus import GPU_TARGETS, NEWEST
from tests.support.paged_attention import VARIANTS, attend, case, declared
from tests.support.sampling import sweep_over

DECODING = [(150, 1), (1, 1), (32, 1)]
MIXED = [(1, 1), (70, 35), (9, 0), (33, 2)]


def last_launch(target):
    """What the emulator counted. A card counts nothing."""
    if not find_target(target).is_emulated:
        return None
    name, counters = device_of(find_target(target)).history[-1]
    assert name == "attention"
    return counters


def checked(target, sequences, heads, format, may_round, **options):
    """Tensor cores round to f16 only for a cache of that type."""
    atol = 1e-5 if not may_round or format is F32 else 4e-3 if format is F16 else 4e-2
    attend(target, sequences, *heads, 32, format, atol=atol, may_round=may_round, **options)
    counters = last_launch(target)
    assert not counters or bool(counters.matching("mma.")) == (atol > 1e-5)
    return counters


@pytest.mark.parametrize(
    ("sequences", "heads", "format", "window", "may_round"),
    [
        (MIXED, (6, 2, 64), F16, None, True),
        ([(110, 40)], (2, 1, 24), BF16, 20, True),
        (DECODING, (7, 1, 80), "int8", 70, True),
        ([(70, 9), (3, 3)], (2, 1, 8), F16, 5, False),
        ([(100, 3)], (2, 2, 6), F32, None, False),
        ([(40, 1)], (20, 1, 16), F16, None, False),
    ],
)
def test_shuffled_pages_match_pytorch(sequences, heads, format, window, may_round):
    checked(NEWEST, sequences, heads, format, may_round, window=window)


@pytest.mark.sweep
@pytest.mark.parametrize("may_round", [False, True])
@pytest.mark.parametrize("variant", range(len(VARIANTS)))
def test_each_variant_matches_pytorch(variant, may_round):
    (heads, format, options), turn = VARIANTS[variant], variant + may_round
    may_round &= heads[2] % 8 == 0
    sequences = [(67, 1), (2, 1)] if turn % 2 else [(40, 3)]
    counters = checked(GPU_TARGETS[turn % len(GPU_TARGETS)], sequences, heads, format, may_round, **options)
    assert not counters or heads[2] % 8 or not counters.conflicted()


@sweep_over(("format", "may_round"), [(F16, True), (F16, False), ("int8", True), ("fp8_e4m3", False), (F32, False)])
def test_decoding_reads_the_cache_once_and_16_bytes_at_a_time(format, may_round):
    if counters := checked(NEWEST, [(128, 1)], (4, 1, 128), format, may_round):
        cached = 2 * 128 * 128 * (4 if format is F32 else 2 if format is F16 else 1)
        reads = counters.matching("ld.global") + counters.matching("cp.async.cg")
        assert cached <= sum(line.global_bytes for line in reads if line.bytes_per_thread == 16) < 1.3 * cached
        assert not counters.conflicted()


def test_blocks_merge_in_a_tree_and_leave_its_tickets_for_the_next_call():
    g, arrays, y, expected, _ = case([(1200, 1)], 2, 1, 16, 32, F16, may_round=True, sinks=[1, 5], target=NEWEST)
    assert launches_at(g.operations[0], {"tokens": 1, "sequences": 1}, find_target(NEWEST))[0].sizes[PARTS] == 10
    program = compile_graph(g, "attention", find_target(NEWEST)).program
    for _ in range(2):
        arrays[y][:] = np.nan
        program(arrays)
        np.testing.assert_allclose(arrays[y], expected, atol=1e-3)


@pytest.mark.parametrize("tokens", [1, 8])
def test_one_long_sequence_fills_the_card_with_one_launch(tokens):
    g, gpu = Graph(), GPUS["sm_90a"]
    attention(g, *declared(32, 8, 128, 32, F16, pages=1024, target=NEWEST), may_round=True)
    (launch,) = launches_at(g.operations[0], {"tokens": tokens, "sequences": 1}, gpu)
    assert 0.9 < 8 * launch.sizes[PARTS] / (gpu.multiprocessors * launch.kernel.resident) <= 1


def test_a_long_context_is_split_even_in_a_batch_that_fills_the_card():
    def parts(pages):
        g = Graph()
        attention(g, *declared(32, 8, 128, 32, F16, pages, target=NEWEST), may_round=True)
        return launches_at(g.operations[0], {"tokens": 32, "sequences": 32}, GPUS["sm_90a"])[0].sizes[PARTS]

    assert (parts(128), parts(4096)) == (1, 4)


def test_a_head_that_no_multiprocessor_holds_is_refused():
    g = Graph()
    attention(g, *declared(1, 1, 4096, 32, F32, target=NEWEST))
    with pytest.raises(ShapeError, match="keys of 4096 elements"):
        launches_at(g.operations[0], {"tokens": 1, "sequences": 1}, GPUS["sm_89"])


def test_an_epilogue_takes_each_element_once_from_any_path():
    g, arrays, y, expected, _ = case([(140, 1), (5, 1)], 2, 1, 16, 32, F32, target=NEWEST)
    (plain,) = g.operations
    (token, head, _), total = plain.axes, plain.epilogue.total
    epilogue = replace(plain.epilogue, place=y[token, head, plain.column ^ 5], value=total * 2 + 1)
    g.operations[0] = replace(plain, epilogue=epilogue)
    compile_graph(g, "attention", find_target(NEWEST)).program(arrays)
    np.testing.assert_allclose(arrays[y][..., np.arange(16) ^ 5], expected * 2 + 1, atol=1e-5)


def test_an_overflowed_value_cannot_reach_earlier_tokens():
    g, arrays, y, expected, _ = case([(9, 9)], 2, 2, 16, 32, F16, target=NEWEST)
    arrays[g.operations[0].values.codes][:, :, 8] = np.inf
    compile_graph(g, "attention", find_target(NEWEST)).program(arrays)
    np.testing.assert_allclose(arrays[y][:8], expected[:8], atol=1e-5)
    assert not np.isfinite(arrays[y][8]).any()
