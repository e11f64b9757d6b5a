from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import strategies as st

import bitlathe as bl
from bitlathe.formats.format import F32
from bitlathe.frontends.linear import add_layer
from bitlathe.graph.contraction import Contraction
from bitlathe.graph.graph import Graph
from bitlathe.graph.groups import Encode
from bitlathe.graph.ops import nn
from bitlathe.ir.builder import array
from bitlathe.ir.types import f32
from bitlathe.targets.host import host
from tests.support.arrays import guarded, normal
from tests.support.cpus import TARGETS
from tests.support.lowering import groups_of
from tests.support.sampling import for_all, sweep_over

F32_SCALES = bl.Format(bl.Int(4), 32, scale=bl.Format(bl.Float(8, 23)))
PAIRS = [
    ("f32", "f32"),
    ("f16", "f32"),
    ("bf16", "int8_g32"),
    ("int4_g32", "f32"),
    ("int8", "f32"),
    ("int4_g32", "int8_g32"),
    ("int8_g32", "int8_g32"),
    ("int4_g128", "int8_g32"),
    ("int4_g24", "int8_g16"),
    ("int4", "int8"),
    ("int8", "int8_g64"),
    (F32_SCALES, "f32"),
    (F32_SCALES, "int8_g32"),
]


def rounded(x, activations):
    """Activations in int8, written out apart from the compiler's own codec."""
    if activations == "f32":
        return x
    group = int(activations.partition("_g")[2] or max(x.shape[1], 1))
    result = x.copy()
    for start in range(0, x.shape[1], group):
        part = result[:, start : start + group]
        scale = np.abs(part).max(axis=1, keepdims=True) / np.float32(127)
        part[...] = np.rint(part / np.where(scale == 0, np.float32(1), scale)) * scale
    return result


def check(x, w, activations="f32", target=None, bias=None):
    y = bl.linear(x, w, bias, activations=activations, target=target)
    left, right = rounded(np.asarray(x, np.float32), activations).astype(float), w.dequantize().astype(float)
    offset = 0 if bias is None else bias
    assert y.shape == (len(x), w.shape[0]) and y.dtype == np.float32
    assert (np.abs(y - (left @ right.T + offset)) <= 2e-6 * (np.abs(left) @ np.abs(right.T) + np.abs(offset))).all()


@sweep_over(("weights", "activations"), PAIRS, ids=str)
def test_matches_numpy_at_every_number_of_rows(weights, activations, target):
    w = bl.quantize(normal(83, 211), weights)
    for rows in (0, 1, 2, 3, 5, 7, 13, 17, 31, 307):
        check(guarded(normal(rows, 211, seed=rows)), w, activations, target, guarded(normal(83)))


@for_all(
    st.sampled_from(PAIRS),
    st.sampled_from(TARGETS),
    st.integers(0, 40),
    st.sampled_from([0, 1, 2, 17, 64, 131]),
    st.sampled_from([0, 1, 7, 32, 33, 97, 256, 521]),
    examples=40,
)
def test_matches_numpy_at_any_shape(pair, target, m, n, k):
    check(guarded(normal(m, k, seed=1)), bl.quantize(normal(n, k), pair[0]), pair[1], target)


@sweep_over(("weights", "activations"), [("f32", "f32"), ("int4_g32", "f32"), ("int4_g32", "int8_g32")])
def test_a_rows_bits_depend_on_neither_its_batch_nor_the_threads(weights, activations, target, monkeypatch):
    x, w = normal(300, 5003, seed=1), bl.quantize(normal(200, 5003), weights)  # Deep enough to be blocked.
    check(x, w, activations, target)
    whole = bl.linear(x, w, activations=activations, target=target)
    for threads, rows in (("1", slice(0, 300)), ("3", slice(7, 8)), ("2", slice(100, 103)), ("2", slice(9, 24))):
        monkeypatch.setenv("BITLATHE_THREADS", threads)
        np.testing.assert_array_equal(bl.linear(x[rows], w, activations=activations, target=target), whole[rows])


