"""Phi-3, Phi-4 and their minis: Mistral with fused projections, and partial RoPE or LongRoPE."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from bitlathe.checkpoints.config import Config
from bitlathe.llm.layers.attention import Attention
from bitlathe.llm.layers.basic import Block
from bitlathe.llm.layers.feed_forward import GatedMlp
from bitlathe.llm.models.mistral import Mistral
from bitlathe.llm.rope import ORIGINAL


class Phi3(Mistral):
    defaults: ClassVar[Mapping[str, Any]] = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    has_partial_rope = True

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), fused="qkv_proj")

    def rope_settings(self, index: int) -> Config:
        settings = super().rope_settings(index).with_defaults({ORIGINAL: 4096})
        is_old = settings.values.get(settings.either("rope_type", "type")) in ("su", "yarn")  # LongRoPE's first names.
        return replace(settings, values={**settings.values, "rope_type": "longrope"}) if is_old else settings

    def feed_forward(self, index: int) -> Block:
        return GatedMlp(self.config.count("intermediate_size"), self.glu, fused=("gate_up_proj", "down_proj"))
