"""Each family's tiny checkpoint against transformers."""

import shutil
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import bitlathe as bl
from bitlathe.llm.engine import Engine
from bitlathe.llm.limits import Limits
from bitlathe.llm.precision import Precision
from bitlathe.llm.sampling import Sampling
from bitlathe.llm.timing import streamed_bytes
from bitlathe.llm.weights import wanted_tensors
from bitlathe.targets.host import host
from tests.support.c_callers import CALLER, GENERATOR
from tests.support.commands import command
from tests.support.families import FAMILIES, WRAPPED, save_model, tiny_model, wrapped_model
from tests.support.gpus import GPU_TARGETS
from tests.support.reading import opened, values
from tests.support.reference_models import reference_logits
from tests.support.sampling import sweep_over
from tests.support.toolchains import toolchain

TOKENS = np.random.default_rng(0).integers(256, size=150).tolist()  # Past every window, and over several pages.


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: save_model(tmp_path_factory.mktemp("model"), tiny_model(name)))


@sweep_over("name", FAMILIES)
def test_logits_match_transformers_and_have_the_same_bits_when_decoded(name, saved):
    logits = bl.LLM(saved(name), threads=2).logits(TOKENS)
    np.testing.assert_allclose(logits, reference_logits(tiny_model(name), TOKENS), atol=1e-4, rtol=0)
    decoding = Engine(saved(name), Precision(), threads=1, limits=Limits(step_tokens=1))
    np.testing.assert_array_equal(decoding.logits(TOKENS), logits)


def tensors_of(folder, precision):
    return wanted_tensors(Engine(folder, precision).network(precision)[0])


@sweep_over("name", FAMILIES)
def test_a_saved_model_has_the_weights_of_one_that_is_quantised_as_it_loads(name, saved, tmp_path):
    assert command("quantize", saved(name), "--weights", "int4_g32", "--output", tmp_path / "out").exit_code == 0
    direct, loaded = tensors_of(saved(name), Precision.parse("int4_g32")), tensors_of(tmp_path / "out", Precision())
    assert direct.keys() == loaded.keys()
    for key, stored in direct.items():
        np.testing.assert_array_equal(values(loaded[key]), values(stored))
        if key.endswith(("mlp.gate.weight", ".down_proj.weight")):
            assert str(loaded[key].format) == ("int4_g32" if "down_proj" in key else "f32")


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["deepseek_v3", "gemma4_text"])
def test_a_quantised_model_is_near_its_source_and_has_the_same_bits_once_saved(name, saved, tmp_path):
    logits, expected = bl.LLM(saved(name), "int8_g32").logits(TOKENS), reference_logits(tiny_model(name), TOKENS)
    assert np.median(np.abs(logits - expected)) < 0.05 * expected.std()  # A few tokens may take other experts.
    command("quantize", saved(name), "--weights", "int8_g32", "--output", tmp_path / "out")
    np.testing.assert_array_equal(bl.LLM(tmp_path / "out").logits(TOKENS), logits)


@pytest.mark.sweep
def test_latent_attention_follows_the_format_of_its_expansion(saved):
    exact, rounded = (bl.LLM(saved("deepseek_v3"), {"kv_b_proj": each}).logits(TOKENS) for each in ("int8", "int3"))
    assert not np.array_equal(exact, rounded)  # Both are held as f16, so the disk cache must tell them apart.


@sweep_over(
    ("name", "large", "small"),
    [
        ("olmo2", "self_attn.v_proj", "self_attn.o_proj"),
        ("deepseek_v3", "self_attn.kv_a_layernorm", "self_attn.kv_b_proj"),
    ],
)
def test_values_of_any_magnitude_survive_an_f16_cache(name, large, small, tmp_path):
    model = tiny_model(name)
    model.model.layers[1].get_submodule(large).weight *= 2.0**20
    model.model.layers[1].get_submodule(small).weight /= 2.0**20
    logits = bl.LLM(save_model(tmp_path, model), cache="f16").logits(TOKENS)
    np.testing.assert_allclose(logits, reference_logits(model, TOKENS), atol=0.02)


def test_a_token_streams_only_its_own_experts(saved):
    net = Engine(saved("granitemoe"), Precision()).network(Precision())[0]
    attention, router, expert, head = 2 * 64 * (64 + 32), 6 * 64, 3 * 64 * 64, 258 * 64
    batcher = SimpleNamespace(runner=SimpleNamespace(net=net))
    assert streamed_bytes(batcher) == 4 * (2 * (attention + router + 2 * expert) + head)


def greedy(model, prompt, count):
    """With no cache, each token and its log-probability."""
    tokens, logprobs = list(prompt), []
    for _ in range(count):
        best = model(torch.tensor([tokens])).logits[0, -1].log_softmax(0).max(0)
        tokens.append(best.indices.item())
        logprobs.append(best.values.item())
    return tokens[len(prompt) :], logprobs


