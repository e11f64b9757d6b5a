"""Gemma 2, 3 and 4."""

from typing import Any, ClassVar, Final

from bitlathe.checkpoints.gguf.architectures.decoder import (
    EXPERT_WIDTH,
    EXPERTS,
    HEAD_NORMS,
    KEY_HEADS,
    POST_NORMS,
    WINDOW_KEYS,
    Decoder,
)
from bitlathe.checkpoints.gguf.translation import Names

_LOCAL_THETA: Final = "rope.freq_base_swa"
_LOCAL_SIZES: Final = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")
_SHARED: Final = "attention.shared_kv_layers"
_LAYER_INPUT: Final = "embedding_length_per_layer_input"


class Gemma2(Decoder):
    model_type = "gemma2"
    keys: ClassVar[Names] = {**Decoder.keys, "final_logit_softcapping": "final_logit_softcapping"}
    other_keys = (*Decoder.other_keys, *WINDOW_KEYS, "attn_logit_softcapping")
    layer_names: ClassVar[Names] = {**Decoder.layer_names, **POST_NORMS, "ffn_norm": "pre_feedforward_layernorm"}
    folds_norm_offset = True

    def derived(self) -> dict[str, Any]:
        usual = {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}
        caps = {key: self.settings.values.get(key, cap) or None for key, cap in usual.items()}
        return super().derived() | self.windows(2, 4096) | caps | self._scale(46)

    def _scale(self, depth_of_27b: int) -> dict[str, Any]:
        """The converter drops the scale of scores. It is the usual one but in the 27B model, known by its depth."""
        return {"query_pre_attn_scalar": self.width // self.heads if self.depth == depth_of_27b else self.head_size}


class Gemma3(Gemma2):
    model_type = "gemma3_text"
    other_keys = (*Decoder.other_keys, *WINDOW_KEYS, _LOCAL_THETA)
    layer_names: ClassVar[Names] = {**Gemma2.layer_names, **HEAD_NORMS}

    def derived(self) -> dict[str, Any]:
        cap = self.settings.values.get("final_logit_softcapping") or None
        return Decoder.derived(self) | self.windows(6) | self._scale(62) | {"final_logit_softcapping": cap}

    def rope(self) -> dict[str, Any]:
        local = {"rope_type": "default", "rope_theta": self.settings.number(_LOCAL_THETA, 10000)}
        return {"full_attention": super().rope(), "sliding_attention": local}


class Gemma4(Gemma3):
    """The usual keys give the head size of its full layers, and those that end in `_swa` that of the others."""

    model_type = "gemma4_text"
    keys: ClassVar[Names] = {
        **Gemma3.keys,
        "head_dim": _LOCAL_SIZES[0],
        "num_kv_shared_layers": _SHARED,
        "hidden_size_per_layer_input": _LAYER_INPUT,
        "num_experts": "expert_count",
        "top_k_experts": "expert_used_count",
        "moe_intermediate_size": EXPERT_WIDTH,
    }
    other_keys = (*Gemma3.other_keys, "attention.key_length", *_LOCAL_SIZES)
    names: ClassVar[Names] = {
        **Gemma3.names,
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    }
    layer_names: ClassVar[Names] = {
        **Gemma3.layer_names,
        **EXPERTS,
        "ffn_gate_inp.scale": "mlp.gate.scale",
        "ffn_down_exps.scale": "mlp.gate.per_expert_scale",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "layer_output_scale.weight": "layer_scalar",
    }
    folds_norm_offset = False

    def derived(self) -> dict[str, Any]:
        settings, tensors, slides = self.settings, self.file.tensors, self.pattern(WINDOW_KEYS[1], 6)
        size, widths = settings.count(_LOCAL_SIZES[0]), self.per_layer("feed_forward_length")
        for key in _LOCAL_SIZES:
            settings.require(key, size)
        owners, width = self._count_owners(), widths[0]
        doubled = [width] * owners + [2 * width] * (self.depth - owners)
        if widths not in (doubled, [width] * self.depth):
            raise settings.invalid("feed_forward_length", "the same in all layers, or doubled in those that share keys")
        key_heads = self.per_layer(KEY_HEADS, self.heads)
        own_sizes = {
            str(layer): {"head_dim": size if slides[layer] else self.head_size, "num_key_value_heads": count}
            for layer, count in enumerate(key_heads)
        }
        with_keys = (f"blk.{layer}" for layer in range(owners) if f"blk.{layer}.attn_k.weight" in tensors)
        table = tensors.get("per_layer_token_embd.weight")
        return super().derived() | {
            "head_dim": size,
            "num_key_value_heads": key_heads[0],
            "per_layer_config": own_sizes,
            "attention_k_eq_v": any(f"{layer}.attn_v.weight" not in tensors for layer in with_keys),
            "intermediate_size": width,
            "use_double_wide_mlp": widths[-1] != width,
            "enable_moe_block": settings.whole("expert_count", 0) > 0,
            "hidden_size_per_layer_input": settings.whole(_LAYER_INPUT, 0),
            "vocab_size_per_layer_input": table.shape[0] if table else None,
        }

    def attention_widths(self, layer: int) -> tuple[int, int]:
        size = self.settings.count(_LOCAL_SIZES[0]) if self.pattern(WINDOW_KEYS[1], 6)[layer] else self.head_size
        return self.heads * size, self.per_layer(KEY_HEADS, self.heads)[layer] * size

    def is_unused(self, module: str, layer: int | None) -> bool:
        shares_keys = layer is not None and layer >= self._count_owners()
        return (shares_keys and module in ("attn_k", "attn_v", "attn_k_norm")) or super().is_unused(module, layer)

    def _count_owners(self) -> int:
        """The layers that have keys and values of their own."""
        return self.depth - (self.settings.index(_SHARED, self.depth + 1) if _SHARED in self.settings else 0)
