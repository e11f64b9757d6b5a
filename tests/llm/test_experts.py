"""What the commands do with a mixture of experts, of which one is never chosen."""

import json

import numpy as np
import pytest
import torch

import bitlathe as bl
from bitlathe.llm.calibration import fitting
from bitlathe.llm.engine import Engine
from bitlathe.llm.precision import Precision
from bitlathe.llm.weights import wanted_tensors
from tests.support.c_callers import CALLER, GENERATOR
from tests.support.calibration import calibration_moments
from tests.support.commands import command
from tests.support.families import save_model, tiny_model
from tests.support.models import TEXT
from tests.support.reference_models import reference_logits
from tests.support.toolchains import toolchain

TOKENS = np.random.default_rng(0).integers(256, size=80).tolist()
EXPERT, UNREACHED = "model.layers.0.mlp.experts.{}.{}_proj.weight", 5
sweep = pytest.mark.sweep


def model(**changes):
    own = tiny_model("gpt_oss", **changes)
    for layer in own.model.layers:
        layer.mlp.router.bias[UNREACHED] = -1e4
    return own


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("experts"), model())
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    return folder


def matrices(source):
    tensors = wanted_tensors(Engine(source, Precision()).network(Precision())[0])
    return {name: each.values(0, each.shape[0], name) for name, each in tensors.items()}


def test_an_expert_is_calibrated_on_the_rows_that_transformers_routes_to_it(folder, monkeypatch):
    reference, seen = model(), []
    reference.model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, given: seen.extend(given[:2]))
    reference(torch.tensor([TOKENS]))
    assert UNREACHED not in seen[1] and len(seen[1].unique()) > 2
    monkeypatch.setattr(fitting, "_PRIOR_ROWS", 0)
    (x, chosen), names = seen, [EXPERT.format(expert, "gate") for expert in range(6)]
    moments = calibration_moments(folder, TOKENS, monkeypatch)
    for expert, moment in enumerate(map(moments.get, names)):
        rows = x[(chosen == expert).any(1)].numpy()
        np.testing.assert_allclose(moment, np.tril(rows.T @ rows), atol=1e-3)


@sweep
def test_calibration_helps_and_leaves_an_unreached_expert_no_worse_than_rounding(folder, tmp_path):
    options = ["--weights", "int4_g32", "--calibrate", folder / "text.txt"]
    command("quantize", folder, *options, "--output", tmp_path / "saved")
    original, saved = matrices(folder), matrices(tmp_path / "saved")
    for name in (EXPERT.format(UNREACHED, part) for part in ("gate", "up", "down")):
        plain = bl.quantize(original[name], "int4_g32").dequantize()
        assert np.linalg.norm(saved[name] - original[name]) < 1.1 * np.linalg.norm(plain - original[name])
    scoring = ["eval", folder, "--text", folder / "text.txt", "--windows", 3, "--window-tokens", 100, "--json"]
    plain, calibrated = (json.loads(command(*scoring, *each).stdout) for each in (options[:2], options))
    assert calibrated[1]["kl_divergence"] < plain[1]["kl_divergence"]
    assert plain[0]["megabytes"] == pytest.approx(4e-6 * model().num_parameters())


@sweep
@pytest.mark.parametrize("format", ["nvfp4", "fp8_e4m3_g128x128", "uint4_g32"])
def test_each_expert_is_rounded_alone_and_saved_as_it_runs(format, tmp_path):
    reference, weights = model(intermediate_size=48), {"experts": format}
    reference.model.layers[0].mlp.experts.down_proj[1] *= 1e-3  # So that one scale for all would show.
    source = save_model(tmp_path / "source", reference)
    for experts in (layer.mlp.experts for layer in reference.model.layers):
        for matrix in (*experts.gate_up_proj[..., ::2], *experts.gate_up_proj[..., 1::2], *experts.down_proj):
            matrix.copy_(bl.quantize(matrix.T, format).dequantize().T)
    exact = {"activations": "f32", "cache": "f32"}
    logits = bl.LLM(source, weights, **exact).logits(TOKENS)
    np.testing.assert_allclose(logits, reference_logits(reference, TOKENS), atol=1e-4)
    command("quantize", source, "--weights", f"experts={format}", "--output", tmp_path / "saved")
    np.testing.assert_array_equal(bl.LLM(tmp_path / "saved", **exact).logits(TOKENS), logits)


def test_experts_of_one_layer_in_two_formats_are_refused(folder):
    with pytest.raises(bl.BitlatheError, match=r"experts\.2\.up_proj\.weight in int8, .* one format for them all"):
        bl.LLM(folder, {"experts.2.up_proj": "int8"})


@sweep
def test_an_export_has_pythons_logits(folder, tmp_path):
    tools = toolchain("znver3")
    options = ["--weights", "int4_g32", "--sizes", "context=100", "--target", "znver3"]
    command("export", folder, "--output", tmp_path / "net", *options)
    (tmp_path / "input").write_bytes(np.array(TOKENS).tobytes())
    tools.build(tmp_path, CALLER % GENERATOR, "net.o")
    result = tools.run(tmp_path, "net.weights", 3)
    expected = bl.LLM(folder, "int4_g32", target="emulate:znver3").logits(TOKENS)[76:]
    np.testing.assert_array_equal(np.frombuffer(result.stdout, np.float32).reshape(4, -1), expected)


@pytest.mark.parametrize("target", [None, pytest.param("sm_89", marks=sweep)])
def test_explain_counts_only_the_chosen_experts(folder, target):
    kernels = bl.explain(folder, weights="int4_g32", sizes={"tokens": 1}, target=target).to_dict()["kernels"]
    loops = [kernel["loops"] for kernel in kernels if "experts.down_proj" in kernel["name"]]
    assert loops == 2 * [{"run": 2, "m": 1, "n": 64, "k": 64}]  # The last layer takes only the rows that are wanted.
