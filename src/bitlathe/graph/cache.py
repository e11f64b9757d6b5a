"""A paged KV cache, and the operators that write it and attend to it."""

from dataclasses import dataclass

from bitlathe.decode.pages import Pages
from bitlathe.dsl.builder import array
from bitlathe.dsl.compute import axes_of, reduce, scatter
from bitlathe.errors import ShapeError
from bitlathe.formats.format import Format
from bitlathe.formats.names import cache_format
from bitlathe.graph.graph import Graph
from bitlathe.ir.expr import Buffer, Expr, Index, Op, ceil_div, minimum, static
from bitlathe.ir.types import f32
from bitlathe.kernels.encode import magnitude_bits, ratio_to, scale_for
from bitlathe.kernels.paged_attention import Batch, PagedAttention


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
        scales, codes = _encoded(g, rows, pages)
        g.update(scatter(scales.shape, lambda t, h, group: pages.scale(*home(t, h), group), lambda *i: scales[i]))
    g.update(scatter(rows.shape, lambda t, h, element: pages.code(*home(t, h), element), lambda *i: codes[i]))


def _encoded(g: Graph, rows: Buffer, pages: Pages) -> tuple[Buffer, Buffer]:
    """The scales and the codes of [tokens, heads, size]. A short last group repeats its last element."""
    size, group = pages.size, pages.group

    def scale(token: Expr, head: Expr, index: Expr) -> Expr:
        def magnitude(i: Expr) -> Expr:
            element = index * group + i
            return magnitude_bits(rows[token, head, minimum(element, size - 1) if size % group else element])

        return scale_for(reduce(Op.MAX, group, magnitude), pages.format)

    def code(token: Expr, head: Expr, i: Expr) -> Expr:
        return pages.rounded(ratio_to(scales[token, head, i // group], rows[token, head, i]))

    scales = g.compute("scales", (*rows.shape[:2], ceil_div(size, group)), scale)
    return scales, g.compute("codes", rows.shape, code)
