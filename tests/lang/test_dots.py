"""`lang.dot` and `Schedule.automatic` take the CPU's contraction template, and with it the dot-product instructions."""

import ml_dtypes
import numpy as np
import pytest

import bitlathe as bl
from bitlathe import lang
from bitlathe.lang import Schedule
from tests.support.arrays import guarded
from tests.support.cpus import EVERY_FAMILY
from tests.support.gpus import NEWEST

BF16 = ml_dtypes.bfloat16


@lang.kernel
def dot(a, b, c):
    c[:] += lang.dot(a, b)


@lang.kernel
def dot_of_rows(a, b, c):
    rows = b.T.convert(b.dtype)  # A copy, in which the sum runs along memory.
    c[:] += lang.dot(a, rows.T)


@lang.kernel
def loops(a, b, c):
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            for k in range(a.shape[1]):
                c[i, j] += a[i, k].convert(c.dtype) * b[k, j].convert(c.dtype)


def sample(generator, dtype, *shape):
    """Integers take their whole range. Floats are whole, so that their sums are exact in any order."""
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if np.dtype(dtype).kind in "iu" else (-60, 60)
    values = generator.integers(low, high, shape, endpoint=True)
    values[0], values[-1] = low, high
    return guarded(values.astype(dtype))


def operands(x, w, m, n, k):
    generator, sums = np.random.default_rng(m + n + k), np.int32 if np.dtype(x).kind in "iu" else np.float32
    return sample(generator, x, m, k), sample(generator, w, k, n), sample(generator, sums, m, n)


def automatic(a, b, c, target):
    return (p := loops.procedure(a, b, c)).apply(Schedule.automatic(p, target))


FORMS = {
    "dot": lambda a, b, c, target: dot.procedure(a, b, c),
    "dot of rows": lambda a, b, c, target: dot_of_rows.procedure(a, b, c),
    "automatic": automatic,
    "automatic of rows": automatic,
}


def check(form, x, w, shape, target):
    a, b, c = operands(x, w, *shape)
    b = guarded(b.T.copy()).T if form == "automatic of rows" else b
    expected = c + a.astype(c.dtype) @ b.astype(c.dtype)
    FORMS[form](a, b, c, target)(a, b, c, target=target)
    np.testing.assert_array_equal(c, expected)


@pytest.mark.parametrize("form", ["dot", "automatic"])
@pytest.mark.parametrize(
    ("target", "dtype", "instruction"),
    [
        ("znver5", np.int8, "vpdpbusd"),
        ("znver5", BF16, "vdpbf16ps"),
        ("sapphirerapids", np.int8, "tdpbsud"),
        ("sapphirerapids", BF16, "tdpbf16ps"),
        ("haswell", np.int8, "vpmaddwd"),
    ],
)
def test_narrow_factors_reach_the_dot_instructions(form, target, dtype, instruction):
    assert instruction in FORMS[form](*operands(dtype, dtype, 256, 256, 256), target).emit(target=target)


@pytest.mark.parametrize("types", [(np.float32, np.float32), (np.float32, BF16), (np.float16, np.float16)])
def test_other_floats_never_go_through_bf16(types):
    assert "dpbf16" not in dot.procedure(*operands(*types, 32, 32, 32)).emit(target="sapphirerapids")


@pytest.mark.parametrize(
    ("form", "x", "w", "shape", "target"),
    [
        ("dot", np.int8, np.int8, (19, 37, 51), "emulate:znver5"),
        ("dot of rows", np.uint8, np.int8, (7, 21, 78), "emulate:znver5"),
        ("dot of rows", BF16, BF16, (19, 37, 51), "emulate:znver5"),
        ("dot", BF16, BF16, (19, 21, 37), "emulate:sapphirerapids"),
        ("automatic", BF16, BF16, (5, 19, 2101), "emulate:znver5"),
        ("automatic", np.int8, np.uint8, (45, 70, 33), None),
        ("automatic of rows", np.int16, np.int16, (45, 70, 33), None),
    ],
)
def test_ragged_products_match_numpy(form, x, w, shape, target):
    check(form, x, w, shape, target)


@pytest.mark.sweep
@pytest.mark.parametrize("target", EVERY_FAMILY)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtypes", [(np.int8, np.int8), (np.uint8, np.int8), (np.uint16, np.uint8), (BF16, BF16)])
def test_every_family_matches_numpy(target, form, dtypes):
    check(form, *dtypes, (61, 45, 123), f"emulate:{target}")


def test_an_automatic_schedule_runs_anywhere_and_can_be_saved():
    a, b, c = operands(np.int8, np.int8, 21, 19, 13)
    p, expected = loops.procedure(a, b, c), c + 3 * (a.astype(np.int32) @ b)
    schedule = Schedule.automatic(p, "sapphirerapids").edited(0, factor=8).edited(2, factor=5)
    scheduled = p.apply(Schedule.from_json(schedule.to_json()))
    scheduled(a, b, c)
    scheduled(a, b, c, target=NEWEST)
    scheduled.interpret(a, b, c)
    np.testing.assert_array_equal(c, expected)


@lang.kernel
def no_blocks(x, y):
    for a in range(1, 8):
        x[a, 0] = x[a - 1, 0]
    for b in range(4):
        for c in range(4):
            y[b + c] += x[b, c]
    for d in range(8):
        for e in range(8):
            y[d] = x[d, e]
    for f in range(8):
        for g in range(f):
            y[f] += x[f, g]
    for h in range(8):
        if x[h, 0] > 0:
            y[h] = 1


@pytest.mark.parametrize(
    ("loop", "reason"),
    [("a", "read as it is written"), ("b", "one element"), ("d", "one element"), ("f", "depends"), ("h", "no guards")],
)
def test_loops_whose_order_matters_are_no_block(loop, reason):
    with pytest.raises(bl.BitlatheError, match=reason):
        no_blocks.procedure(lang.f32[8, 8], lang.f32[8]).block(loop)


@lang.kernel
def causal(a, b, c):
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            for k in range(a.shape[1]):
                if k <= i:
                    c[i, j] += a[i, k] * b[k, j]


def test_a_guarded_product_gets_register_tiles_and_reads_nothing_that_it_skips():
    a, b, c = operands(np.float32, np.float32, 9, 21, 12)
    expected = c + np.tril(a) @ b
    b[9:] = np.nan
    (p := (plain := causal.procedure(a, b, c)).apply(Schedule.automatic(plain)))(a, b, c)
    np.testing.assert_array_equal(c, expected)
    assert "in register" in str(p)
