"""Rounding with error feedback, the allocation of formats, and `quantize --bits`."""

import itertools
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import bitlathe as bl
from bitlathe.backends.registry import backend_for
from bitlathe.formats.codec import decode
from bitlathe.formats.names import weight_format
from bitlathe.llm.calibration import compensation, fitting, sensitivity, workspace
from bitlathe.llm.calibration.allocation import PROBED, Choice, allocate, palette
from bitlathe.llm.calibration.compensation import Compensation
from bitlathe.llm.calibration.products import add_product
from bitlathe.llm.calibration.stages import Pipeline
from bitlathe.llm.engine import Engine
from bitlathe.llm.precision import Precision
from bitlathe.quantisers.encoder import encode
from bitlathe.quantisers.spread import on_normal_values
from bitlathe.targets.host import describe_target
from tests.support.arrays import normal
from tests.support.calibration import calibration_moments, staged
from tests.support.commands import command
from tests.support.families import save_model, tiny_model
from tests.support.gpus import GPU_TARGETS
from tests.support.models import save_llama
from tests.support.reference_models import TOKENS, reference
from tests.support.sampling import sweep_over

BITS = 4.6


def correlated_inputs(count, width):
    return normal(count, width, seed=1) @ (normal(width, width, seed=2) * np.exp(normal(width, 1, seed=3)))


def divergence(ours, theirs):
    ours, theirs = (torch.as_tensor(each).double().log_softmax(-1) for each in (ours, theirs))
    return (theirs.exp() * (theirs - ours)).sum(-1).mean().item()


@pytest.mark.parametrize("shape", [(5, 700, 3), (200, 130, 200)])
def test_a_product_is_added_in_place(shape):
    a, b, total = normal(shape[1], shape[0]).T, normal(*shape[1:], seed=1), normal(shape[0], shape[2], seed=2)
    expected = total + a.astype(float) @ b
    add_product(total, a, b, 2)
    np.testing.assert_allclose(total, expected, atol=2e-4)


@pytest.mark.parametrize(
    "name",
    [
        *("int3_g32", "uint4_g128", "q4_k", "nf4", "mxfp4", "nvfp4", "int4_g16x16", "ternary"),
        *("trellis3w5_h128", "trellis2w4_g32", "iq3_xxs", "iq2_s", "iq1_s"),
    ],
)
def test_compensation_lowers_the_error_on_inputs_that_it_has_not_seen(name):
    w, x, format = normal(40, 150), correlated_inputs(3000, 150), weight_format(name)
    x[:, 7] = 0  # A dead input makes the moment singular.
    compensated = Compensation(np.tril(x[:2000].T @ x[:2000]), format, 0.01, 2).encode(w, None, "w")
    ours, plain = (np.linalg.norm(x[2000:] @ (decode(each) - w).T) for each in (compensated, encode(w, format)))
    assert ours < 0.75 * plain


def test_compensation_is_optimal_brain_surgery(monkeypatch):
    """Column by column, with the inverse of what is left of H, as the method is defined."""
    monkeypatch.setattr(compensation, "_FLOOR", 0.01)
    monkeypatch.setattr(compensation, "_PIECE_ELEMENTS", 4 * 170)
    w, x, format = normal(6, 170), correlated_inputs(500, 170), weight_format("int4")
    moment = (x.T @ x).astype(float)
    ours = Compensation(moment, format, 0, 1).encode(w, "nearest", "w")
    moment += 0.01 * np.diag(moment).mean() * np.eye(170)
    left, moved, scales = list(np.argsort(-np.diag(moment))), w.astype(float), decode(ours.scale)[:, 0]
    while left:
        inverse = np.linalg.inv(moment[np.ix_(left, left)])
        error = moved[:, left[0]] - np.rint(moved[:, left[0]] / scales).clip(-8, 7) * scales
        moved[:, left] -= np.outer(error, inverse[0] / inverse[0, 0])
        left.pop(0)
    np.testing.assert_allclose(decode(ours), moved, atol=1e-6)


def test_a_correction_is_the_least_squares_change():
    x, change, channels = normal(900, 72), normal(10, 72, seed=1), np.exp(normal(72, seed=2) / 4)
    fitted = Compensation(x.T @ x, weight_format("trellis3w4_h8"), 0, 1, channels)
    np.testing.assert_allclose(fitted.correction((x @ change.T).T @ x), change, atol=0.03)


