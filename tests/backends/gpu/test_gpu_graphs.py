"""The rules and whole models on a GPU."""

import numpy as np
import pytest
import torch

import bitlathe as bl
from bitlathe.backends.compiled import compile_graph
from bitlathe.frontends.expressions.graph import expression_graph
from bitlathe.frontends.expressions.statements import Statements
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import nn
from bitlathe.ir.builder import array
from bitlathe.ir.compute import reduce
from bitlathe.ir.expr import Op, Size, exp
from bitlathe.ir.types import f32
from bitlathe.targets.host import find_target
from tests.support.arrays import normal
from tests.support.commands import bitlathe
from tests.support.gpus import EVERY_GPU, GPU_TARGETS, NEWEST
from tests.support.models import save_llama
from tests.support.sampling import sweep_over


@pytest.mark.parametrize(
    ("subscripts", "shape"),
    [
        ("ij->ji", (37, 61)),
        ("ij->i", (70, 300)),
        ("ij->j", (9, 3000)),
        ("ijk->", (7, 30, 41)),
        ("ij->i", (2, 1500)),
        ("ii->i", (5, 5)),
    ],
)
def test_reductions_and_copies_match_numpy(subscripts, shape):
    x = normal(*shape)
    np.testing.assert_allclose(
        bl.einsum(subscripts, x, target=NEWEST), np.einsum(subscripts, x.astype(float)), atol=1e-4
    )


def test_softmax_matches_pytorch():
    text = "M[i] max= X[i,j]; S[i] += exp(X[i,j] - M[i]); Y[i,j] = exp(X[i,j] - M[i]) / S[i]"
    (graph, buffers), x = expression_graph(Statements.parse(text, {"i": 5, "j": 1100}, {})), 30 * normal(5, 1100)
    y = np.empty_like(x)
    compile_graph(graph, "softmax", find_target(GPU_TARGETS[0])).program({buffers["X"]: x, buffers["Y"]: y})
    np.testing.assert_allclose(y, torch.softmax(torch.from_numpy(x), 1), rtol=1e-5, atol=1e-36)


def test_a_norm_takes_any_number_of_rows():
    g, x, gain = Graph(), array("x", f32, Size("rows"), 200), array("gain", f32, 200)
    y = g.output(nn.rms_norm(g, x, gain, 1e-5))
    program = compile_graph(g, "norm", find_target(NEWEST)).program
    for rows in (1, 0, 19):
        arrays = {x: normal(rows, 200), gain: normal(200), y: np.empty((rows, 200), np.float32)}
        program(arrays)
        expected = torch.nn.functional.rms_norm(
            torch.from_numpy(arrays[x]), [200], torch.from_numpy(arrays[gain]), 1e-5
        )
        np.testing.assert_allclose(arrays[y], expected, rtol=1e-5)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 64}
    return save_llama(tmp_path_factory.mktemp("llama"), **sizes)


@sweep_over(
    ("target", "weights", "activations", "tolerance"),
    [
        (GPU_TARGETS[0], None, None, 1e-4),
        (GPU_TARGETS[-2:][0], "nf4", "f32", 2e-3),
        (NEWEST, "int4_g32", "f16", 2e-2),
    ],
)
def test_a_tiny_llama_gives_the_cpus_logits(llama, target, weights, activations, tolerance):
    tokens = [5, 77, 200, 3, 41, 9, 120]
    expected = bl.LLM(llama, weights, activations=activations).logits(tokens)
    np.testing.assert_allclose(
        bl.LLM(llama, weights, activations=activations, target=target).logits(tokens), expected, atol=tolerance
    )


@pytest.mark.sweep
@pytest.mark.parametrize("target", [name for name in EVERY_GPU if name not in GPU_TARGETS])
def test_it_does_on_the_other_generations_too(llama, target):
    test_a_tiny_llama_gives_the_cpus_logits(llama, target, "nvfp4", "f16", 2e-2)


@pytest.mark.sweep
def test_the_command_decodes_as_on_the_cpu(llama):
    options = ["run", llama, "ab", "--raw", "--max-tokens", 3, "--weights", "int8", "--temperature", 0]
    on_gpu, on_cpu = bitlathe(*options, "--target", NEWEST), bitlathe(*options, "--activations", "f32")
    assert (on_gpu.returncode, on_gpu.stdout) == (0, on_cpu.stdout), on_gpu.stderr


@torch.no_grad()
def test_the_groups_of_a_packed_convolution_keep_their_own_filters():
    layer, x = torch.nn.Conv1d(4, 8, 2, groups=4), torch.randn(2, 4, 16)
    layer.weight.copy_(layer.weight.bfloat16())
    options = {"weights": "bf16", "target": NEWEST, "fallback": False}
    torch.testing.assert_close(torch.compile(layer, backend="bitlathe", options=options)(x), layer(x))


def test_rows_of_no_elements_can_be_fused():
    g, x = Graph(), array("x", f32, 6, 0)
    powers = nn.elementwise(g, "powers", exp, x)
    total = g.compute("total", (6,), lambda i: reduce(Op.ADD, 0, lambda j: powers[i, j]))
    y = g.output(g.compute("y", (6, 4), lambda i, j: total[i] + reduce(Op.ADD, 0, lambda k: powers[i, k]) + 1))
    compile_graph(g, "test", find_target(NEWEST)).program(
        {x: np.empty((6, 0), "f"), y: (result := np.zeros((6, 4), "f"))}
    )
    assert (result == 1).all()
