"""GPT-2: learned positions, multi-head attention with one projection for its three inputs, LayerNorm and GELU."""

from collections.abc import Callable
from typing import Final

import numpy as np

from bitlathe.checkpoints.config import Config
from bitlathe.graph.ops import nn
from bitlathe.ir.expr import Buffer, Expr
from bitlathe.ir.functions import gelu, gelu_tanh, nan_maximum
from bitlathe.llm.network import WIDEST_HEAD, Geometry, Network
from bitlathe.llm.precision import Role

_ACTIVATIONS: Final[dict[str, Callable[[Expr], Expr]]] = {
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), gelu_tanh),
    "gelu": gelu,
    "relu": lambda x: nan_maximum(x, 0),
}


class Gpt2:
    def __init__(self, config: Config) -> None:
        def key(own: str, common: str) -> str:
            return common if common in config else own  # transformers takes both, and the common one wins.

        config.require("add_cross_attention", False)
        heads = key("n_head", "num_attention_heads")
        self.layers = config.count(key("n_layer", "num_hidden_layers"))
        self.width = config.count(key("n_embd", "hidden_size"))
        self.mlp_width = config.count("n_inner", 4 * self.width)
        self.heads = config.count(heads)
        self.head_size = self.width // self.heads
        self.epsilon = config.number("layer_norm_epsilon", 1e-5)
        self.activation = _ACTIVATIONS[config.require("activation_function", *_ACTIVATIONS)]
        self.is_tied = config.flag("tie_word_embeddings", True)
        self.scales_by_size = config.flag("scale_attn_weights", True)
        self.scales_by_layer = config.flag("scale_attn_by_inverse_layer_idx", False)
        if self.width % self.heads or self.head_size > WIDEST_HEAD:
            raise config.invalid(heads, f"a divisor of the width, {self.width}, into heads of at most {WIDEST_HEAD}")
        self.geometry = Geometry(
            vocabulary=config.count("vocab_size"),
            context=config.count(key("n_positions", "max_position_embeddings"), 1024),
            frequencies=np.zeros(0, np.float32),
        )

    def logits(self, net: Network) -> Buffer:
        g = net.graph
        root = "" if "ln_f.weight" in net.tensors else "transformer."  # A model saved without its head has no prefix.
        embedding, head = net.embeddings(
            f"{root}wte.weight", "lm_head.weight", self.width, self.is_tied, Role.FRAGILE_HEAD
        )
        positions = net.table(f"{root}wpe.weight", self.geometry.context, self.width)
        x = nn.add(g, nn.take_rows(g, embedding, net.tokens), nn.take_rows(g, positions, net.positions))
        for index in range(self.layers):
            layer = f"{root}h.{index}"
            normed = net.layer_norm(f"{layer}.ln_1", x, self.epsilon)
            x = nn.add(g, x, self.attention(net, f"{layer}.attn", normed, index))
            if index == self.layers - 1:  # From here on, tokens no longer affect each other.
                x = nn.take_rows(g, x, net.picks)
            normed = net.layer_norm(f"{layer}.ln_2", x, self.epsilon)
            x = nn.add(g, x, self.mlp(net, f"{layer}.mlp", normed))
        return net.project(net.layer_norm(f"{root}ln_f", x, self.epsilon), head)

    def attention(self, net: Network, name: str, x: Buffer, index: int) -> Buffer:
        joined = net.linear(f"{name}.c_attn", x, 3 * self.width, has_bias=True)
        queries, keys, values = net.heads(joined, self.head_size, parts=3)
        # Attention itself divides by the root of the head size.
        factor = (1 if self.scales_by_size else self.head_size**0.5) / (index + 1 if self.scales_by_layer else 1)
        if factor != 1:
            queries = nn.elementwise(net.graph, "scaled", lambda query: query * factor, queries)
        return net.linear(f"{name}.c_proj", net.attention(queries, keys, values), self.width, has_bias=True)

    def mlp(self, net: Network, name: str, x: Buffer) -> Buffer:
        wide = net.linear(f"{name}.c_fc", x, self.mlp_width, has_bias=True)
        activated = nn.elementwise(net.graph, "activated", self.activation, wide)
        return net.linear(f"{name}.c_proj", activated, self.width, has_bias=True)
