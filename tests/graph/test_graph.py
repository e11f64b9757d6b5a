import numpy as np
import pytest
from hypothesis import strategies as st

from bitlathe.backends.compiled import compile_graph
from bitlathe.backends.registry import backend_for
from bitlathe.checkpoints.folder import Folder
from bitlathe.errors import ShapeError
from bitlathe.formats.format import F32
from bitlathe.graph.fusion.grouping import form_groups
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import nn
from bitlathe.graph.passes.inline import inline
from bitlathe.ir.builder import array
from bitlathe.ir.compute import reduce, scatter
from bitlathe.ir.expr import Op, Size, exp
from bitlathe.ir.functions import sigmoid
from bitlathe.ir.types import f32
from bitlathe.ir.walk import loads, walk
from bitlathe.llm.models import read_architecture
from bitlathe.llm.network import Network
from bitlathe.llm.precision import Precision
from bitlathe.quantisers.encoder import encode
from bitlathe.quantisers.packer import pack
from bitlathe.targets.host import host
from tests.support.arrays import guarded, normal
from tests.support.sampling import for_all

WIDTH = 24
MATRIX, GAIN = normal(WIDTH, WIDTH, seed=2) / 5, normal(WIDTH, seed=3)


def run(g, arrays, weights=()):
    compiled = compile_graph(g, "test", host())
    arrays = {buffer: guarded(values) for buffer, values in arrays.items()}
    for weight, decoder in compiled.weights.items():
        planes = tuple(np.zeros(plane.extents, plane.dtype.numpy) for plane in decoder.planes)
        pack(planes, encode(weights[weight], weight.format), decoder.packing)
        arrays.update(zip(decoder.planes, planes, strict=True))
    compiled.program(arrays, 2)
    return arrays


@for_all(st.data(), examples=60)
def test_random_graphs_match_numpy(data):
    g, rows = Graph(), Size("rows")
    x, state, gain = array("x", f32, rows, WIDTH), array("state", f32, rows, WIDTH), array("gain", f32, WIDTH)
    w = nn.weight("w", (WIDTH, WIDTH), F32)
    arrays = {x: normal(5, WIDTH), state: normal(5, WIDTH, seed=1), gain: GAIN}
    values = {x: arrays[x].astype(float), state: arrays[state].astype(float)}
    steps = {
        "add": (lambda a, b: nn.add(g, a, b), np.add),
        "swiglu": (lambda a, b: nn.swiglu(g, a, b), lambda a, b: a / (1 + np.exp(-a)) * b),
        "norm": (
            lambda a, b: nn.rms_norm(g, a, gain, 0.1),
            lambda a, b: a / np.sqrt((a * a).mean(1, keepdims=True) + 0.1) * GAIN,
        ),
        "flip": (lambda a, b: g.compute("flip", a.shape, lambda i, j: a[i, WIDTH - 1 - j]), lambda a, b: a[:, ::-1]),
        "reshape": (lambda a, b: nn.reshape_rows(g, nn.reshape_rows(g, a, 4, 6), WIDTH), lambda a, b: a),
        "linear": (lambda a, b: nn.linear(g, nn.convert(g, a, F32), w), lambda a, b: a @ MATRIX.T),
        "plain linear": (lambda a, b: nn.linear(g, a, w), lambda a, b: a @ MATRIX.T),
    }
    for name in data.draw(st.lists(st.sampled_from([*steps, "linear", "update"]), min_size=1, max_size=7)):
        a, b = (data.draw(st.sampled_from(list(values)[::-1])) for _ in range(2))
        if name == "update":
            g.update(scatter(a.shape, lambda *i: state[i], lambda *i, a=a: a[i] * 0.5))
            values[state] = values[a] * 0.5
        else:
            values[steps[name][0](a, b)] = steps[name][1](values[a], values[b])
    outputs = [g.output(b) for b in list(values)[:1:-1] if b is list(values)[-1] or not data.draw(st.integers(0, 3))]
    results = run(g, arrays | {y: np.zeros((5, WIDTH), np.float32) for y in outputs}, {w: MATRIX})
    for buffer in (*outputs, state):
        np.testing.assert_allclose(results[buffer], values[buffer], rtol=1e-3, atol=1e-4)


