"""Every architecture against transformers, on tiny random models, and wherever a model can go."""

import json
import shutil
from functools import cache

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import bitlathe as bl
from bitlathe.errors import ModelError
from bitlathe.llm.engine import Engine
from bitlathe.llm.limits import Limits
from bitlathe.llm.models import read_architecture
from bitlathe.llm.precision import Precision
from bitlathe.llm.tokenizer import Tokenizer
from bitlathe.targets.host import host
from tests.support.c_callers import CALLER, GENERATOR
from tests.support.commands import command
from tests.support.gguf_files import TEXTS, write
from tests.support.gptq import gptq
from tests.support.gpus import GPU_TARGETS
from tests.support.models import TEXT, edit_json, save_llama
from tests.support.reading import opened, values
from tests.support.reference_models import reference, reference_logits
from tests.support.sampling import sweep_over
from tests.support.toolchains import toolchain

TOKENS = np.random.default_rng(0).integers(256, size=150).tolist()  # Past every window, and over several pages.
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
# The models have these sizes wherever they can, so that they share compiled kernels.
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
SLIDING = {"use_sliding_window": True, "sliding_window": 37}
GPT2 = {"model_type": "gpt2", "n_inner": 64, "bos_token_id": 257, "layer_norm_epsilon": 0.01}
MODELS = {
    "llama3": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
    "linear": {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0}},
    "mistral": {"model_type": "mistral", "sliding_window": 37, "num_key_value_heads": 1},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen2 sliding": {"model_type": "qwen2", "max_window_layers": 1, **SLIDING},
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "rms_norm_eps": 0.01, "attention_bias": True},
    "gpt2": GPT2,
    "gpt2 rescaled": GPT2
    | {"activation_function": "gelu", "tie_word_embeddings": False}
    | {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: save_llama(tmp_path_factory.mktemp("model"), **SIZES | MODELS[name]))


@pytest.fixture
def copied(saved, tmp_path):
    return lambda name: shutil.copytree(saved(name), tmp_path / "model")


@sweep_over("name", MODELS)
def test_logits_match_transformers_and_have_the_same_bits_when_decoded(name, saved):
    logits = bl.LLM(saved(name)).logits(TOKENS)
    np.testing.assert_allclose(logits, reference_logits(reference(saved(name)), TOKENS), atol=2e-4)
    decoding = Engine(saved(name), Precision(), threads=1, limits=Limits(step_tokens=1))
    np.testing.assert_array_equal(decoding.logits(TOKENS), logits)


def described(folder, **settings):
    """What Bitlathe and transformers each make of a config that has little but its sizes."""
    sizes = {"vocab_size": 8, "hidden_size": 512, "intermediate_size": 8, "num_attention_heads": 64}
    (folder / "config.json").write_text(json.dumps(sizes | {"num_hidden_layers": 30} | settings))
    return read_architecture(opened(folder)), lambda: transformers.AutoConfig.from_pretrained(folder)


