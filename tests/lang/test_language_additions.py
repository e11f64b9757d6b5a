"""Atomics, scans, sorting, bits, shuffles, random numbers and FP8 arrays, on a CPU, a GPU and the interpreter."""

from functools import wraps

import ml_dtypes
import numpy as np
import pytest
import scipy.stats
import torch
from numpy.testing import assert_allclose, assert_array_equal

import bitlathe as bl
from bitlathe import lang
from bitlathe.frontends.trace import Trace
from tests.support.gpus import MIDDLE

RNG = np.random.default_rng(0)


@pytest.fixture(params=[None, MIDDLE, "interpreter"])
def run(request):
    def call(kernel, *arguments):
        if request.param == "interpreter":
            return kernel.interpret(*arguments)
        return kernel(*arguments, target=request.param)

    return call


def mapped(run, function, x, dtype, shape=None):
    @lang.kernel
    def apply(x, y):
        y[...] = function(x)

    run(apply, x, y := np.zeros(x.shape if shape is None else shape, dtype))
    return y


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.float32, np.float64])
def test_programs_update_one_array_side_by_side(run, dtype):
    @lang.kernel
    def tally(ids, x, sums, highest, lowest):
        at = lang.program_id() * 32 + lang.arange(32)
        own, values = lang.load(ids[at], at < 150), lang.load(x[at], at < 150)
        lang.atomic_add(sums[own], values, at < 150)
        lang.atomic_max(highest[own], values, at < 150)
        lang.atomic_min(lowest[own], values, at < 150)

    ids, x = RNG.integers(7, size=150), RNG.integers(0 if dtype is np.uint32 else -99, 99, 150).astype(dtype)
    ours, theirs = np.full((2, 3, 7), 5, dtype)
    run(tally[5], ids, x, *ours)
    for ufunc, array in zip((np.add, np.maximum, np.minimum), theirs, strict=True):
        ufunc.at(array, ids, x)
    assert_array_equal(ours, theirs)
    assert "parallel" in str(tally[5].procedure(ids, x, *ours))


def test_each_atomic_sees_an_old_value_of_its_own(run):
    @lang.kernel
    def draw(counter, owner, last, tickets, seen):
        for program in lang.parallel(6):
            seen[program, 0] = lang.atomic_cas(owner[0], -1, program)
            seen[program, 1] = lang.atomic_exchange(last[0], program)
            for t in lang.threads(8):
                tickets[program, t] = lang.atomic_add(counter[0], 1)

    (counter, owner, last), tickets, seen = np.array([[0], [-1], [6]]), np.zeros((6, 8), int), np.zeros((6, 2), int)
    run(draw, counter, owner, last, tickets, seen)
    assert sorted(tickets.flat) == [*range(48)]
    assert_array_equal(seen[:, 0], np.where(np.arange(6) == owner, -1, owner))
    assert sorted([*seen[:, 1], *last]) == [*range(7)]


def test_no_update_is_lost_between_cores():
    @lang.kernel
    def count(total):
        for _ in lang.parallel(64):
            for _ in range(20_000):
                lang.atomic_add(total[0], 1)

    count(total := np.zeros(1, np.int32))
    assert total[0] == 64 * 20_000


def test_a_histogram_in_shared_memory(run):
    @lang.kernel
    def histogram(ids, counts):
        own = lang.shared(4, lang.i32)
        own[:] = 0
        lang.atomic_add(own[ids[:]], 1)
        counts[:] = own

    run(histogram, ids := RNG.integers(4, size=200), counts := np.zeros(4, np.int32))
    assert_array_equal(counts, np.bincount(ids))
    with pytest.raises(bl.BitlatheError, match="out of bounds"):
        run(histogram, ids + 1, counts)


ORDERED = {
    "cumsum": lambda x: x.cumsum(1),
    "flat cumsum": np.cumsum,
    "argmax": lambda x: x.argmax(1),
    "argmin": lambda x: np.argmin(x, 0, keepdims=True),
    "flat argmax": lambda x: x.argmax().reshape(1),
    "sort": lambda x: np.sort(x, 0),
}


@pytest.mark.parametrize("dtype", [np.float32, np.uint32])
def test_scans_extremes_and_sorting_follow_numpy(run, dtype):
    x = RNG.integers(9, size=(3, 13)).astype(dtype)
    x[1, [4, 9]] = np.nan if dtype is np.float32 else 1 << 31
    cases = [(function, function(x)) for name, function in ORDERED.items() if "sum" not in name or dtype is np.float32]
    cases += [(lambda x: x.argsort(), x.argsort(kind="stable")), (lang.sort, np.sort(x))]
    cases += [(lambda x: lang.scan(lang.maximum, x), np.maximum.accumulate(x, 1))]
    cases += [(lambda x: lang.scan(lambda first, _: first, x, 0), np.broadcast_to(x[0], x.shape))]
    functions, expected = zip(*cases, strict=True)
    for function, wanted in cases:
        assert_array_equal(mapped(run, function, x, wanted.dtype, wanted.shape), wanted)
    for result, wanted in zip(run(lang.function(lambda x: [f(x) for f in functions]), x), expected, strict=True):
        assert_array_equal(result, wanted, strict=True)


