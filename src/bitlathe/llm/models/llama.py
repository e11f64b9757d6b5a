"""Llama: grouped-query attention with RoPE, RMSNorm and SwiGLU. Its relatives override what they do differently."""

from collections.abc import Container, Mapping
from typing import Any, ClassVar, Final

from bitlathe.checkpoints.config import Config
from bitlathe.graph.ops import nn
from bitlathe.ir.expr import Buffer
from bitlathe.llm.network import WIDEST_HEAD, Geometry, Network
from bitlathe.llm.rope import read_rope
from bitlathe.llm.windows import Windows

ATTENTION: Final = ("q_proj", "k_proj", "v_proj", "o_proj")
_MLP: Final = ("gate_proj", "up_proj", "down_proj")


class Llama:
    defaults: ClassVar[Mapping[str, Any]] = {"max_position_embeddings": 2048}

    def __init__(self, config: Config) -> None:
        config = config.with_defaults(self.defaults)
        config.require("hidden_act", "silu", "swish")
        config.require("rope_interleaved", False)
        self.layers = config.count("num_hidden_layers")
        self.width = config.count("hidden_size")
        self.mlp_width = config.count("intermediate_size")
        self.heads = config.count("num_attention_heads")
        self.key_heads = config.count("num_key_value_heads", self.heads)
        self.head_size = config.count("head_dim", self.width // self.heads)
        self.epsilon = config.number("rms_norm_eps", 1e-6)
        self.is_tied = config.flag("tie_word_embeddings", False)
        self.biased, self.windows = self.read_biased(config), self.read_windows(config)
        if self.heads % self.key_heads:
            raise config.invalid("num_key_value_heads", f"a divisor of num_attention_heads, {self.heads}")
        if self.head_size % 2 or self.head_size > WIDEST_HEAD:
            raise config.invalid("head_dim", f"even, and at most {WIDEST_HEAD}")
        context = config.count("max_position_embeddings", self.defaults["max_position_embeddings"])
        self.geometry = Geometry(config.count("vocab_size"), *read_rope(config, self.head_size, context))

    def read_biased(self, config: Config) -> Container[str]:
        """The projections that have a bias."""
        return ATTENTION * config.flag("attention_bias", False) + _MLP * config.flag("mlp_bias", False)

    def read_windows(self, config: Config) -> Windows:
        return Windows()

    def logits(self, net: Network) -> Buffer:
        g = net.graph
        embedding, head = net.embeddings("model.embed_tokens.weight", "lm_head.weight", self.width, self.is_tied)
        x = nn.take_rows(g, embedding, net.tokens)
        for index in range(self.layers):
            layer = f"model.layers.{index}"
            normed = net.rms_norm(f"{layer}.input_layernorm", x, self.epsilon)
            x = nn.add(g, x, self.attention(net, f"{layer}.self_attn", normed, self.windows.of(index)))
            if index == self.layers - 1:  # From here on, tokens no longer affect each other.
                x = nn.take_rows(g, x, net.picks)
            normed = net.rms_norm(f"{layer}.post_attention_layernorm", x, self.epsilon)
            x = nn.add(g, x, self.mlp(net, f"{layer}.mlp", normed))
        return net.project(net.rms_norm("model.norm", x, self.epsilon), head)

    def attention(self, net: Network, name: str, x: Buffer, window: int | None) -> Buffer:
        queries, keys, values = self.queries_keys_values(net, name, x)
        attended = net.attention(net.rotate(queries), net.rotate(keys), values, window)
        return self.linear(net, name, "o_proj", attended, self.width)

    def queries_keys_values(self, net: Network, name: str, x: Buffer) -> list[Buffer]:
        """Project `x` to queries, keys and values, each of [tokens, heads, head size]."""
        counts = {"q_proj": self.heads, "k_proj": self.key_heads, "v_proj": self.key_heads}
        projected = (self.linear(net, name, part, x, heads * self.head_size) for part, heads in counts.items())
        return [heads for y in projected for heads in net.heads(y, self.head_size)]

    def mlp(self, net: Network, name: str, x: Buffer) -> Buffer:
        gate, up = (self.linear(net, name, part, x, self.mlp_width) for part in ("gate_proj", "up_proj"))
        return self.linear(net, name, "down_proj", nn.swiglu(net.graph, gate, up), self.width)

    def linear(self, net: Network, name: str, part: str, x: Buffer, outputs: int) -> Buffer:
        return net.linear(f"{name}.{part}", x, outputs, has_bias=part in self.biased)
