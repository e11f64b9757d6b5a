"""Attention over keys and values that are any expressions. `fusion/find_attention.py` finds it in a graph."""

from collections.abc import Iterator
from dataclasses import dataclass

from bitlathe.analysis.access_patterns import Sizes, at_sizes
from bitlathe.graph.attention import Attention, AttentionSizes, Heads, Page, QueryBlock
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Buffer, Cast, Expr, Var, ceil_div, lift, minimum, static
from bitlathe.ir.simplify import simplify
from bitlathe.ir.types import DType, bf16, f16, f32
from bitlathe.ir.walk import applied, loads, walk


@dataclass(frozen=True)
class DenseAttention(Attention):
    """The heads of all sequences are numbered together. Each has as many tokens, and as many positions."""

    positions: Expr
    size: int  # Of a key.
    group: int  # Runs of so many heads have the same keys and values.
    page_size: int
    position: Var
    key: Expr  # At a head, a position and an element.
    cell: Expr  # Of the values, at a head, a position and a column.
    product: Var
    scored: Expr  # The score that a product gives, at a token, a head and a position.
    extra_score: Expr | None  # The sink, at a token and a head.
    diagonal: Expr | None  # If it is causal: the first token's position.
    hidden_rows_are_zero: bool  # Or else NaN, where every score is minus infinity.

    @property
    def pinned(self) -> tuple[Buffer, ...]:
        parts = self.value, self.key, self.cell, self.scored, self.extra_score, self.epilogue.value
        return tuple(load.buffer for load in loads(*(part for part in parts if part is not None)))

    @property
    def heads(self) -> Heads:
        stored = max((load.dtype for load in loads(self.key) if load.dtype.is_float), key=lambda t: t.bits, default=f32)
        return Heads(self.group, self.size, static(self.shape[2]), self.page_size, stored)

    @property
    def longest_context(self) -> Expr:
        return self.positions

    @property
    def operand_type(self) -> DType | None:
        """That of the operands, if the result is rounded to it before any use. PyTorch's kernels then round too."""
        uses = (use for use in walk(self.epilogue.value) if self.epilogue.total in use.children)
        rounded = {use.dtype if isinstance(use, Cast) else f32 for use in uses} or {f32}
        types = {x.source.dtype if isinstance(x, Cast) else x.dtype for x in (self.value, self.key, self.cell)}
        return types.pop() if types == rounded and types in ({f16}, {bf16}) else None

    def step(self, sizes: Sizes) -> AttentionSizes:
        tokens, heads, positions = (at_sizes(extent, sizes) for extent in (*self.shape[:2], self.positions))
        diagonal = None if self.diagonal is None else at_sizes(self.diagonal + 1, sizes) - 1
        return AttentionSizes(max(heads // self.group, 1), tokens, positions, diagonal)

    def blocks(self, length: int) -> Expr:
        return ceil_div(self.shape[0], length)

    def block(self, k: Builder, number: Expr, length: int) -> Iterator[QueryBlock]:
        token = k.let("token", simplify(number * length))
        tokens = k.let("tokens", simplify(minimum(self.shape[0] - token, length)))
        position = None if self.diagonal is None else self.diagonal + token
        yield QueryBlock(lift(0), token, tokens, position, self.positions)

    def page(self, k: Builder, block: QueryBlock, key_head: Expr, index: Expr) -> Page:
        (_, head, element), first, start = self.axes, key_head * self.group, index * self.page_size
        return Page(
            lambda i, slot: applied(self.key, (head, self.position, element), (first, start + slot, i)),
            lambda slot, i: applied(self.cell, (head, self.position, self.column), (first, start + slot, i)),
        )

    def score(self, product: Expr, token: Expr, head: Expr, position: Expr) -> Expr:
        return applied(self.scored, (self.product, *self.axes[:2], self.position), (product, token, head, position))

    def sink(self, token: Expr, head: Expr) -> Expr | None:
        return None if self.extra_score is None else applied(self.extra_score, self.axes[:2], (token, head))

    def gives_zeros(self, denominator: Expr) -> Expr:
        return denominator.equals(0) if self.hidden_rows_are_zero else self.positions.equals(0)
