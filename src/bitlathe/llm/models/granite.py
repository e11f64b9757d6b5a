"""Granite and GraniteMoE: Llama with multipliers on the embeddings, scores, residual branches and logits."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from bitlathe.llm.layers.attention import Attention
from bitlathe.llm.layers.basic import Block, parallel, residual, scaled
from bitlathe.llm.layers.feed_forward import Experts, GatedMlp
from bitlathe.llm.layers.routing import SoftmaxRouter
from bitlathe.llm.models.decoder import Layer
from bitlathe.llm.models.llama import Llama


class Granite(Llama):
    def ends(self) -> tuple[Block, Block]:
        config = self.config
        return scaled(config.number("embedding_multiplier", 1)), scaled(1 / config.number("logits_scaling", 1))

    def layer(self, index: int) -> Layer:
        damped = scaled(self.config.number("residual_multiplier", 1))
        return Layer(
            residual(self.norm("input_layernorm"), self.mixer(index), damped),
            residual(self.norm("post_attention_layernorm"), self.feed_forward(index), damped),
        )

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), scale=self.config.number("attention_multiplier", 1))


class GraniteMoe(Granite):
    defaults: ClassVar[Mapping[str, Any]] = {"num_local_experts": 8, "num_experts_per_tok": 2}

    def feed_forward(self, index: int) -> Block:
        router = SoftmaxRouter(*self.count_experts("num_local_experts"))
        return Experts(router, self.config.count("intermediate_size"), self.glu)


class GraniteMoeShared(GraniteMoe):
    """A dense perceptron stands beside the experts, or in their place."""

    def feed_forward(self, index: int) -> Block:
        blocks = [super().feed_forward(index)] if self.config.whole("num_local_experts") else []
        if self.config.whole("shared_intermediate_size", 0) or not blocks:
            width = self.config.count("shared_intermediate_size")
            blocks.append(GatedMlp(width, self.glu, name="shared_mlp", fused=("input_linear", "output_linear")))
        return parallel(*blocks)
