"""Configs as they are published, with old spellings and few keys, mean what they mean to transformers."""

import json

import pytest
import transformers

from bitlathe.checkpoints.stored import Stored
from bitlathe.checkpoints.tensors import Tensors
from bitlathe.errors import ModelError
from bitlathe.formats.format import F32
from bitlathe.llm.models import build_network, read_architecture
from bitlathe.llm.precision import Precision
from bitlathe.llm.rope import turns
from bitlathe.targets.host import host
from tests.support.families import ORIGINAL
from tests.support.reading import opened
from tests.support.sampling import sweep_over

SIZES = {"vocab_size": 8, "hidden_size": 512, "intermediate_size": 8, "num_attention_heads": 32, "num_hidden_layers": 6}
TYPES = (
    *("deepseek_v3", "gemma2", "gemma3_text", "gemma4_text", "gemma4_unified_text", "gpt_oss", "granite", "granitemoe"),
    *("granitemoeshared", "ministral3", "mixtral", "olmo2", "phi3", "qwen3_moe", "qwen3_vl_text", "qwen3_vl_moe_text"),
    "smollm3",
)
YARN = {"type": "yarn", "factor": 40, "beta_fast": 32, "beta_slow": 1, ORIGINAL: 4096}
FACTORS = {"short_factor": [1.0, 1.5] * 3, "long_factor": [2.0, 9.0] * 3}
PHI = {"model_type": "phi3", "max_position_embeddings": 131072, ORIGINAL: 4096, "partial_rotary_factor": 0.75}
PUBLISHED = [
    {"model_type": "gemma2", "hidden_act": "gelu", "query_pre_attn_scalar": 144, "attn_logit_softcapping": None},
    {"model_type": "gemma3_text", "rope_local_base_freq": 500, "rope_theta": 7e5, "sliding_window_pattern": 3},
    {
        "model_type": "gemma3",
        "text_config": {"num_hidden_layers": 7, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    },
    {"model_type": "gemma4_text", "global_head_dim": 64, "attention_k_eq_v": True, "num_global_key_value_heads": 2},
    {"model_type": "gemma4_text", "num_global_key_value_heads": 2, "rope_parameters": None, "num_hidden_layers": 13},
    {
        "model_type": "gpt_oss",
        "rope_scaling": YARN | {"truncate": False},
        "experts_per_token": 4,
        "num_local_experts": 8,
    },
    {"model_type": "deepseek_v3", "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}, "n_routed_experts": 32}
    | {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "max_position_embeddings": 163840},
    {
        "model_type": "mistral3",
        "text_config": SIZES | {"model_type": "mistral", "sliding_window": None, "rope_theta": 1e9},
    },
    PHI | {"rope_scaling": {"type": "longrope", **FACTORS}, "sliding_window": 262144},
    PHI | {"rope_scaling": {"type": "su", **FACTORS}, "rope_theta": 5e5},
    {"model_type": "qwen2", "rope_scaling": YARN, "rope_theta": 1e6},
    {"model_type": "qwen3_moe", "num_experts": 8, "decoder_sparse_step": 2, "use_sliding_window": True, "head_dim": 32},
    {
        "model_type": "qwen3_vl",
        "text_config": SIZES | {"rope_scaling": {"rope_type": "default", "mrope_section": [24, 20, 20]}},
    },
    {"model_type": "smollm3", "no_rope_layers": [1, 0, 1, 1, 1, 0], "max_window_layers": 28, "rope_scaling": None},
]


class AnyTensors(Tensors):
    """A checkpoint that has whatever it is asked for, but no output head."""

    def __contains__(self, name):
        return ".experts." in name or "embed_tokens" in name

    def find(self, name, shape):
        return Stored(shape, F32, None)


def read(folder, settings):
    (folder / "config.json").write_text(json.dumps(settings if "text_config" in settings else SIZES | settings))
    return read_architecture(opened(folder))


def meaning(family):
    net, _ = build_network(family, AnyTensors({}, "", "", ""), Precision(), host())
    windows = [(paging.window, len(paging.layers)) for paging in net.caches.pagings]
    scores = [(each.window, each.softcap) for each in net.graph.operations if hasattr(each, "softcap")]
    return str(net.graph), windows, scores, turns(net.geometry.ropes, range(4090, 4100)).tolist()


@sweep_over("settings", [*({"model_type": each} for each in TYPES), *PUBLISHED], ids=lambda each: each["model_type"])
def test_a_config_gives_the_graph_of_the_one_that_transformers_writes_for_it(settings, tmp_path):
    ours = meaning(read(tmp_path, settings))
    full = json.loads(transformers.AutoConfig.from_pretrained(tmp_path).to_json_string(use_diff=False))
    assert ours == meaning(read(tmp_path, full))


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func to 'softmax'"),
        ("deepseek_v3", {"n_group": 5}, "n_group is 5"),
        ("deepseek_v3", {"topk_group": 9}, "topk_group is 9"),
        ("deepseek_v3", {"kv_lora_rank": 1024}, "with kv_lora_rank at most 1024"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention to True"),
        ("gemma2", {"hidden_activation": "mish"}, "hidden_activation to 'mish'"),
        ("gemma3", {"text_config": {"model_type": "gemma3n_text"}}, "text_config.model_type to 'gemma3n_text'"),
        ("gemma3", {"text_config": {"attn_logit_softcapping": 50}}, "text_config.attn_logit_softcapping to 50"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5}}, "rope_parameters.rope_theta to 5"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention to 'all'"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "num_kv_shared_layers is 1"),
        ("gemma4_text", {"per_layer_config": {"05": {"skip": ["mlp"]}}}, "per_layer_config.05.skip"),
        ("gemma4_text", {"per_layer_config": {"9": {"head_dim": 8}}}, "per_layer_config.9"),
        ("gemma4_text", {"vocab_size_per_layer_input": 4}, "vocab_size_per_layer_input is 4"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers .* at most"),
        ("mixtral", {"num_experts_per_tok": 9}, "num_experts_per_tok is 9"),
        ("phi3", {"partial_rotary_factor": 0.2}, "partial_rotary_factor is 0.2"),
        ("phi3", {"rope_scaling": {"type": "longrope", **FACTORS}}, "short_factor .* 8 positive numbers"),
        ("qwen3", {"rope_scaling": YARN, ORIGINAL: 99}, f"{ORIGINAL} to 99"),
        ("qwen3", {"rope_scaling": YARN, "rope_theta": 1}, "RoPE's angles overflow"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
    ],
)
def test_a_setting_that_is_wrong_or_not_implemented_is_refused_by_name(model_type, settings, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        read(tmp_path, {"model_type": model_type, **settings})
