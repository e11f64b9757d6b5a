"""Attention in a graph: as an operator, and recognised from its parts."""

import math

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

from bitlathe.backends.cpu.attention.dense import DenseKernel
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops.attention import dense_attention
from bitlathe.ir.compute import reduce, scatter
from bitlathe.ir.expr import Op, Size, exp, lift, select
from bitlathe.ir.types import bf16, f16, f32
from bitlathe.targets.host import find_target
from tests.support.arrays import normal
from tests.support.dense_attention import attend, attention_of, declared, exact, expected, operands, sdpa
from tests.support.kernels import run_graph, run_interpreted
from tests.support.lowering import groups_of
from tests.support.sampling import for_all

ORDERS = st.sampled_from([None, (0, 2, 1, 3), (0, 1, 3, 2), (2, 3, 0, 1)])
SIZES = st.sampled_from([3, 8, 20, 64, 72])


@for_all(
    shape=st.tuples(*[st.integers(1, 3)] * 3, st.integers(1, 80), st.integers(2, 150), SIZES, SIZES),
    dtype=st.sampled_from([f32, f32, f16, bf16]),
    mask=st.sampled_from([None, ("add", 0b1111), ("add", 0b1001), ("keep", 0b0011), ("keep", 0b1010)]),
    is_causal=st.booleans(),
    is_symbolic=st.booleans(),
    orders=st.tuples(ORDERS, ORDERS, ORDERS),
    examples=10,
    including=[
        ((1, 2, 3, 1, 200, 64, 64), f32, None, False, True, (None,) * 3),
        ((2, 1, 1, 300, 131, 20, 43), f32, ("keep", 0b0011), True, False, ((0, 2, 1, 3),) * 3),
    ],
)
def test_it_is_one_kernel_and_matches_pytorch(shape, dtype, mask, is_causal, is_symbolic, orders):
    q, k, v = (x.astype(dtype.numpy) for x in operands(*shape))
    bias = None
    if mask:
        extents = (*q.shape[:3], k.shape[2])
        bias = normal(*(extent if mask[1] >> 3 - axis & 1 else 1 for axis, extent in enumerate(extents)), seed=3)
        bias = bias > 0 if mask[0] == "keep" else np.where(bias < -1, -np.inf, bias)
    lengths = (Size("tokens") if shape[3] > 1 else 1, Size("positions")) if is_symbolic else None
    g, inputs, y = attention_of(q, k, v, bias, is_causal, lengths=lengths, orders=orders)
    assert [type(group) for group in groups_of(g)] == [DenseKernel]
    rounding = 2.0 ** -{f32: 20, f16: 11, bf16: 8}[dtype]
    np.testing.assert_allclose(exact(run_graph(g, inputs)[y]), expected(q, k, v, bias, is_causal), rounding, 3e-6)


@pytest.mark.parametrize("target", ["emulate:neoverse-v1", "emulate:sapphirerapids", "emulate:sm_80"])
def test_other_targets_match_pytorch(target):
    q, k, v = operands(tokens=13, positions=67)
    bias = normal(13, 67) > -1
    np.testing.assert_allclose(attend(q, k, v, bias, True, target=target), expected(q, k, v, bias, True), atol=3e-6)


def test_the_interpreter_finds_no_stray_access():
    q, k, v = operands(key_heads=1, tokens=7, positions=67, size=10, value_size=5)
    g, inputs, y = attention_of(q, k, v, bias := normal(7, 67))
    (group,) = groups_of(g)
    result = run_interpreted(group.build(find_target(None)), inputs | {y: np.zeros(y.extents, np.float32)})[y]
    np.testing.assert_allclose(result, expected(q, k, v, bias), atol=3e-6)


def test_hidden_rows_nans_and_infinities_are_pytorchs():
    (q, k, v), bias = operands(), np.zeros((9, 70), np.float32)
    bias[0], bias[1, :66], bias[2], bias[3, 68] = -np.inf, -np.inf, np.finfo(np.float32).min, np.inf
    bias[4], bias[4, 5] = -np.inf, np.nan
    q[0, 0, 5, 3], q[0, 1, 6], v[0, 1, 67, 2] = np.nan, 300 * q[0, 1, 6], np.nan
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        wanted = sdpa(*map(torch.tensor, (q, k, v, bias)), enable_gqa=True).numpy()
    assert not wanted[0, 0, 0].any() and np.isnan(wanted[0, :, 3:5]).all()
    np.testing.assert_allclose(attend(q, k, v, bias), wanted, atol=1e-4)


