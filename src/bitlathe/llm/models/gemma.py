"""Gemma 2 and 3: a norm on each side of a branch, gains of 1 + w, GeGLU, and mostly sliding layers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from bitlathe.checkpoints.config import Config
from bitlathe.llm.layers.attention import Attention
from bitlathe.llm.layers.basic import Block, chain, residual, scaled, softcapped
from bitlathe.llm.layers.feed_forward import Activation, read_activation
from bitlathe.llm.models.decoder import FULL, SLIDING, Family, Layer


class Gemma2(Family):
    """Scores and logits are soft-capped."""

    # A config inside that of a model with a vision tower has only the keys that differ from these.
    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 256000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "max_position_embeddings": 8192,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
        "attn_logit_softcapping": 50,
        "final_logit_softcapping": 30,
    }
    norm_offset: ClassVar[float] = 1
    causal_settings: ClassVar[tuple[Any, ...]] = (False,)  # Of use_bidirectional_attention.

    def read_activation(self) -> Activation:
        return read_activation(self.config, "hidden_activation", "gelu_pytorch_tanh")

    def ends(self) -> tuple[Block, Block]:
        return scaled(self.width**0.5), softcapped(self.config.optional("final_logit_softcapping", Config.number))

    def layer(self, index: int) -> Layer:
        return Layer(
            residual(self.norm("input_layernorm"), self.mixer(index), self.norm("post_attention_layernorm")),
            residual(self.feed_forward(index), self.norm("post_feedforward_layernorm")),
        )

    def attention(self, index: int) -> Attention:
        config = self.config
        config.require("use_bidirectional_attention", *self.causal_settings)
        softcap = config.optional("attn_logit_softcapping", Config.number)
        return replace(super().attention(index), scale=config.number("query_pre_attn_scalar") ** -0.5, softcap=softcap)

    def window(self) -> int | None:
        return self.config.optional("sliding_window", Config.count)

    def usual_layer_type(self, index: int) -> str:
        return FULL if index % 2 else SLIDING

    def feed_forward(self, index: int) -> Block:
        return chain(self.norm("pre_feedforward_layernorm"), super().feed_forward(index))


class Gemma3(Gemma2):
    """Norms of queries and keys take the place of the caps, and sliding layers have a RoPE of their own."""

    defaults: ClassVar[Mapping[str, Any]] = {
        **Gemma2.defaults,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
    }

    def attention(self, index: int) -> Attention:
        self.config.require("attn_logit_softcapping", None)  # transformers would ignore it.
        return self.with_head_norms(super().attention(index))

    def usual_layer_type(self, index: int) -> str:
        return SLIDING if (index + 1) % self.config.count("sliding_window_pattern", 6) else FULL

    def rope_settings(self, index: int) -> Config:
        config, kind = self.config, self.layer_type(index)
        by_kind = config.section("rope_parameters")
        for key in sorted(by_kind.values.keys() - {FULL, SLIDING}):
            by_kind.require(key, None)
        settings = by_kind.section(kind)
        if kind == FULL and config.values.get("rope_scaling"):
            settings = config.section("rope_scaling").inheriting(settings, *settings.values)
        theta = config.number("rope_theta" if kind == FULL else "rope_local_base_freq")
        return settings.with_defaults({"rope_theta": theta})
