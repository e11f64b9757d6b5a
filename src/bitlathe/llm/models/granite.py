"""Granite and its relatives: Llama with multipliers on the embeddings, scores, residual branches and logits."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from bitlathe.llm.layers.attention import Attention
from bitlathe.llm.layers.basic import Block, parallel, residual, scaled
from bitlathe.llm.layers.feed_forward import Experts, GatedMlp
from bitlathe.llm.layers.recurrent import Mamba2
from bitlathe.llm.layers.routing import SoftmaxRouter
from bitlathe.llm.models.decoder import LINEAR, Layer
from bitlathe.llm.models.llama import Llama
from bitlathe.llm.rope import Rope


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


class GraniteMoeHybrid(GraniteMoeShared):
    """Granite 4: most layers have Mamba2 in place of attention, which then needs no RoPE."""

    defaults: ClassVar[Mapping[str, Any]] = {**GraniteMoeShared.defaults, "shared_intermediate_size": 1024}
    spellings: ClassVar[Mapping[str, str]] = {"layer_types": "layers_block_type"}
    other_mixers = (LINEAR,)

    def usual_layer_type(self, index: int) -> str:
        return LINEAR

    def rope(self, index: int, size: int) -> Rope | None:
        rotates = self.config.require("position_embedding_type", "nope", "rope") == "rope"
        return super().rope(index, size) if rotates else None

    def mixer(self, index: int) -> Block:
        if self.layer_type(index) != LINEAR:
            return self.attention(index)
        config = self.layer_config(index)
        # transformers applies a limit to prompts but not when decoding. It has two spellings of infinity.
        config.require("time_step_limit", None, [0, math.inf], [0, {"__float__": "Infinity"}])
        heads, groups = config.count("mamba_n_heads", 128), config.count("mamba_n_groups", 1)
        size, left = divmod(config.count("mamba_expand", 2) * self.width, heads)
        if left or heads % groups:
            raise config.invalid("mamba_n_heads", "a divisor of the expanded width, and a multiple of mamba_n_groups")
        config.require("mamba_d_head", "auto", size)
        sizes = heads, size, groups, config.count("mamba_d_state", 256), config.count("mamba_d_conv", 4)
        biases = config.flag("mamba_proj_bias", False), config.flag("mamba_conv_bias", True)
        return Mamba2(*sizes, self.activation, self.epsilon, *biases)
