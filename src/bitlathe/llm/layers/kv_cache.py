"""One layer's keys and values in the paged cache, scaled so that they cannot overflow its format."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from bitlathe.formats.format import F16
from bitlathe.graph.ops.cache import PagedCache, append_to_cache, attention
from bitlathe.graph.ops.rotation import rotated
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Buffer, static
from bitlathe.ir.types import f32
from bitlathe.llm.caches import Paging
from bitlathe.llm.network import Attended, Network
from bitlathe.llm.ranges import f16_factors

_Undo: TypeAlias = Callable[[Buffer], Buffer]


@dataclass(frozen=True, slots=True)
class KvCache:
    """A cache to which a step's tokens have been added. Every buffer here is of [tokens, heads, head size]."""

    paging: Paging
    cache: PagedCache
    undo_keys: _Undo
    undo_values: _Undo

    @staticmethod
    def of(net: Network, keys: Buffer, values: Buffer, window: int | None) -> "KvCache":
        paging, (heads, size) = net.caches.paging(window), map(static, keys.shape[1:])
        shape, transposes = (paging.pages, heads, size, net.page_size), net.backend.transposes_keys
        paging.layers.append(cache := PagedCache.declare("cache", *shape, net.cache_format, transposes_keys=transposes))
        (keys, for_queries, _), (values, _, for_results) = (_as_cached(net, x, size) for x in (keys, values))
        append_to_cache(net.graph, cache, paging.slots, keys, values)
        return KvCache(paging, cache, for_queries, for_results)

    @staticmethod
    def of_latents(net: Network, keys: Buffer, value_size: int) -> "KvCache":
        """One key for all heads, whose first `value_size` elements are also the value."""
        paging, size = net.caches.paging(None), static(keys.shape[2])
        cache = PagedCache.latent("cache", paging.pages, size, value_size, net.page_size, net.cache_format)
        paging.layers.append(cache)
        keys, for_queries, for_results = _as_cached(net, keys, math.gcd(size, value_size))
        append_to_cache(net.graph, cache, paging.slots, keys)
        return KvCache(paging, cache, for_queries, for_results)

    def attend(
        self,
        net: Network,
        queries: Buffer,
        scale: float | None,
        softcap: float | None = None,
        sinks: Buffer | None = None,
    ) -> Buffer:
        """The queries may be those of a later layer, and of the picked tokens alone."""
        batch = net.caches.picked(self.paging) if net.is_picked(queries) else self.paging.batch
        (heads, size), window = map(static, queries.shape[1:]), self.paging.window
        page_bytes = sum(math.prod(map(static, each.shape[1:])) * each.dtype.nbytes for each in self.cache.buffers)
        net.attended.append(Attended(window, page_bytes / net.page_size, heads * (size + self.cache.value_size)))
        arguments = self.undo_keys(queries), self.cache, batch, net.rounds_attention, window
        return self.undo_values(attention(net.graph, *arguments, scale=scale, softcap=softcap, sinks=sinks))


def _as_cached(net: Network, x: Buffer, width: int) -> tuple[Buffer, _Undo, _Undo]:
    """Keys or values as the cache takes them, with what makes up for that in the queries, and in the results.

    They are rotated, in blocks that divide `width`, or else multiplied by the factors that fit them to f16.
    """
    if net.cache_format != F16:  # Every other format has f32's exponents, or scales.
        rotate = partial(rotated, net.graph, block=net.cache_format.rotation_block(width))
        return rotate(x), rotate, partial(rotate, inverse=True)
    heads, size = map(static, x.shape[1:])
    factors = array(f"range factors {len(net.derived)}", f32, 2, heads, size)
    net.derived[factors] = partial(f16_factors, net.bounds[x], (heads, size))

    def times(which: int, y: Buffer) -> Buffer:
        group = static(y.shape[1]) // heads
        return net.graph.compute(y.name, y.shape, lambda t, h, i: y[t, h, i] * factors[which, h // group, i])

    return times(0, x), partial(times, 1), partial(times, 1)
