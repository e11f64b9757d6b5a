"""What the GGUF files of all decoders with RoPE have in common."""

from collections.abc import Mapping
from typing import Any, ClassVar, Final

from bitlathe.checkpoints.config import Config
from bitlathe.checkpoints.gguf.file import File
from bitlathe.checkpoints.gguf.rope import ROPE_KEYS, ROPE_TENSORS, rope_parameters
from bitlathe.checkpoints.gguf.translation import Names, Step, Translation, cuts
from bitlathe.checkpoints.gguf.views import View

SIGMOID: Final = 2  # As `expert_gating_func`.
KEY_HEADS: Final = "attention.head_count_kv"
WINDOW: Final = "attention.sliding_window"
WINDOW_KEYS: Final = (WINDOW, "attention.sliding_window_pattern")
EXPERT_WIDTH: Final = "expert_feed_forward_length"
SHARED_WIDTH: Final = "expert_shared_feed_forward_length"
EXPERT_KEYS: Final = {"num_local_experts": "expert_count", "num_experts_per_tok": "expert_used_count"}
HEAD_NORMS: Final = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
POST_NORMS: Final = {"post_attention_norm": "post_attention_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}


def perceptron(scope: str, suffix: str = "") -> dict[str, str]:
    """The names of a gated perceptron's three matrices."""
    return {f"ffn_{part}{suffix}": f"{scope}.{part}_proj" for part in ("gate", "up", "down")}


EXPERTS: Final = {"ffn_gate_inp": "mlp.gate", **perceptron("mlp.experts.{}", "_exps")}


class Decoder(Translation):
    keys: ClassVar[Names] = {
        "hidden_size": "embedding_length",
        "intermediate_size": "feed_forward_length",
        "num_attention_heads": "attention.head_count",
        "num_key_value_heads": KEY_HEADS,
        "head_dim": "attention.key_length",
        "rms_norm_eps": "attention.layer_norm_rms_epsilon",
        "max_position_embeddings": "context_length",
        "vocab_size": "vocab_size",
    }
    other_keys: ClassVar[tuple[str, ...]] = ("attention.value_length", *ROPE_KEYS)
    names: ClassVar[Names] = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
    layer_names: ClassVar[Names] = {
        "attn_norm": "input_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_output": "self_attn.o_proj",
        "ffn_norm": "post_attention_layernorm",
        **perceptron("mlp"),
    }
    interleaves_rope: ClassVar[bool] = False  # The converter puts the two rows that RoPE turns together side by side.
    has_partial_rope: ClassVar[bool] = False
    folds_norm_offset: ClassVar[bool] = False  # A norm's gain is 1 + w, and the converter stores that sum.

    def __init__(self, file: File, settings: Config) -> None:
        super().__init__(file, settings)
        self.width, self.heads = settings.count("embedding_length"), settings.count("attention.head_count")
        self.head_size = settings.count("attention.key_length", self.width // self.heads)

    def derived(self) -> dict[str, Any]:
        self.settings.require("attention.value_length", self.head_size)
        return {
            "head_dim": self.head_size,
            "num_key_value_heads": self.settings.values.get(KEY_HEADS, self.heads),
            "rope_parameters": self.rope(),
            "attention_bias": self.has("attn_q.bias") or self.has("attn_qkv.bias"),
        }

    def rope(self) -> dict[str, Any]:
        if not self.has_partial_rope:
            self.settings.require("rope.dimension_count", self.head_size)
        size = self.settings.count("rope.dimension_count", self.head_size)
        share = {"partial_rotary_factor": size / self.head_size} if self.has_partial_rope else {}
        return rope_parameters(self.settings, self.file.tensors, size) | share

    def windows(self, period: int = 0, usual: int = 0) -> dict[str, Any]:
        """The config's sliding window and its layers, given the architecture's defaults. See `pattern` for `period`."""
        window = self.settings.whole(WINDOW, usual)
        slides = self.pattern(WINDOW_KEYS[1], period)
        types = ["sliding_attention" if window and each else "full_attention" for each in slides]
        return {"sliding_window": window or None, "layer_types": types}

    def hybrid(self, other_type: str) -> dict[str, Any]:
        """The config's layer types and key heads, where a layer that has no key heads is of the other type."""
        counts = self.per_layer(KEY_HEADS, self.heads)
        if len(set(counts) - {0}) > 1:
            raise self.settings.invalid(KEY_HEADS, "the same in all layers that have attention")
        types = ["full_attention" if count else other_type for count in counts]
        return {"layer_types": types, "num_key_value_heads": max(counts) or self.heads}

    def attention_widths(self, layer: int) -> tuple[int, int]:
        """The outputs of a layer's projections to queries and to keys."""
        return self.heads * self.head_size, self.per_layer(KEY_HEADS, self.heads)[layer] * self.head_size

    def fused(self, module: str, layer: int) -> Mapping[str, Step]:
        if module == "attn_qkv" and module not in self.layer_names:
            return self.attention_cuts(layer)
        if module == "ffn_gate_up_exps":
            width = self.settings.count(self.settings.either(EXPERT_WIDTH, "feed_forward_length"))
            return cuts((width, width), "ffn_gate_exps", "ffn_up_exps")
        return {}

    def attention_cuts(self, layer: int) -> Mapping[str, Step]:
        queries, keys = self.attention_widths(layer)
        return cuts((queries, keys, keys), "attn_q", "attn_k", "attn_v")

    def undo(self, name: str, view: View) -> View:
        if self.interleaves_rope and name.startswith(("attn_q.", "attn_k.")):
            return view.swap_rows(max(self.head_size // 2, 1), 2)
        if self.folds_norm_offset and name.endswith("norm.weight") and name != "ssm_norm.weight":
            return view.map(lambda gain: gain - 1)
        return view

    def is_unused(self, module: str, layer: int | None) -> bool:
        return f"{module}.weight" in ROPE_TENSORS if layer is None else super().is_unused(module, layer)
