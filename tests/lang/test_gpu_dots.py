"""`lang.dot` on a GPU: asynchronous copies into swizzled tiles, `mma` or `wgmma`, and packed weights."""

import ml_dtypes
import numpy as np
import pytest
from scipy.special import softmax

import bitlathe as bl
from bitlathe import lang
from bitlathe.backends.gpu.program import device_of
from bitlathe.targets.host import find_target
from tests.support.arrays import normal
from tests.support.gpus import GPU_TARGETS, assemble
from tests.support.paths import ROOT

BF16 = ml_dtypes.bfloat16
WITH_MMA, *_ = sorted(GPU_TARGETS, key=lambda name: "sm_80" not in name)
WITH_WGMMA, *_ = sorted(GPU_TARGETS, key=lambda name: "sm_90a" not in name)
BOTH = pytest.mark.parametrize("target", [WITH_MMA, WITH_WGMMA])


@lang.kernel
def matmul(a, b, c, tile, flipped=""):
    """`flipped` names the factors that are given as their transposes."""
    (m, n, k), a, b = tile, a.T if "a" in flipped else a, b.T if "b" in flipped else b
    for top in lang.parallel(0, c.shape[0], m):
        for left in lang.parallel(0, c.shape[1], n):
            total = lang.zeros((m, n), c.dtype)
            for start in range(0, a.shape[1], k):
                total += a[top : top + m, start : start + k].pad() @ b[start : start + k, left : left + n].pad()
            lang.store(c[top : top + m, left : left + n].pad(), total)


def whole(dtype, *shape, seed=0):
    """Their sums are exact in any order."""
    return np.random.default_rng(seed).integers(-9, 10, shape).astype(dtype)


def counted(target):
    """What the last kernel did. A card counts nothing."""
    return device_of(find_target(target)).history[-1][1] if "emulate" in target else pytest.skip("the result is right")


def check(dtype, shape, tile, flipped, target):
    (m, n, k), sums = shape, np.int32 if dtype is np.int8 else np.float32
    a, b, c = whole(dtype, m, k), whole(dtype, k, n, seed=1), np.zeros((m, n), sums)
    given = (x.T.copy() if name in flipped else x for name, x in (("a", a), ("b", b)))
    matmul(*given, c, tile, flipped, target=target)
    np.testing.assert_array_equal(c, a.astype(sums) @ b.astype(sums))
    return counted(target)


@BOTH
@pytest.mark.parametrize(
    ("dtype", "shape", "tile", "flipped"),
    [
        (np.float16, (72, 40, 152), (64, 64, 32), ""),
        (BF16, (8, 56, 272), (8, 64, 64), "b"),
        pytest.param(np.float16, (136, 24, 48), (128, 32, 16), "a", marks=pytest.mark.sweep),
        pytest.param(BF16, (40, 136, 256), (16, 128, 128), "ab", marks=pytest.mark.sweep),
        pytest.param(np.float16, (64, 520, 32), (64, 512, 16), "", marks=pytest.mark.sweep),
        pytest.param(np.int8, (50, 40, 208), (64, 48, 64), "b", marks=pytest.mark.sweep),
    ],
)
def test_aligned_tiles_are_copied_ahead_and_read_with_no_bank_conflict(dtype, shape, tile, flipped, target):
    counters = check(dtype, shape, tile, flipped, target)
    assert counters.matching("cp.async.wait_group 1;") and not counters.matching("ld.global")
    assert bool(counters.matching("wgmma.mma_async")) == ("sm_90a" in target) != bool(counters.matching("mma.sync"))
    assert not sum(line.bank_conflicts for line in counters.matching("ldmatrix"))


@pytest.mark.parametrize(
    ("dtype", "shape", "tile", "flipped"),
    [
        (np.float16, (21, 19, 37), (64, 24, 16), ""),  # No row is aligned.
        pytest.param(np.int8, (70, 48, 64), (64, 40, 32), "a", marks=pytest.mark.sweep),
        pytest.param(np.int8, (30, 64, 96), (32, 64, 32), "", marks=pytest.mark.sweep),
        pytest.param(BF16, (48, 24, 96), (48, 24, 48), "a", marks=pytest.mark.sweep),
        pytest.param(np.float16, (16, 8, 16), (16, 8, 16), "", marks=pytest.mark.sweep),
    ],
)
def test_tiles_of_any_shape_and_alignment(dtype, shape, tile, flipped):
    check(dtype, shape, tile, flipped, WITH_WGMMA)


@pytest.mark.parametrize(
    ("format", "dtype", "target"),
    [
        ("int4_g128", np.float16, WITH_WGMMA),
        ("nf4", BF16, WITH_MMA),
        *(
            pytest.param(format, dtype, WITH_WGMMA, marks=pytest.mark.sweep)
            for format, dtype in [
                ("q4_k", np.float16),
                ("nvfp4", BF16),
                ("mxfp4", BF16),
                ("int3_g128", np.float16),
                ("int8", np.float16),
                ("bf16", BF16),
            ]
        ),
    ],
)
def test_a_packed_weight_is_decoded_from_shared_memory_and_rounded_to_the_other_factors_type(format, dtype, target):
    """Each row of x picks one column of the weight, so the result shows the very values that were multiplied."""
    weight, columns = bl.quantize(normal(70, 512), format, method="nearest"), np.arange(16) * 33 + 5
    x, y = np.eye(512, dtype=dtype)[columns], np.zeros((16, 70), np.float32)
    matmul(x, weight, y, (16, 64, 128), "b", target=target)
    np.testing.assert_array_equal(y, weight.dequantize().astype(dtype).T[columns])
    counters = counted(target)
    assert counters.matching("wgmma.mma_async" if "sm_90a" in target else "mma.sync")
    copied, loaded = (sum(line.global_bytes for line in counters.matching(op)) for op in ("cp.async", "ld.global"))
    assert copied > weight.nbytes > loaded


