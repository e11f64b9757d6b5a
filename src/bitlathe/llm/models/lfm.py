"""LFM2, dense and with experts: most layers have a gated short convolution in place of attention."""

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Final

from bitlathe.ir.expr import round_up
from bitlathe.ir.functions import silu
from bitlathe.llm.layers.attention import Attention
from bitlathe.llm.layers.basic import Block, residual
from bitlathe.llm.layers.feed_forward import Activation, Experts, GatedMlp
from bitlathe.llm.layers.recurrent import ShortConvolution
from bitlathe.llm.layers.routing import SigmoidRouter
from bitlathe.llm.models.decoder import FULL, Family, Layer

_CONVOLUTION: Final = "conv"


class Lfm2(Family):
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 128_000,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "block_ffn_dim_multiplier": 1,
    }
    spellings: ClassVar[Mapping[str, str]] = {"rms_norm_eps": "norm_eps", "tie_word_embeddings": "tie_embedding"}
    other_mixers = (_CONVOLUTION,)

    def layer(self, index: int) -> Layer:
        return Layer(
            residual(self.norm("operator_norm"), self.mixer(index)),
            residual(self.norm("ffn_norm"), self.feed_forward(index)),
        )

    def final_norm(self) -> Block:
        return self.norm("embedding_norm")

    def usual_layer_type(self, index: int) -> str:
        attends = "full_attn_idxs" not in self.config or index in self.config.items("full_attn_idxs", int)
        return FULL if attends else _CONVOLUTION

    def mixer(self, index: int) -> Block:
        if self.layer_type(index) != _CONVOLUTION:
            return self.attention(index)
        return ShortConvolution(self.config.count("conv_L_cache", 3), self.config.flag("conv_bias", False))

    def attention(self, index: int) -> Attention:
        return replace(self.with_head_norms(super().attention(index), "q_layernorm", "k_layernorm"), output="out_proj")

    def biased(self) -> Container[str]:
        return ()

    def read_activation(self) -> Activation:
        return silu

    def feed_forward(self, index: int) -> Block:
        return GatedMlp(self.dense_width(), self.glu, name="feed_forward", parts=("w1", "w3", "w2"))

    def dense_width(self) -> int:
        config = self.config
        width = config.count(config.either("block_ff_dim", "intermediate_size"))
        if not config.flag("block_auto_adjust_ff_dim", True):
            return width
        if "block_ffn_dim_multiplier" not in config:
            return 2 * width // 3
        scaled = int(2 * width // 3 * config.number("block_ffn_dim_multiplier"))
        return round_up(scaled, config.count("block_multiple_of", 256))


class Lfm2Moe(Lfm2):
    defaults: ClassVar[Mapping[str, Any]] = {**Lfm2.defaults, "num_experts": 32, "num_experts_per_tok": 4}

    def feed_forward(self, index: int) -> Block:
        config = self.config
        if index < config.whole("num_dense_layers", 2):
            return super().feed_forward(index)
        config.require("use_expert_bias", True)
        weighing = config.flag("norm_topk_prob", True), config.number("routed_scaling_factor", 1)
        router = SigmoidRouter(*self.count_experts("num_experts"), 1, 1, *weighing, epsilon=1e-6)
        return Experts(router, config.count("moe_intermediate_size", 1792), self.glu)

    def dense_width(self) -> int:
        return self.config.count("intermediate_size")
