"""DeepSeek's multi-head latent attention, in the form that caches only one short vector for each token.

A head's keys and values are linear in the latent. So the keys' matrix is applied to the queries instead, transposed,
and the values' matrix to the result of attention.
"""

from dataclasses import dataclass
from typing import Final

import numpy as np

from bitlathe.formats.codec import Array
from bitlathe.graph.ops.arrays import concatenate
from bitlathe.ir.expr import Buffer, static
from bitlathe.llm.layers.kv_cache import KvCache
from bitlathe.llm.network import Network
from bitlathe.llm.rope import Rope

_EPSILON: Final = 1e-6  # transformers gives the inner norms this, whatever the config says.


@dataclass(frozen=True, slots=True)
class LatentAttention:
    heads: int
    rank: int  # The latent's length.
    query_rank: int | None  # If the queries too pass through a latent.
    plain_size: int  # The part of a query or key that has no RoPE. All heads share the other part of the key.
    value_size: int
    rope: Rope
    is_interleaved: bool  # RoPE pairs neighbours.
    scale: float
    has_bias: bool

    def __call__(self, net: Network, scope: str, x: Buffer) -> Buffer:
        name, rotary = f"{scope}.self_attn", 2 * len(self.rope.frequencies)
        plain, turning = net.split(self._queries(net, name, x, self.plain_size + rotary), self.plain_size, rotary)
        both = net.linear(f"{name}.kv_a_proj_with_mqa", x, self.rank + rotary, self.has_bias)
        latent, key = net.split(net.heads(both, self.rank + rotary), self.rank, rotary)
        latent = net.rms_norm(f"{name}.kv_a_layernorm", latent, _EPSILON)
        expansion = net.matrix(f"{name}.kv_b_proj.weight", self.heads * (self.plain_size + self.value_size), self.rank)
        absorbed = net.project_heads(f"{name}.k_b_proj", plain, self.rank, expansion, self._of_keys)
        queries, keys = self._joined(net, absorbed, turning), self._joined(net, latent, key)
        attended = KvCache.of_latents(net, keys, self.rank).attend(net, queries, self.scale)
        values = net.project_heads(f"{name}.v_b_proj", attended, self.value_size, expansion, self._of_values)
        return net.linear(f"{name}.o_proj", net.merge_heads(values), static(x.shape[1]), self.has_bias)

    def _queries(self, net: Network, name: str, x: Buffer, size: int) -> Buffer:
        if not self.query_rank:
            return net.heads(net.linear(f"{name}.q_proj", x, self.heads * size, has_bias=False), size)
        latent = net.linear(f"{name}.q_a_proj", x, self.query_rank, self.has_bias)
        normed = net.rms_norm(f"{name}.q_a_layernorm", latent, _EPSILON)
        return net.heads(net.linear(f"{name}.q_b_proj", normed, self.heads * size, has_bias=False), size)

    def _joined(self, net: Network, plain: Buffer, turning: Buffer) -> Buffer:
        """Each head's `plain` part, followed by its `turning` part after RoPE."""
        rotated = net.rotate(_deinterleaved(net, turning) if self.is_interleaved else turning, self.rope)
        joined = concatenate(net.graph, (plain, rotated), 2)
        return net.bounded(joined, lambda *bounds: np.concatenate(bounds, axis=-1), plain, rotated)

    def _of_keys(self, expansion: Array) -> Array:
        return expansion.reshape(self.heads, -1, self.rank)[:, : self.plain_size].swapaxes(1, 2)

    def _of_values(self, expansion: Array) -> Array:
        return expansion.reshape(self.heads, -1, self.rank)[:, self.plain_size :]


def _deinterleaved(net: Network, x: Buffer) -> Buffer:
    """Each head's even elements, and then its odd ones."""
    half = static(x.shape[2]) // 2
    y = net.graph.compute(x.name, x.shape, lambda token, head, i: x[token, head, i % half * 2 + i // half])
    return net.bounded(y, lambda bound: np.concatenate([bound[..., ::2], bound[..., 1::2]], axis=-1), x)
