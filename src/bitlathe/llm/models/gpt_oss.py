"""gpt-oss: biased experts with a clamped SwiGLU, attention sinks, and a short window in every other layer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from bitlathe.checkpoints.config import Config
from bitlathe.ir.expr import Expr
from bitlathe.ir.functions import nan_maximum, nan_minimum, sigmoid
from bitlathe.llm.layers.attention import Attention
from bitlathe.llm.layers.basic import Block
from bitlathe.llm.layers.feed_forward import Experts
from bitlathe.llm.layers.routing import SoftmaxRouter
from bitlathe.llm.models.decoder import FULL, SLIDING, Family
from bitlathe.llm.rope import ORIGINAL


class GptOss(Family):
    defaults: ClassVar[Mapping[str, Any]] = {
        "head_dim": 64,
        "num_key_value_heads": 8,
        "sliding_window": 128,
        "attention_bias": True,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131072,
        "rope_theta": 150000,
        "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": False, ORIGINAL: 4096},
    }

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), has_sinks=True)

    def window(self) -> int | None:
        return self.config.optional("sliding_window", Config.count)

    def usual_layer_type(self, index: int) -> str:
        return FULL if index % 2 else SLIDING

    def feed_forward(self, index: int) -> Block:
        config = self.config
        limit, sharpness = config.number("swiglu_limit", 7), config.number("swiglu_alpha", 1.702)

        def glu(gate: Expr, up: Expr) -> Expr:
            gate, up = nan_minimum(gate, limit), nan_maximum(nan_minimum(up, limit), -limit)
            return (up + 1) * gate * sigmoid(gate * sharpness)

        router = SoftmaxRouter(*self.count_experts(config.either("num_experts", "num_local_experts")), has_bias=True)
        return Experts(router, config.count("intermediate_size"), glu, has_bias=True)
