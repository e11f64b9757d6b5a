"""Products that share an input, merged for a GPU: the graph means the same, and its readers become epilogues."""

import numpy as np
import pytest
from hypothesis import strategies as st

from bitlathe.checkpoints.gathered import read_rows
from bitlathe.checkpoints.stored import Stored
from bitlathe.formats.codec import decode
from bitlathe.formats.format import F32
from bitlathe.formats.names import weight_format
from bitlathe.graph.contraction import Contraction
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import nn
from bitlathe.graph.passes.merge_products import MergedWeight
from bitlathe.ir.builder import array
from bitlathe.ir.compute import loop_nest, reduce, scatter
from bitlathe.ir.expr import Op, select
from bitlathe.ir.interpret import interpret
from bitlathe.ir.types import f32
from bitlathe.quantisers.encoder import encode
from tests.support.arrays import normal
from tests.support.lowering import plan_for
from tests.support.sampling import for_all

ROWS, WIDTH, DEPTH = 2, 8, 3

# Each takes a row and a column of two results, which may be the same one.
READERS = {
    "scaled": lambda a, b, m, n: a[m, n] * 2,
    "gated": lambda a, b, m, n: a[m, n] * b[m, n] + 1,
    "reversed": lambda a, b, m, n: a[m, WIDTH - 1 - n] - b[m, n],
    "halves": lambda a, b, m, n: a[m, n] * 3 + a[m, (n + 4) % 8] * select(n < 4, -1, 1).cast(f32),
    "pairs": lambda a, b, m, n: a[m, n] * 3 + a[m, n + 1 - n % 2 * 2],
    "partly turned": lambda a, b, m, n: a[m, n] * 3 + a[m, select(n < 4, (n + 2) % 4, n)],
    "repeated": lambda a, b, m, n: a[m, n // 2 + 1] + 1,
    "other row": lambda a, b, m, n: a[m, n] + b[ROWS - 1 - m, n],
    "normed": lambda a, b, m, n: a[m, n] * reduce(Op.MAX, WIDTH, lambda j: b[m, j]),
}


class Layer:
    def __init__(self):
        self.g, self.x, self.state = Graph(), array("x", f32, ROWS, DEPTH), array("state", f32, ROWS, WIDTH)
        self.converted, self.inputs = nn.convert(self.g, self.x, F32), [self.x, self.state]

    def project(self, has_bias=False, width=WIDTH):
        self.inputs += [weight := nn.weight("w", (width, DEPTH), F32), bias := array("bias", f32, width)]
        return nn.linear(self.g, self.converted, weight, bias if has_bias else None)

    def read(self, reader, a, b):
        return self.g.compute(reader, (ROWS, WIDTH), lambda m, n: READERS[reader](a, b, m, n))

    def planned(self):
        """Its plan, whose graph is checked against the one that was built."""
        plan = plan_for(self.g, "sm_89", merges_weights=True)
        before, after = self.interpreted(self.g), self.interpreted(plan.stages.late)
        for buffer in {each for operation in self.g.operations for each in operation.writes} - self.g.temporaries:
            np.testing.assert_allclose(after[buffer], before[buffer], rtol=1e-5, atol=1e-6)
        return plan

    def interpreted(self, graph):
        arrays = {each: normal(*each.extents, seed=seed).copy() for seed, each in enumerate(self.inputs)}
        for operation in graph.operations:
            for weight in (each for each in operation.reads if isinstance(each, MergedWeight)):
                arrays[weight] = np.vstack([arrays[part] for part in weight.parts])[weight.rows]
            arrays.setdefault(operation.output, np.full(operation.output.extents, np.nan, np.float32))
            interpret(loop_nest(operation, "step"), arrays)
        return arrays


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("reader", ["gated", "reversed", "halves", "pairs"])
def test_a_reader_of_several_columns_is_an_epilogue(reader, has_bias):
    layer = Layer()
    a, b, c = (layer.project(has_bias) for _ in range(3))
    layer.g.output(layer.read(reader, a, b))
    layer.g.output(layer.read("scaled", c, c))
    _, product = layer.planned().steps
    assert len(product.writes) == 2


def test_one_weight_that_holds_both_factors_is_interleaved():
    layer = Layer()
    both = layer.project(has_bias=True, width=14)
    layer.g.output(layer.g.compute("y", (ROWS, 7), lambda m, n: both[m, n] * both[m, n + 7]))
    plan = layer.planned()
    ((weight, _),) = plan.weights.items()
    assert len(plan.steps) == 2 and weight.rows[:4].tolist() == [0, 7, 1, 8]


def test_a_weight_that_the_caller_has_packed_is_not_copied():
    layer = Layer()
    layer.g.output(layer.read("gated", layer.project(), layer.project()))
    assert {*plan_for(layer.g, "sm_89").weights} == {each for each in layer.inputs if each.format}
    assert len(layer.planned().weights) == 1


def test_a_write_is_not_moved_above_a_read_of_what_it_replaces():
    layer = Layer()
    a, b, state = layer.project(), layer.project(), layer.state
    layer.g.output(layer.g.compute("y", (ROWS, WIDTH), lambda m, n: a[m, n // 2] * state[m, n]))
    layer.g.update(scatter((ROWS, WIDTH), lambda m, n: state[m, n], lambda m, n: b[m, n] * b[m, WIDTH - 1 - n]))
    assert sum(isinstance(step, Contraction) for step in layer.planned().steps) == 1


STEPS = st.tuples(st.sampled_from([*READERS, "project", "bias", "store"]), st.integers(0, 9), st.integers(0, 9))


@for_all(st.lists(STEPS, min_size=2, max_size=7), examples=100)
def test_any_readers_in_any_order_mean_what_they_did(steps):
    layer = Layer()
    results, unread = [layer.state, layer.project(), layer.project(has_bias=True)], set()
    for kind, *picks in steps:
        a, b = (results[-1 - pick % len(results)] for pick in picks)
        if kind in READERS:
            results.append(layer.read(kind, a, b))
            unread = unread - {a, b} | {results[-1]}
        elif kind != "store":
            results.append(layer.project(kind == "bias"))
        elif a is not layer.state:
            layer.g.update(scatter((ROWS, WIDTH), lambda m, n: layer.state[m, n], lambda m, n, a=a: a[m, n] + 1))
    for buffer in unread:
        layer.g.output(buffer)
    layer.planned()


@pytest.mark.parametrize("name", ["f16", "int4_g32", "q4_k", "nvfp4", "fp8_e4m3_g16x32", "int8_tensor"])
def test_rows_gathered_from_several_matrices_keep_their_values(name):
    matrices = [encode(normal(rows, 256, seed=rows) * rows, weight_format(name)) for rows in (40, 24)]
    stored = {at: Stored(each.shape, each.format, each.rows) for at, each in zip((0, 64), matrices, strict=True)}
    rows = np.array([39, 64, 0, 87, 1, 1, 70, 33])
    expected = np.vstack([decode(matrices[0]), np.zeros((24, 256)), decode(matrices[1])])[rows]
    np.testing.assert_array_equal(decode(read_rows(stored, rows)), expected)