@sweep_over("name", ["phi3 long", "gemma4_text", "granitemoe"])
def test_sequences_that_run_together_match_transformers_and_themselves_alone(name, saved):
    """They share prefixes, one outgrows LongRoPE's short context, and most chunks have no token that is picked."""
    prompts, sampling = [TOKENS[:97], TOKENS[:70], TOKENS[:120], TOKENS[5:9]], Sampling(6, ignore_eos=True, logprobs=1)
    engine, together = Engine(saved(name), Precision(), limits=Limits(step_tokens=23)), [[] for _ in prompts]
    for piece in engine.stream(engine.replies(prompts, sampling)):
        together[piece.index] += piece.logprobs
    llm, model = bl.LLM(saved(name), threads=1), tiny_model(name)
    for prompt, logprobs in zip(prompts, together, strict=True):
        alone, (tokens, expected) = (
            llm.generate(prompt, max_tokens=6, ignore_eos=True, logprobs=1),
            greedy(model, prompt, 6),
        )
        assert (alone.tokens, alone.logprobs) == (tokens, logprobs)
        np.testing.assert_allclose(
            [each[token] for each, token in zip(logprobs, tokens, strict=True)], expected, atol=1e-4
        )


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["deepseek_v3", "gemma4_text"])
def test_a_gpu_matches_transformers(name, saved):
    logits = bl.LLM(saved(name), target=GPU_TARGETS[0]).logits(TOKENS[:3])
    np.testing.assert_allclose(logits, reference_logits(tiny_model(name), TOKENS[:3]), atol=1e-4, rtol=0)


@sweep_over("name", WRAPPED)
def test_the_text_model_inside_one_with_a_vision_tower_runs_and_refuses_images(name, tmp_path):
    model = wrapped_model(name)
    llm = bl.LLM(folder := save_model(tmp_path / "model", model))
    np.testing.assert_allclose(llm.logits(TOKENS), reference_logits(model, TOKENS), atol=1e-4, rtol=0)
    with pytest.raises(bl.BitlatheError, match="token 256, which stands for image input"):
        llm.generate([1, 256])
    with pytest.raises(bl.BitlatheError, match="a part of type 'image'"):
        llm.chat([{"role": "user", "content": [{"type": "image", "image": "cat.png"}]}])
    command("quantize", folder, "--output", tmp_path / "out")
    expected = tensors_of(folder, Precision())
    for other in (tmp_path / "out", save_model(tmp_path / "new", model, save_original_format=False)):
        for key, stored in tensors_of(other, Precision()).items():
            np.testing.assert_array_equal(values(stored), values(expected[key]))


@pytest.mark.sweep
def test_an_adapter_of_a_model_with_a_vision_tower_is_merged_into_its_text_model(tmp_path):
    import peft

    save_model(tmp_path, model := wrapped_model("gemma3"))
    model.resize_token_embeddings(264, mean_resizing=False)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path, save_embedding_layers=True)
    expected = reference_logits(adapted.requires_grad_(False), TOKENS)
    np.testing.assert_allclose(bl.LLM(tmp_path).logits(TOKENS), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "spare", "is_ignored"),
    [
        ("deepseek_v3", ["2.eh_proj", "2.self_attn.o_proj"], True),
        ("deepseek_v3", ["2.self_attn.o_proj"], False),
        ("gemma4_text", ["2.self_attn.k_proj", "3.self_attn.k_norm", "3.self_attn.v_proj"], True),
    ],
)
def test_only_tensors_that_cannot_matter_may_go_unused(name, spare, is_ignored, saved, tmp_path):
    path = shutil.copytree(saved(name), tmp_path / "model") / "model.safetensors"
    save_file(load_file(path) | {f"model.layers.{each}.weight": torch.ones(4, 4) for each in spare}, path)
    if is_ignored:
        command("quantize", path.parent, "--output", tmp_path / "out")
        assert opened(tmp_path / "out").tensors.openers.keys() == opened(saved(name)).tensors.openers.keys()
    else:
        with pytest.raises(bl.BitlatheError, match=r"has the tensor model\.layers\.2\.self_attn\.o_proj"):
            bl.LLM(path.parent)


@pytest.mark.sweep
@pytest.mark.parametrize(("name", "context"), [("gemma4_text", 100), ("phi3 long", 120)])
def test_a_model_is_explained_and_exported(name, context, saved, tmp_path):
    """An exported model's context chooses LongRoPE's frequencies, as a sequence's length does in the engine."""
    folder, tools = saved(name), toolchain(host().name)
    assert "o_proj" in str(bl.explain(folder))
    assert command("export", folder, "--output", tmp_path / "net", "--sizes", f"context={context}").exit_code == 0
    (tmp_path / "input").write_bytes(np.array(TOKENS).tobytes())
    tools.build(tmp_path, CALLER % GENERATOR, "net.o")
    logits = np.frombuffer(tools.run(tmp_path, "net.weights", 2).stdout, np.float32).reshape(4, -1)
    np.testing.assert_array_equal(logits, bl.LLM(folder).logits(TOKENS[:context])[76:80])
