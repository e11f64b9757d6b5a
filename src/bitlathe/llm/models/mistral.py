"""Mistral: Llama with no biases, and a sliding window."""

from collections.abc import Container, Mapping
from typing import Any, ClassVar

from bitlathe.checkpoints.config import Config
from bitlathe.llm.models.llama import Llama
from bitlathe.llm.windows import Windows


class Mistral(Llama):
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }

    def read_biased(self, config: Config) -> Container[str]:
        return ()

    def read_windows(self, config: Config) -> Windows:
        return Windows.read(config, self.layers, config.count("sliding_window") if "sliding_window" in config else None)
