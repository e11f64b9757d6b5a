"""Llama and SmolLM3: grouped-query attention with RoPE, RMSNorm and SwiGLU."""

from collections.abc import Mapping
from typing import Any, ClassVar

from bitlathe.checkpoints.config import Config
from bitlathe.llm.layers.basic import Block
from bitlathe.llm.layers.feed_forward import GatedMlp
from bitlathe.llm.models.decoder import FULL, SLIDING, Family
from bitlathe.llm.rope import Rope


class Llama(Family):
    def feed_forward(self, index: int) -> Block:
        return GatedMlp(self.config.count("intermediate_size"), self.glu, self.config.flag("mlp_bias", False))


class SmolLm3(Llama):
    """Every fourth layer has no RoPE, and those may have a sliding window."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }

    def rope(self, index: int, size: int) -> Rope | None:
        return super().rope(index, size) if self._rotates(index) else None

    def window(self) -> int | None:
        is_used = self.config.flag("use_sliding_window", False)
        return self.config.optional("sliding_window", Config.count) if is_used else None

    def usual_layer_type(self, index: int) -> str:
        return FULL if self._rotates(index) else SLIDING

    def _rotates(self, index: int) -> bool:
        if "no_rope_layers" not in self.config:
            return (index + 1) % self.config.count("no_rope_layer_interval", 4) != 0
        if len(flags := self.config.items("no_rope_layers", int)) < self.depth:
            raise self.config.invalid("no_rope_layers", f"a list with an entry for each of the {self.depth} layers")
        return flags[index] != 0  # Despite the name, 1 stands for RoPE.
