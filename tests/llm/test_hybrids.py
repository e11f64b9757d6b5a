"""Models that keep more than one kind of cache, wherever a model can go. test_families.py checks their logits."""

import json
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import bitlathe as bl
from bitlathe.errors import ModelError
from bitlathe.llm.batcher import Batcher
from bitlathe.llm.models import read_architecture
from bitlathe.targets.host import host
from tests.support.c_callers import CALLER, GENERATOR
from tests.support.commands import command
from tests.support.families import FAMILIES, SIZES, disturbed, save_model, tiny_model
from tests.support.gpus import GPU_TARGETS
from tests.support.models import TEXT
from tests.support.reading import opened
from tests.support.reference_models import reference_logits
from tests.support.toolchains import toolchain

QWEN, RANDOM = "qwen3_5_text", np.random.default_rng(1)
TOKENS, *OTHERS = (RANDOM.integers(256, size=length).tolist() for length in (150, 3, 64, 129, 40))
OPTIONS = {"max_tokens": 80, "ignore_eos": True, "logprobs": 2}  # Equal log-probabilities show equal bits.


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: save_model(tmp_path_factory.mktemp("model"), tiny_model(name)))


def scheduler_of(llm):
    return llm._engine.load().scheduler


@pytest.mark.parametrize("name", [QWEN, pytest.param("gemma3_text", marks=pytest.mark.sweep)])
def test_output_is_the_same_alone_batched_chunked_preempted_and_in_a_later_turn(name, saved, monkeypatch):
    prompts, llm = [TOKENS, *OTHERS], bl.LLM(saved(name), threads=2)
    alone = [llm.generate(prompt, **OPTIONS) for prompt in prompts]
    assert llm.generate(prompts, **OPTIONS) == alone

    tight = bl.LLM(saved(name), threads=1, cache_bytes=170_000)
    scheduler_of(tight).step_tokens = 23
    assert tight.generate(prompts, **OPTIONS) == alone and scheduler_of(tight).preemptions > 0

    turn = [*TOKENS, *alone[0].tokens, 1, 2, 3]
    expected, starts, deliver = bl.LLM(saved(name)).generate(turn, **OPTIONS), [], Batcher._deliver
    monkeypatch.setattr(Batcher, "_deliver", lambda *given: starts.append(given[1][0].start) or deliver(*given))
    assert llm.generate(turn, **OPTIONS) == expected and starts[0] == 192


def test_a_step_that_is_interrupted_does_not_advance_another_streams_state_twice(saved, monkeypatch):
    llm = bl.LLM(saved(QWEN))
    expected, stream = (llm.generate(OTHERS[3], stream=is_streamed, **OPTIONS) for is_streamed in (False, True))
    pieces = [next(stream) for _ in range(5)]

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Batcher, "_deliver", interrupt)
        llm.generate([1])
    assert [each for piece in (*pieces, *stream) for each in piece.logprobs] == expected.logprobs


def test_a_sequence_may_be_longer_than_a_sliding_models_cache(saved):
    folder, tokens = saved("phi3"), TOKENS * 2
    small = bl.LLM(folder, cache_bytes=2 * 64 * 512)
    assert scheduler_of(small).pools[0].total * small._engine.load().runner.net.page_size < len(tokens)
    np.testing.assert_array_equal(small.logits(tokens), bl.LLM(folder).logits(tokens))


