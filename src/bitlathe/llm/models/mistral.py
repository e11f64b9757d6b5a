"""Mistral, Mixtral and Ministral 3: Llama with no biases, and a sliding window."""

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from bitlathe.checkpoints.config import Config
from bitlathe.graph.ops import nn
from bitlathe.ir.expr import Buffer, Expr
from bitlathe.ir.functions import log1p
from bitlathe.ir.types import f32
from bitlathe.llm.layers.attention import Attention
from bitlathe.llm.layers.basic import Block
from bitlathe.llm.layers.feed_forward import Experts
from bitlathe.llm.layers.routing import SoftmaxRouter
from bitlathe.llm.models.decoder import Family
from bitlathe.llm.network import Network
from bitlathe.llm.rope import ORIGINAL


class Mistral(Family):
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }

    def biased(self) -> Container[str]:
        return ()

    def window(self) -> int | None:
        return self.config.optional("sliding_window", Config.count)


class Mixtral(Mistral):
    defaults: ClassVar[Mapping[str, Any]] = {
        **Mistral.defaults,
        "sliding_window": None,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-5,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }

    def feed_forward(self, index: int) -> Block:
        router = SoftmaxRouter(*self.count_experts(self.config.either("num_experts", "num_local_experts")))
        return Experts(router, self.config.count("intermediate_size"), self.glu)


class Ministral3(Mistral):
    """Queries grow with the logarithm of their position, as in Llama 4."""

    defaults: ClassVar[Mapping[str, Any]] = {
        **Mistral.defaults,
        "sliding_window": None,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 262144,
        "rope_parameters": {"type": "yarn", "rope_theta": 1e6, "factor": 16, ORIGINAL: 16384}
        | {"mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1},
    }

    def attention(self, index: int) -> Attention:
        settings, attention = self.rope_settings(index), super().attention(index)
        if settings.values.get("llama_4_scaling_beta") == 0:
            return attention
        rate, period = settings.number("llama_4_scaling_beta"), settings.count(ORIGINAL, self.context)

        def gain(position: Expr) -> Expr:
            return 1 + rate * log1p((position // period).cast(f32))

        def grown(net: Network, scope: str, queries: Buffer) -> Buffer:
            gains = nn.elementwise(net.graph, "gains", gain, net.positions)
            return net.graph.compute("grown", queries.shape, lambda token, *i: queries[token, *i] * gains[token])

        return replace(attention, on_queries=grown)
