"""Attention as one operation, over a paged cache or over any expressions. Each back end has a template for it."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bitlathe.analysis.access_patterns import Sizes, at_sizes
from bitlathe.analysis.footprint import Numbers
from bitlathe.analysis.nest import Access, Nest
from bitlathe.analysis.subspaces import identity
from bitlathe.decode.pages import Pages
from bitlathe.graph.contraction import Epilogue
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Buffer, Expr, Var, lift, maximum, minimum, select, static
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.operation import Operation
from bitlathe.ir.types import DType, f32
from bitlathe.ir.walk import loads


@dataclass(frozen=True, slots=True)
class Heads:
    group: int  # The query heads that share each key head.
    size: int
    value_size: int
    page_size: int
    dtype: DType  # In which the keys and values are stored.
    is_paged: bool  # Whether they are stored as the template reads them. If not, it copies them to scratch.


@dataclass(frozen=True, slots=True)
class AttentionSizes:
    """The sizes of one call."""

    key_heads: int
    tokens: int
    positions: int
    position: int | None  # The first token's, if a token sees no further than its own.
    segment: int | None = None  # The positions of a task, if tasks share a context.

    def seen(self, task_tokens: Numbers) -> Numbers:
        """The positions that a task visits, on average. It goes on as far as its last token sees."""
        if self.position is None:
            return self.positions
        return np.minimum(self.position + (self.tokens + np.minimum(task_tokens, self.tokens)) / 2, self.positions)


def attention_nest(heads: Heads, step: AttentionSizes) -> Nest:
    """A score needs whole rows, so these iterations are in no free order: only the arrays' sizes bound the traffic."""
    head, row, position, element = identity(4)
    size = min(heads.size, heads.value_size)
    query_bits, value_bits = (32 * own / size for own in (heads.size, heads.value_size))
    return Nest(
        ("head", "row", "position", "element"),
        (step.key_heads, step.tokens * heads.group, step.positions, size),
        (
            Access("output", (head, row, element), value_bits, writes=True),
            Access("queries", (head, row, element), query_bits),
            Access("keys", (head, position, element), query_bits * heads.dtype.bits / 32),
            Access("values", (head, position, element), value_bits * heads.dtype.bits / 32),
        ),
    )


def first_seen(end: Expr, window: int | None) -> Expr:
    """The first position in the window of the token just before `end`."""
    return maximum(end - window, 0) if window else lift(0)


@dataclass(frozen=True, slots=True)
class Batch(Composite):
    """Which tokens of a step belong to which sequence, and where each sequence's keys and values are."""

    starts: Buffer  # [sequences + 1]: sequence s has the step's tokens starts[s] up to starts[s + 1].
    lengths: Buffer  # [sequences]: its positions in the cache. The step's tokens are the last of them.
    block_table: Buffer  # [sequences, pages]: the page that holds each run of its positions.

    def blocks(self, tokens: Expr, length: int) -> Expr:
        """With room for each sequence's ragged end."""
        return tokens // length + self.lengths.shape[0]

    def first_block(self, sequence: Expr, length: int) -> Expr:
        return self.starts[sequence] // length + sequence

    def block(self, k: Builder, number: Expr, length: int) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        """Unless it is empty: its sequence, its first token, that one's position, and how many tokens it has."""
        found = k.variable("found", 0)
        for later in k.serial(self.lengths.shape[0] - 1, "later"):
            k.store(found, select(self.first_block(later + 1, length) <= number, later + 1, found))
        sequence = k.let("sequence", found)
        return self.own_block(k, sequence, number - self.first_block(sequence, length), length)

    def own_block(
        self, k: Builder, sequence: Expr, index: Expr, length: int
    ) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        token, end = k.let("token", self.starts[sequence] + index * length), self.starts[sequence + 1]
        with k.when(token < end):
            position = k.let("position", self.lengths[sequence] - (end - token))
            yield sequence, token, position, k.let("tokens", minimum(end - token, length))


