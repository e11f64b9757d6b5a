"""LoRA adapters, written by PEFT, give the logits that they give in PEFT."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from typer.testing import CliRunner

import bitlathe as bl
from bitlathe.checkpoints.locate import locate
from bitlathe.cli.commands import app
from bitlathe.formats.codec import decode
from bitlathe.llm.calibration.compensation import Compensation
from bitlathe.llm.models import read_architecture
from bitlathe.progress import silent
from tests.support import small_models as small
from tests.support.arrays import normal
from tests.support.models import edit_json, save_llama
from tests.support.sampling import sweep_over

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, about embeddings.

TOKENS = [5, 257, 17, 3, 200, 5, 90]
TIED = {"tie_word_embeddings": True}
GPT2 = {"model_type": "gpt2", "bos_token_id": 256}


def train(base, folder, vocabulary=None, **settings):
    """Save an adapter of noise, and return the logits that it gives."""
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    torch.manual_seed(1)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "up_proj"]} | settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
        model.save_pretrained(folder)
        return model.eval()(torch.tensor([TOKENS])).logits[0].numpy()


def assert_logits(model, expected, **options):
    np.testing.assert_allclose(bl.LLM(model, **options).logits(TOKENS), expected, atol=5e-4)


PATTERNS = {"rank_pattern": {"up_proj": 2, r"0\..*proj": 3}, "alpha_pattern": {"1.self_attn.q_proj": 20, "v_proj": 1}}
CASES = {
    "rslora and patterns": ({}, {"target_modules": "all-linear", "use_rslora": True, **PATTERNS}),
    "embedding and head": ({}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "whole modules": ({}, {"modules_to_save": ["lm_head", "norm"]}),
    "biases": ({"attention_bias": True}, {"target_modules": ["v_proj"], "bias": "all", "lora_bias": True}),
    "conv1d": (GPT2, {"target_modules": ["c_attn", "wte"], "fan_in_fan_out": True, "modules_to_save": ["c_proj"]}),
    "tied embedding": (TIED, {"target_modules": ["embed_tokens"]}),
    "tied head": (TIED, {"modules_to_save": ["lm_head"]}),
    "kept tied": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "kept tied whole": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "resized": (TIED, {"vocabulary": 264}),
    "resized and adapted": (TIED, {"vocabulary": 264, "target_modules": ["embed_tokens"]}),
    "resized and trained": (TIED, {"vocabulary": 264, "modules_to_save": ["embed_tokens", "lm_head"]}),
}


@sweep_over(("config", "settings"), CASES.values(), ids=CASES)
def test_an_adapter_alone_gives_pefts_logits(config, settings, tmp_path):
    expected = train(save_llama(tmp_path / "base", **config), tmp_path / "adapter", **settings)
    assert_logits(tmp_path / "adapter", expected)


def test_gpt2_with_no_prefix_takes_an_adapter(tmp_path):
    base = save_llama(tmp_path, **GPT2)
    tensors = {name.removeprefix("transformer."): w for name, w in load_file(base / "model.safetensors").items()}
    save_file(tensors, base / "model.safetensors")
    assert_logits(base, train(base, base, target_modules=["c_fc"], fan_in_fan_out=True))


def test_an_adapter_beside_the_weights_is_merged_afresh_when_it_changes(tiny, tiny_copy):
    plain = bl.LLM(tiny_copy).logits(TOKENS)
    expected = train(tiny, tiny_copy)
    edit_json(tiny_copy / "adapter_config.json", base_model_name_or_path="/moved/away")
    assert_logits(tiny_copy, expected)
    assert np.abs(expected - plain).max() > 0.1
    edit_json(tiny_copy / "adapter_config.json", lora_alpha=1e-9)
    assert_logits(tiny_copy, plain)
    assert_logits(tiny_copy, train(tiny, tiny_copy, target_modules=["o_proj"]))


def test_a_saved_model_holds_the_merged_weights_and_the_adapters_template(tiny, tmp_path):
    expected = train(tiny, adapter := tmp_path / "adapter", vocabulary=264)
    (adapter / "chat_template.jinja").write_text("{{ eos_token }}{{ messages[0].content }}")
    CliRunner().invoke(app, ["quantize", str(adapter), "--output", str(tmp_path / "out")], catch_exceptions=False)
    shutil.rmtree(adapter)
    assert_logits(tmp_path / "out", expected)
    llm, options = bl.LLM(tmp_path / "out"), {"max_tokens": 1, "logprobs": 1}
    assert (
        llm.chat([{"role": "user", "content": "a"}], **options).logprobs == llm.generate("<|end|>a", **options).logprobs
    )


def test_a_sum_is_not_rounded_to_the_bases_type_on_its_way_to_another(tmp_path):
    expected = train(save_llama(tmp_path / "base", "bfloat16"), tmp_path / "adapter")
    assert_logits(tmp_path / "adapter", expected, weights="f32")


def test_calibration_starts_from_the_unrounded_sum(tmp_path, monkeypatch):
    train(base := save_llama(tmp_path / "base", "bfloat16"), adapter := tmp_path / "adapter")
    (text := tmp_path / "text.txt").write_text("Some words to calibrate on.")
    given, encode = {}, Compensation.encode
    monkeypatch.setattr(Compensation, "encode", lambda self, w, *r: encode(self, given.setdefault(r[-1], w), *r))
    arguments = ["quantize", str(adapter), "--weights=int4_g32", f"--calibrate={text}", f"--output={tmp_path}/out"]
    CliRunner().invoke(app, arguments, catch_exceptions=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    merged = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().state_dict()
    name = "model.layers.0.mlp.up_proj.weight"
    np.testing.assert_allclose(given[name].astype(np.float32), merged[name], atol=1e-6)


def test_a_save_neither_merges_an_adapter_twice_nor_replaces_its_base(tiny, tmp_path):
    def save(model, output, *options):
        CliRunner().invoke(app, ["quantize", str(model), "--output", str(output), *options], catch_exceptions=False)

    save(tiny, base := tmp_path / "base")
    train(tiny, adapter := tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(base))
    for options in (["--weights=int8"], ["--weights=f32"], []):  # In any format, the merge would replace the base.
        with pytest.raises(bl.BitlatheError, match="the model being read"):
            save(adapter, base, *options)
    shutil.copytree(adapter, base, dirs_exist_ok=True)
    with pytest.raises(bl.BitlatheError, match="holds an adapter"):
        save(base, base)


def test_an_adapter_on_the_hub_goes_on_the_base_that_it_names(tiny, tmp_path, hub):
    expected = train(tiny, remote := tmp_path / "remote")
    shutil.copytree(merged := save_llama(tmp_path / "merged", initializer_range=0.3), remote, dirs_exist_ok=True)
    edit_json(remote / "adapter_config.json", base_model_name_or_path="owner/base", revision="v2")
    hub.publish("owner/adapter", remote)
    hub.publish("owner/base", merged)
    hub.publish("owner/base", tiny, "v2")
    assert_logits("owner/adapter", expected)
    assert hub.fetched.count("model.safetensors") == 1


def test_a_quantised_base_in_act_order_is_merged_in_the_models_own_order(tmp_path):
    settings, parts = small.QUANTISED[0]
    parts = parts | {"qweight": np.random.default_rng(0).integers(2**31, size=(4, 32), dtype="i4")}
    tensors = {name: w for name, w in small.TENSORS.items() if not name.startswith(small.UP)}
    small.write_folder(tmp_path, tensors | {f"{small.UP}.{name}": part for name, part in parts.items()})
    edit_json(tmp_path / "config.json", quantization_config=settings)
    a, b = normal(2, 32), normal(32, 2, seed=1)
    save_file({f"{small.UP}.lora_A.weight": a, f"{small.UP}.lora_B.weight": b}, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 4}))
    codes = (parts["qweight"][:, None] >> 4 * np.arange(8)[:, None] & 15).reshape(32, 32).T
    zeros = np.where(np.arange(32) % 8 == 0, 2, 1)[:, None]  # A word of 1, and version 1 stores each minus one.
    merged = locate(tmp_path, read_architecture, silent).tensors.find(f"{small.UP}.weight", (32, 32))
    assert merged.order is None
    np.testing.assert_allclose(decode(merged.read(3, 20)), (codes - zeros + 2 * b @ a)[3:20], rtol=1e-3, atol=1e-4)


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    train(tiny, folder := tmp_path_factory.mktemp("adapter"))
    return folder


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type to 'IA3'"),
        ({"use_dora": True}, "use_dora to True"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights to 'pissa'"),
        ({"layer_replication": [[0, 1], [0, 2]]}, "layer_replication"),
        ({"a_later_variant": {"on": 1}}, "a_later_variant"),
        ({"r": 5}, r"shapes \[\(4, 72\), \(101, 4\)\].*imply \[\(5, 72\)"),
        ({"rank_pattern": {"(": 2}}, "regular expressions"),
        ({"alpha_pattern": {f"x{{{2**64}}}": 2}}, "regular expressions"),
        ({"alpha_pattern": {"(" * 2000: 2}}, "regular expressions"),
        ({"base_model_name_or_path": "/moved/away"}, "the base model that .* no folder or file"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path is None"),
        (lambda m: edit_json(m / "adapter_config.json", base_model_name_or_path=str(m)), "no adapter of its own"),
        (lambda m: (m / "adapter_config.json").unlink(), "adapter_config.json is missing"),
        (lambda m: (m / "adapter_model.safetensors").rename(m / "adapter_model.bin"), "must be safetensors"),
        (lambda m: save_file({"score.weight": normal(2, 72)}, m / "adapter_model.safetensors"), "score.weight"),
    ],
)
def test_another_kind_of_adapter_is_refused_by_name(change, message, adapter, tmp_path):
    folder = shutil.copytree(adapter, tmp_path / "adapter")
    change(folder) if callable(change) else edit_json(folder / "adapter_config.json", **change)
    with pytest.raises(bl.BitlatheError, match=message):
        bl.LLM(folder)
