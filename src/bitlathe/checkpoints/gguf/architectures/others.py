"""GPT-2, gpt-oss, OLMo 2 and Phi-3."""

from typing import Any, ClassVar

from bitlathe.checkpoints.gguf.architectures.decoder import (
    EXPERT_KEYS,
    EXPERT_WIDTH,
    EXPERTS,
    HEAD_NORMS,
    POST_NORMS,
    WINDOW_KEYS,
    Decoder,
)
from bitlathe.checkpoints.gguf.rope import TRUNCATE
from bitlathe.checkpoints.gguf.translation import Names, Translation


class Gpt2(Translation):
    model_type = "gpt2"
    keys: ClassVar[Names] = {
        "n_layer": "block_count",
        "n_embd": "embedding_length",
        "n_inner": "feed_forward_length",
        "n_head": "attention.head_count",
        "layer_norm_epsilon": "attention.layer_norm_epsilon",
        "n_positions": "context_length",
        "vocab_size": "vocab_size",
    }
    names: ClassVar[Names] = {
        "token_embd": "transformer.wte",
        "position_embd": "transformer.wpe",
        "output_norm": "transformer.ln_f",
        "output": "lm_head",
    }
    layer_prefix = "transformer.h"
    layer_names: ClassVar[Names] = {
        "attn_norm": "ln_1",
        "attn_qkv": "attn.c_attn",
        "attn_output": "attn.c_proj",
        "ffn_norm": "ln_2",
        "ffn_up": "mlp.c_fc",
        "ffn_down": "mlp.c_proj",
    }


class GptOss(Decoder):
    model_type = "gpt_oss"
    keys: ClassVar[Names] = {**Decoder.keys, **EXPERT_KEYS, "intermediate_size": EXPERT_WIDTH}
    other_keys = (*Decoder.other_keys, *WINDOW_KEYS, "feed_forward_length")
    layer_names: ClassVar[Names] = {
        "post_attention_norm": "post_attention_layernorm",
        **Decoder.layer_names,
        **EXPERTS,
        "attn_sinks.weight": "self_attn.sinks",
    }

    def derived(self) -> dict[str, Any]:
        return super().derived() | self.windows(2)

    def rope(self) -> dict[str, Any]:
        return super().rope() | {"truncate": self.settings.flag(TRUNCATE, False)}  # Older files lack the key.


class Olmo2(Decoder):
    model_type = "olmo2"
    layer_names: ClassVar[Names] = {**POST_NORMS, **Decoder.layer_names, **HEAD_NORMS}


class Phi3(Decoder):
    model_type = "phi3"
    other_keys = (*Decoder.other_keys, *WINDOW_KEYS)
    layer_names: ClassVar[Names] = {
        **Decoder.layer_names,
        "attn_qkv": "self_attn.qkv_proj",
        "ffn_up": "mlp.gate_up_proj",
    }
    has_partial_rope = True

    def derived(self) -> dict[str, Any]:
        return super().derived() | self.windows()