@sweep_over(
    ("weights", "activations", "codes"),
    [
        ("int4_g32", "int8_g32", (-8, 7)),
        ("int4_g128", "int8_g128", (-8, 7)),
        ("int4", "int8", (-8, 7)),
        ("int8_g32", "int8_g32", (-127, 127)),
        ("int8", "int8", (-127, 127)),
        ("int2", "int8", (-2, 1)),
        ("int5_g128", "int8", (-16, 15)),
        ("int7", "int8_g32", (-64, 63)),
    ],
)
def test_integer_sums_are_exact_at_the_extreme_codes(weights, activations, codes, target):
    random, k = np.random.default_rng(0), 1024
    w = np.concatenate([np.full((1, k), codes[0]), np.full((1, k), codes[1]), random.choice(codes, (30, k))])
    w[:, ::32] = codes[0]  # Makes every scale 1.
    x = np.concatenate(
        [np.full((1, k), 127), np.full((1, k), -127), 127 * np.sign(w), random.choice([-127, 127], (9, k))]
    )
    weight = bl.quantize(w.astype(np.float32), weights)
    np.testing.assert_array_equal(weight.dequantize(), w)
    for rows in (x, x[:1], x[1:3]):
        y = bl.linear(rows.astype(np.float32), weight, activations=activations, target=target)
        np.testing.assert_array_equal(y, rows @ w.T)


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[::2, :40],
        lambda a: a[:9, ::2],
        lambda a: a[::-1, 3:43],
        lambda a: a[:40, :7].T,
        lambda a: a[:5, :40][:, ::-1],
        lambda a: np.broadcast_to(a[0, :40], (6, 40)),
        lambda a: np.broadcast_to(a[:6, :1], (6, 40)),
        lambda a: a[:5, :40].astype(">f4"),
        lambda a: a[:5, :40].astype(np.float64),
        lambda a: np.frombuffer(b"\0" + a[:3, :40].tobytes(), np.float32, offset=1).reshape(3, 40),
    ],
)
def test_strided_and_foreign_inputs(view):
    check(view(normal(50, 80)), bl.quantize(normal(40, 19).T, "int4_g32"))


def test_leading_dimensions_are_kept():
    w, x = bl.quantize(normal(19, 40), "int4_g32"), normal(2, 3, 40)
    np.testing.assert_allclose(bl.linear(x, w), x @ w.dequantize().T, atol=1e-4)
    np.testing.assert_array_equal(bl.linear(x[0, 0], w), bl.linear(x, w)[0, 0])
    assert bl.linear(x[:, :0], w).shape == (2, 0, 19)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_tensors_come_back_as_tensors_of_their_type(dtype, target):
    layer = torch.nn.Linear(40, 19)
    x, w = torch.from_numpy(normal(5, 40)).to(dtype), bl.quantize(layer.weight, "int8")
    expected = torch.nn.functional.linear(x.float(), w.dequantize(), layer.bias).to(dtype)
    torch.testing.assert_close(bl.linear(x, w, bias=layer.bias, target=target), expected)


def test_the_bias_does_not_decide_the_kind_of_the_result():
    assert isinstance(bl.linear(normal(5, 40), bl.quantize(normal(19, 40), "int8"), torch.ones(19)), np.ndarray)


def test_numpys_bfloat16_is_kept():
    x, w = normal(5, 40).astype(ml_dtypes.bfloat16), bl.quantize(normal(19, 40), "int8")
    np.testing.assert_array_equal(bl.linear(x, w), bl.linear(x.astype(np.float32), w).astype(ml_dtypes.bfloat16))


@pytest.mark.parametrize("activations", ["f32", "int8_g32"])
def test_a_bad_row_spoils_only_itself(activations, target):
    x, w = normal(6, 211), bl.quantize(normal(83, 211), "int4_g32")
    x[0], x[1, 5], x[2, 200], x[3], x[4] = 0, np.nan, np.inf, x[3] * 1e30, x[4] * 1e-30
    y = bl.linear(x, w, activations=activations, target=target)
    assert not y[0].any() and not np.isfinite(y[1:3]).any()
    check(x[3:], w, activations, target)
    np.testing.assert_array_equal(y[3:], bl.linear(x[3:], w, activations=activations, target=target))