def test_costly_work_is_not_repeated_by_fusion():
    g, x = Graph(), array("x", f32, 4, 8)
    shared = nn.elementwise(g, "shared", exp, x)
    flat = nn.reshape_rows(g, shared, 8)
    row = g.compute("row", (4,), lambda i: exp(x[i, 0]))
    g.output(nn.add(g, flat, x))
    g.output(g.compute("spread", (4, 8), lambda i, j: flat[i, j] * row[i]))
    operations = inline(g).operations
    assert [op.output.name for op in operations] == ["shared", "row", "sum", "spread"]
    assert sum(type(node).__name__ == "Math" for op in operations for node in walk(op.value)) == 2


def test_a_llama_layer_has_no_kernel_for_elementwise_work(tiny):
    architecture = read_architecture(Folder(tiny))
    net = Network(architecture.geometry, Folder(tiny).tensors, Precision.parse("int4_g32", None, None), host())
    net.graph.output(architecture.logits(net))
    groups = form_groups(inline(net.graph), backend_for(host())).groups
    assert [(type(group).__name__, group.writes[0].name) for group in groups[1:15]] == [
        ("Compute", "inverse_rms"),
        ("Encode", "activations.values"),  # With the rest of the norm; one for all three projections.
        ("Contraction", "product"),
        ("Contraction", "product"),
        ("Compute", "cache.keys"),  # With RoPE.
        ("Contraction", "cache.values"),
        ("PagedAttention", "attended"),  # With RoPE.
        ("Encode", "activations.values"),
        ("Contraction", "sum"),  # With the residual.
        ("Compute", "inverse_rms"),
        ("Encode", "activations.values"),
        ("Contraction", "product"),
        ("Contraction", "activations.values"),  # With SwiGLU, rounded and laid out for the next.
        ("Contraction", "sum"),
    ]


@pytest.mark.parametrize(
    "wrong",
    [
        np.zeros((3, 7), np.float32),
        np.zeros((2, 8), np.float32),
        np.zeros((3, 8)),
        np.zeros((8, 3), np.float32).T,
        None,
    ],
)
def test_arguments_are_checked_before_native_code_sees_them(wrong):
    g, x = Graph(), array("x", f32, Size("rows"), 8)
    y = g.output(nn.add(g, x, x))
    with pytest.raises(ShapeError, match="sum"):
        compile_graph(g, "test", host()).program({x: normal(3, 8)} | ({} if wrong is None else {y: wrong}), 1)


def test_chains_views_and_generated_values_leave_one_kernel():
    g, x = Graph(), array("x", f32, Size("rows"), 24)
    shifted = nn.elementwise(g, "shifted", lambda value: value + 1, x)
    gate = nn.elementwise(g, "gate", sigmoid, shifted)
    gated = nn.elementwise(g, "gated", lambda a, b: a * b, shifted, gate)
    ramp = g.compute("ramp", (24,), lambda j: j.cast(f32) / 2)
    y = g.output(nn.add(g, nn.reshape_rows(g, nn.reshape_rows(g, gated, 2, 3, 4), 24), ramp))
    (only,) = inline(g).operations
    assert [load.indices for load in loads(only.value)] == [only.axes]
    values = normal(5, 24)
    expected = (values + 1) / (1 + np.exp(-values - 1)) + np.arange(24) / 2
    np.testing.assert_allclose(run(g, {x: values, y: np.zeros_like(values)})[y], expected, atol=1e-5)


def test_overlapping_windows_do_not_repeat_their_input():
    g, x = Graph(), array("x", f32, 40)
    grown = nn.elementwise(g, "grown", exp, x)
    g.output(g.compute("pooled", (38,), lambda i: reduce(Op.MAX, 3, lambda r: grown[i + r])))
    assert len(inline(g).operations) == 2
