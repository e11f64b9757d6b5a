"""A KV cache in any format, against the reference codec."""

import numpy as np
import pytest

import bitlathe as bl
from bitlathe.backends.compiled import compile_graph
from bitlathe.errors import FormatError
from bitlathe.formats.format import F16
from bitlathe.formats.names import cache_format
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops.cache import append_to_cache
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Size
from bitlathe.ir.types import f32, i64
from bitlathe.targets.host import find_target
from tests.support.arrays import guarded, normal
from tests.support.paged_attention import attend, by_slot, declared, put, stale

GPU = "emulate:sm_80"
COMPANDED = bl.Format(bl.Table(np.random.default_rng(0).permutation(np.sinh(np.arange(-100, 101) / 40))))
FORMATS = [
    ("int8", 64),
    ("fp8_e4m3", 64),
    ("fp8_e5m2", 6),
    ("int8_g32", 80),
    ("mxfp8", 32),
    (bl.Format(bl.Float(3, 4), group=8), 16),
    (bl.Format(bl.Float(6, 1)), 16),
    (COMPANDED, 16),
]
ON_GPUS = [("int8", 16), ("fp8_e4m3_g8", 12), (COMPANDED, 8)]
CASES = [(None, *each) for each in FORMATS] + [(GPU, *each) for each in ON_GPUS]


def appended(target, format, keys, values, slots):
    g, (_, cache, _) = Graph(), declared(1, keys.shape[1], keys.shape[2], 32, format, pages=3)
    where = array("slots", i64, Size("tokens"))
    k, v = (array(name, f32, where.shape[0], *keys.shape[1:]) for name in "kv")
    append_to_cache(g, cache, where, k, v)
    arrays = {buffer: guarded(each) for buffer, each in (stale(cache) | {where: slots, k: keys, v: values}).items()}
    compile_graph(g, "append", find_target(target)).program(arrays, 2)
    return cache, arrays


@pytest.mark.parametrize(("target", "format", "size"), CASES, ids=str)
def test_tokens_are_stored_as_the_reference_encodes_them_and_nothing_else_is_touched(target, format, size):
    slots = np.random.default_rng(0).permutation(96)[:11]
    keys, values = normal(11, 3, size, seed=1) * np.logspace(-6, 6, 11, dtype="f4")[:, None, None], normal(11, 3, size)
    values[4] = 0
    cache, arrays = appended(target, format, keys, values, slots)
    expected = stale(cache)
    put(cache.keys, expected, divmod(slots, 32), keys)
    put(cache.values, expected, divmod(slots, 32), values)
    for buffer in cache.buffers:
        np.testing.assert_array_equal(arrays[buffer], expected[buffer], buffer.name)


@pytest.mark.parametrize("format", ["int8", "mxfp8"])
def test_a_value_that_is_not_finite_stays_so(format):
    rows = normal(2, 1, 32)
    rows[0, 0, 5], rows[1, 0, 9] = np.nan, -np.inf
    cache, arrays = appended(None, format, rows, rows, np.arange(2))
    assert not np.isfinite(by_slot(cache.values, arrays)[1][0, :2]).any()


@pytest.mark.parametrize(("target", "format", "size"), CASES, ids=str)
def test_attention_reads_what_the_reference_decodes(target, format, size):
    sequences, page = ([(34, 1)], 32) if target else ([(1, 1), (70, 70), (600, 1), (200, 37)], 64)
    attend(target, sequences, *((2, 1) if target else (6, 2)), size, page, format)


@pytest.mark.parametrize("target", [None, "sm_80"])
def test_explain_describes_the_decoder(tiny, target):
    explanation = bl.explain(tiny, cache="fp8_e4m3", sizes={"tokens": 1, "context": 300}, target=target)
    assert "fp8_e4m3(scale=f32), decoded in registers" in str(explanation.to_dict())


@pytest.mark.parametrize(
    ("format", "cause"),
    [
        ("int3_g32", "4 to 8 bits, such as int8"),
        ("trellis4w5", "4 to 8 bits, such as int8"),
        ("uint8", "uint8 zeros"),
        ("int8_tensor", "share scales between rows"),
        (bl.Format(bl.Int(8), scale=F16), "f16 scales"),
        (bl.Format(bl.Table(np.arange(256))), "runs from 0 to 255"),
    ],
    ids=str,
)
def test_a_format_that_a_cache_cannot_have_is_refused(format, cause):
    with pytest.raises(FormatError, match=cause):
        cache_format(format)