@dataclass(frozen=True)
class Attention(Operation):
    """For each token and head, `softmax(score(query @ keys)) @ values` over the positions that it sees."""

    axes: tuple[Var, ...]  # The token, the head and the element of it.
    value: Expr  # The query: the fused prologue.
    output: Buffer

    @property
    def name(self) -> str:
        return "attention"

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.output,)

    @property
    @abstractmethod
    def heads(self) -> Heads: ...

    @property
    def stored_as(self) -> str:
        return str(self.heads.dtype)

    @abstractmethod
    def step(self, sizes: Sizes) -> AttentionSizes: ...


@dataclass(frozen=True)
class PagedAttention(Attention):
    """A token sees its sequence up to its own position. The queries are scaled already, and shaped like the output."""

    keys: Pages
    values: Pages
    batch: Batch
    may_round: bool = False  # Whether tensor cores may take the queries and the weights in the cache's own type.
    window: int | None = None  # The most positions that a token sees.

    @property
    def pinned(self) -> tuple[Buffer, ...]:
        return *self.keys.planes, *self.values.planes, self.batch.starts, self.batch.lengths, self.batch.block_table

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.value,)

    def with_expressions(self, expressions: tuple[Expr, ...]) -> Self:
        return replace(self, value=expressions[0])

    @property
    def domain(self) -> dict[Var, Expr]:
        return dict(zip(self.axes, self.output.shape, strict=True))

    @property
    def key_heads(self) -> int:
        return self.keys.heads

    @property
    def heads(self) -> Heads:
        group, keys = static(self.output.shape[1]) // self.key_heads, self.keys
        return Heads(group, keys.size, self.values.size, keys.slots, keys.codes.dtype, True)

    @property
    def stored_as(self) -> str:
        return self.keys.description

    def first_seen(self, position: Expr) -> Expr:
        return first_seen(position + 1, self.window)

    def sees(self, end: Expr, position: Expr) -> Expr:
        """For the token just before `end`. Both may be counted from anywhere."""
        return (position < end) & (position >= end - self.window) if self.window else position < end

    def step(self, sizes: Sizes) -> AttentionSizes:
        """For one sequence, of `sizes["context"]` positions if that is given."""
        tokens = at_sizes(self.output.shape[0], sizes)
        positions = max(sizes.get("context", 0), tokens)
        positions = min(positions, tokens + self.window - 1) if self.window else positions
        return AttentionSizes(self.key_heads, tokens, positions, positions - tokens)


@dataclass(frozen=True)
class DenseAttention(Attention):
    """The heads of all sequences are numbered together. Each has as many tokens, and as many positions."""

    shape: tuple[Expr, ...]  # The tokens, the heads, the positions, and the constant sizes of a key and of a value.
    group: int  # Runs of so many heads have the same keys and values.
    page_size: int
    position: Var
    column: Var  # The element of a value.
    key: Expr  # At a head, a position and an element.
    cell: Expr  # Of the values, at a head, a position and a column.
    product: Var
    scored: Expr  # The score that a product gives, at a token, a head and a position.
    diagonal: Expr | None  # If it is causal: the first token's position.
    hidden_rows_are_zero: bool  # Or else NaN, where every score is minus infinity.
    epilogue: Epilogue  # At a token, a head and a column.

    @property
    def pinned(self) -> tuple[Buffer, ...]:
        return tuple(load.buffer for load in loads(self.value, self.key, self.cell, self.scored, self.epilogue.value))

    @property
    def heads(self) -> Heads:
        stored = max((load.dtype for load in loads(self.key) if load.dtype.is_float), key=lambda t: t.bits, default=f32)
        return Heads(self.group, static(self.shape[3]), static(self.shape[4]), self.page_size, stored, False)

    def step(self, sizes: Sizes) -> AttentionSizes:
        tokens, heads, positions = (at_sizes(extent, sizes) for extent in self.shape[:3])
        diagonal = None if self.diagonal is None else at_sizes(self.diagonal + 1, sizes) - 1
        return AttentionSizes(max(heads // self.group, 1), tokens, positions, diagonal)