def test_python_threads_can_share_a_weight():
    w, inputs = bl.quantize(normal(200, 96), "int4_g32"), [normal(1 + n % 30, 96, seed=n) for n in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: bl.linear(x, w), inputs))
    for x, y in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(y, bl.linear(x, w))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: bl.linear(normal(2, 19), w), r"\(2, 19\).*takes 40 features"),
        (lambda w: bl.linear(1.0, w), "takes 40 features"),
        (lambda w: bl.linear(normal(2, 40), w, normal(40)), r"bias has shape \(40,\)"),
        (lambda w: bl.linear(normal(2, 40), normal(19, 40)), "bitlathe.quantize first"),
        (lambda w: bl.linear(normal(2, 40), w, activations="nf4_g32"), "activations in nf4_g32"),
        (lambda w: bl.linear(normal(2, 40), w, target="z80"), "unknown target 'z80'"),
        (lambda w: bl.linear("text", w), "not real numbers"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(bl.BitlatheError, match=message):
        call(bl.quantize(normal(19, 40), "int8"))


@pytest.mark.parametrize("weights", ["f32", "f16", "bf16"])
def test_a_narrow_weight_of_floats_reads_x_in_place_and_gives_the_same_bits(weights):
    x, w = guarded(normal(37, 211)), normal(1100, 211)
    narrow, wide = bl.quantize(w[:21], weights), bl.quantize(w, weights)
    np.testing.assert_array_equal(bl.linear(x, narrow), bl.linear(x, wide)[:, :21])
    for weight, kernels in ((narrow, [Contraction]), (wide, [Encode, Contraction])):
        g = Graph()
        g.output(add_layer(g, array("x", f32, *x.shape), nn.weight("w", weight.shape, weight.format), None, F32))
        assert [type(group) for group in groups_of(g, host())] == kernels


@pytest.mark.parametrize(("weights", "activations"), [("f16", "f32"), ("int8_g32", "f32"), ("int8_g32", "int8_g32")])
def test_a_long_sum_neither_drifts_nor_depends_on_the_number_of_rows(weights, activations):
    x, w = np.full((20, 1 << 18), 0.1, np.float32), bl.quantize(np.full((3, 1 << 18), 0.7), weights)
    y = bl.linear(x, w, activations=activations)
    np.testing.assert_allclose(y, x.astype(float) @ w.dequantize().astype(float).T, rtol=2e-5)
    np.testing.assert_array_equal(bl.linear(x[:1], w, activations=activations), y[:1])


def test_a_repeated_call_reads_its_own_arrays():
    """Every form of array comes twice, and larger calls between them move the program's temporaries."""
    rng = np.random.default_rng(0)
    weight = bl.quantize(rng.normal(size=(24, 64)).astype(np.float32), "int8_g32")
    views = (
        lambda x: x[:3, :64],
        lambda x: x[:3, ::2],
        lambda x: x[2::-1, 64:],
        lambda x: x.reshape(6, 100, 64)[:, :2],
        lambda x: x.reshape(-1, 64),
        lambda x: x[:3, :64].astype(">f4"),
        lambda x: np.frombuffer(b"." + x.tobytes(), np.float32, 192, 1).reshape(3, 64),
    )
    for view in views * 3:
        x, bias = view(rng.normal(size=(300, 128)).astype(np.float32)), rng.normal(size=24).astype(np.float32)
        expected = x @ weight.dequantize().T
        np.testing.assert_allclose(bl.linear(x, weight), expected, atol=1e-4)
        np.testing.assert_allclose(bl.linear(x, weight, bias, activations="int8_g32"), expected + bias, atol=0.3)
        np.testing.assert_allclose(bl.einsum("...k,...k->...", x, x), (x * x).sum(-1), rtol=1e-5)
    assert len(weight._calls) == 4
