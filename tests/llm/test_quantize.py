"""Formats by pattern, calibration, and the `quantize` and `eval` commands."""

import json
import re

import numpy as np
import pytest
import torch

import bitlathe as bl
from bitlathe.formats.format import BUILT_IN, F16, F32
from bitlathe.llm.engine import Engine
from bitlathe.llm.precision import Precision, Role
from tests.support.commands import bitlathe, command
from tests.support.models import TEXT, save_llama
from tests.support.reference_models import TOKENS, reference

MIXED = {"*": "int4_g32", "down_proj": "q6_k", "layers.0.*.[qk]_proj": "fp8_e4m3"}


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_bytes(TEXT.encode())
    return tmp_path / "text.txt"


def formats_of(model, precision):
    return {matrix.name: str(matrix.format) for matrix in Engine(model, precision).network(precision)[0].matrices}


def test_each_matrix_takes_the_first_pattern_that_matches_it(tiny):
    formats = formats_of(tiny, Precision.parse(MIXED))
    assert formats["model.layers.1.mlp.down_proj.weight"] == "q6_k"
    assert [name for name in formats if formats[name] == "fp8_e4m3"] == [
        f"model.layers.0.self_attn.{which}_proj.weight" for which in "qk"
    ]
    assert (formats["model.layers.1.self_attn.q_proj.weight"], formats["lm_head.weight"]) == ("int4_g32", "int8_g32")
    named = formats_of(tiny, Precision.parse({"lm_head": "int5_g32", "*.weight": "nf4"}))
    assert (named["lm_head.weight"], named["model.layers.0.mlp.up_proj.weight"]) == ("int5_g32", "nf4_g64")
    with pytest.raises(bl.BitlatheError, match="'dwon_proj' matches no matrix"):
        bl.LLM(tiny, {"dwon_proj": "int8"})


def test_a_saved_model_gives_the_logits_of_the_one_that_was_quantised(tiny, tmp_path):
    values = [-1, -0.55, -0.27, 0, 0.2, 0.42, 0.68, 1]
    (tmp_path / "own.json").write_text(json.dumps({"element": values, "group": 32}), encoding="utf-8-sig")
    weights = f"int4_g32,down_proj={tmp_path / 'own.json'}"
    result = bitlathe("quantize", tiny, "--weights", weights, "--output", tmp_path / "saved")
    assert result.returncode == 0 and re.search(r"wrote .*saved: [\d.]+ MB", result.stderr), result.stderr
    direct = bl.LLM(tiny, {"*": "int4_g32", "down_proj": bl.Format(bl.Table(values), group=32)})
    np.testing.assert_array_equal(bl.LLM(tmp_path / "saved").logits(TOKENS), direct.logits(TOKENS))


def test_calibration_does_not_depend_on_line_ends(tiny, text, tmp_path):
    def calibrated(name):
        command("quantize", tiny, "--weights", "int4_g32", "--calibrate", text, "--output", tmp_path / name)
        return (tmp_path / name / "model.safetensors").read_bytes()

    plain = calibrated("plain")
    text.write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    assert calibrated("windows") == plain


