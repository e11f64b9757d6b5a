"""Attention over a paged KV cache, for a batch of sequences. `ops/cache.py` adds it to a graph."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from bitlathe.analysis.access_patterns import Sizes, at_sizes
from bitlathe.decode.pages import Pages
from bitlathe.graph.attention import Attention, AttentionSizes, Heads, Page, QueryBlock
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Buffer, Expr, Var, lift, minimum, select, static
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.functions import tanh
from bitlathe.ir.simplify import simplify
from bitlathe.ir.types import DType, bf16, f32
from bitlathe.ir.walk import loads


@dataclass(frozen=True, slots=True)
class Batch(Composite):
    """Which tokens of a step belong to which sequence, and where each sequence's keys and values are."""

    starts: Buffer  # [sequences + 1]: sequence s has the step's tokens starts[s] up to starts[s + 1].
    lengths: Buffer  # [sequences]: its positions in the cache. The step's tokens are the last of them.
    block_table: Buffer  # [sequences, pages]: the page that holds each run of its positions.

    def first_block(self, sequence: Expr, length: int) -> Expr:
        """The number of a sequence's first block of `length` tokens. Each before it has room for a ragged end."""
        return (self.starts[sequence] + sequence * (length - 1)) // length


@dataclass(frozen=True)
class PagedAttention(Attention):
    """A token sees its sequence up to its own position. The queries are scaled already."""

    keys: Pages
    values: Pages  # Each row starts with a value. They may be the keys.
    batch: Batch
    may_round: bool = False
    window: int | None = None  # The most positions that a token sees.
    softcap: float | None = None  # What the scores approach, by `tanh`.
    sinks: Buffer | None = None  # [heads]

    @property
    def pinned(self) -> tuple[Buffer, ...]:
        batch = self.batch.starts, self.batch.lengths, self.batch.block_table
        others = (load.buffer for load in loads(self.epilogue.value, *self.epilogue.place.indices))
        return *self.keys.planes, *self.values.planes, *batch, *filter(None, [self.sinks]), *others

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.value,)

    def with_expressions(self, expressions: tuple[Expr, ...]) -> Self:
        return replace(self, value=expressions[0])

    @property
    def domain(self) -> dict[Var, Expr]:
        return dict(zip(self.axes, (*self.shape[:2], lift(self.keys.size)), strict=True))

    @property
    def key_heads(self) -> int:
        return self.keys.heads

    @property
    def heads(self) -> Heads:
        keys, (count, value_size) = self.keys, map(static, self.shape[1:])
        sizes = count // keys.heads, keys.size, value_size, keys.slots
        return Heads(*sizes, keys.codes.dtype, True, keys.is_transposed, is_latent=self.values == keys)

    @property
    def sequences(self) -> Expr:
        return self.batch.lengths.shape[0]

    @property
    def longest_context(self) -> Expr:
        positions = self.batch.block_table.shape[1] * self.keys.slots
        return minimum(positions, self.window + self.keys.slots) if self.window else positions

    @property
    def operand_type(self) -> DType | None:
        """A weight times a value's scale needs the exponents of bf16."""
        stored = bf16 if self.keys.format.is_scaled else self.keys.codes.dtype
        return stored if self.may_round and stored.bits == 16 else None

    @property
    def stored_as(self) -> str:
        return self.keys.description

    def blocks(self, length: int) -> Expr:
        return simplify((self.shape[0] + self.batch.lengths.shape[0] * (length - 1)) // length)

    def block(self, k: Builder, number: Expr, length: int) -> Iterator[QueryBlock]:
        found, left = k.variable("found", 0), k.variable("left", self.batch.lengths.shape[0])
        with k.while_(left > 1):  # Bisect for the last sequence that starts by this block.
            middle = k.let("middle", found + left // 2)
            k.store(found, select(self.batch.first_block(middle, length) <= number, middle, found))
            k.store(left, left - left // 2)
        sequence = k.let("sequence", found)
        return self.block_of(k, sequence, number - self.batch.first_block(sequence, length), length)

    def block_of(self, k: Builder, sequence: Expr, index: Expr, length: int) -> Iterator[QueryBlock]:
        """One of a sequence's own blocks, unless it is empty."""
        token, end = k.let("token", self.batch.starts[sequence] + index * length), self.batch.starts[sequence + 1]
        with k.when(token < end):
            position = k.let("position", self.batch.lengths[sequence] - (end - token))
            tokens = k.let("tokens", minimum(end - token, length))
            yield QueryBlock(sequence, token, tokens, position, position + tokens, self.window)

    def page(self, k: Builder, block: QueryBlock, key_head: Expr, index: Expr) -> Page:
        return self.cached_page(k.let("page", self.batch.block_table[block.sequence, index]), key_head)

    def cached_page(self, page: Expr, key_head: Expr) -> Page:
        return Page(
            lambda element, slot: self.keys.level(page, key_head, slot, element),
            partial(self.values.level, page, key_head),
            partial(self.keys.factored, page, key_head),
            partial(self.values.factored, page, key_head),
        )

    def score(self, product: Expr, token: Expr, head: Expr, position: Expr) -> Expr:
        return tanh(product * (1 / self.softcap)) * self.softcap if self.softcap else product

    def sink(self, token: Expr, head: Expr) -> Expr | None:
        return self.sinks[head].cast(f32) if self.sinks else None

    def step(self, sizes: Sizes) -> AttentionSizes:
        """For one sequence, of `sizes["context"]` positions if that is given."""
        tokens = at_sizes(self.shape[0], sizes)
        positions = max(sizes.get("context", 0), tokens)
        positions = min(positions, tokens + self.window - 1) if self.window else positions
        return AttentionSizes(self.key_heads, tokens, positions, positions - tokens)
