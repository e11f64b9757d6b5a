"""Qwen2 and Qwen3, dense and with experts."""

from collections.abc import Container, Mapping
from typing import Any, ClassVar

from bitlathe.checkpoints.config import Config
from bitlathe.llm.layers.attention import Attention
from bitlathe.llm.layers.basic import Block
from bitlathe.llm.layers.feed_forward import Experts
from bitlathe.llm.layers.routing import SoftmaxRouter
from bitlathe.llm.models.decoder import FULL, SLIDING, Family


class Qwen2(Family):
    """Llama with biased queries, keys and values, whose later layers may have a sliding window."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }

    def biased(self) -> Container[str]:
        return "q_proj", "k_proj", "v_proj"

    def window(self) -> int | None:
        is_used = self.config.flag("use_sliding_window", False)
        return self.config.optional("sliding_window", Config.count) if is_used else None

    def usual_layer_type(self, index: int) -> str:
        # Despite its name, so many layers have no window.
        return SLIDING if self.window() and index >= self.config.whole("max_window_layers") else FULL


class Qwen3(Qwen2):
    """Each head's queries and keys have a norm in place of their biases."""

    defaults: ClassVar[Mapping[str, Any]] = {**Qwen2.defaults, "head_dim": 128}
    biased = Family.biased

    def attention(self, index: int) -> Attention:
        return self.with_head_norms(super().attention(index))


class Qwen3Moe(Qwen3):
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
    }
    usual_layer_type = Family.usual_layer_type

    def feed_forward(self, index: int) -> Block:
        config, key = self.config, self.config.either("num_local_experts", "num_experts")
        if not has_experts(config, index) or not config.whole(key):
            return super().feed_forward(index)
        router = SoftmaxRouter(*self.count_experts(key), config.flag("norm_topk_prob", False))
        return Experts(router, config.count("moe_intermediate_size"), self.glu)


class Qwen3Vl(Qwen3):
    """The text model of Qwen3-VL. Its RoPE has three axes for images, which for text are one."""

    defaults: ClassVar[Mapping[str, Any]] = {**Qwen3.defaults, "max_position_embeddings": 128000, "rope_theta": 5e5}
    window = Family.window


class Qwen3VlMoe(Qwen3Moe):
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 128000,
        "rope_theta": 5e5,
        "num_key_value_heads": 16,
        "norm_topk_prob": True,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "tie_word_embeddings": True,
    }
    window = Family.window

    def feed_forward(self, index: int) -> Block:
        self.config.require("norm_topk_prob", True)  # transformers would ignore it.
        return super().feed_forward(index)


def has_experts(config: Config, layer: int) -> bool:
    is_dense = "mlp_only_layers" in config and layer in config.items("mlp_only_layers", int)
    return not is_dense and (layer + 1) % config.count("decoder_sparse_step", 1) == 0
