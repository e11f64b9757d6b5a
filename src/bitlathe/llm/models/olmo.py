"""OLMo 2: each branch has its norm after it, and queries and keys are normed across all heads."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from bitlathe.llm.layers.attention import Attention, across_heads
from bitlathe.llm.layers.basic import residual
from bitlathe.llm.models.decoder import Family, Layer


class Olmo2(Family):
    defaults: ClassVar[Mapping[str, Any]] = {"rms_norm_eps": 1e-5}

    def layer(self, index: int) -> Layer:
        return Layer(
            residual(self.mixer(index), self.norm("post_attention_layernorm")),
            residual(self.feed_forward(index), self.norm("post_feedforward_layernorm")),
        )

    def attention(self, index: int) -> Attention:
        on_queries, on_keys = (across_heads(self.norm(name)) for name in ("q_norm", "k_norm"))
        return replace(super().attention(index), on_queries=on_queries, on_keys=on_keys)