def test_no_positions_give_zeros():
    assert not attend(*operands(positions=0), lengths=(9, Size("positions"))).any()


def test_grouped_heads_share_their_keys_and_causality_skips_blocks():
    g, _, _ = attention_of(*operands(batch=2, group=3), is_causal=True)
    (group,) = groups_of(g)
    assert (group.attention.group, group.attention.diagonal) == (3, lift(0))


def by_parts(between=lambda g, shares, q: None, normalised_axis=2):
    """Two heads, with a mask and a plain softmax, joined for a linear layer."""
    q, k, v = (x[0] for x in operands(group=1, tokens=20, positions=20))
    keep, w = normal(20, 20, seed=4) > 0, normal(5, 32, seed=5)
    keep[3] = False
    g, inputs = Graph(), dict(map(declared, (q, k, v, keep, w)))
    qb, kb, vb, keepb, wb = inputs

    def along(op, x):
        point = (lambda h, i, j: (h, i, j)) if normalised_axis == 2 else (lambda h, i, j: (h, j, i))
        rows = g.compute("rows", (2, 20), lambda h, i: reduce(op, 20, lambda j: x[point(h, i, j)]))
        return g.compute("spread", x.shape, lambda *i: rows[point(*i)[:2]])

    products = g.compute(
        "products", (2, 20, 20), lambda h, i, j: reduce(Op.ADD, 16, lambda d: kb[h, j, d] * qb[h, i, d])
    )
    scores = g.compute("scores", products.shape, lambda *i: select(keepb[i[1:]], products[i] / 4, -math.inf))
    peaks = along(Op.NAN_MAX, scores)
    powers = g.compute("powers", scores.shape, lambda *i: exp(scores[i] - peaks[i]))
    norms = along(Op.ADD, powers)
    shares = g.compute("shares", scores.shape, lambda *i: powers[i] / norms[i])
    between(g, shares, qb)
    sums = g.compute("sums", (2, 20, 16), lambda h, i, e: reduce(Op.ADD, 20, lambda j: shares[h, i, j] * vb[h, j, e]))
    joined = g.compute("joined", (20, 32), lambda i, n: sums[n // 16, i, n % 16])
    y = g.output(g.compute("y", (20, 5), lambda i, m: reduce(Op.ADD, 32, lambda n: joined[i, n] * wb[m, n])))

    weights = (exact(q) @ exact(k).mT / 4).masked_fill(~exact(keep), -math.inf).softmax(normalised_axis)
    wanted = (weights @ exact(v)).transpose(0, 1).reshape(20, 32) @ exact(w).T
    np.testing.assert_allclose(run_graph(g, inputs)[y], wanted, atol=2e-5)
    return [group.attention for group in groups_of(g) if isinstance(group, DenseKernel)], wanted


def test_a_plain_softmax_keeps_its_nan_and_heads_are_written_side_by_side():
    (attention,), wanted = by_parts()
    assert wanted[3].isnan().all() and attention.output.extents == (20, 32)


@pytest.mark.parametrize(
    "changes",
    [
        {"between": lambda g, shares, q: g.output(shares)},
        {"between": lambda g, shares, q: g.output(g.compute("first", (2,), lambda h: shares[h, 0, 0]))},
        {"between": lambda g, shares, q: g.update(scatter(q.shape, lambda *i: q[i], lambda *i: lift(0, f32)))},
        {"normalised_axis": 1},
    ],
    ids=["returned", "read", "overwritten", "other axis"],
)
def test_what_is_not_only_attention_stays_in_parts(changes):
    assert by_parts(**changes)[0] == []


def test_a_long_row_does_not_drift():
    q, k, v = operands(key_heads=1, group=1, tokens=2, positions=1 << 20)
    g, (q, k, v) = Graph(), map(declared, (0 * q, k, np.full_like(v, 0.1)))
    y = g.output(dense_attention(g, q[0], k[0], v[0], None, None, False))
    np.testing.assert_allclose(run_graph(g, dict([q, k, v]))[y], 0.1, rtol=3e-5)
