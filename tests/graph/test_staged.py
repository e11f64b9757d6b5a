"""The passes between a graph with constants and its kernels, each against NumPy."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import strategies as st

from bitlathe.analysis.access_patterns import gathers
from bitlathe.backends.compiled import compile_graph
from bitlathe.backends.cpu.gemm.steps import in_lanes_along
from bitlathe.backends.cpu.loops import ByRule
from bitlathe.formats.codec import decode
from bitlathe.formats.names import activation_format, weight_format
from bitlathe.graph.contraction import Contraction
from bitlathe.graph.fusion.renaming import inverse
from bitlathe.graph.graph import Graph
from bitlathe.graph.groups import Fused
from bitlathe.graph.ops import nn
from bitlathe.graph.ops.arrays import broadcast, permute, reshape
from bitlathe.graph.ops.convolution import convolution
from bitlathe.graph.passes.cse import eliminate_common_subexpressions
from bitlathe.graph.pipeline import Lowering
from bitlathe.graph.plan import Footprint, plan_memory
from bitlathe.ir.builder import array
from bitlathe.ir.compute import compute, reduce, scatter
from bitlathe.ir.expr import Op, Size, exp, maximum, sqrt
from bitlathe.ir.types import bf16, f16, f32, u8
from bitlathe.ir.walk import loads
from bitlathe.quantisers.encoder import encode
from bitlathe.runtime.sizes import evaluate, sizes_of
from bitlathe.targets.host import find_target, host
from tests.support.arrays import guarded, normal
from tests.support.cpus import TARGETS
from tests.support.gpus import GPU_TARGETS
from tests.support.lowering import groups_of, plan_for
from tests.support.sampling import for_all, sweep_over


class Model:
    """A graph, with the values of its inputs and its constants."""

    def __init__(self):
        self.g, self.inputs, self.constants = Graph(), {}, {}

    def input(self, values, *shape, dtype=f32):
        self.inputs[buffer := array("x", dtype, *(shape or values.shape))] = guarded(values.astype(dtype.numpy))
        return buffer

    def constant(self, values, dtype=f32):
        self.constants[buffer := array("w", dtype, *values.shape)] = guarded(values.astype(dtype.numpy))
        return buffer

    def product(self, x, w):
        """`x @ w.T`, as a front end writes it."""
        turned = permute(self.g, w, (1, 0))

        def element(*point):
            return reduce(Op.ADD, x.shape[-1], lambda k: x[*point[:-1], k].cast(f32) * turned[k, point[-1]].cast(f32))

        return self.g.compute("product", (*x.shape[:-1], w.shape[0]), element)

    def compile(self, target=None, weights=None, activations=None):
        formats = weights and weight_format(weights), activations and activation_format(activations)
        staged = compile_graph(self.g, "test", find_target(target), Lowering(self.constants, (), *formats))
        staged.prepare(self.constants, 2)
        return staged

    def run(self, y, staged=None, **options):
        sizes = sizes_of(self.inputs, {})
        result = guarded(np.full([evaluate(extent, sizes) for extent in y.shape], np.nan, y.dtype.numpy))
        (staged or self.compile(**options))(self.inputs | {y: result}, 2)
        return result

    def stages(self):
        return plan_for(self.g, constants=self.constants).stages

    def groups(self):
        return groups_of(self.g, constants=self.constants)

    def kinds(self):
        return [type(group).__name__ for group in self.groups()]


def convolved(x, w, strides, padding, dilation, groups=1):
    x = np.pad(x.astype(float), [(0, 0), (0, 0), *((margin, margin) for margin in padding)])
    spans = [(taps - 1) * apart + 1 for taps, apart in zip(w.shape[2:], dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, range(2, x.ndim))
    windows = windows[:, :, *(slice(None, None, step) for step in (*strides, *dilation))]
    image, taps = "yx"[: len(strides)], "rs"[: len(strides)]
    by_group = windows.reshape(len(x), groups, -1, *windows.shape[2:]), w.reshape(groups, -1, *w.shape[1:])
    y = np.einsum(f"ngc{image}{taps},gfc{taps}->ngf{image}", *by_group)
    return y.reshape(len(x), len(w), *y.shape[3:])


def rounded(matrix, format):
    return decode(encode(np.asarray(matrix, np.float32), format))


def relu(g, x):
    return nn.elementwise(g, "relu", lambda value: maximum(value, 0), x)


@for_all(
    st.sampled_from(TARGETS),
    st.integers(1, 2),
    st.sampled_from(["constant", "constant", "input"]),
    st.data(),
    examples=25,
)
def test_chains_of_convolutions_match_numpy(target, rank, role, data):
    def each(low, high):
        return data.draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    m, values = Model(), normal(data.draw(st.integers(1, 2)), data.draw(st.sampled_from([3, 4, 12])), *each(9, 12))
    symbolic = data.draw(st.sampled_from([(), (), (0,), (0, 2, 3)]))
    y = m.input(values, *(Size("n") if at in symbolic else extent for at, extent in enumerate(values.shape)))
    for seed in (1, 2):
        channels = values.shape[1]
        groups = data.draw(st.sampled_from([1, 1, channels, 2 if channels % 2 == 0 else 1]))
        w = normal(groups * data.draw(st.sampled_from([1, 2, 5, 16])), channels // groups, *each(1, 3), seed=seed)
        window = each(1, 2), each(0, 2), each(1, 2) if seed == 1 else [1] * rank, groups
        y = relu(m.g, convolution(m.g, y, getattr(m, role)(w), *window))
        values = np.maximum(convolved(values, w, *window), 0)
    np.testing.assert_allclose(m.run(m.g.output(y), target=target), values, rtol=1e-4, atol=1e-3)


def normalized(m, x, values, seed):
    """Batch norm, as its parts."""
    mean, variance, gain, bias = normal(4, x.extents[1], 1, 1, seed=seed)
    inverse = nn.elementwise(m.g, "inverse", lambda v: 1 / sqrt(v + 0.5), m.constant(variance**2))
    y = broadcast(m.g, "centred", x.shape, lambda a, b, c: (a - b) * c, x, m.constant(mean), inverse)
    y = broadcast(m.g, "normed", x.shape, lambda a, b, c: a * b + c, y, m.constant(gain), m.constant(bias))
    return y, (values - mean) / np.sqrt(variance**2 + 0.5) * gain + bias


def test_a_residual_block_is_one_kernel_for_each_convolution_and_converts_only_at_its_ends():
    m, values = Model(), normal(1, 5, 7, 7)

    def layer(x, values, taps, seed):
        w, window = normal(32, x.extents[1], taps, taps, seed=seed) / 8, ((1, 1), (taps // 2,) * 2, (1, 1))
        return normalized(m, convolution(m.g, x, m.constant(w), *window), convolved(values, w, *window), seed)

    first, first_values = layer(m.input(values), values, 1, 1)
    first, first_values = relu(m.g, first), np.maximum(first_values, 0)
    second, second_values = layer(first, first_values, 3, 2)
    y, expected = layer(nn.add(m.g, second, first), second_values + first_values, 1, 3)
    np.testing.assert_allclose(m.run(m.g.output(y)), expected, atol=1e-4)

    assert m.kinds() == ["Contraction", "Compute", "Contraction", "Contraction"]  # The rule fills a halo.
    views = [group for group in m.groups() if isinstance(group, Contraction)]
    assert [len(loads(view.epilogue.value)) for view in views] == [1, 2, 1]  # One bias each, and the residual.
    assert [gathers(in_lanes_along(view.epilogue.place, view.columns, host())) for view in views] == [0, 0, 1]


def test_a_depthwise_convolution_between_others_runs_along_its_channels():
    m, values = Model(), normal(1, 4, 6, 6)
    y = m.input(values)
    for w, margin, groups in ((normal(24, 4, 1, 1), 0, 1), (normal(24, 1, 3, 3), 1, 24), (normal(8, 24, 1, 1), 0, 1)):
        window = (1, 1), (margin, margin), (1, 1), groups
        y, values = normalized(m, convolution(m.g, y, m.constant(w), *window), convolved(values, w, *window), 1)
    np.testing.assert_allclose(m.run(m.g.output(y)), values, rtol=1e-4, atol=1e-3)
    assert m.kinds() == ["Contraction", "Compute", "Compute", "Contraction"]
    assert ByRule(m.groups()[2]).summary({}, host()).decoder == "read a vector at a time"


@pytest.mark.parametrize(
    ("weights", "activations"), [("int8", "int8"), ("int4_g32", "int8_g32"), ("uint4_g64", "int8_g32"), ("nf4", None)]
)
def test_a_quantised_convolution_rounds_each_pixel_once(weights, activations):
    m, values, w, window = Model(), normal(2, 32, 6, 5), normal(20, 32, 3, 2, seed=1), ((1, 2), (1, 1), (2, 1))
    y = m.g.output(convolution(m.g, m.input(values), m.constant(w), *window))
    w = rounded(np.moveaxis(w, 1, 3).reshape(20, -1), weight_format(weights)).reshape(20, 3, 2, 32)
    if activations:
        pixels = rounded(np.moveaxis(values, 1, 3).reshape(-1, 32), activation_format(activations))
        values = np.moveaxis(pixels.reshape(2, 6, 5, 32), 3, 1)
    result = m.run(y, weights=weights, activations=activations)
    np.testing.assert_allclose(result, convolved(values, np.moveaxis(w, 3, 1), *window), atol=1e-3)


def test_a_weight_that_differs_by_row_is_not_cut_into_blocks_of_rows():
    m, values, first, each = Model(), normal(16, 48), normal(65, 48, seed=1), normal(16, 65, 65, seed=2)
    hidden, w = m.product(m.input(values), m.constant(first)), m.constant(each)
    y = m.g.compute("y", (16, 65), lambda i, j: reduce(Op.ADD, 65, lambda k: w[i, j, k] * hidden[i, k]))
    expected = np.einsum("ijk,ik->ij", each, values @ first.T)
    result = m.run(m.g.output(y), weights="int8", activations="int8")
    assert np.linalg.norm(result - expected) < 0.03 * np.linalg.norm(expected)


def test_a_product_outside_a_block_of_rows_leaves_a_conversion_inside_it_alone():
    m, values, sizes = Model(), normal(64, 15), [(100, 15), (12, 100), (12, 100)]
    weights = [nn.weight("w", shape, weight_format("int4_g32")) for shape in sizes]
    x = m.input(values)
    first = m.g.compute("first", (64, 100), lambda i, j: reduce(Op.ADD, 15, lambda k: x[i, k] * weights[0][j, k]))
    hidden = nn.convert(m.g, first, activation_format("int8_g32"))
    gate, up = (nn.linear(m.g, hidden, w) for w in weights[1:])
    m.g.output(nn.elementwise(m.g, "gated", lambda a, b: a * b, gate, up))
    assert [type(group) for group in m.groups()] == [Contraction, Fused]


def test_fused_rows_may_be_both_empty_and_symbolic():
    m, values, columns = Model(), normal(6, 1), Size("columns")
    x, empty = m.input(values), m.input(normal(6, 0, 5), 6, 0, columns)
    doubled = m.g.compute("doubled", empty.shape, lambda i, j, k: exp(empty[i, j, k]) + x[i, 0])
    sums = m.g.compute("sums", (6, 0), lambda i, j: reduce(Op.ADD, columns, lambda k: doubled[i, j, k]))
    y = m.g.compute("y", (6,), lambda i: reduce(Op.ADD, 0, lambda j: sums[i, j] + doubled[i, j, 0]) + x[i, 0])
    np.testing.assert_array_equal(m.run(m.g.output(y)), values[:, 0])


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (48, 2)])
def test_channels_that_fill_no_group_are_still_quantised_nearly_right(channels, groups):
    m, values, window = Model(), normal(1, channels, 6, 5), ((1, 1), (1, 1), (1, 1), groups)
    w = normal(10, channels // groups, 3, 3, seed=1)
    y = m.g.output(convolution(m.g, m.input(values), m.constant(w), *window))
    expected = convolved(values, w, *window)
    error = np.linalg.norm(m.run(y, weights="int8", activations="int8_g32") - expected) / np.linalg.norm(expected)
    assert 1e-4 < error < 0.02


@sweep_over(
    ("target", "dtype", "weights", "activations"),
    [
        *((target, dtype, None, None) for target in (None, GPU_TARGETS[0]) for dtype in (f32, f16)),
        *((target, f32, "int8", "int8_g32") for target in (None, GPU_TARGETS[0])),
        *((target, bf16, None, None) for target in TARGETS[-1:]),
        (None, f32, "int4_g32", None),
    ],
)
def test_linear_layers_with_any_number_of_rows(target, dtype, weights, activations):
    m, values = Model(), normal(2, 3, 43).astype(dtype.numpy).astype(float)
    y = m.input(values, Size("batch"), Size("tokens"), 43, dtype=dtype)
    for w in (normal(64, 43, seed=1), normal(11, 64, seed=2))[: 2 if dtype == f32 else 1]:
        y, w = relu(m.g, m.product(y, m.constant(w, dtype))), w.astype(dtype.numpy).astype(float)
        rows = values.reshape(6, -1)
        rows = rounded(rows, activation_format(activations)) if activations else rows
        values = np.maximum(rows @ (rounded(w, weight_format(weights)) if weights else w).T, 0).reshape(2, 3, -1)
    result = m.run(m.g.output(y), target=target, weights=weights, activations=activations)
    np.testing.assert_allclose(result, values, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("weights", [None, "int8"])
def test_a_convolution_on_a_gpu(weights):
    m, values, w, window = Model(), normal(1, 4, 5, 5), normal(6, 4, 3, 3, seed=1), ((2, 1), (1, 1), (1, 1))
    y, expected = normalized(
        m, convolution(m.g, m.input(values), m.constant(w), *window), convolved(values, w, *window), 1
    )
    result = m.run(m.g.output(y), target=GPU_TARGETS[0], weights=weights)
    assert np.linalg.norm(result - expected) < (0.02 if weights else 1e-5) * np.linalg.norm(expected)


def test_a_rows_bits_do_not_depend_on_the_other_rows():
    def product(values, rows):
        m = Model()
        return m.run(m.g.output(m.product(m.input(values, rows, 300), m.constant(normal(40, 300, seed=1)))))

    values = normal(49, 300)
    together = product(values, 49)
    np.testing.assert_array_equal(product(values[48:], 1), together[48:])
    np.testing.assert_array_equal(product(values[:7], Size("rows")), together[:7])


@pytest.mark.parametrize("is_transposed", [False, True])
def test_every_size_of_a_product_may_be_symbolic(is_transposed):
    m, (b, rows, columns, depth) = Model(), map(Size, "bmnk")
    x, w = array("x", f32, b, rows, depth), array("w", f32, b, *(depth, columns)[:: -1 if is_transposed else 1])

    def element(b, i, j):
        return reduce(Op.ADD, depth, lambda k: x[b, i, k] * (w[b, j, k] if is_transposed else w[b, k, j]))

    y, staged = m.g.output(m.g.compute("y", (b, rows, columns), element)), m.compile()
    assert m.kinds() == ["Contraction"]
    for shape in [(1, 1, 1, 1), (2, 3, 5, 0), (2, 0, 5, 3), (1, 4, 0, 3), (2, 7, 33, 19), (1, 70, 300, 530)]:
        left, right = normal(*shape[:2], shape[3]), normal(shape[0], shape[3], shape[2], seed=1)
        m.inputs = {x: guarded(left), w: guarded(right.mT if is_transposed else right)}
        np.testing.assert_allclose(m.run(y, staged), left @ right, atol=1e-3)


def test_the_split_into_heads_is_an_epilogue():
    m, values, w, bias = Model(), normal(10, 16), normal(48, 16, seed=1), normal(48, seed=2)
    y = nn.add(m.g, m.product(m.input(values), m.constant(w)), m.constant(bias))
    y = m.g.output(permute(m.g, reshape(m.g, y, (2, 5, 3, 16)), (0, 2, 1, 3)))
    np.testing.assert_allclose(m.run(y), (values @ w.T + bias).reshape(2, 5, 3, 16).transpose(0, 2, 1, 3), atol=1e-4)
    assert m.kinds() == ["Contraction"]


@pytest.mark.parametrize(
    ("shape", "indices", "is_one_to_one"),
    [
        ((2, 2, 6), lambda a, b, c: (b * 2 + a, c), True),
        ((24,), lambda a: (a % 4, a // 4), True),
        ((4, 6), lambda a, b: (a, 5 - b), False),  # It is, but not by digits.
        ((4, 3), lambda a, b: (a, b), False),
        ((4, 3), lambda a, b: (a, 2 * b), False),
        ((4, 6, 2), lambda a, b, c: (a, b), False),
        ((4, 3, 2), lambda a, b, c: (a, b + c), False),
        ((24,), lambda a: (a % 4, a % 6), False),
    ],
)
def test_only_a_reader_that_takes_each_element_once_is_inverted(shape, indices, is_one_to_one):
    producer = compute("p", (4, 6), lambda i, j: (i + j).cast(f32))
    reader = compute("r", shape, lambda *i: producer.output[indices(*i)])
    point = inverse(reader, reader.value, producer)
    assert (point is not None) == is_one_to_one
    for element in np.ndindex(4, 6) if point else ():
        assert indices(*(evaluate(i, dict(zip(producer.axes, element, strict=True))) for i in point)) == element


@pytest.mark.parametrize("target", [None, GPU_TARGETS[0]])
def test_a_weight_of_one_row(target):
    m, values, w = Model(), normal(3, 16), normal(1, 16, seed=1)
    y = m.g.output(relu(m.g, m.product(m.input(values), m.constant(w))))
    np.testing.assert_allclose(m.run(y, target=target), np.maximum(values @ w.T, 0), atol=1e-5)


@pytest.mark.parametrize("updated", ["operand", "result", "operand, by the reader"])
def test_a_product_does_not_wait_for_its_reader_past_an_update(updated):
    m, values, w = Model(), normal(4, 64), normal(64, 64, seed=1)
    x, expected = m.input(values), values @ w.T
    product = m.product(x, m.constant(w))
    if updated == "operand, by the reader":
        m.g.update(scatter(x.shape, lambda *i: x[i], lambda *i: product[i]))
        product = x
    else:
        m.g.update(scatter((64,), lambda j: (x if updated == "operand" else product)[0, j], lambda j: j.cast(f32)))
        expected[0] = expected[0] if updated == "operand" else np.arange(64)
    np.testing.assert_allclose(m.run(m.g.output(relu(m.g, product))), np.maximum(expected, 0), atol=1e-4)


def test_constants_are_folded_but_never_broadcast_into_memory():
    m, row, values = Model(), normal(400), normal(400, 400)
    c = nn.elementwise(m.g, "exponential", exp, m.constant(row))
    outer = m.g.compute("outer", (400, 400), lambda i, j: c[i] * c[j])
    y = m.g.output(nn.add(m.g, m.input(values), outer))
    assert [op.output.name for op in m.stages().early.operations] == ["exponential"]
    np.testing.assert_allclose(m.run(y), values + np.exp(row[:, None] + row), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("weights", [None, "int8"])
def test_constants_can_change_and_a_fork_has_its_own(weights):
    m, values = Model(), normal(3, 16)
    w = m.constant(normal(8, 16, seed=1))
    y, first = m.g.output(m.product(m.input(values), w)), m.compile(weights=weights)
    before, second = m.run(y, first), first.fork()
    second.prepare({w: m.constants[w] * 2})
    np.testing.assert_array_equal(m.run(y, second), 2 * before)
    np.testing.assert_array_equal(m.run(y, first), before)
    first.prepare({w: m.constants[w] * 4})
    np.testing.assert_array_equal(m.run(y, first), 4 * before)
    assert np.abs(before - values @ m.constants[w].T).max() < 0.1


def test_common_work_is_shared_unless_a_write_comes_between():
    m, values = Model(), normal(8)
    x = m.input(values)
    a, b = (nn.elementwise(m.g, name, exp, x) for name in "ab")
    m.g.update(scatter((8,), lambda i: x[i], lambda i: a[i] * 0.5))
    y = m.g.output(nn.add(m.g, b, nn.elementwise(m.g, "c", exp, x)))
    assert [op.output.name for op in eliminate_common_subexpressions(m.g).operations] == ["a", "x", "c", "sum"]
    np.testing.assert_allclose(m.run(y), np.exp(values) + np.exp(np.exp(values) * 0.5), rtol=1e-5)


@for_all(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 3), st.integers(0, 99), st.booleans()), max_size=30))
def test_temporaries_that_share_a_region_fit_it_and_never_live_together(entries):
    rows = Size("rows")
    lives = {array("t", u8, n, rows if grows else 1): range(t, t + more + 1) for t, more, n, grows in entries}
    waves = [[Footprint(tuple(b for b, life in lives.items() if t in (life[0], life[-1])), ())] for t in range(13)]
    regions = plan_memory(waves, lives)
    assert sorted(id(buffer) for region in regions for buffer in region) == sorted(map(id, lives))
    for region in regions:
        times = [time for buffer in region for time in lives[buffer]]
        assert len(times) == len({*times})
        assert all(
            evaluate(b.nbytes, {rows: n}) <= evaluate(region[0].nbytes, {rows: n}) for b in region for n in (0, 7)
        )


def test_a_chain_of_shrinking_arrays_needs_two_regions():
    chain = [array("t", f32, 100 - step, 3) for step in range(50)]
    waves = [[Footprint((a, b), (b,))] for a, b in pairwise(chain)]
    assert len(plan_memory(waves, {*chain})) == 2


@pytest.mark.parametrize("target", [None, GPU_TARGETS[0]])
def test_an_infinite_scale_is_not_folded_into_a_sum(target):
    m, x, w, scale = Model(), normal(3, 32), normal(4, 32, seed=1), np.array([2, np.inf, 3, -np.inf])
    y = nn.elementwise(m.g, "y", lambda a, b: a * b, m.product(m.input(x), m.constant(w)), m.constant(scale))
    np.testing.assert_allclose(m.run(m.g.output(y), target=target), x @ w.T * scale, atol=1e-4)
