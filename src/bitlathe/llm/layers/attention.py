"""Causal attention over a paged KV cache, with grouped queries."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Final

from bitlathe.graph.ops import nn
from bitlathe.ir.expr import Buffer, static
from bitlathe.ir.functions import sigmoid
from bitlathe.llm.layers.basic import Block, unchanged
from bitlathe.llm.layers.kv_cache import KvCache
from bitlathe.llm.network import Network
from bitlathe.llm.rope import Rope

PROJECTIONS: Final = ("q_proj", "k_proj", "v_proj", "o_proj")


@dataclass(frozen=True, slots=True)
class Attention:
    """The defaults are Llama's."""

    heads: int
    key_heads: int
    size: int  # Of a head.
    rope: Rope | None
    window: int | None = None  # A token sees so many positions, its own included.
    biased: Container[str] = ()  # The projections that have a bias.
    scale: float | None = None  # Of a query times a key. By default, the inverse root of their size.
    softcap: float | None = None
    has_sinks: bool = False
    is_gated: bool = False  # Each head's query is followed by a gate, whose sigmoid multiplies the head's result.
    # These come before RoPE, and take [tokens, heads, size].
    on_queries: Block = unchanged
    on_keys: Block = unchanged
    on_values: Block = unchanged
    values_are_keys: bool = False  # There is no v_proj, and k_proj's result serves for both.
    source: str | None = None  # The scope of an earlier layer, whose keys and values it takes in place of its own.
    name: str = "self_attn"
    fused: str | None = None  # One projection that gives the queries, the keys and the values.
    output: str = "o_proj"

    def __call__(self, net: Network, scope: str, x: Buffer) -> Buffer:
        name = f"{scope}.{self.name}"
        queries, *others = self._projected(net, name, x)
        queries, *gates = net.split(queries, *[self.size] * (1 + self.is_gated))
        queries = net.rotate(self.on_queries(net, name, queries), self.rope)
        if self.source:
            cache = net.kept[f"{self.source}.{self.name}"]
            net.tensors.waive(*(f"{name}.{part}." for part in ("k_proj", "v_proj", "k_norm")))  # They may be stored.
        else:
            keys = net.rotate(self.on_keys(net, name, others[0]), self.rope)
            cache = net.kept[name] = KvCache.of(net, keys, self.on_values(net, name, others[-1]), self.window)
        assert isinstance(cache, KvCache)
        sinks = net.vector(f"{name}.sinks", self.heads) if self.has_sinks else None
        attended = cache.attend(net, queries, self.scale, self.softcap, sinks)
        for gate in gates:
            attended = nn.elementwise(net.graph, "gated", lambda y, z: y * sigmoid(z), attended, gate)
        return self._linear(net, name, self.output, net.merge_heads(attended), static(x.shape[1]))

    def _projected(self, net: Network, name: str, x: Buffer) -> list[Buffer]:
        """The queries, and such keys and values as the layer has, each of [tokens, heads, size]."""
        shapes = {"q_proj": (self.heads, self.size * (1 + self.is_gated))}
        own = () if self.source else ("k_proj",) if self.values_are_keys else ("k_proj", "v_proj")
        shapes |= dict.fromkeys(own, (self.key_heads, self.size))
        widths = {part: heads * size for part, (heads, size) in shapes.items()}
        if self.fused:
            rows = net.split(self._linear(net, name, self.fused, x, sum(widths.values())), *widths.values())
        else:
            rows = [self._linear(net, name, part, x, width) for part, width in widths.items()]
        return [net.heads(y, size) for y, (_, size) in zip(rows, shapes.values(), strict=True)]

    def _linear(self, net: Network, name: str, part: str, x: Buffer, outputs: int) -> Buffer:
        return net.linear(f"{name}.{part}", x, outputs, has_bias=part in self.biased)


def across_heads(block: Block) -> Block:
    """A block that takes all of a token's heads as one row."""
    return lambda net, scope, x: net.heads(block(net, scope, net.merge_heads(x)), static(x.shape[2]))
