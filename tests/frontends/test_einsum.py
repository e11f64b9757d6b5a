import random
import string

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import strategies as st

import bitlathe as bl
from bitlathe.backends.cpu.gemm.cost import schedule_at
from bitlathe.backends.cpu.gemm.search import legal, register_tiles
from bitlathe.backends.cpu.gemm.view import views_of
from bitlathe.targets.host import describe_cpu, find_target
from tests.support.arrays import guarded, normal
from tests.support.contractions import einsum_contraction
from tests.support.cpus import TARGETS
from tests.support.kernels import run_interpreted, run_native
from tests.support.sampling import for_all, sweep_over


def operands_of(*shapes):
    return [guarded(normal(*shape, seed=seed)) for seed, shape in enumerate(shapes)]


def assert_like_numpy(subscripts, *operands, target=None):
    expected = np.einsum(subscripts, *(np.asarray(x, float) for x in operands), optimize=True)
    actual = bl.einsum(subscripts, *operands, target=target)
    assert (actual.shape, actual.dtype) == (expected.shape, np.float32)
    np.testing.assert_allclose(actual, expected, atol=2e-5 * (1 + np.abs(expected).max(initial=0)))


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ik,kj->ij", [(37, 301), (301, 53)]),
        ("ik,jk", [(37, 301), (53, 301)]),
        ("ki,kj", [(67, 19), (67, 1)]),
        ("ba,aB", [(3, 4), (4, 5)]),  # Capitals sort first.
        (" b i k , b j k -> b j i ", [(3, 17, 9), (3, 11, 9)]),
        ("aebf,dfce->abcd", [(3, 4, 5, 6), (7, 6, 9, 4)]),
        ("...ij,...jk", [(2, 1, 5, 6), (3, 6, 7)]),
        ("i...,i->...", [(4, 5, 6), (4,)]),
        ("ij,jk", [(4, 1), (5, 6)]),  # An axis of 1 is repeated.
        ("ii", [(9, 9)]),
        ("iij,jk->ik", [(5, 5, 7), (7, 9)]),
        ("ijk->kj", [(3, 20, 11)]),
        ("i,i", [(1021,), (1021,)]),
        ("i,j", [(5,), (19,)]),
        (",ij", [(), (3, 4)]),
        ("ijk,jr,kr->ir", [(9, 10, 11), (10, 13), (11, 13)]),
        ("ab,bc,cd,de", [(2, 30), (30, 31), (31, 32), (32, 3)]),
        ("ik,kj", [(3, 0), (0, 4)]),
        ("ik,kj", [(0, 3), (3, 4)]),
    ],
)
def test_numpys_rules(subscripts, shapes, target):
    assert_like_numpy(subscripts, *operands_of(*shapes), target=target)


@for_all(st.data(), examples=60)
def test_any_subscripts_and_strides_match_numpy(data):
    sizes = dict(zip("abcde", data.draw(st.tuples(*[st.sampled_from([1, 2, 3, 7, 8, 17])] * 5)), strict=True))
    terms = data.draw(st.lists(st.text("abcde", min_size=1, max_size=3), min_size=2, max_size=3))
    output = data.draw(st.lists(st.sampled_from(sorted(set("".join(terms)))), unique=True))
    operands = []
    for seed, term in enumerate(terms):
        order = data.draw(st.permutations(range(len(term))))
        steps = [data.draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in term]
        stored = guarded(normal(*(sizes[term[axis]] * abs(steps[axis]) for axis in order), seed=seed))
        operands.append(stored.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)])
    assert_like_numpy(f"{','.join(terms)}->{''.join(output)}", *operands, target=data.draw(st.sampled_from(TARGETS)))


