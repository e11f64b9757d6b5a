"""Graphs in which rare things meet, each against NumPy."""

import numpy as np

from bitlathe.backends.compiled import compile_graph
from bitlathe.formats.codec import decode
from bitlathe.formats.names import weight_format
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import arrays, nn
from bitlathe.graph.ops.attention import dense_attention
from bitlathe.ir.builder import array
from bitlathe.ir.compute import reduce
from bitlathe.ir.expr import Op, Size, exp, lift, select
from bitlathe.ir.types import f32, i64
from bitlathe.quantisers.encoder import encode
from bitlathe.quantisers.packer import pack
from bitlathe.targets.host import host
from tests.support.arrays import guarded, normal
from tests.support.gpus import GPU_TARGETS
from tests.support.kernels import run_graph


def product(g, x, w):
    return g.compute(
        "product", (x.shape[0], w.shape[0]), lambda i, j: reduce(Op.ADD, w.shape[1], lambda k: x[i, k] * w[j, k])
    )


def test_a_product_of_plain_arrays_on_a_gpu_takes_any_number_of_rows():
    g, x, w = Graph(), array("x", f32, Size("rows"), 9), array("w", f32, 5, 9)
    y, inputs = g.output(product(g, x, w)), {x: normal(3, 9), w: normal(5, 9, seed=1)}
    np.testing.assert_allclose(run_graph(g, inputs, GPU_TARGETS[0])[y], inputs[x] @ inputs[w].T, atol=1e-5)


def test_attention_whose_result_is_never_chosen():
    g, q = Graph(), array("q", f32, 1, 1, 4, 8)
    attended = dense_attention(g, q, q, q, None, None, False)
    y = g.output(g.compute("y", q.shape, lambda *i: select(i[2] > 4, attended[i], 2)))
    assert (run_graph(g, {q: normal(1, 1, 4, 8)})[y] == 2).all()


def test_rows_that_are_fetched_ahead_may_have_an_index_that_all_lanes_share():
    g, x, peak = Graph(), array("x", f32, 1, 1, Size("n")), array("peak", f32, 1, 1)
    y = g.output(g.compute("y", x.shape, lambda *i: exp(x[i] - peak[i[:2]])))
    flat = g.output(arrays.reshape(g, y, x.shape[2:]))
    values = normal(1, 1, 50)
    result = run_graph(g, {x: values, peak: np.ones((1, 1), np.float32)})
    np.testing.assert_allclose(result[flat], np.exp(values.ravel() - 1), rtol=1e-6)


def test_padding_around_a_packed_weight_reads_nothing_beyond_it():
    g, table, rows = Graph(), nn.weight("table", (5, 32), weight_format("int8")), array("rows", i64, 2)
    taken = nn.take_rows(g, table, rows)
    y = g.output(g.compute("y", (2, 432), lambda i, j: arrays.within(taken, (i, j - 200), [1], lift(0, f32))))
    compiled, encoded = compile_graph(g, "test", host()), encode(normal(5, 32), table.format)
    decoder, result = compiled.weights[table], np.ones((2, 432), np.float32)
    planes = tuple(guarded(np.zeros(plane.extents, plane.dtype.numpy)) for plane in decoder.planes)
    pack(planes, encoded, decoder.packing)
    compiled.program({rows: np.array([4, 0]), y: result} | dict(zip(decoder.planes, planes, strict=True)), 1)
    np.testing.assert_array_equal(result, np.pad(decode(encoded)[[4, 0]], ((0, 0), (200, 200))))


def test_any_number_of_rows_meets_one_vector_on_a_gpu():
    g, x, w = Graph(), array("x", f32, Size("rows"), 9), array("w", f32, 9)
    y = g.output(g.compute("y", x.shape[:1], lambda i: reduce(Op.ADD, 9, lambda k: x[i, k] * w[k])))
    inputs = {x: normal(37, 9), w: normal(9, seed=1)}
    np.testing.assert_allclose(run_graph(g, inputs, GPU_TARGETS[0])[y], inputs[x] @ inputs[w], atol=1e-5)


def test_products_that_share_a_block_of_rows_may_have_padding_between_them():
    g, x, w, taps = Graph(), array("x", f32, 4096, 8), array("w", f32, 64, 8), array("taps", f32, 4, 3)
    hidden = product(g, x, w)
    padded = g.compute("padded", (4096, 66), lambda i, j: arrays.within(hidden, (i, j - 1), [1], lift(0, f32)))
    y = g.compute("y", (4096, 4, 64), lambda i, f, j: reduce(Op.ADD, 3, lambda r: padded[i, j + r] * taps[f, r]))
    inputs = {x: normal(4096, 8), w: normal(64, 8, seed=1), taps: normal(4, 3, seed=2)}
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(inputs[x] @ inputs[w].T, ((0, 0), (1, 1))), 3, 1)
    g.output(y)
    np.testing.assert_allclose(run_graph(g, inputs)[y], np.einsum("ijr,fr->ifj", windows, inputs[taps]), atol=1e-4)
