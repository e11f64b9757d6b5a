"""Qwen2 and Qwen2.5: Llama with biased queries, keys and values, whose later layers may have a sliding window."""

from collections.abc import Container, Mapping
from typing import Any, ClassVar

from bitlathe.checkpoints.config import Config
from bitlathe.llm.models.llama import Llama
from bitlathe.llm.windows import Windows


class Qwen2(Llama):
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }

    def read_biased(self, config: Config) -> Container[str]:
        return "q_proj", "k_proj", "v_proj"

    def read_windows(self, config: Config) -> Windows:
        if not (config.flag("use_sliding_window", False) and "sliding_window" in config):
            return Windows.read(config, self.layers, None)
        first = config.index("max_window_layers", 2**31)  # Despite its name, so many layers have no window.
        return Windows.read(config, self.layers, config.count("sliding_window"), first)
