"""Gemma 4's per-layer embeddings: a short vector for each token and layer, which that layer gates and adds."""

from dataclasses import dataclass
from typing import Final

import numpy as np

from bitlathe.graph.ops import nn
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Buffer, Expr, static
from bitlathe.ir.types import i64
from bitlathe.llm.layers.basic import Block
from bitlathe.llm.layers.feed_forward import Activation
from bitlathe.llm.network import Network
from bitlathe.llm.precision import Role

_KEPT: Final = "per-layer inputs"


@dataclass(frozen=True, slots=True)
class PerLayerEmbeddings:
    vocabulary: int
    layers: int
    size: int
    activation: Activation
    epsilon: float

    def prepare(self, net: Network, scope: str, x: Buffer) -> Buffer:
        """Keep every layer's inputs: a row of their own table, plus a projection of the embeddings `x`. Returns `x`."""
        g, width = net.graph, self.layers * self.size
        table = net.table(f"{scope}.embed_tokens_per_layer.weight", self.vocabulary, width, Role.HEAD)
        projected = net.linear(f"{scope}.per_layer_model_projection", x, width, has_bias=False)
        projected = nn.elementwise(g, "scaled", lambda y: y * static(x.shape[1]) ** -0.5, projected)
        normed = net.rms_norm(f"{scope}.per_layer_projection_norm", net.heads(projected, self.size), self.epsilon)
        rows = net.heads(nn.take_rows(g, table, net.tokens), self.size)
        inputs = nn.elementwise(g, "inputs", lambda y, row: (y + row * self.size**0.5) * 0.5**0.5, normed, rows)
        net.kept[_KEPT] = inputs
        return x

    def block(self, index: int) -> Block:
        def add_to(net: Network, scope: str, x: Buffer) -> Buffer:
            inputs, gate = net.kept[_KEPT], net.linear(f"{scope}.per_layer_input_gate", x, self.size, has_bias=False)
            assert isinstance(inputs, Buffer)
            layer = array(f"the index of {scope}", i64, 1)  # As data, so that all layers share their kernels.
            net.derived[layer] = lambda: np.array([index])

            def gated(row: Expr, i: Expr) -> Expr:
                return self.activation(gate[row, i]) * inputs[net.picks[row] if net.is_picked(x) else row, layer[0], i]

            hidden = net.graph.compute("hidden", gate.shape, gated)
            y = net.linear(f"{scope}.per_layer_projection", hidden, static(x.shape[1]), has_bias=False)
            return net.rms_norm(f"{scope}.post_per_layer_input_norm", y, self.epsilon)

        return add_to
