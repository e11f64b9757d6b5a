"""The scan and its recurrences, against plain NumPy in f64."""

import re

import numpy as np
import pytest
import scipy.special

from bitlathe.backends.compiled import compile_graph
from bitlathe.backends.gpu.findings import launches_at
from bitlathe.backends.registry import backend_for
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import nn, recurrences
from bitlathe.graph.ops.scans import Recurrence, RecurrentCache, running_sum, scan, scan_sequences
from bitlathe.ir.builder import array
from bitlathe.ir.compute import reduce
from bitlathe.ir.expr import Op, Size, select
from bitlathe.ir.functions import sigmoid, tanh
from bitlathe.ir.types import f32, i64
from bitlathe.runtime.loader import ptx_of
from bitlathe.targets.host import find_target
from tests.support.arrays import normal
from tests.support.gpus import GPU_TARGETS, assemble
from tests.support.lowering import groups_of

GPU, TOKENS, HEADS = GPU_TARGETS[0], 9, 2
OTHERS = [pytest.param(name, marks=pytest.mark.sweep) for name in ("emulate:haswell", "emulate:neoverse-n1")]


def delta_rule(depth, columns):
    shapes = [(HEADS, depth), (HEADS, depth), (HEADS, columns), *[(HEADS,)] * 4]

    def reference(q, k, v, decay, rate, query_scale, key_scale):
        state = np.zeros((HEADS, depth, columns))
        for t in range(TOKENS):
            query, key = q[t] * query_scale[t, :, None], k[t] * key_scale[t, :, None]
            state *= decay[t, :, None, None]
            error = (v[t] - np.einsum("hi,hij->hj", key, state)) * rate[t, :, None]
            state += np.einsum("hi,hj->hij", key, error)
            yield np.einsum("hi,hij->hj", query, state)

    return shapes, (HEADS, columns), lambda *x: recurrences.gated_delta_rule(depth, *x), reference


def state_space(depth, columns):
    shapes = [(HEADS, columns), (HEADS, depth), (HEADS, depth), (HEADS,), (HEADS,)]

    def reference(x, b, c, decay, step):
        state = np.zeros((HEADS, depth, columns))
        for t in range(TOKENS):
            state = state * decay[t, :, None, None] + np.einsum("h,hi,hj->hij", step[t], b[t], x[t])
            yield np.einsum("hi,hij->hj", c[t], state) + x[t] * np.arange(HEADS)[:, None]

    return shapes, (HEADS, columns), lambda *x: recurrences.state_space(depth, *x, lambda h: h.cast(f32)), reference


def convolution(depth, columns):
    def recurrence(x):
        return recurrences.causal_convolution(x, lambda i, c: 1 / (i + c + 1).cast(f32), depth, lambda y, c: y * 2)

    def reference(x):
        weights = 2 / (np.add.outer(np.arange(depth), np.arange(columns)) + 1)
        return ((np.pad(x, ((depth - 1, 0), (0, 0)))[t : t + depth] * weights).sum(0) for t in range(TOKENS))

    return [(columns,)], (columns,), recurrence, reference


class Model:
    """One recurrence over two sequences, with six slots of which the first stays zero."""

    def __init__(self, layer, target):
        shapes, shape, recurrence, self.reference = layer
        g, tokens, sequences = Graph(), Size("tokens"), Size("sequences")
        self.inputs = [array("x", f32, tokens, *each) for each in shapes]
        self.cache = cache = RecurrentCache(
            6, array("starts", i64, sequences + 1), array("sources", i64, sequences), array("targets", i64, tokens)
        )
        readers = [lambda *i, x=x: x[i] for x in self.inputs]
        self.y = g.output(scan_sequences(g, "y", (tokens, *shape), recurrence(*readers), cache))
        self.data = [[0.3 * normal(TOKENS, *s, seed=10 * n + i) for i, s in enumerate(shapes)] for n in range(2)]
        self.graph, self.program = g, compile_graph(g, "scan", find_target(target)).program
        self.program.reserve(cache.buffers)

    def step(self, *chunks, threads=1):
        """A chunk is a sequence, its first token, its source, and the target of each token."""
        arrays = {
            x: np.concatenate([self.data[n][i][first : first + len(to)] for n, first, _, to in chunks])
            for i, x in enumerate(self.inputs)
        }
        starts = np.cumsum([0, *(len(chunk[3]) for chunk in chunks)])
        arrays[self.cache.starts], arrays[self.cache.sources] = starts, np.array([chunk[2] for chunk in chunks])
        arrays[self.cache.targets] = np.array([slot for chunk in chunks for slot in chunk[3]])
        arrays[self.y] = np.full((starts[-1], *(each.value for each in self.y.shape[1:])), np.nan, np.float32)
        self.program(arrays, threads)
        return np.split(arrays[self.y], starts[1:-1])