@pytest.mark.sweep
def test_the_text_model_of_a_vision_checkpoint_runs_without_its_tower_and_its_draft_head(tmp_path):
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    text = SIZES | FAMILIES[QWEN] | {"rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 0]}}
    model = disturbed(
        transformers.Qwen3_5ForConditionalGeneration(transformers.Qwen3_5Config(text_config=text, vision_config=tower))
    )
    path = save_model(tmp_path, model) / "model.safetensors"
    save_file({name: x.clone() for name, x in load_file(path).items()} | {"mtp.fc.weight": torch.ones(4, 4)}, path)
    np.testing.assert_allclose(bl.LLM(tmp_path).logits(TOKENS), reference_logits(model, TOKENS), atol=1e-4, rtol=0)


@pytest.mark.sweep
@pytest.mark.parametrize("name", [QWEN, "granitemoehybrid rope"])
def test_a_gpu_matches_transformers_in_a_prompt_and_when_decoding_a_batch(name, saved):
    llm, model, prompts = bl.LLM(saved(name), target=GPU_TARGETS[0]), tiny_model(name), [TOKENS[:5], OTHERS[0]]
    for prompt, answer in zip(prompts, llm.generate(prompts, max_tokens=2, logprobs=0), strict=True):
        expected = torch.tensor(reference_logits(model, prompt + answer.tokens)).log_softmax(1)[len(prompt) - 1 :]
        for own, token, row in zip(answer.logprobs, answer.tokens, expected, strict=False):
            assert own[token] == pytest.approx(row[token].item(), abs=1e-4)


@pytest.mark.sweep
def test_a_recurrent_model_is_calibrated_saved_scored_and_explained(saved, tmp_path):
    folder, text = saved(QWEN), tmp_path / "text"
    text.write_text(TEXT)
    for name, calibration in {"plain": (), "fitted": ("--calibrate", text)}.items():
        assert (
            command("quantize", folder, "--weights", "int4_g32", *calibration, "--output", tmp_path / name).exit_code
            == 0
        )
    exact = bl.LLM(folder).logits(ids := bl.LLM(folder)._engine.tokenizer.encode(TEXT)[:300])
    plain, fitted = (bl.LLM(tmp_path / name).logits(ids) for name in ("plain", "fitted"))
    np.testing.assert_array_equal(plain, bl.LLM(folder, "int4_g32").logits(ids))
    assert np.linalg.norm(fitted - exact) < np.linalg.norm(plain - exact)
    options = "--text", text, "--windows", 2, "--window-tokens", 100, "--json", "--weights", "int4_g32"
    assert 0 < json.loads(command("eval", folder, *options).stdout)[1]["kl_divergence"] < 0.1
    assert "delta rule" in str(bl.explain(folder)) and "delta rule" in str(bl.explain(folder, target="sm_80"))


@pytest.mark.sweep
def test_an_exported_recurrent_model_goes_on_or_starts_again_but_never_goes_back(saved, tmp_path):
    folder, tools = saved(QWEN), toolchain(host().name)
    assert command("export", folder, "--output", tmp_path / "net", "--sizes", "context=100").exit_code == 0
    (tmp_path / "input").write_bytes(np.array(TOKENS).tobytes())
    again = """
    if (net_run(net, 79, 1, ids, logits) != NET_BAD_ARGUMENT || net_run(net, 80, 1, ids, logits) != NET_BAD_ARGUMENT)
        return 97;
    status = net_run(net, 0, 3, ids, logits);
    fwrite(logits, sizeof logits, 1, stdout);
    """
    tools.build(tmp_path, CALLER % (GENERATOR + again), "net.o")
    logits = np.frombuffer(tools.run(tmp_path, "net.weights", 2).stdout, np.float32).reshape(5, -1)
    np.testing.assert_array_equal(logits, bl.LLM(folder).logits(TOKENS)[[76, 77, 78, 79, 2]])


def described(folder, name, **settings):
    config = SIZES | FAMILIES[name] | {"model_type": name} | settings
    (folder / "config.json").write_text(json.dumps(config))
    return read_architecture(opened(folder))


def test_older_spellings_of_the_layers_types_are_read(tmp_path):
    granite = described(tmp_path, "granitemoehybrid", layer_types=["mamba", "attention"], time_step_limit=[0, np.inf])
    qwen = described(tmp_path, "qwen3_next", layer_types=None, full_attention_interval=2)
    assert granite.layer_types == qwen.layer_types == ["linear_attention", "full_attention"]


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        (QWEN, "linear_num_key_heads", 3),
        (QWEN, "attn_output_gate", False),
        (QWEN, "output_gate_type", "sigmoid"),
        (QWEN, "layer_types", ["linear_attention", "indexed_attention"]),
        ("qwen3_5_moe_text", "norm_topk_prob", False),
        ("granitemoehybrid", "time_step_limit", [0.001, 0.1]),
        ("granitemoehybrid", "position_embedding_type", "alibi"),
        ("granitemoehybrid", "mamba_n_heads", 5),
        ("granitemoehybrid", "mamba_d_head", 3),
        ("lfm2_moe", "use_expert_bias", False),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(name, key, value, tmp_path):
    with pytest.raises(ModelError, match=key):
        described(tmp_path, name, **{key: value})