@pytest.mark.parametrize(
    "settings",
    [
        *({"model_type": name} for name in ("llama", "mistral", "qwen2", "qwen3")),
        {"model_type": "llama", "rope_theta": 77.0, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"model_type": "llama", "rope_theta": 77.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"model_type": "llama", "rope_parameters": {"rope_type": "llama3", **dict([*LLAMA3.items()][:3])}},
        {"model_type": "mistral", "sliding_window": None, "head_dim": None, "rope_theta": 1e6},
        {"model_type": "mistral", "head_dim": 8, "layer_types": ["full_attention", "sliding_attention"] * 15},
        {"model_type": "qwen2", "sliding_window": 9, "max_window_layers": 0, "num_key_value_heads": None},
        {"model_type": "qwen2", "use_sliding_window": True},
        {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": None},
        {"model_type": "qwen3", "max_window_layers": 0, **SLIDING},
        {"model_type": "qwen3", "layer_types": ["sliding_attention", "full_attention"] * 15, **SLIDING},
    ],
)
def test_defaults_and_spellings_are_those_of_transformers(settings, tmp_path):
    ours, config = described(tmp_path, **settings)
    theirs = config()
    size = getattr(theirs, "head_dim", None) or 8
    layers = list(map(ours.attention, range(30)))
    assert (layers[0].key_heads, layers[0].size, ours.epsilon) == (
        theirs.num_key_value_heads,
        size,
        theirs.rms_norm_eps,
    )
    rope, trained = theirs.rope_parameters, theirs.max_position_embeddings
    context = max(trained, rope.get("factor", 1) * rope.get("original_max_position_embeddings", trained))
    assert (ours.geometry.context, ours.is_tied) == (context, theirs.tie_word_embeddings)
    types, window = getattr(theirs, "layer_types", ["sliding_attention"] * 30), getattr(theirs, "sliding_window", None)
    assert [each.window for each in layers] == [window if each == "sliding_attention" else None for each in types]
    expected = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(theirs).inv_freq
    np.testing.assert_allclose(ours.geometry.frequencies, expected, rtol=3e-7)


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("llama", {"is_causal": False}, "is_causal to False"),
        ("llama", {"per_layer_config": {"0": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ("mistral", {"sliding_window": 0}, "sliding_window is 0"),
        ("mistral", {"layer_types": ["chunked_attention"] * 30}, "layer_types is .*chunked_attention"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 30}, "no sliding window is in use"),
        ("qwen2", {"layer_types": ["full_attention"]}, "layer_types .* a list of 30"),
        ("qwen2", {"max_window_layers": -1, **SLIDING}, "max_window_layers is -1"),
        ("qwen3", {"rope_scaling": {"rope_type": "dynamic", "factor": 4}}, "rope_scaling.rope_type to 'dynamic'"),
        ("qwen3", {"rope_parameters": {"full_attention": {"rope_theta": 9}}}, "rope_parameters.full_attention"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor to 0.5"),
        ("gpt2", {"activation_function": "mish"}, "activation_function to 'mish'"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention to True"),
        ("gpt2", {"num_attention_heads": 5}, "num_attention_heads is 5"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(model_type, settings, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        described(tmp_path, model_type=model_type, **settings)


def test_an_old_gpt2_has_no_prefix_and_stores_its_masks(saved, copied):
    path = copied("gpt2") / "model.safetensors"
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in load_file(path).items()}
    masks = {"h.0.attn.bias": torch.ones(1, 1, 9, 9).tril().bool(), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    save_file(tensors | masks, path)
    np.testing.assert_array_equal(bl.LLM(path.parent).logits(TOKENS), bl.LLM(saved("gpt2")).logits(TOKENS))


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "gpt2"])
def test_a_gguf_file_gives_the_logits_of_its_source(name, saved, tmp_path):
    config, architecture = reference(saved(name)).config, gguf.MODEL_ARCH[name.upper()]
    keys = {"block_count": 2, "context_length": 400, "embedding_length": 64, "feed_forward_length": 64}
    keys["attention.head_count"] = 4
    if name == "gpt2":
        keys["attention.layer_norm_epsilon"] = config.layer_norm_epsilon
    else:
        keys |= {"attention.head_count_kv": 2, "attention.layer_norm_rms_epsilon": config.rms_norm_eps}
        keys["attention.key_length"] = getattr(config, "head_dim", None)
    names, tensors = gguf.get_tensor_name_map(architecture, 2), {}
    for key, tensor in load_file(saved(name) / "model.safetensors").items():
        data = (tensor.T.contiguous() if ".c_" in key and tensor.ndim == 2 else tensor).numpy()
        tensors[names.get_name(key, (".weight", ".bias"))] = data, gguf.GGMLQuantizationType.F32
    path = write(tmp_path / "m.gguf", {f"{name}.{key}": value for key, value in keys.items()}, tensors, name)
    expected = bl.LLM(saved(name)).logits(TOKENS)
    np.testing.assert_array_equal(bl.LLM(path).logits(TOKENS), expected)
    command("quantize", path, "--output", tmp_path / "saved")
    np.testing.assert_array_equal(bl.LLM(tmp_path / "saved").logits(TOKENS), expected)


@pytest.mark.sweep
def test_gpt2_is_explained_and_exported(saved, tmp_path):
    folder, tools = saved("gpt2"), toolchain(host().name)
    assert "c_attn" in str(bl.explain(folder))
    assert command("export", folder, "--output", tmp_path / "net", "--sizes", "context=100").exit_code == 0
    (tmp_path / "input").write_bytes(np.array(TOKENS).tobytes())
    tools.build(tmp_path, CALLER % GENERATOR, "net.o")
    logits = np.frombuffer(tools.run(tmp_path, "net.weights", 2).stdout, np.float32).reshape(4, -1)
    np.testing.assert_array_equal(logits, bl.LLM(folder).logits(TOKENS)[76:80])


def test_a_saved_gpt2_matches_transformers_on_the_same_rounded_weights(saved, tmp_path):
    folder, model = saved("gpt2"), reference(saved("gpt2"))
    for name, parameter in model.named_parameters():
        if ".c_" in name and parameter.ndim == 2:
            parameter.copy_(bl.quantize(parameter.T.contiguous(), "int4_g32").dequantize().T)
    command("quantize", folder, "--weights", "c_*=int4_g32", "--output", tmp_path / "out")
    logits, expected = bl.LLM(tmp_path / "out", cache="f32").logits(TOKENS), reference_logits(model, TOKENS)
    assert np.abs(logits - expected).mean() < 0.02 * expected.std()  # The activations are int8.
    np.testing.assert_array_equal(bl.LLM(folder, {"c_*": "int4_g32"}, cache="f32").logits(TOKENS), logits)


def test_calibration_fits_a_conv1d_layer_to_its_inputs(saved, tmp_path):
    folder, name, inputs = saved("gpt2"), "transformer.h.1.attn.c_attn", []
    (tmp_path / "text").write_text(TEXT)
    command("quantize", folder, "--weights", "int4_g32", "--calibrate", tmp_path / "text", "--output", tmp_path / "out")
    layer = (model := reference(folder)).get_submodule(name)
    layer.register_forward_pre_hook(lambda _, x: inputs.append(x[0][0].numpy()))
    reference_logits(model, Tokenizer(opened(folder)).encode(TEXT)[:400])
    exact, tensors = layer.weight.T.contiguous().numpy(), opened(tmp_path / "out").tensors
    fitted, plain = values(tensors.find(f"{name}.weight", (192, 64))), bl.quantize(exact, "int4_g32").dequantize()
    assert np.linalg.norm(inputs[0] @ (fitted - exact).T) < 0.9 * np.linalg.norm(inputs[0] @ (plain - exact).T)
    assert str(tensors.find("transformer.wpe.weight", (400, 64)).format) == "f32"


@pytest.mark.filterwarnings("ignore:To copy construct from a tensor")
def test_gptq_has_turned_round_only_the_conv1d_layers_that_it_quantised(copied):
    folder, quantised, plain = copied("gpt2"), "transformer.h.0.mlp.c_proj", "transformer.h.1.mlp.c_proj"
    tensors = load_file(folder / "model.safetensors")
    settings, parts, expected = gptq(tensors.pop(f"{quantised}.weight").T.contiguous())
    save_file(tensors | {f"{quantised}.{part}": parts[part].contiguous() for part in parts}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=settings)
    for layer, matrix in ((quantised, expected), (plain, tensors[f"{plain}.weight"].T)):
        np.testing.assert_array_equal(values(opened(folder).tensors.find(f"{layer}.weight", (64, 64))), matrix)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["qwen3", "gpt2"])
def test_a_gpu_matches_transformers(name, saved):
    logits = bl.LLM(saved(name), target=GPU_TARGETS[0]).logits(TOKENS[:5])
    np.testing.assert_allclose(logits, reference_logits(reference(saved(name)), TOKENS[:5]), atol=2e-4)


@pytest.mark.parametrize("settings", [{}, {"add_prefix_space": True, "add_eos_token": True}])
@pytest.mark.parametrize("name", ["gpt2", "qwen2"])
def test_a_vocabulary_and_its_merges_stand_for_a_tokenizer(name, settings, copied):
    folder, trained = copied(name), tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([json.__doc__, *TEXTS], 600, 1, False, ["<|endoftext|>"])
    trained.save_model(str(folder))
    (folder / "tokenizer.json").unlink()
    added = {"600": {"content": "<|go|>", "special": True}, "601": {"content": "<think>", "special": False}}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added} | settings))
    ours, theirs = Tokenizer(opened(folder)), transformers.AutoTokenizer.from_pretrained(folder)
    for text in (*TEXTS, "cafe\N{COMBINING ACUTE ACCENT}<|go|> a<think>b <|endoftext|>"):
        ids = theirs.encode(text)
        assert ours.encode(text) == ids and ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)


@pytest.mark.sweep
def test_distilgpt2_matches_transformers():
    name, prompt = "distilbert/distilgpt2", "The first compiler was written in 1952, and"
    llm, folder = bl.LLM(name), opened(name)
    model, tokenizer = reference(folder), transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.encode(prompt)
    answer = llm.generate(prompt, max_tokens=32)
    expected = reference_logits(model, ids + answer.tokens)
    assert np.abs(llm.logits(ids + answer.tokens) - expected).max() < 2e-3
    assert answer.tokens == expected[len(ids) - 1 : -1].argmax(axis=1).tolist() and len(answer.tokens) == 32
    assert answer.text == tokenizer.decode(answer.tokens)
