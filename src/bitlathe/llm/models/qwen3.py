"""Qwen3: Qwen2 with a norm of each head's queries and keys in place of their biases."""

from collections.abc import Container, Mapping
from typing import Any, ClassVar

from bitlathe.checkpoints.config import Config
from bitlathe.ir.expr import Buffer
from bitlathe.llm.models.llama import ATTENTION
from bitlathe.llm.models.qwen2 import Qwen2
from bitlathe.llm.network import Network


class Qwen3(Qwen2):
    defaults: ClassVar[Mapping[str, Any]] = {**Qwen2.defaults, "head_dim": 128}

    def read_biased(self, config: Config) -> Container[str]:
        return ATTENTION if config.flag("attention_bias", False) else ()

    def queries_keys_values(self, net: Network, name: str, x: Buffer) -> list[Buffer]:
        queries, keys, values = super().queries_keys_values(net, name, x)
        queries = net.rms_norm(f"{name}.q_norm", queries, self.epsilon)
        keys = net.rms_norm(f"{name}.k_norm", keys, self.epsilon)
        return [queries, keys, values]
