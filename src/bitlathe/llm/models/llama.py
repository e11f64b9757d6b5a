"""Llama: grouped-query attention with RoPE, RMSNorm and SwiGLU."""

from bitlathe.checkpoints.config import Config
from bitlathe.graph import ops
from bitlathe.ir.expr import Buffer
from bitlathe.llm.network import Geometry, Network
from bitlathe.llm.rope import rope_frequencies


class Llama:
    def __init__(self, config: Config) -> None:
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
        self.attention_bias = config.flag("attention_bias", False)
        self.mlp_bias = config.flag("mlp_bias", False)
        if self.heads % self.key_heads:
            raise config.invalid("num_key_value_heads", f"a divisor of num_attention_heads, {self.heads}")
        if self.head_size % 2 or self.head_size > 1024:
            raise config.invalid("head_dim", "even, and at most 1024")
        self.geometry = Geometry(
            vocabulary=config.count("vocab_size"),
            context=config.count("max_position_embeddings", 2048),
            frequencies=rope_frequencies(config, self.head_size),
        )

    def logits(self, net: Network) -> Buffer:
        g = net.graph
        embedding, head = net.embeddings("model.embed_tokens.weight", "lm_head.weight", self.width, self.is_tied)
        x = ops.take_rows(g, embedding, net.tokens)
        for index in range(self.layers):
            layer = f"model.layers.{index}"
            normed = net.rms_norm(f"{layer}.input_layernorm", x, self.epsilon)
            x = ops.add(g, x, self.attention(net, f"{layer}.self_attn", normed))
            if index == self.layers - 1:  # From here on, tokens no longer affect each other.
                x = ops.take_rows(g, x, net.picks)
            normed = net.rms_norm(f"{layer}.post_attention_layernorm", x, self.epsilon)
            x = ops.add(g, x, self.mlp(net, f"{layer}.mlp", normed))
        return net.project(net.rms_norm("model.norm", x, self.epsilon), head)

    def attention(self, net: Network, name: str, x: Buffer) -> Buffer:
        queries = net.linear(f"{name}.q_proj", x, self.heads * self.head_size, self.attention_bias)
        keys = net.linear(f"{name}.k_proj", x, self.key_heads * self.head_size, self.attention_bias)
        values = net.linear(f"{name}.v_proj", x, self.key_heads * self.head_size, self.attention_bias)
        attended = net.rotary_attention(queries, keys, values)
        return net.linear(f"{name}.o_proj", attended, self.width, self.attention_bias)

    def mlp(self, net: Network, name: str, x: Buffer) -> Buffer:
        gate = net.linear(f"{name}.gate_proj", x, self.mlp_width, self.mlp_bias)
        up = net.linear(f"{name}.up_proj", x, self.mlp_width, self.mlp_bias)
        return net.linear(f"{name}.down_proj", ops.swiglu(net.graph, gate, up), self.width, self.mlp_bias)
