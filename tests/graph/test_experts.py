"""Top-k, the sort into runs and the grouped product, against NumPy, on CPUs and GPUs."""

import numpy as np
import pytest

import bitlathe as bl
from bitlathe.backends.compiled import compile_graph
from bitlathe.backends.registry import backend_for
from bitlathe.formats.codec import decode
from bitlathe.formats.names import activation_format
from bitlathe.frontends.weight import planes_of
from bitlathe.graph.contraction import Contraction
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import nn
from bitlathe.graph.ops.experts import combine, grouped_linear
from bitlathe.graph.ops.sorting import sort_into_runs, top_k
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Size
from bitlathe.ir.types import f32, i64
from bitlathe.quantisers.encoder import encode
from bitlathe.targets.host import find_target
from tests.support.arrays import normal
from tests.support.gpus import EVERY_GPU, GPU_TARGETS, MIDDLE, NEWEST
from tests.support.lowering import groups_of

sweep = pytest.mark.sweep


@pytest.mark.parametrize(
    ("target", "width", "count"),
    [
        *((target, *sizes) for target in (None, MIDDLE) for sizes in [(5, 5), (70, 6)]),
        (None, 128256, 1),
        *(pytest.param(None, *sizes, marks=sweep) for sizes in [(50257, 64), (4097, 3), (4096, 128), (129, 128)]),
    ],
)
def test_top_k_agrees_with_a_stable_sort_on_ties_zeros_infinities_and_nan(target, width, count):
    g, x = Graph(), array("x", f32, Size("rows"), width)
    chosen = g.output(top_k(g, x, count))
    pool = np.float32([-np.inf, -2, -0.0, 0.0, 1e-42, 1.5, np.inf, np.nan, -np.nan])
    values = np.vstack([np.random.default_rng(0).choice(pool, (4, width)), normal(2, width), np.full(width, -np.inf)])
    arrays = {x: values.astype(np.float32), chosen: np.empty((7, count), np.int64)}
    compile_graph(g, "top_k", find_target(target)).program(arrays)
    expected = np.lexsort((np.where(np.isnan(values), 0, -values), ~np.isnan(values)))[:, :count]
    np.testing.assert_array_equal(arrays[chosen], expected)


