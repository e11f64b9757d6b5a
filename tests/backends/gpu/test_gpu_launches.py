"""How few kernels a model takes on a GPU, and that those which do several jobs do them right."""

import math
import runpy
from itertools import product

import numpy as np
import pytest

import bitlathe as bl
from bitlathe.backends.compiled import compile_graph
from bitlathe.backends.gpu.findings import launches_at
from bitlathe.backends.gpu.program import device_of
from bitlathe.formats.codec import decode
from bitlathe.formats.names import activation_format, weight_format
from bitlathe.graph.attention import Attention
from bitlathe.graph.contraction import Contraction
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import nn
from bitlathe.graph.pipeline import Lowering
from bitlathe.ir.builder import array
from bitlathe.ir.compute import scatter
from bitlathe.ir.expr import Size, lift, static
from bitlathe.ir.types import f32, i64
from bitlathe.llm.engine import Engine
from bitlathe.llm.precision import Precision
from bitlathe.quantisers.encoder import encode
from bitlathe.runtime.loader import ptx_of
from bitlathe.targets.host import find_target
from bitlathe.targets.nvidia import GPUS
from tests.support.arrays import normal
from tests.support.families import save_model, tiny_model
from tests.support.gpus import GPU_TARGETS, NEWEST, assemble
from tests.support.lowering import plan_for
from tests.support.models import save_llama
from tests.support.paths import ROOT
from tests.support.sampling import sweep_over

LAYERS = 3
DECODING = {"tokens": 1, "picked": 1, "sequences": 1, "context": 4096}


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory):
    script, folder = runpy.run_path(ROOT / "benchmarks/random_llama.py"), tmp_path_factory.mktemp("8b") / "model"
    script["write_llama"](folder, script["LLAMA_3_8B"] | {"num_hidden_layers": LAYERS}, is_hollow=True)
    return folder


def plan_of(folder, name, precision, merges_weights=True):
    net, logits = Engine(folder, precision, f"emulate:{name}").network(precision)
    net.graph.output(logits)
    return plan_for(net.graph, name, merges_weights=merges_weights)


@pytest.mark.parametrize(("name", "weights"), [*product(["sm_89", "sm_90a"], ["int4_g128", "bf16"]), ("sm_90a", "f16")])
def test_a_decode_step_takes_seven_kernels_a_layer_and_no_more_memory(llama_8b, name, weights):
    merged, apart = (plan_of(llama_8b, name, Precision.parse(weights), merges) for merges in (True, False))
    launches = sum(len(launches_at(group, DECODING, GPUS[name])) for group in merged.steps)
    assert launches == 7 * LAYERS + 2  # With the last norm and the head.

    def weight_bytes(plan):
        planes = (plane for decoder in plan.weights.values() for plane in decoder.planes)
        return sum(math.prod(plane.extents) * plane.dtype.nbytes for plane in planes)

    assert weight_bytes(merged) == weight_bytes(apart)


@pytest.mark.sweep
def test_explain_shows_the_merged_products(llama_8b):
    text = str(bl.explain(llama_8b, sizes={"tokens": 1}, weights="int4_g128", target="sm_90a"))
    assert "gate_proj.weight + " in text


@pytest.mark.sweep
@pytest.mark.parametrize(("name", "tokens"), [("sm_89", 2048), ("sm_90a", 2048)])
def test_merged_products_do_not_spill(llama_8b, name, tokens, tmp_path):
    plan, gpu = plan_of(llama_8b, name, Precision.parse("int4_g128")), GPUS[name]
    products = [group for group in plan.steps if isinstance(group, Contraction) and group.epilogue.section]
    for group in products[:2]:
        (launch,) = launches_at(group, {"tokens": tokens}, gpu)
        result = assemble(ptx_of(launch.kernel, gpu).code, name, tmp_path)
        assert result.spilled_bytes == 0 and "serializ" not in result.log, result.log


@pytest.mark.sweep
@pytest.mark.parametrize("name", GPUS)
def test_attention_with_its_neighbours_fused_does_not_spill(llama_8b, name, tmp_path):
    plan, gpu = plan_of(llama_8b, name, Precision.parse("int4_g128")), GPUS[name]
    attention = next(group for group in plan.steps if isinstance(group, Attention))
    for tokens in (1, 2048):
        (launch,) = launches_at(attention, DECODING | {"tokens": tokens}, gpu)
        result = assemble(ptx_of(launch.kernel, gpu).code, name, tmp_path)
        assert result.spilled_bytes == 0 and "HMMA" in result.sass, result.log