def test_calibration_sees_the_inputs_that_transformers_gives_each_layer(tiny, monkeypatch):
    monkeypatch.setattr(fitting.Fitter, "_emphases", None)
    model, seen = reference(tiny), {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, x, name=name: seen.update({f"{name}.weight": x[0][0].numpy()}))
    model(torch.tensor([TOKENS]))
    moments = calibration_moments(tiny, TOKENS, monkeypatch)
    assert moments.keys() == seen.keys()
    for name, x in seen.items():
        np.testing.assert_allclose(moments[name], np.tril(x.T @ x), atol=1e-4 * np.abs(moments[name]).max())


@sweep_over("name", ["deepseek_v3", "gemma4_text", "qwen3_next"])
def test_stages_give_the_logits_of_transformers(name, tmp_path):
    model = tiny_model(name)
    *_, (_, logits) = staged(save_model(tmp_path, model), TOKENS[:70])
    np.testing.assert_allclose(logits, model(torch.tensor([TOKENS[:70]])).logits[0].detach(), atol=2e-3)


def test_a_matrixs_sensitivity_is_the_divergence_that_pytorch_gives_it(tiny):
    name, model, pipeline = "model.embed_tokens.weight", reference(tiny), Pipeline(Engine(tiny, Precision()), 64, 32)
    (ours,) = sensitivity.divergences(pipeline, [TOKENS[:64], TOKENS[1:65]], {name}, PROBED, lambda _: None).values()
    exact, weight = model(torch.tensor([TOKENS[:64]])).logits[0, 32:], model.get_parameter(name)
    weight.copy_(bl.quantize(weight, PROBED, method="nearest").dequantize())
    assert ours == pytest.approx(divergence(model(torch.tensor([TOKENS[:64]])).logits[0, 32:], exact), rel=1e-2)


def test_the_allocation_is_the_best_of_all():
    formats = [weight_format(f"{name}_h128") for name in ("trellis2w4", "trellis3w4", "trellis4w5", "int6")]
    choices = {str(n): Choice([(rows, 64)], n % 2) for n, rows in enumerate((16, 16, 48, 32, 100))}
    divergences, most = dict(zip(choices, (1, 0.01, 0.3, 5, 0.2), strict=True)), 212 * 64 * 3.9

    def score(some):
        fits = sum(map(Choice.bits, choices.values(), some)) <= most
        errors = (on_normal_values(format.element).error for format in some)
        return np.dot([*errors], [*divergences.values()]) if fits else np.inf

    best = min(itertools.product(formats, repeat=5), key=score)
    assert tuple(allocate(choices, divergences, formats, most).values()) == best


def test_the_palette_depends_on_the_target_and_takes_slow_formats_only_to_reach_a_size():
    def names(target, bits):
        formats = palette(
            backend := backend_for(describe_target(target)), [Choice([(64, 4096)], False)], 0, 64 * 4096, bits
        )
        return {str(format.element): backend.streaming_share(format) > 1 for format in formats}

    assert all(names("znver3", 4.5).values()) and "trellis4w5" in names("znver3", 4.5)
    assert not names("znver3", 2.5)["trellis2w4"] and "trellis1w4" not in names("znver3", 2.5)
    assert names("znver5", 4.5) != names("znver3", 4.5) != names("sm_90a", 4.5)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
    folder = save_llama(
        tmp_path_factory.mktemp("source"), **sizes, max_position_embeddings=32, tie_word_embeddings=True
    )
    tensors = load_file(folder / "model.safetensors")
    for name in (name for name in tensors if "proj" in name):  # As in a trained model, a few columns are large.
        tensors[name] = tensors[name] * np.where(np.arange(tensors[name].shape[1]) % 16, 0.5, 3).astype(np.float32)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def sized(source, tmp_path_factory):
    result = command("quantize", source, "--bits", BITS, "--output", folder := tmp_path_factory.mktemp("out") / "model")
    assert result.exit_code == 0, result.output
    return folder


def weights_of(folder):
    tensors = Engine(folder, Precision()).network(Precision())[0].matrices
    return {matrix.name: stored.values(0, stored.shape[0], "") for matrix, stored in tensors.items()}


def test_a_model_has_its_bits_and_beats_one_as_large_with_no_calibration(source, sized):
    count = sum(parameter.numel() for parameter in reference(source).parameters())
    assert (
        BITS - 0.25 < 8 * sum(each.nbytes for each in load_file(sized / "model.safetensors").values()) / count <= BITS
    )
    assert [path.name for path in sized.parent.iterdir()] == ["model"]
    exact = bl.LLM(source).logits(TOKENS[:32])
    ours, plain = bl.LLM(sized).logits(TOKENS[:32]), bl.LLM(source, "int4_g32", head="int4_g32").logits(TOKENS[:32])
    assert divergence(ours, exact) < divergence(plain, exact)


