"""A paged KV cache, and the operators that write it and attend to it."""

from dataclasses import dataclass

from bitlathe.decode.pages import Pages
from bitlathe.errors import ShapeError
from bitlathe.formats.format import Format
from bitlathe.formats.names import cache_format
from bitlathe.graph.attention import Batch, PagedAttention
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops.rounding import encoded
from bitlathe.ir.builder import array
from bitlathe.ir.compute import axes_of, scatter
from bitlathe.ir.expr import Buffer, Expr, Index, static
from bitlathe.ir.types import f32


@dataclass(frozen=True, slots=True)
class PagedCache:
    """One layer's keys and values. A page's keys are transposed, so that a vector spans positions."""

    keys: Pages
    values: Pages

    @staticmethod
    def declare(name: str, pages: Index, heads: int, size: int, page_size: int, format: Format) -> "PagedCache":
        shape, format = (page_size, size), cache_format(format)
        return PagedCache(
            Pages.declare(f"{name}.keys", pages, heads, shape, format, is_transposed=True),
            Pages.declare(f"{name}.values", pages, heads, shape, format, is_transposed=False),
        )

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        """The first axis of each is the page."""
        return *self.keys.planes, *self.values.planes


def append_to_cache(g: Graph, cache: PagedCache, slots: Buffer, keys: Buffer, values: Buffer) -> None:
    """A token's slot is its page times the page size, plus its place in the page."""
    _append(g, cache.keys, slots, keys)
    _append(g, cache.values, slots, values)


def attention(
    g: Graph, queries: Buffer, cache: PagedCache, batch: Batch, may_round: bool = False, window: int | None = None
) -> Buffer:
    """Causal, scaled dot-product attention of [tokens, heads, size] over a cache that holds those tokens already.

    With a `window`, a token sees only so many positions, of which its own is the last.
    """
    if window is not None and window < 1:
        raise ShapeError(f"a sliding window of {window} positions sees nothing. Use at least 1, or no window.")
    axes, output = axes_of(queries.shape), array("attended", f32, *queries.shape)
    query = queries[axes] * static(queries.shape[2]) ** -0.5
    return g.create(PagedAttention(axes, query, output, cache.keys, cache.values, batch, may_round, window))


def _append(g: Graph, pages: Pages, slots: Buffer, rows: Buffer) -> None:
    def home(token: Expr, head: Expr) -> tuple[Expr, Expr, Expr]:
        return slots[token] // pages.slots, head, slots[token] % pages.slots

    codes = rows
    if pages.format.is_scaled:
        scales, codes = encoded(g, rows, pages.format, pages.rounded)
        g.update(scatter(scales.shape, lambda t, h, group: pages.scale(*home(t, h), group), lambda *i: scales[i]))
    g.update(scatter(rows.shape, lambda t, h, element: pages.code(*home(t, h), element), lambda *i: codes[i]))
