"""What GGUF and Hugging Face each call an architecture's settings and tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Final


@dataclass(frozen=True, slots=True)
class NameMap:
    class_name: str
    keys: Mapping[str, str]  # From config.json's to GGUF's, without the architecture's name.
    flags: Mapping[str, str]  # From a key of config.json to the tensor whose presence sets it.
    modules: Mapping[str, str]  # This and the rest go from GGUF's names.
    layers: str
    layer_modules: Mapping[str, str]
    interleaved: tuple[str, ...] = ()  # The modules in which the two rows that RoPE turns together lie side by side.

    @property
    def has_rope(self) -> bool:
        return "rope_theta" in self.keys


_LLAMA: Final = NameMap(
    "LlamaForCausalLM",
    keys={
        "num_hidden_layers": "block_count",
        "hidden_size": "embedding_length",
        "intermediate_size": "feed_forward_length",
        "num_attention_heads": "attention.head_count",
        "num_key_value_heads": "attention.head_count_kv",
        "head_dim": "attention.key_length",
        "rms_norm_eps": "attention.layer_norm_rms_epsilon",
        "max_position_embeddings": "context_length",
        "rope_theta": "rope.freq_base",
        "vocab_size": "vocab_size",
    },
    flags={"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"},
    modules={"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"},
    layers="model.layers",
    layer_modules={
        "attn_norm": "input_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_output": "self_attn.o_proj",
        "ffn_norm": "post_attention_layernorm",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
    },
    interleaved=("attn_q", "attn_k"),
)
_QWEN2: Final = replace(_LLAMA, class_name="Qwen2ForCausalLM", flags={}, interleaved=())
_QWEN3: Final = replace(
    _QWEN2,
    class_name="Qwen3ForCausalLM",
    flags={"attention_bias": "blk.0.attn_q.bias"},
    layer_modules={**_QWEN2.layer_modules, "attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"},
)
_GPT2: Final = NameMap(
    "GPT2LMHeadModel",
    keys={
        "n_layer": "block_count",
        "n_embd": "embedding_length",
        "n_inner": "feed_forward_length",
        "n_head": "attention.head_count",
        "layer_norm_epsilon": "attention.layer_norm_epsilon",
        "n_positions": "context_length",
        "vocab_size": "vocab_size",
    },
    flags={},
    modules={
        "token_embd": "transformer.wte",
        "position_embd": "transformer.wpe",
        "output_norm": "transformer.ln_f",
        "output": "lm_head",
    },
    layers="transformer.h",
    layer_modules={
        "attn_norm": "ln_1",
        "attn_qkv": "attn.c_attn",
        "attn_output": "attn.c_proj",
        "ffn_norm": "ln_2",
        "ffn_up": "mlp.c_fc",
        "ffn_down": "mlp.c_proj",
    },
)

# Both use these names. Mistral is converted to `llama`, which has no sliding window.
ARCHITECTURES: Final = {"llama": _LLAMA, "qwen2": _QWEN2, "qwen3": _QWEN3, "gpt2": _GPT2}