@pytest.mark.parametrize("target", [None, pytest.param(GPU_TARGETS[0], marks=pytest.mark.sweep)])
def test_it_runs_as_transformers_does_on_its_decoded_weights(source, sized, target):
    model = reference(source)
    for name, values in weights_of(sized).items():
        model.get_parameter(name).copy_(torch.from_numpy(values))
    ours = bl.LLM(sized, activations="f32", cache="f32", target=target).logits(TOKENS[:9])
    np.testing.assert_allclose(ours, model(torch.tensor([TOKENS[:9]])).logits[0], atol=1e-4)


def test_it_is_saved_again_unchanged_and_widened_exactly(sized, tmp_path):
    bl.quantize_model(sized, tmp_path / "again")
    bl.quantize_model(sized, tmp_path / "wide", weights="f32")
    assert (tmp_path / "again/model.safetensors").read_bytes() == (sized / "model.safetensors").read_bytes()
    np.testing.assert_equal(weights_of(tmp_path / "wide"), weights_of(sized))


def test_an_interrupted_run_goes_on_where_it_stopped(source, sized, tmp_path, monkeypatch):
    def interrupting(activity, done, total):
        if activity == "Rounding" and done > 0.8 * total:
            raise KeyboardInterrupt

    monkeypatch.setattr(workspace, "_SECONDS_PER_BYTE", 0)
    with pytest.raises(KeyboardInterrupt):
        bl.quantize_model(source, tmp_path / "model", bits=BITS, progress=interrupting)
    assert [path.name for path in tmp_path.iterdir()] == ["model.unfinished"]
    reports = []
    bl.quantize_model(source, tmp_path / "model", bits=BITS, progress=lambda *report: reports.append(report))
    assert min(done / total for activity, done, total in reports if activity == "Rounding") > 0.6
    assert (tmp_path / "model/model.safetensors").read_bytes() == (sized / "model.safetensors").read_bytes()
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_folder_of_the_users_is_never_taken_for_unfinished_work(source, tmp_path):
    (tmp_path / "model.unfinished").mkdir()
    (tmp_path / "model.unfinished/mine.npz").write_text("mine")
    with pytest.raises(bl.BitlatheError, match="holds other files"):
        bl.quantize_model(source, tmp_path / "model", bits=BITS)
    assert (tmp_path / "model.unfinished/mine.npz").read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 0.9}, r"cannot have 0.9 bits a weight. Ask for 1\.\d+ to 9"),
        ({"bits": 40}, "cannot have 40 bits"),
        ({"bits": float("nan")}, "cannot have nan bits"),
        ({"bits": "3"}, "Use a number"),
        ({"bits": 2, "head": "f16"}, "cannot have 2 bits"),
        ({"bits": 4, "weights": "int4"}, "Leave out --weights"),
        ({"bits": 4, "target": "z80"}, "unknown target"),
        ({"weights": "int4", "target": "znver5"}, "only guides --bits"),
    ],
)
def test_an_impossible_request_is_refused_before_any_work(source, tmp_path, options, message):
    with pytest.raises(bl.BitlatheError, match=message):
        bl.quantize_model(source, tmp_path / "model", **options)
    assert not any(tmp_path.iterdir())


def test_a_damaged_trellis_in_a_saved_model_is_noticed(sized, tmp_path):
    path = shutil.copytree(sized, tmp_path / "model") / "model.safetensors"
    with safe_open(path, "np") as file:
        metadata = file.metadata()
    assert metadata["bitlathe.version"] == "3"
    metadata["bitlathe.formats"] = re.sub(r'"trellis":\[-?\d+', '"trellis":[77', metadata["bitlathe.formats"])
    save_file(load_file(path), path, metadata)
    with pytest.raises(bl.BitlatheError, match="trellis does not match its digest, so it is damaged"):
        bl.LLM(tmp_path / "model")


@sweep_over("name", ["mixtral", "deepseek_v3"])
def test_experts_and_latents_get_a_size_too(name, tmp_path):
    folder = save_model(tmp_path / "source", tiny_model(name, max_position_embeddings=32))
    bl.quantize_model(folder, tmp_path / "model", bits=7, weights={"o_proj": "int8_g32"}, target="znver5")
    ours, exact = (bl.LLM(each, activations="f32").logits(TOKENS[:32]) for each in (tmp_path / "model", folder))
    assert divergence(ours, exact) < divergence(bl.LLM(folder, "int4_g32").logits(TOKENS[:32]), exact)
    formats = Engine(tmp_path / "model", Precision()).network(Precision())[0].matrices
    assert {str(matrix.format) for matrix in formats if "o_proj" in matrix.name} == {"int8_g32"}
