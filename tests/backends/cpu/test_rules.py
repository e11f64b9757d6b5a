"""Kernels that have no template: merged loops, tails, reductions and rows."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

from bitlathe.analysis.access_patterns import gathers
from bitlathe.backends.cpu.loops import ByRule
from bitlathe.backends.gpu.launches import launches_of
from bitlathe.codegen.dump import Dump
from bitlathe.codegen.pipeline import compile_kernel, lower_kernel
from bitlathe.graph.graph import Graph
from bitlathe.ir.builder import array
from bitlathe.ir.compute import compute, reduce
from bitlathe.ir.expr import Math, MathOp, Op, Size, flatten, lift, static, unflatten
from bitlathe.ir.functions import exp, rsqrt, sin, where
from bitlathe.ir.stmt import For
from bitlathe.ir.types import boolean, f16, f32, f64, i8, i64
from bitlathe.ir.walk import loads, walk
from bitlathe.schedule.merge_loops import merge_loops
from bitlathe.targets.host import find_target, host
from tests.support.arrays import normal
from tests.support.commands import bitlathe
from tests.support.gpus import GPU_TARGETS, assemble
from tests.support.kernels import run_graph
from tests.support.lowering import groups_of
from tests.support.sampling import for_all


def declared(values, symbolic=(), dtype=f32):
    return array("x", dtype, *(Size(f"n{axis}") if axis in symbolic else n for axis, n in enumerate(values.shape)))


def reduced(g, op, x, axes, term=lambda value: value):
    """Each axis is kept, with one step."""

    def over(point, left):
        if not left:
            return term(x[point])
        return reduce(op, x.shape[left[0]], lambda r: over((*point[: left[0]], r, *point[left[0] + 1 :]), left[1:]))

    return g.compute("reduced", [1 if at in axes else n for at, n in enumerate(x.shape)], lambda *i: over(i, axes))


def spread(x, point):
    return x[tuple(0 if extent is lift(1) else index for index, extent in zip(point, x.shape, strict=True))]


def softmax(g, x, axes):
    peak = reduced(g, Op.NAN_MAX, x, axes)
    weights = g.compute("weights", x.shape, lambda *i: exp(x[i] - spread(peak, i)))
    total = reduced(g, Op.ADD, weights, axes)
    return g.compute("y", x.shape, lambda *i: weights[i] / spread(total, i))


def softmax_in_one(g, x, axes):
    def weight(row, j):
        return exp(x[*row, j] - reduce(Op.NAN_MAX, x.shape[-1], lambda k: x[*row, k]))

    return g.compute(
        "y", x.shape, lambda *i: weight(i[:-1], i[-1]) / reduce(Op.ADD, x.shape[-1], lambda k: weight(i[:-1], k))
    )


@pytest.mark.parametrize("device", [None, GPU_TARGETS[0]])
@pytest.mark.parametrize("symbolic", [(), (0, 1), (2,)])
@pytest.mark.parametrize("define", [softmax, softmax_in_one])
def test_softmax_is_one_kernel(define, symbolic, device):
    values = normal(3, 7, 203) * 10
    values[0, 1, 200], values[1, 2, :9], values[2, 3] = np.nan, -np.inf, -np.inf
    g, x = Graph(), declared(values, symbolic)
    y = g.output(define(g, x, [2]))
    (group,) = groups_of(g, device)
    if device is None and 2 not in symbolic:
        definitions = (member.value for member in group.members)
        assert sum(isinstance(node, Math) and node.op is MathOp.EXP for node in walk(*definitions)) == 1
    np.testing.assert_allclose(run_graph(g, {x: values}, device)[y], torch.tensor(values).softmax(2), 2e-6, 1e-30)


@pytest.mark.parametrize("device", [None, GPU_TARGETS[0]])
def test_a_norm_keeps_the_results_that_others_need(device):
    values = normal(37, 1100) + 1000
    g, x = Graph(), declared(values)
    doubled = g.compute("doubled", x.shape, lambda *i: x[i] + x[i])
    total = reduced(g, Op.ADD, doubled, [1])
    centred = g.compute("centred", x.shape, lambda i, j: doubled[i, j] - total[i, 0] / 1100)
    squares = reduced(g, Op.ADD, centred, [1], lambda value: value * value)
    scale = g.output(g.compute("scale", (37,), lambda i: rsqrt(squares[i, 0] / 1100)))
    y = g.output(g.compute("y", (1, 37, 1100), lambda _, i, j: centred[i, j] * scale[i]))
    flipped = g.output(g.compute("flipped", x.shape, lambda i, j: doubled[36 - i, j]))
    assert len(groups_of(g, device)) == 2
    results, wide = run_graph(g, {x: values}, device), 2 * values.astype(float)
    np.testing.assert_allclose(results[y][0], (wide - wide.mean(1)[:, None]) / wide.std(1)[:, None], atol=3e-4)
    np.testing.assert_allclose(results[scale], 1 / wide.std(1), rtol=1e-5)
    np.testing.assert_array_equal(results[flipped], wide[::-1])


@pytest.mark.parametrize("symbolic", [(), (0,)])
@pytest.mark.parametrize("length", [5, 100, 70_001])
def test_a_rows_bits_depend_on_neither_the_batch_nor_the_threads(length, symbolic):
    values, found = normal(9, length), set()
    for rows, threads in ((1, 2), (9, 1), (9, 2)):
        g, x = Graph(), declared(values[:rows], symbolic)
        y = g.output(softmax(g, x, [1]))
        found.add(run_graph(g, {x: values[:rows]}, threads=threads)[y][0].tobytes())
    assert len(found) == 1


@pytest.mark.parametrize(("shape", "symbolic"), [((10**7, 1), ()), ((10**7 + 3, 1), (0,)), ((10**6 + 1, 10), ())])
def test_long_sums_are_shared_out_and_stay_accurate(shape, symbolic):
    values = np.full(shape, 0.1, np.float32)
    g, x = Graph(), declared(values, symbolic)
    y = g.output(reduced(g, Op.ADD, x, [0]))
    assert [group.name for group in groups_of(g)] == ["partial", "reduced"]
    np.testing.assert_allclose(run_graph(g, {x: values})[y][0], values.sum(0, dtype=float), rtol=1e-6)


def test_a_long_sum_takes_many_of_a_gpus_blocks():
    values = normal(70_001)
    g, x = Graph(), declared(values)
    y = g.output(reduced(g, Op.ADD, x, [0]))
    assert len(groups_of(g, GPU_TARGETS[0])) == 2
    np.testing.assert_allclose(run_graph(g, {x: values}, GPU_TARGETS[0])[y], values.sum(dtype=float), atol=1e-3)


def test_nvidias_assembler_takes_rows_of_every_type(tmp_path):
    g, x, keep = Graph(), array("x", f64, 40, 300), array("keep", boolean, 40, 299)
    scores = g.compute("scores", x.shape, lambda i, j: sin(where(where(j > 0, keep[i, j - 1]), x[i, j]).cast(f32)))
    g.output(softmax(g, scores, [1]))
    gpu = find_target(GPU_TARGETS[0])
    (launch,) = launches_of(*groups_of(g, GPU_TARGETS[0]), static, gpu)
    assert assemble(compile_kernel(launch.kernel, gpu).code, gpu.architecture, tmp_path).spilled_bytes == 0


@pytest.mark.parametrize("device", ["znver3", "sm_80"])
def test_explain_takes_fused_rows(device):
    text = "M[i] max= X[i,j]; S[i] += exp(X[i,j] - M[i]); Y[i,j] = exp(X[i,j] - M[i]) / S[i]"
    result = bitlathe("explain", text, "--sizes", "i=101,j=300", "--target", device)
    assert result.returncode == 0, result.stderr
    assert re.search(r"M \+ .*S \+ Y", result.stdout)


def test_a_product_inside_a_definition_gets_the_template():
    g, a, b = Graph(), array("a", f32, 9, 20), array("b", f32, 20, 30)
    y = g.output(g.compute("y", (9, 30), lambda i, j: exp(reduce(Op.ADD, 20, lambda k: a[i, k] * b[k, j]) / 9)))
    assert [type(group).__name__ for group in groups_of(g)] == ["Contraction"]
    arrays = {a: normal(9, 20), b: normal(20, 30, seed=1)}
    np.testing.assert_allclose(run_graph(g, arrays)[y], np.exp(arrays[a] @ arrays[b] / 9), rtol=1e-5)


@pytest.mark.parametrize("batch", [lift(5), Size("batch")])
@pytest.mark.parametrize("length", [lift(7), Size("length")])
def test_a_reshape_with_short_rows_is_one_loop_of_vectors_with_masks_only_in_its_tail(batch, length):
    x = array("x", f32, batch, length, 9)
    shape = tuple(map(lift, (batch, length, 3, 3)))
    definition = compute("y", shape, lambda b, t, *i: x[b, t, *unflatten(flatten(i, shape[2:]), x.shape[2:])] * 2)
    assert len(merge_loops(definition).axes) == 1
    kernel = lower_kernel(ByRule(definition).build(host()), host(), Dump("unused"))
    whole, tail = (node for node in walk(*kernel.body[0].body) if isinstance(node, For))
    assert not gathers(*kernel.body)
    assert all(load.lanes > 1 and load.mask is None for load in loads(whole))
    assert all(load.mask is not None for load in loads(tail))


def test_lengths_may_be_empty_or_come_from_data():
    values, lengths = normal(3, 5000), np.array([0, 4097, 33])
    g, x, ends, none = Graph(), declared(values), array("ends", i64, 3), array("none", f32, Size("rows"), 0)
    sums = g.output(g.compute("sums", (3,), lambda i: reduce(Op.ADD, ends[i], lambda j: x[i, j])))
    zeros = g.output(reduced(g, Op.ADD, none, [1]))
    g.output(softmax(g, none, [1]))
    results = run_graph(g, {x: values, ends: lengths, none: normal(4, 0)})
    np.testing.assert_allclose(results[sums], [row[:n].sum() for row, n in zip(values, lengths, strict=True)], 1e-4)
    np.testing.assert_array_equal(results[zeros], np.zeros((4, 1)))


extents = st.sampled_from([1, 2, 3, 8, 17, 40, 300])


@for_all(st.data(), examples=40)
def test_random_views_windows_and_reductions_match_numpy(data):
    """On whole numbers, so that no order of summation rounds."""
    shape = data.draw(st.lists(extents, min_size=1, max_size=4).filter(lambda shape: np.prod(shape) < 200_000))
    dtype = data.draw(st.sampled_from([f32, f32, f32, f64, i64, i8, f16]))
    values = np.random.default_rng(0).integers(-3, 4, shape).astype(dtype.numpy)
    g, x = Graph(), declared(values, data.draw(st.sets(st.integers(0, 3))), dtype)
    if data.draw(st.booleans()):
        values = np.asfortranarray(values)
        x = replace(x, strides=tuple(math.prod(x.shape[:axis], start=lift(1)) for axis in range(values.ndim)))
    wide = f32 if dtype == f16 else dtype
    y, expected = g.compute("y", x.shape, lambda *i: x[i].cast(wide)), values.astype(wide.numpy)
    for step in data.draw(st.lists(st.sampled_from(STEPS), max_size=4)):
        y, expected = step(g, y, expected, data.draw(st.integers(0, expected.ndim - 1)), data)
    g.output(y)
    np.testing.assert_array_equal(run_graph(g, {x: values})[y], expected)


def _moved(point, axis, index):
    return (*point[:axis], index, *point[axis + 1 :])


def _permute(g, x, values, axis, data):
    order = data.draw(st.permutations(range(values.ndim)))
    y = g.compute("permuted", [x.shape[at] for at in order], lambda *i: x[tuple(i[at] for at in np.argsort(order))])
    return y, values.transpose(order)


def _flatten(g, x, values, axis, data):
    shape = (*x.shape[:axis], np.prod(np.array(x.shape[axis:], object)))
    y = g.compute("flat", shape, lambda *i: x[*i[:-1], *unflatten(i[-1], x.shape[axis:])])
    return y, values.reshape(*values.shape[:axis], -1)


def _slice(g, x, values, axis, data):
    stride, n = data.draw(st.sampled_from([-1, 2, 3, 5])), x.shape[axis]
    shape, first = _moved(x.shape, axis, (n - 1) // abs(stride) + 1), n - 1 if stride < 0 else 0
    y = g.compute("sliced", shape, lambda *i: x[_moved(i, axis, first + i[axis] * stride)])
    return y, values[_moved([slice(None)] * values.ndim, axis, slice(None, None, stride))]


def _join(g, x, values, axis, data):
    def element(*i):
        return where(i[axis] < n, x[i], where(i[axis] >= n, x[_moved(i, axis, i[axis] - n)] + 1))

    n = x.shape[axis]
    return g.compute("joined", _moved(x.shape, axis, 2 * n), element), np.concatenate([values, values + 1], axis)


def _pad(g, x, values, axis, data):
    (before, after), n = data.draw(st.tuples(st.integers(0, 9), st.integers(0, 9))), x.shape[axis]

    def element(*i):
        return where((i[axis] >= before) & (i[axis] < n + before), x[_moved(i, axis, i[axis] - before)], 1)

    widths = _moved([(0, 0)] * values.ndim, axis, (before, after))
    return g.compute("padded", _moved(x.shape, axis, n + before + after), element), np.pad(
        values, widths, constant_values=1
    )


def _pool(g, x, values, axis, data):
    stride, n = data.draw(st.integers(1, 2)), x.shape[axis]

    def term(i, at):
        return where((at >= 0) & (at < n), x[_moved(i, axis, at)], -9)

    shape = _moved(x.shape, axis, (n - 1) // stride + 1)
    y = g.compute("pooled", shape, lambda *i: reduce(Op.NAN_MAX, 3, lambda r: term(i, i[axis] * stride + r - 1)))
    padded = np.pad(values, _moved([(0, 0)] * values.ndim, axis, (1, 1)), constant_values=-9)
    windows = np.lib.stride_tricks.sliding_window_view(padded, 3, axis)
    return y, windows.max(-1).take(range(0, values.shape[axis], stride), axis)


def _reduce(g, x, values, axis, data):
    axes = sorted({axis, *data.draw(st.sets(st.integers(0, values.ndim - 1)))})
    op, function = data.draw(st.sampled_from([(Op.ADD, np.add), (Op.NAN_MAX, np.maximum), (Op.MIN, np.minimum)]))
    return reduced(g, op, x, axes), function.reduce(values, tuple(axes), values.dtype, keepdims=True)


def _centre(g, x, values, axis, data):
    axes = data.draw(st.sampled_from([[axis], [*range(axis, values.ndim)]]))
    peak = reduced(g, Op.MAX, x, axes)
    return g.compute("centred", x.shape, lambda *i: x[i] - spread(peak, i)), values - values.max(
        tuple(axes), keepdims=True
    )


STEPS = [_permute, _flatten, _slice, _join, _pad, _pool, _reduce, _centre]