@pytest.mark.parametrize(("stride", "dilation", "taps"), [(1, 1, 3), (2, 1, 3), (1, 2, 2), (3, 2, 5)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_convolution_matches_torch(stride, dilation, taps, channels_last, target):
    image, filters = operands_of((2, 5, 19, 23), (11, 5, taps, taps))
    expected = torch.conv2d(torch.tensor(image), torch.tensor(filters), stride=stride, dilation=dilation)
    window = f"({stride}x+{dilation}r)({stride}y+{dilation}s)"
    if channels_last:
        image, filters = guarded(image.transpose(0, 2, 3, 1)), guarded(filters.transpose(2, 3, 1, 0))
        actual = bl.einsum(f"b{window}c,rsck->bxyk", image, filters, target=target).transpose(0, 3, 1, 2)
    else:
        actual = bl.einsum(f"bc{window},kcrs->bkxy", image, filters, target=target)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_a_flipped_filter_is_numpys_convolution():
    signal, taps = operands_of((50,), (7,))
    np.testing.assert_allclose(bl.einsum("(x-r+6),r->x", signal, taps), np.convolve(signal, taps, "valid"), atol=1e-5)


@sweep_over(
    ("subscripts", "shapes"),
    [
        ("ik,kj", [(23, 75), (75, 61)]),
        ("ik,jk", [(13, 2500), (37, 2500)]),
        ("c(x+r),kcr->kx", [(700, 21), (19, 700, 3)]),
        ("bik,bjk->bij", [(2, 14, 70), (2, 43, 70)]),
        ("c(x+r)(y+s),kcrs->kxy", [(7, 9, 13), (19, 7, 3, 3)]),
    ],
)
def test_no_view_or_schedule_changes_a_bit(subscripts, shapes, target):
    cpu, operands, draw = find_target(target), operands_of(*shapes), random.Random(0)
    contraction, arrays, output = einsum_contraction(subscripts, operands, cpu)
    expected = bl.einsum(subscripts, *operands, target=target)
    for number, view in enumerate(views_of(contraction.contraction, cpu)):
        product = view.product({})
        table = np.concatenate([legal(product, tile) for tile, _ in register_tiles(product, cpu)])
        for index in draw.sample(range(len(table)), 4):
            kernel = contraction.instantiate((schedule_at(table, index, number),), cpu)
            np.testing.assert_array_equal(run_native(kernel, arrays, target)[output], expected)


@pytest.mark.parametrize(("depth", "is_crowded"), [(4096, True), (4000, False)])
def test_a_register_tile_takes_no_more_rows_than_share_a_cache_set(depth, is_crowded):
    cpu = describe_cpu("icelake-server")
    operands = [np.zeros(shape, np.float32) for shape in [(1024, depth), (depth, 16)]]
    (schedule,) = einsum_contraction("ik,kj", operands, cpu)[0].schedules(cpu)
    assert (schedule.vectors, schedule.stages_rows) == (1, False)
    assert (schedule.rows <= cpu.levels[0].ways) == is_crowded


def test_the_interpreter_finds_every_access_in_bounds(target):
    cpu, operands = find_target(target), operands_of((2, 5, 7), (9, 2, 2, 3))
    contraction, arrays, output = einsum_contraction("c(x+r)(y+s),kcrs->kxy", operands, cpu)
    expected = torch.conv2d(*map(torch.tensor, operands))
    np.testing.assert_allclose(run_interpreted(contraction.build(cpu), arrays)[output], expected, atol=1e-5)


def test_infinities_reach_only_their_own_results():
    a, b = operands_of((9, 13), (13, 11))
    a[2, 12], b[3, 10] = np.inf, np.nan
    np.testing.assert_allclose(bl.einsum("ik,kj", a, b), np.einsum("ik,kj", a, b), atol=1e-5)


@pytest.mark.parametrize("subscripts", ["btk,nk->btn", "btk,nk->nb", "btn,nk->btk"])
@pytest.mark.parametrize("format", ["int4_g32", "f16"])
def test_a_quantised_weight_is_an_operand(subscripts, format):
    x, w = normal(2, 5, 72), bl.quantize(normal(72, 72, seed=1), format)
    np.testing.assert_allclose(bl.einsum(subscripts, x, w), np.einsum(subscripts, x, w.dequantize()), atol=1e-4)


def test_the_result_is_of_its_operands_kind():
    a, b = normal(5, 9), normal(9, 7, seed=1)
    for dtype in (np.float16, ml_dtypes.bfloat16):
        x, y = a.astype(dtype), b.astype(dtype)
        result = bl.einsum("ik,kj", x, y)
        assert result.dtype == dtype
        np.testing.assert_allclose(result.astype(float), x.astype(float) @ y.astype(float), rtol=2**-8)
    assert bl.einsum("ik,kj", a.astype(np.float16), b.astype(ml_dtypes.bfloat16)).dtype == np.float32
    assert bl.einsum("ik,jk", a.astype(float), bl.quantize(b.T, "int8")).dtype == np.float32
    torch.testing.assert_close(bl.einsum("ik,kj", torch.tensor(a), torch.tensor(b)), torch.tensor(a @ b))
    np.testing.assert_array_equal(bl.einsum("i,i", [1, 2], [3, 4]), np.int64(11), strict=True)
    with pytest.raises(bl.BitlatheError, match="Convert it to float64"):
        bl.einsum("i->", np.ones(2, np.longdouble))


def past_f32(dtype, shape, seed):
    """Whole numbers that fill the type, or that f32 cannot hold."""
    dtype, random = np.dtype(dtype), np.random.default_rng(seed)
    if dtype.kind == "f":
        return random.integers(0, {2: 4, 4: 8, 8: 2**25}[dtype.itemsize], shape).astype(dtype) * 2 - 3
    if dtype.kind == "b":
        return random.random(shape) < 0.15
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


TYPED = {
    "ik,kj": [(23, 37), (37, 41)],
    "ik,jk": [(9, 37), (21, 37)],
    "i,i": [(70,), (70,)],
    "ij->j": [(40, 19)],
    "ij,jk,kl": [(5, 2), (2, 3), (3, 18)],
}


@for_all(st.sampled_from([*TYPED]), st.data(), examples=40)
def test_the_type_and_the_value_are_numpys(subscripts, data):
    types = st.sampled_from(["f8", ">f8", "f4", "i8", "u8", "i4", "u4", "i2", "i1", "u1", "?"])
    operands = [guarded(past_f32(data.draw(types), shape, seed)) for seed, shape in enumerate(TYPED[subscripts])]
    dtype = np.result_type(*operands).newbyteorder("=")
    dtype = np.zeros(1, dtype).sum().dtype if dtype.kind in "iu" and dtype.itemsize < 4 else dtype
    expected = np.einsum(subscripts, *(x.astype(dtype) for x in operands))
    actual = bl.einsum(subscripts, *operands, target=data.draw(st.sampled_from(TARGETS)))
    assert actual.dtype == dtype
    if dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=0, atol=16 * np.finfo(dtype).eps * np.abs(expected).max())
    else:
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("target", [None, "emulate:sm_90a", "emulate:neoverse-v1"])
@pytest.mark.parametrize(("dtype", "large"), [("f8", 1.7e9), ("i8", 2**60), ("i4", 2**30)])
def test_a_small_difference_of_large_numbers_survives(dtype, large, target):
    times, signs = np.tile(np.array([large + 1, large], dtype), (5, 1)), np.tile(np.array([1, -1], dtype), (20, 1))
    np.testing.assert_array_equal(bl.einsum("ik,jk", times, signs, target=target), np.ones((5, 20), dtype), strict=True)


@pytest.mark.parametrize("length", [5000, 10**6])
def test_a_long_product_is_as_accurate_as_numpys(length):
    x = np.random.default_rng(0).random((length, 8), np.float32)
    exact = x.astype(float).T @ x.astype(float)
    ours, numpys = (np.abs(y / exact - 1).max() for y in (bl.einsum("ki,kj->ij", x, x), x.T @ x.copy()))
    assert ours < 3 * numpys


def test_a_long_sum_goes_past_the_whole_numbers_of_f32():
    ones = np.broadcast_to(np.float32(1), (2, 4 * 10**7))
    np.testing.assert_array_equal(bl.einsum("ik,jk->ij", ones, ones), 4e7)


@pytest.mark.parametrize(
    ("subscripts", "shapes", "message"),
    [
        ("ij,jk", [(2, 3)], "names 2 operands, but 1"),
        ("ij,jk", [(2, 3), (4, 5)], r"subscript j has size 4 in operand 1, of shape \(4, 5\), but 3"),
        ("ijk", [(2, 3)], r"shape \(2, 3\), but 3 subscripts"),
        ("ii", [(1, 3)], "subscript i has size 3"),
        ("i1", [(2, 3)], r"'1' cannot stand here(.|\n)*\n   \^"),
        ("ij->ik", [(2, 3)], "the output cannot have k"),
        ("ij->ii", [(2, 3)], "at most once"),
        ("...i->i", [(2, 3)], "the output needs a '...'"),
        ("(x*r),r->x", [(9,), (3,)], "not affine"),
        ("(x+r)->x", [(9,)], "size of x and r cannot be told"),
        ("(x+r),r->x", [(2,), (3,)], "runs from 0 to 2"),
        (",".join("i" * 17), [(2,)] * 17, "limit is 16"),
        (string.ascii_letters[:33], [(1,) * 33], "limit is 32"),
    ],
)
def test_a_mistake_is_named(subscripts, shapes, message):
    with pytest.raises(bl.BitlatheError, match=message):
        bl.einsum(subscripts, *map(np.ones, shapes))
