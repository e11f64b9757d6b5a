"""Qwen3-Next, and Qwen3.5 and its successors: most layers have a gated delta net, and the rest gated attention."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from bitlathe.llm.layers.attention import Attention
from bitlathe.llm.layers.basic import Block, parallel
from bitlathe.llm.layers.feed_forward import Experts, Gated, GatedMlp
from bitlathe.llm.layers.recurrent import GatedDeltaNet
from bitlathe.llm.layers.routing import SoftmaxRouter
from bitlathe.llm.models.decoder import FULL, LINEAR, Family
from bitlathe.llm.models.qwen import has_experts


class Qwen35(Family):
    """Its rotations have a section for each axis of an image, but in a text all three take the token's position."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
    }
    other_mixers = (LINEAR,)
    has_partial_rope = may_have_head = True
    norm_offset = 1

    def usual_layer_type(self, index: int) -> str:
        return LINEAR if (index + 1) % self.config.count("full_attention_interval", 4) else FULL

    def mixer(self, index: int) -> Block:
        if self.layer_type(index) != LINEAR:
            return self.attention(index)
        config = self.layer_config(index)
        config.require("output_gate_type", "silu", "swish")
        heads, key_heads = config.count("linear_num_value_heads", 32), config.count("linear_num_key_heads", 16)
        if heads % key_heads:
            raise config.invalid("linear_num_key_heads", f"a divisor of linear_num_value_heads, {heads}")
        sizes = config.count("linear_value_head_dim", 128), config.count("linear_key_head_dim", 128)
        taps = config.count("linear_conv_kernel_dim", 4)
        return GatedDeltaNet(heads, key_heads, *sizes, taps, self.activation, self.epsilon)

    def attention(self, index: int) -> Attention:
        self.config.require("attn_output_gate", True)
        return replace(self.with_head_norms(super().attention(index)), is_gated=True)


class Qwen35Moe(Qwen35):
    """A shared expert, which has a gate of its own, stands beside the routed ones."""

    defaults: ClassVar[Mapping[str, Any]] = {
        **Qwen35.defaults,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    }

    def feed_forward(self, index: int) -> Block:
        router = SoftmaxRouter(*self.count_experts("num_experts"), self.normalises_choices())
        shared = GatedMlp(self.config.count("shared_expert_intermediate_size", 512), self.glu, name="mlp.shared_expert")
        routed = Experts(router, self.config.count("moe_intermediate_size", 512), self.glu)
        return parallel(routed, Gated(shared, "mlp.shared_expert_gate"))

    def normalises_choices(self) -> bool:
        return bool(self.config.require("norm_topk_prob", True))


class Qwen3Next(Qwen35Moe):
    defaults: ClassVar[Mapping[str, Any]] = {**Qwen35Moe.defaults, "num_experts": 512, "num_experts_per_tok": 10}

    def feed_forward(self, index: int) -> Block:
        is_sparse = has_experts(self.config, index) and self.config.whole("num_experts")
        return super().feed_forward(index) if is_sparse else Family.feed_forward(self, index)

    def normalises_choices(self) -> bool:
        return self.config.flag("norm_topk_prob", True)