def test_eval_gives_the_figures_that_pytorch_does(tiny, text, tmp_path):
    options = ["--text", text, "--windows", 3, "--window-tokens", 100, "--json", "--weights", "int4_g32"]
    original, quantised = json.loads(command("eval", tiny, *options, "--plot", tmp_path / "plot.svg").stdout)
    (calibrated,) = json.loads(command("eval", tiny, *options, "--calibrate", text).stdout)[1:]

    engine, llm = Engine(tiny, Precision()), bl.LLM(tiny, "int4_g32")
    ids = [token for letter in TEXT for token in engine.tokenizer.encode(letter)]  # So that <|end|> is just text.
    windows = torch.tensor(ids[:300]).reshape(3, 100)
    theirs = reference(tiny)(windows).logits[:, 50:-1].log_softmax(2)
    ours = torch.stack([torch.from_numpy(llm.logits(window)) for window in windows])[:, 50:-1].log_softmax(2)
    for score, predictions in ((original, theirs), (quantised, ours)):
        loss = torch.nn.functional.nll_loss(predictions.transpose(1, 2), windows[:, 51:])
        assert score["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-3)
    divergence = torch.nn.functional.kl_div(ours, theirs, log_target=True, reduction="none").sum(2).mean()
    assert quantised["kl_divergence"] == pytest.approx(divergence.item(), rel=1e-3)
    assert quantised["top_token_agreement"] == pytest.approx((ours.argmax(2) == theirs.argmax(2)).float().mean().item())
    assert original["megabytes"] == pytest.approx(4e-6 * reference(tiny).num_parameters())
    assert calibrated["kl_divergence"] < quantised["kl_divergence"] / 2
    assert "int4_g32" in (tmp_path / "plot.svg").read_text()


def test_eval_takes_a_list(tiny, text):
    lines = command("eval", tiny, "--text", text, "--weights", "f32,int4_g32,up_proj=f32").stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["weights", "f32,", "f32", "int4_g32,up_proj=f32"]
    assert lines[2].split()[4:6] == ["0.0000", "100.0%"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("quantize --output out --weights int4,int8", "two formats for every layer"),
        ("quantize --output out --weights nothing=int8", "matches no matrix"),
        ("quantize --output out --weights text.txt.json", "cannot read text.txt.json"),
        ("quantize --output out --weights int4 --method best", "unknown method"),
        ("quantize --output out --calibrate text.txt", "nothing to quantise"),
        ("quantize --output out --weights int4 --calibrate none.txt", "cannot read none.txt"),
        ("quantize --output out --weights int4 --calibrate empty.txt", "only 0 tokens"),
        ("quantize --output out --weights f16 --calibrate text.txt", "nothing to calibrate"),
        ("quantize --output out --weights layers.[7,8].mlp=int8", "matches no matrix"),
        ("quantize --output . --weights int4", "holds files"),
        ("eval --text latin.txt", "not UTF-8"),
        ("eval --text text.txt --plot plot.png", "nothing to compare"),
        ("eval --text text.txt --weights int4 --plot plot.bmp", "one of the endings"),
        ("eval --text text.txt --weights int4,int44", "integers of 44 bits"),
    ],
)
def test_a_mistake_is_refused_and_writes_nothing(arguments, message, tiny, text, monkeypatch):
    monkeypatch.chdir(text.parent)
    (text.parent / "empty.txt").touch()
    (text.parent / "latin.txt").write_bytes("café au lait".encode("latin-1"))
    with pytest.raises(bl.BitlatheError, match=message):
        command(*arguments.split(), tiny)
    assert sorted(path.name for path in text.parent.iterdir()) == ["empty.txt", "latin.txt", "text.txt"]


@pytest.mark.parametrize("weights", [*(name for name in BUILT_IN if name != "f32"), "fp8_e4m3", "int8", "int8_tensor"])
def test_the_default_head_is_finer_than_the_layers(weights):
    """At least as fine as int8 by rows, and f16 where the head's input has outliers."""
    precision, w = Precision.parse(weights), np.random.default_rng(0).standard_t(4, (64, 512))

    def error(format):
        return np.linalg.norm(bl.quantize(w, format).dequantize() - w)

    assert error(precision.of_weight("lm_head.weight", F32, Role.HEAD)) <= min(error("int8"), error(weights))
    assert precision.of_weight("lm_head.weight", F32, Role.FRAGILE_HEAD) == F16


def test_gpt2_keeps_its_head_in_f16(tmp_path):
    formats = formats_of(save_llama(tmp_path, model_type="gpt2"), Precision.parse("fp8_e4m3"))
    assert (formats["transformer.wte.weight"], formats["transformer.h.0.mlp.c_fc.weight"]) == ("f16", "fp8_e4m3")