@sweep_over(
    ("target", "rows", "weights", "activations"),
    [(NEWEST, 11, "int4_g32", "f16"), (GPU_TARGETS[0], 2, "f32", "f32"), (GPU_TARGETS[0], 3, "f32", "tf32")],
)
def test_merged_constants_give_numpys_results(target, rows, weights, activations):
    """A gated pair of an odd width, a rotation and a plain copy, as one kernel."""
    g, tokens = Graph(), Size("tokens")
    x, positions, turns = array("x", f32, tokens, 64), array("positions", i64, tokens), array("turns", f32, rows, 6)
    matrices = [array("w", f32, width, 64) for width in (21, 18, 21, 5)]
    gate, keys, up, plain = (nn.linear(g, x, w) for w in matrices)
    outputs = nn.swiglu(g, gate, up), nn.rotate(g, nn.reshape_rows(g, keys, 3, 6), positions, turns, 0, 3), plain
    given = Lowering(matrices, weights=weight_format(weights), activations=activation_format(activations))
    arrays = {g.output(y): np.empty((rows, *map(static, y.shape[1:])), np.float32) for y in outputs}
    compiled = compile_graph(g, "layer", find_target(target), given)
    compiled.prepare(constants := {w: normal(*w.extents, seed=seed) / 8 for seed, w in enumerate(matrices)})
    inputs = {x: normal(rows, 64), positions: np.arange(rows)[::-1].copy(), turns: normal(rows, 6)}
    compiled(arrays | inputs, 1)

    gate, keys, up, plain = (inputs[x] @ decode(encode(w, given.weights)).T for w in constants.values())
    turned = (keys.reshape(rows, 3, 2, 3) * np.array([[1], [1j]])).sum(2)
    turned *= (inputs[turns][::-1, :3] + 1j * inputs[turns][::-1, 3:])[:, None]
    expected = gate / (1 + np.exp(-gate)) * up, np.concatenate([turned.real, turned.imag], axis=2), plain
    for y, values in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(arrays[y], values, atol=1e-5 if activations == "f32" else 1e-2)
    assert len(plan_for(g, target, constants=matrices, weights=given.weights, activations=given.activations).steps) == 2
    if (device := device_of(find_target(target))).gpu.is_emulated:
        assert not device.history[-1][1].conflicted()


@sweep_over(("activations", "name"), [("int8", "sm_89"), ("nvfp4", "sm_120a")])
def test_a_norm_finds_its_rows_scales_and_rounds_by_them_in_one_kernel(activations, name):
    g, x, gain = Graph(), array("x", f32, Size("rows"), 256), array("gain", f32, 256)
    w, values = array("w", f32, 32, 256), normal(3, 256) * np.float32([[1], [9], [0.1]])
    y = g.output(nn.linear(g, nn.rms_norm(g, x, gain, 1), w))
    given = {"constants": [w], "weights": weight_format(activations), "activations": activation_format(activations)}
    first = plan_for(g, name, **given).steps[0].name
    assert first.startswith("inverse_rms + ") and first.endswith("values")

    compiled = compile_graph(g, "layer", find_target(f"emulate:{name}"), Lowering(**given))
    compiled.prepare({w: (matrix := normal(32, 256))})
    compiled({x: values, gain: np.ones(256, np.float32), y: (found := np.empty((3, 32), np.float32))}, 1)
    normed = values / np.sqrt(np.mean(values * values, axis=1, keepdims=True) + 1)
    rounded = np.vstack([decode(encode(row[None], given["activations"], "nearest")) for row in normed])
    np.testing.assert_allclose(found, rounded @ decode(encode(matrix, given["weights"])).T, atol=1e-3)


def test_independent_kernels_share_a_launch_and_a_later_write_waits_for_them():
    g, rows = Graph(), Size("rows")
    inputs = [array("x", f32, rows, width) for width in (3, 200, 5)]
    short, long = (g.output(nn.rms_norm(g, x, array("gain", f32, x.shape[1]), 0)) for x in inputs[:2])
    doubled = g.output(nn.add(g, inputs[2], inputs[2]))
    g.update(scatter(inputs[2].shape, lambda *at: inputs[2][at], lambda *at: lift(7, f32)))
    gains = {b: np.ones(b.extents, np.float32) for step in g.operations for b in step.reads if b.name == "gain"}
    assert [len(launches_at(each, {"rows": 300}, GPUS["sm_89"])) for each in plan_for(g, "sm_89").steps] == [1, 1]

    values = [normal(300, static(x.shape[1])) for x in inputs]
    arrays = {x: each.copy() for x, each in zip((*inputs, short, long, doubled), values * 2, strict=True)}
    compile_graph(g, "norms", find_target(NEWEST)).program(arrays | gains)
    for y, x in zip((short, long), values, strict=False):
        np.testing.assert_allclose(arrays[y], x / np.sqrt(np.mean(x * x, axis=1, keepdims=True)), rtol=1e-5)
    assert (arrays[doubled] == 2 * values[2]).all() and (arrays[inputs[2]] == 7).all()


@pytest.mark.sweep
def test_a_mixture_of_experts_has_its_gates_merged_and_gives_the_cpus_logits(tmp_path):
    folder = save_model(tmp_path, tiny_model("qwen3_moe", num_hidden_layers=1, mlp_only_layers=[]))
    options, tokens = {"weights": "int8", "activations": "f16"}, [5, 77, 200, 3, 41]
    names = [step.name for step in plan_of(folder, "sm_90a", Precision.parse(**options)).steps]
    assert sum("experts." in name for name in names) == 2
    expected = bl.LLM(folder, **options).logits(tokens)
    np.testing.assert_allclose(bl.LLM(folder, **options, target=NEWEST).logits(tokens), expected, atol=1e-2)


@pytest.mark.sweep
def test_a_model_whose_roundings_are_all_fused_gives_the_cpus_logits_and_tokens(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 1}
    folder, tokens = save_llama(tmp_path, attention_bias=True, initializer_range=0.08, **sizes), [5, 77, 200, 3, 41]
    options = {"weights": "int8_tensor", "activations": "f16"}
    assert len(plan_of(folder, "sm_90a", Precision.parse(**options)).steps) == 7 + 2
    on_cpu, on_gpu = (bl.LLM(folder, **options, target=target) for target in (None, NEWEST))
    np.testing.assert_allclose(on_gpu.logits(tokens), on_cpu.logits(tokens), atol=1e-2)
    sampling = {"max_tokens": 2, "temperature": 1, "top_k": 9, "seed": 1}
    assert on_gpu.generate(tokens, **sampling).tokens == on_cpu.generate(tokens, **sampling).tokens
