"""One layer's keys and values in the paged cache, scaled so that they cannot overflow its format."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from bitlathe.formats.format import F16
from bitlathe.graph.ops.cache import PagedCache, append_to_cache, attention
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Buffer, static
from bitlathe.ir.types import f32
from bitlathe.llm.caches import Paging
from bitlathe.llm.network import Network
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
        (keys, undo_keys), (values, undo_values) = _in_range(net, keys), _in_range(net, values)
        append_to_cache(net.graph, cache, paging.slots, keys, values)
        return KvCache(paging, cache, undo_keys, undo_values)

    @staticmethod
    def of_latents(net: Network, keys: Buffer, value_size: int) -> "KvCache":
        """One key for all heads, whose first `value_size` elements are also the value."""
        paging, size = net.caches.paging(None), static(keys.shape[2])
        cache = PagedCache.latent("cache", paging.pages, size, value_size, net.page_size, net.cache_format)
        paging.layers.append(cache)
        keys, undo = _in_range(net, keys)
        append_to_cache(net.graph, cache, paging.slots, keys)
        return KvCache(paging, cache, undo, undo)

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
        arguments = self.undo_keys(queries), self.cache, batch, net.rounds_attention, self.paging.window
        return self.undo_values(attention(net.graph, *arguments, scale=scale, softcap=softcap, sinks=sinks))


def _in_range(net: Network, x: Buffer) -> tuple[Buffer, _Undo]:
    """Keys or values times the factors that fit them to the cache, and what divides query heads by the same."""
    if net.cache_format != F16:  # Every other format has f32's exponents, or scales.
        return x, lambda y: y
    heads, size = map(static, x.shape[1:])
    factors = array(f"range factors {len(net.derived)}", f32, 2, heads, size)
    net.derived[factors] = partial(f16_factors, net.bounds[x], (heads, size))

    def times(which: int, y: Buffer) -> Buffer:
        group = static(y.shape[1]) // heads
        return net.graph.compute(y.name, y.shape, lambda t, h, i: y[t, h, i] * factors[which, h // group, i])

    return times(0, x), partial(times, 1)
