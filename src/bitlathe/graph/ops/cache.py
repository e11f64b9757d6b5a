"""A paged KV cache, and the operators that write it and attend to it."""

import math
from dataclasses import dataclass

from bitlathe.decode.pages import Pages
from bitlathe.errors import ShapeError
from bitlathe.formats.format import Format
from bitlathe.formats.names import cache_format
from bitlathe.graph.contraction import Epilogue
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops.rounding import encoded
from bitlathe.graph.paged_attention import Batch, PagedAttention
from bitlathe.ir.builder import array, loop_variable
from bitlathe.ir.compute import axes_of, scatter
from bitlathe.ir.expr import Buffer, Expr, Index, Var, lift, static
from bitlathe.ir.types import f32


@dataclass(frozen=True, slots=True)
class PagedCache:
    """The keys and values that one layer writes. Any later layer may attend to them too."""

    keys: Pages
    values: Pages  # In a latent cache, these are the keys.
    value_size: int

    @staticmethod
    def declare(
        name: str,
        pages: Index,
        heads: int,
        size: int,
        page_size: int,
        format: Format,
        value_size: int | None = None,
        transposes_keys: bool = True,
    ) -> "PagedCache":
        """Values are as long as keys by default. Where a page's keys are transposed, a vector spans positions."""
        value_size, format = value_size or size, cache_format(format)
        return PagedCache(
            Pages.declare(f"{name}.keys", pages, heads, (page_size, size), format, transposes_keys),
            Pages.declare(f"{name}.values", pages, heads, (page_size, value_size), format, is_transposed=False),
            value_size,
        )

    @staticmethod
    def latent(name: str, pages: Index, size: int, value_size: int, page_size: int, format: Format) -> "PagedCache":
        """A cache of one key for each token, which all heads share. Its first `value_size` elements are the value."""
        if not 0 < value_size <= size:
            raise ShapeError(f"a latent key of {size} elements cannot start with a value of {value_size}.")
        keys = Pages.declare(f"{name}.latents", pages, 1, (page_size, size), cache_format(format), is_transposed=False)
        return PagedCache(keys, keys, value_size)

    @property
    def is_latent(self) -> bool:
        return self.values == self.keys

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        """The first axis of each is the page."""
        return tuple(dict.fromkeys((*self.keys.planes, *self.values.planes)))


def append_to_cache(g: Graph, cache: PagedCache, slots: Buffer, keys: Buffer, values: Buffer | None = None) -> None:
    """Store [tokens, heads, size]. A latent cache takes only keys.

    A token's slot is its page times the page size, plus its place in the page.
    """
    assert (values is None) == cache.is_latent, "values are stored apart from the keys unless the cache is latent"
    _append(g, cache.keys, slots, keys)
    if values:
        _append(g, cache.values, slots, values)


def attention(
    g: Graph,
    queries: Buffer,
    cache: PagedCache,
    batch: Batch,
    may_round: bool = False,
    window: int | None = None,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Buffer | None = None,
) -> Buffer:
    """Causal attention of [tokens, heads, key size] over a cache that holds those tokens already.

    A score is a query times a key times `scale`, which defaults to the inverse root of their size. With a `softcap` it
    is then `softcap * tanh(score / softcap)`. `sinks` gives each head one more score in its softmax, with no value.
    With a `window`, a token sees only so many positions, of which its own is the last. A page that lies wholly behind
    every window of the step is never read, so its entry in the block table may be anything.
    """
    tokens, (heads, size) = queries.shape[0], map(static, queries.shape[1:])
    if size != cache.keys.size or heads % cache.keys.heads:
        raise ShapeError(
            f"{heads} query heads of {size} elements cannot attend to {cache.keys.heads} key heads of "
            f"{cache.keys.size}. The sizes must be equal, and each key head must have as many query heads."
        )
    if window is not None and window < 1:
        raise ShapeError(f"a sliding window of {window} positions sees nothing. Use at least 1, or no window.")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ShapeError(f"scores cannot be capped at {softcap}. Use a positive number, or no cap.")
    if sinks and sinks.shape != (lift(heads),):
        raise ShapeError(f"{sinks.name} must hold one sink for each of the {heads} heads.")
    axes, column, total = axes_of(queries.shape), loop_variable("column", cache.value_size), Var("total", f32)
    output = array("attended", f32, tokens, heads, cache.value_size)
    query = queries[axes].cast(f32) * (size**-0.5 if scale is None else scale)
    parts = axes, query, output.shape, column, Epilogue(total, output[*axes[:2], column], total)
    return g.create(PagedAttention(*parts, cache.keys, cache.values, batch, may_round, window, softcap, sinks))


def _append(g: Graph, pages: Pages, slots: Buffer, rows: Buffer) -> None:
    def home(token: Expr, head: Expr) -> tuple[Expr, Expr, Expr]:
        return slots[token] // pages.slots, head, slots[token] % pages.slots

    codes = rows
    if pages.format.is_scaled:
        scales, codes = encoded(g, rows, pages.format, pages.rounded)
        g.update(scatter(scales.shape, lambda t, h, group: pages.scale(*home(t, h), group), lambda *i: scales[i]))

    def stored(token: Expr, head: Expr, place: Expr) -> Expr:
        return pages.packed(lambda element: codes[token, head, element], place)

    g.update(scatter((*rows.shape[:2], pages.length), lambda t, h, place: pages.code(*home(t, h), place), stored))