def test_functions_of_floats_and_of_bits(run):
    x = RNG.uniform(0.1, 9, 40).astype(np.float32)
    for ours, theirs in ((lang.exp2, np.exp2(x)), (lang.log2, np.log2(x)), (lang.rsqrt, x**-0.5)):
        assert_allclose(mapped(run, ours, x, np.float32), theirs, 1e-6)
    assert_array_equal(mapped(run, lambda x: x.bitcast(lang.u32) >> 23, x, np.uint32), x.view(np.uint32) >> 23)
    for dtype in (np.int8, np.uint16, np.int32, np.int64):
        bits = x.view(dtype)
        assert_array_equal(mapped(run, lang.popcount, bits, np.int32), np.bitwise_count(bits.view(f"u{bits.itemsize}")))


def test_threads_sum_by_shuffles(run):
    @lang.kernel
    def butterfly(x, y):
        for t in lang.threads(32):
            total = x[t]
            for bit in range(5):
                total = total + lang.shuffle(total, t ^ (1 << bit))
            y[t] = total + lang.shuffle(x[t], t - 1)

    run(butterfly, x := RNG.integers(99, size=32), y := np.zeros(32, int))
    assert_array_equal(y, x.sum() + np.roll(x, 1))


def test_random_bits_are_philox(run):
    """The first word of Random123's known answer for zeros, and a bit of the seed or the counter changes half."""
    counters = np.array([0, *(1 << bit for bit in range(63))])
    by_counter = mapped(run, lambda x: lang.random_bits(0, x), counters, np.uint32)
    by_seed = mapped(run, lambda x: lang.random_bits(x, 0), counters, np.uint32)
    assert by_counter[0] == by_seed[0] == 0x6627E8D5
    assert all(14 < np.bitwise_count(bits[1:] ^ bits[0]).mean() < 18 for bits in (by_counter, by_seed))


@pytest.mark.parametrize(("draw", "distribution"), [(lang.random, "uniform"), (lang.random_normal, "norm")])
def test_random_numbers_have_their_distribution(draw, distribution):
    values = lang.function(lambda seed: lang.compute(100_000, lambda i: draw(seed[0], i)))(np.array([7]))
    assert scipy.stats.kstest(values, distribution).pvalue > 0.01


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_fp8_arrays_convert_as_ml_dtypes_does(run, name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    values = (codes := np.arange(256, dtype=np.uint8).view(dtype)).astype(np.float32)
    assert_array_equal(mapped(run, lambda x: x[1:].pad(256, fill=3) * 1, codes, np.float32), [*values[1:], 3])
    ties = (values[1:] + values[:-1]) / 2
    with np.errstate(all="ignore"):
        x = np.concatenate(
            [values, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), np.float32([464, 465, 61440, 1e30])]
        )
        assert_array_equal(mapped(run, lambda x: x, x, dtype).astype(np.float32), x.astype(dtype).astype(np.float32))


def test_pytorch_s_fp8_tensors():
    a, b = torch.randn(2, 32, 32).to(torch.float8_e4m3fn)
    product = lang.function(lambda a, b: lang.compute(a.shape, lambda i, j: lang.f8e5m2(a[i, j] * b[i, j])))(a, b)
    assert torch.equal(product.float(), (a.float() * b.float()).to(torch.float8_e5m2).float())
    torch.testing.assert_close(bl.einsum("ik,jk", a, b), a.float() @ b.float().T)


def test_a_slice_at_a_loaded_32_bit_offset(run):
    @lang.kernel
    def windows(x, starts, y):
        for i in lang.parallel(len(starts)):
            start = starts[i]
            y[i, :] = x[start : start + 16] + x[2 * starts[i] : 2 * (starts[i] + 8)]

    run(windows, x := np.arange(99.0), starts := np.int32([3, 0, 40]), y := np.zeros((3, 16)))
    assert_array_equal(y, [x[at : at + 16] + x[2 * at : 2 * at + 16] for at in starts])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.bitcast(lang.i16), "has 32 bits"),
        (lang.popcount, "takes integers"),
        (lambda x: lang.random(0, x), "must be integers"),
        (lambda x: lang.shuffle(x, 0), "only threads"),
        (lambda x: lang.atomic_add(x + 1, 1), "a subscript of an array"),
        (lambda x: lang.atomic_cas(x[0], 0, 1), "takes integers"),
        (lang.sort, "at most 4,096"),
    ],
)
def test_mistakes_are_named(function, message):
    with pytest.raises(bl.BitlatheError, match=message):
        mapped(lambda kernel, *arrays: kernel(*arrays), function, np.zeros(5000, np.float32), np.float32)


def test_a_function_that_wraps_another_runs_its_own_body():
    inner = lang.function(lambda x: x + 1)
    outer = lang.function(wraps(inner)(lambda x: inner(x) * 10))
    assert_array_equal(outer(np.ones(2, "f")), [20, 20])


def test_a_weight_that_is_an_argument_multiplies_a_captured_array():
    table, weight = np.ones((1, 32), "f"), bl.quantize(np.full((8, 32), 2, "f"), "f16")
    both = lang.function(lambda x, w: x + bl.linear(table, w) + bl.einsum("k,nk->n", table[0], w))
    assert_array_equal(both(np.ones((2, 8), "f"), weight), np.full((2, 8), 129))


def test_constants_share_a_buffer_only_if_they_are_equal_in_every_way():
    trace, zeros = Trace(), np.zeros((2, 4), "f")
    constants = [zeros, -zeros, zeros.T, zeros.astype(np.float16), zeros.astype(ml_dtypes.bfloat16)]
    buffers = [trace.buffer(each) for each in constants]
    assert len({*buffers}) == len(constants)
    assert [trace.buffer(each.copy()) for each in constants] == buffers
