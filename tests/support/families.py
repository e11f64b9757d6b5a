"""A tiny random checkpoint of each family, written by transformers."""

from copy import deepcopy

import torch
import transformers

from tests.support.models import save_tokenizer

ORIGINAL = "original_max_position_embeddings"
# The models have these sizes wherever they can, so that they share compiled kernels.
SIZES = {
    "vocab_size": 258,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "head_dim": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 400,
    "initializer_range": 0.1,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": None,
}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.6, "attention_multiplier": 0.4}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, ORIGINAL: 100}
GEMMA = {"sliding_window": 37, "query_pre_attn_scalar": 11}
GEMMA3 = GEMMA | {
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 2.0},
    },
}
DELTA_NET = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "layer_types": ["linear_attention", "full_attention"],
}
SHARED = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
MAMBA = GRANITE | {"mamba_n_heads": 8, "mamba_d_state": 12, "shared_intermediate_size": 64}
GEMMA4 = {
    "sliding_window": 37,
    "global_head_dim": 32,
    "final_logit_softcapping": 2.0,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "hidden_size_per_layer_input": 0,
}
DEEPSEEK = {
    "kv_lora_rank": 32,
    "q_lora_rank": 64,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 24,
    "v_head_dim": 16,
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 3,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 4,
    "rms_norm_eps": 0.01,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
}
LONGROPE = {"rope_type": "longrope", "short_factor": [1, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1, 2, 3, 5, 8, 9]}
FAMILIES = {
    "granitemoe": GRANITE | EXPERTS | {"tie_word_embeddings": True},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "mlp_only_layers": [0]},
    "deepseek_v3": DEEPSEEK,
    "deepseek_v3 lite": DEEPSEEK
    | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True, "norm_topk_prob": False}
    | {"n_group": 1, "topk_group": 1, "n_shared_experts": 2},
    "gemma4_text": GEMMA4
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 258},
    "gemma4_text experts": GEMMA4
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 64}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gemma4_unified_text": GEMMA4 | {"num_kv_shared_layers": 1},
    "phi3 long": {"partial_rotary_factor": 0.75, "rope_parameters": LONGROPE, ORIGINAL: 100},
    "gemma2": GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    "gemma3_text": GEMMA3,
    "gpt_oss": EXPERTS | {"sliding_window": 37, "swiglu_limit": 1.0, "rope_parameters": YARN | {"truncate": False}},
    "granite": GRANITE | {"attention_bias": True, "mlp_bias": True},
    "granitemoehybrid": MAMBA | EXPERTS | {"layer_types": ["linear_attention", "full_attention"]},
    "granitemoehybrid rope": MAMBA
    | {"layer_types": ["full_attention", "linear_attention"], "position_embedding_type": "rope", "num_local_experts": 0}
    | {"mamba_n_groups": 2, "mamba_proj_bias": True, "mamba_conv_bias": False, "mamba_d_conv": 3},
    "granitemoeshared": GRANITE | EXPERTS | {"shared_intermediate_size": 64},
    "lfm2": {"full_attn_idxs": [1], "conv_bias": True, "intermediate_size": 80, "block_multiple_of": 32},
    "lfm2_moe": SHARED
    | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "ministral3": {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7, "llama_4_scaling_beta": 0.3}},
    "mixtral": EXPERTS | {"sliding_window": 37},
    "olmo2": {},
    "phi3": {"sliding_window": 37, "partial_rotary_factor": 0.75},
    "qwen3 yarn": {"rope_parameters": YARN},
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | SHARED,
    "qwen3_next": DELTA_NET | SHARED | {"mlp_only_layers": [0], "norm_topk_prob": False},
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 37},
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "deepstack_visual_indexes": [0]}
QWEN_VL = SHARED | {"rope_parameters": {"mrope_section": [4, 2, 2], "mrope_interleaved": True, "rope_theta": 500.0}}
WRAPPED = {
    "gemma3": ("gemma3_text", TOWER),
    "gemma4": ("gemma4_text", TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8}),
    "gemma4_unified": ("gemma4_unified_text", {}),
    "lfm2_vl": ("lfm2", TOWER),
    "mistral3": ("ministral3", TOWER | {"model_type": "pixtral", "head_dim": 8}),
    "qwen3_vl": ("qwen3_vl_text", QWEN_TOWER),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", QWEN_TOWER),
}


def tiny_model(name, **changes):
    """The model of an entry of `FAMILIES`, whose first word is its `model_type`."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name.split()[0], **deepcopy(SIZES | FAMILIES[name] | changes))
    return disturbed(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


def wrapped_model(name):
    """A model with a vision tower, from an entry of `WRAPPED`."""
    torch.manual_seed(0)
    text, tower = WRAPPED[name]
    text = {"model_type": text, **SIZES, "pad_token_id": 257, **(QWEN_VL if "qwen" in text else FAMILIES[text])}
    settings = {"text_config": text, "vision_config": tower, "image_token_id": 256, "tie_word_embeddings": True}
    config = transformers.AutoConfig.for_model(name, **deepcopy(settings))
    return disturbed(transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))


def disturbed(model):
    """Gains start as ones and biases as zeros, which would hide their misuse."""
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point() and (tensor.ndim == 1 or key.endswith("bias")):
            tensor += 0.2 * torch.randn_like(tensor)
        if key.endswith("A_log"):  # Otherwise a state would be forgotten within a token or two.
            tensor -= 4
    return model.eval().requires_grad_(False)


def save_model(folder, model, **options):
    model.save_pretrained(folder, **options)
    return save_tokenizer(folder)