@pytest.mark.parametrize("target", [None, MIDDLE])
def test_the_sort_is_stable_and_its_runs_cover_the_rows(target):
    g, keys = Graph(), array("keys", i64, Size("rows"), 3)
    runs = sort_into_runs(g, keys, 70)
    outputs = [g.output(each) for each in runs.writes]
    program, rng = compile_graph(g, "sort", find_target(target)).program, np.random.default_rng(0)
    for rows, distinct in [(1, 70), (2, 1), (50, 70), (300, 2)] + [(2000, 70)] * (target is None):
        given, longest = rng.integers(70 - distinct, 70, (rows, 3)), min(rows, 256)
        most = min(3 * rows, 70 + 3 * rows // longest)
        results = [np.empty(shape, np.int32) for shape in (3 * rows, (rows, 3), 3 * rows, most + 1, most, 1)]
        program({keys: given, **dict(zip(outputs, results, strict=True))})
        order, places, sorted_keys, starts, run_keys, (used,) = results
        np.testing.assert_array_equal(order, np.argsort(given, axis=None, kind="stable"))
        np.testing.assert_array_equal(order[places].ravel(), np.arange(3 * rows))
        np.testing.assert_array_equal(sorted_keys, np.sort(given, axis=None))
        np.testing.assert_array_equal(np.repeat(run_keys, np.diff(starts)), sorted_keys)
        assert starts[0] == 0 and np.diff(starts).max() <= longest
        assert np.flatnonzero(np.diff(starts)).tolist() == [*range(used)]


class Mixture:
    """Six experts, of which each token takes two, with a product that reads another's results."""

    def __init__(self, weights, activations, target):
        g, tokens, self.format = Graph(), Size("tokens"), activation_format(activations)
        self.inputs = x, chosen, shares = [
            array("x", f32, tokens, 128), array("chosen", i64, tokens, 2), array("shares", f32, tokens, 2)
        ]  # fmt: skip
        self.weights = [bl.quantize(normal(6 * 128, 128, seed=seed) / 11, weights) for seed in (1, 2)]
        up, down = (nn.weight("w", (6 * 128, 128), weight.format) for weight in self.weights)
        runs = sort_into_runs(g, chosen, 6)
        hidden = grouped_linear(g, nn.convert(g, x, self.format), up, 128, runs, is_sorted=False)
        y = grouped_linear(g, nn.convert(g, hidden, self.format), down, 120, runs, is_sorted=True)
        self.graph, self.output, machine = g, g.output(combine(g, y, shares, runs)), find_target(target)
        compiled = compile_graph(g, "mixture", machine)
        self.program, self.planes = compiled.program, {}
        for buffer, weight in zip((up, down), self.weights, strict=True):
            self.planes |= planes_of(weight, compiled.weights[buffer], machine, 0)

    def __call__(self, *given, threads=1):
        arrays = dict(zip(self.inputs, given, strict=True)) | {self.output: np.empty((len(given[0]), 120), np.float32)}
        self.program(arrays | self.planes, threads)
        return arrays[self.output]

    def expected(self, x, chosen, shares):
        def rounded(rows):
            return decode(encode(rows.reshape(-1, 128), self.format, "nearest")).reshape(rows.shape)

        up, down = (weight.dequantize().reshape(6, 128, 128) for weight in self.weights)
        hidden = rounded(np.einsum("tk,tcnk->tcn", rounded(x), up[chosen]))
        return np.einsum("tck,tcnk,tc->tn", hidden, down[chosen, :120], shares)


def routed(tokens, popular=False):
    """Expert 5 is never chosen."""
    chosen = np.random.default_rng(tokens).random((tokens, 5)).argsort()[:, :2].copy()
    return normal(tokens, 128, seed=tokens), np.full_like(chosen, 3) if popular else chosen, normal(tokens, 2)


@pytest.mark.parametrize(
    ("target", "weights", "activations"),
    [
        (None, "int4_g32", "int8_g32"),
        (MIDDLE, "int4_g32", "f16"),
        pytest.param(None, "f32", "f32", marks=sweep),
        pytest.param(None, "uint4_g64", "int8_g32", marks=sweep),
        pytest.param(None, "mxfp4", "f32", marks=sweep),
        pytest.param("emulate:graniterapids", "int8_g32", "int8_g32", marks=sweep),
        pytest.param(NEWEST, "int4_g32", "f16", marks=sweep),
        pytest.param(NEWEST, "uint4_g32", "int8_g32", marks=sweep),
        pytest.param(GPU_TARGETS[0], "f32", "f32", marks=sweep),
        pytest.param(EVERY_GPU[-1], "nvfp4", "nvfp4", marks=sweep),
        pytest.param(None, "nvfp4", "nvfp4", marks=sweep),
    ],
)
def test_a_grouped_product_agrees_with_numpy(target, weights, activations):
    mixture = Mixture(weights, activations, target)
    cases = [(1, False), (21, False), (11, True)] + [(0, False), (7, False), (700, False)] * (target is None)
    for tokens, popular in cases:
        given = routed(tokens, popular)
        # A hidden value that lies between two levels may round either way.
        tolerance = 1e-4 if activations == "f32" else 2e-2
        np.testing.assert_allclose(mixture(*given), mixture.expected(*given), atol=tolerance)


def test_a_tokens_bits_depend_on_neither_the_batch_nor_the_threads():
    mixture, given = Mixture("int4_g32", "int8_g32", None), routed(700)
    together = mixture(*given, threads=2)
    for some in (slice(0, 1), slice(5, 9), slice(100, 140)):
        np.testing.assert_array_equal(mixture(*(each[some] for each in given)), together[some])


@pytest.mark.parametrize(
    ("target", "instruction"), [("emulate:znver5", "vpdpbusd"), ("emulate:sm_89", "mma.s32.s8.s8")]
)
def test_it_is_the_contraction_template_with_its_integer_instruction(target, instruction):
    graph, backend = Mixture("int4_g32", "int8_g32", None).graph, backend_for(find_target(target))
    products = [group for group in groups_of(graph, target) if isinstance(group, Contraction)]
    assert [backend.findings(each, 1, {"tokens": 64})[0].instruction for each in products] == [instruction] * 2
    assert all(each.ragged for each in products)