@pytest.mark.parametrize("target", [None, GPU, *OTHERS])
@pytest.mark.parametrize(
    ("layer", "depth", "columns"),
    [
        (delta_rule, 40, 21),
        (convolution, 4, 70),
        pytest.param(state_space, 32, 64, marks=pytest.mark.sweep),
        pytest.param(delta_rule, 5, 32, marks=pytest.mark.sweep),
        pytest.param(convolution, 11, 3, marks=pytest.mark.sweep),
    ],
)
def test_a_sequence_has_the_same_bits_however_it_is_cut_batched_or_resumed(layer, depth, columns, target):
    model = Model(layer(depth, columns), target)
    whole = model.step((0, 0, 0, [1] * TOKENS), (1, 0, 0, [2] * 4 + [3] * 5))
    for result, data in zip(whole, model.data, strict=True):
        np.testing.assert_allclose(result, [*model.reference(*(x.astype(float) for x in data))], atol=2e-6)

    first, resumed = model.step((0, 0, 0, [1]), (1, 4, 2, [4] * 5), threads=2)
    again, nothing, rest = model.step((1, 4, 2, [5]), (1, 0, 3, []), (0, 1, 1, [1] * 8))
    np.testing.assert_array_equal(np.concatenate([first, rest]), whole[0])
    np.testing.assert_array_equal(np.concatenate([resumed, again, nothing]), whole[1][[4, 5, 6, 7, 8, 4]])


@pytest.mark.sweep
@pytest.mark.parametrize(("layer", "depth", "columns"), [(delta_rule, 128, 128), (state_space, 256, 64)])
def test_a_gpu_holds_a_models_state_in_registers(layer, depth, columns, tmp_path):
    gpu = find_target(GPU)
    (launch,) = launches_at(*groups_of(Model(layer(depth, columns), GPU).graph, GPU), {}, gpu)
    result = assemble(ptx_of(launch.kernel, gpu).code, gpu.architecture, tmp_path)
    assert result.spilled_bytes == 0 and "SHFL" in result.sass and not re.search("LDL|STL", result.sass)


@pytest.mark.parametrize("target", [None, pytest.param(GPU, marks=pytest.mark.sweep)])
def test_an_lstm_is_a_recurrence_whose_rows_read_each_other(target):
    size, batch, g = 6, 3, Graph()
    x, w, first = array("x", f32, 5, batch, 4, size), array("w", f32, 4, size, size), array("h", f32, batch, 2 * size)

    def update(state, row, t, b):
        def gate(n):
            return x[t, b, n, row % size] + reduce(Op.ADD, size, lambda i: w[n, row % size, i] * state[i])

        cell = sigmoid(gate(1)) * state[size + row % size] + sigmoid(gate(0)) * tanh(gate(2))
        return select(row < size, sigmoid(gate(3)) * tanh(cell), cell)

    y = g.output(scan(g, "lstm", (5, batch), 0, Recurrence(2 * size, update), lambda row, t, b: first[b, row]))
    arrays = {each: normal(*each.extents, seed=seed) for seed, each in enumerate((x, w, first, y))}
    compile_graph(g, "lstm", find_target(target)).program(arrays)
    hidden, cell = np.split(arrays[first].astype(float), 2, axis=1)
    for inputs, result in zip(arrays[x], arrays[y], strict=True):
        gates = inputs.swapaxes(0, 1) + np.einsum("nri,bi->nbr", arrays[w], hidden)
        cell = scipy.special.expit(gates[1]) * cell + scipy.special.expit(gates[0]) * np.tanh(gates[2])
        hidden = scipy.special.expit(gates[3]) * np.tanh(cell)
        np.testing.assert_allclose(result, np.hstack([hidden, cell]), atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "axis", "target"),
    [((200_000,), 0, None), ((3, 50, 37), 1, None), pytest.param((520, 3), 0, GPU, marks=pytest.mark.sweep)],
)
def test_a_running_sum_does_not_drift(shape, axis, target):
    g, x = Graph(), array("x", f32, *shape)
    squares = nn.elementwise(g, "squares", lambda value: value * value, x)
    y = g.output(running_sum(g, shape, axis, lambda *i: squares[i], f32))
    arrays = {x: normal(*shape), y: np.empty(shape, np.float32)}
    compile_graph(g, "cumsum", find_target(target)).program(arrays, 2)
    np.testing.assert_allclose(arrays[y], np.cumsum(arrays[x] ** 2, axis, float), rtol=1e-7)
    groups = groups_of(g, target)
    assert shape[axis] > 512 or len(groups) == 1, "the squares are its prologue"
    (found,) = backend_for(find_target(target)).findings(groups[-1], 1, {})
    assert found.kind == "scan"