@pytest.mark.sweep
@pytest.mark.parametrize(("tile", "flipped"), [((16, 24, 32), "b"), ((16, 32, 32), "b"), ((16, 64, 32), "")])
def test_a_weight_in_tiles_that_cut_its_blocks_or_sum_along_its_rows(tile, flipped):
    weight = bl.quantize(normal(40, 96), "int4_g32")
    values = weight.dequantize().astype(np.float16).astype(np.float32)
    values = values.T if flipped else values
    x, y = whole(np.float16, 9, len(values)), np.zeros((9, values.shape[1]), np.float32)
    matmul(x, weight, y, tile, flipped, target=WITH_MMA)
    np.testing.assert_allclose(y, x @ values, atol=1e-3)


def test_a_weight_beyond_the_range_of_f16_is_not_rounded_to_it():
    weight, y = bl.quantize(1e6 * normal(32, 32), "mxfp4"), np.zeros((16, 32), np.float32)
    matmul(x := np.eye(16, 32, dtype=np.float16), weight, y, (16, 32, 32), "b", target=WITH_MMA)
    np.testing.assert_array_equal(y, x @ weight.dequantize().T)


@lang.kernel
def powers(x, w, ids):
    """The rows that one trip reads are those that the last one wrote, and the tile of w is gathered."""
    for trip in range(3):
        row = ids[trip]
        x[:] = lang.dot(x, w[row]).convert(x.dtype)


@lang.kernel
def shared_factor(a, b, c):
    for half in range(2):
        square = a[:, 16 * half : 16 * half + 16].pad().convert(a.dtype) + 1
        for start in range(0, b.shape[1], 16):
            c[:] += square @ b[:, start : start + 16].pad() + square.T @ square


def test_copies_do_not_start_before_their_sources_are_known():
    x, w, ids = whole(np.float16, 16, 16), np.sign(whole(np.float16, 4, 16, 16)), np.array([2, 0, 3])
    expected = (x.astype(np.float32) @ w[2] @ w[0]).astype(np.float16).astype(np.float32) @ w[3]
    powers(x, w, ids, target=WITH_MMA)
    np.testing.assert_array_equal(x, expected.astype(np.float16))


@pytest.mark.sweep
def test_a_ring_within_a_loop_and_a_block_that_several_products_read():
    a, b, c = whole(np.float16, 16, 32), whole(np.float16, 16, 64, seed=1), np.zeros((16, 16), np.float32)
    shared_factor(a, b, c, target=WITH_MMA)
    shared_factor.interpret(a, b, expected := np.zeros_like(c))
    np.testing.assert_array_equal(c, expected)


@pytest.mark.sweep
def test_flash_attention_copies_its_queries_once_and_takes_wgmma_for_both_products(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    from lesson_08_flash_attention import attention

    q, k, v = normal(3, 1, 150, 32).astype(np.float16)
    attention(q, k, v, out := np.empty(q.shape, np.float32), block=64, target=WITH_WGMMA)
    scores = np.where(np.tri(150), q.astype(np.float32) @ k.astype(np.float32).mT / 32**0.5, -np.inf)
    np.testing.assert_allclose(out, softmax(scores, axis=2) @ v, atol=2e-3)
    counters, keys_read = counted(WITH_WGMMA), 64 + 128 + 150
    assert not counters.matching("mma.sync") and not counters.matching("ld.global")
    assert counters.matching("m64n64k16") and counters.matching("m64n32k16")
    assert sum(line.global_bytes for line in counters.matching("cp.async")) == (150 + 2 * keys_read) * 32 * 2


@lang.kernel
def widened(a, b, c):
    for i in range(16):
        for j in range(8):
            for k in range(32):
                c[i, j] += a[i, k].convert(c.dtype) * b[k, j].convert(c.dtype)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16])
def test_loops_as_a_block_take_only_the_tensor_cores_of_their_own_type(dtype):
    """Those for FP8 take their operands as bytes too."""
    a, b, c = abs(whole(int, 16, 32)).astype(dtype), np.ones((32, 8), dtype), np.ones((16, 8), np.float32)
    widened.procedure(a, b, c).block("i")(a, b, c, target=WITH_WGMMA)
    np.testing.assert_array_equal(c, 1 + a.astype(np.float32) @ b)
    assert bool(counted(WITH_WGMMA).matching("mma.sync")) == (dtype is np.float16)


def test_stages_give_way_where_shared_memory_is_short():
    arrays = lang.f16[64, 1024], lang.f16[1024, 64], lang.f32[64, 64]
    assert "cp.async.wait_group 0" in matmul.procedure(*arrays, (64, 64, 256)).emit(target="sm_89")


@pytest.mark.parametrize("architecture", ["sm_90a", pytest.param("sm_89", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("format", [pytest.param(None, marks=pytest.mark.sweep), "int4_g128"])
def test_a_large_tile_assembles_with_no_spill_and_no_serial_wgmma(architecture, format, tmp_path):
    w = bl.quantize(np.ones((128, 1024)), format, method="nearest") if format else lang.f16[128, 1024]
    procedure = matmul.procedure(lang.f16[200, 1024], w, lang.f32[200, 128], (128, 128, 64), "b")
    assembled = assemble(procedure.emit(target=architecture).encode(), architecture, tmp_path)
    assert not assembled.spilled_bytes and "serialized" not in assembled.log
    assert ("HGMMA" if architecture == "sm_90a" else "HMMA") in assembled.sass and "LDGSTS" in assembled.sass
