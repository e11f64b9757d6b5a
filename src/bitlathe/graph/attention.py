"""Attention as one operation, over a paged cache or over any expressions. `backends/attention.py` computes it."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Self, TypeAlias

import numpy as np

from bitlathe.analysis.access_patterns import Sizes, at_sizes
from bitlathe.analysis.footprint import Numbers
from bitlathe.analysis.nest import Access, Nest
from bitlathe.analysis.subspaces import identity
from bitlathe.decode.pages import Pages
from bitlathe.graph.contraction import Epilogue
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Buffer, Cast, Expr, Load, Var, ceil_div, lift, maximum, minimum, select, static
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.functions import tanh
from bitlathe.ir.operation import Operation
from bitlathe.ir.simplify import simplify
from bitlathe.ir.types import DType, bf16, boolean, f16, f32
from bitlathe.ir.walk import applied, loads, walk

Matrix: TypeAlias = Callable[[Expr, Expr], Expr]  # An element, from its row and its column.


@dataclass(frozen=True, slots=True)
class Heads:
    group: int  # The query heads that share each key head.
    size: int
    value_size: int
    page_size: int
    dtype: DType  # In which the keys and values are stored.
    is_paged: bool = False  # Whether they lie in a cache, where every slot of a page can be read.
    has_transposed_keys: bool = False  # Whether neighbouring positions of a key's element lie side by side.
    is_latent: bool = False  # Whether each value is the start of its key.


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
    key_bits = query_bits - value_bits * heads.is_latent  # What keys and values share moves once.
    return Nest(
        ("head", "row", "position", "element"),
        (step.key_heads, step.tokens * heads.group, step.positions, size),
        (
            Access("output", (head, row, element), value_bits, writes=True),
            Access("queries", (head, row, element), query_bits),
            Access("keys", (head, position, element), key_bits * heads.dtype.bits / 32),
            Access("values", (head, position, element), value_bits * heads.dtype.bits / 32),
        ),
    )


def first_seen(end: Expr, window: int | None) -> Expr:
    """The first position in the window of the token just before `end`."""
    return maximum(end - window, 0) if window else lift(0)


@dataclass(frozen=True, slots=True)
class QueryBlock:
    """A run of one sequence's tokens, and the positions that each of them sees."""

    sequence: Expr
    token: Expr  # The first.
    tokens: Expr
    position: Expr | None  # The first token's, if a token sees no further than its own.
    positions: Expr
    window: int | None = None  # The most positions that a token sees.

    def first_seen(self, later: Expr) -> Expr:
        """The first position that is seen by the token so many after the first."""
        return first_seen(self.end(later), self.window)

    def end(self, later: Expr) -> Expr:
        """The position after the last that is seen by the token so many after the first."""
        return self.positions if self.position is None else minimum(self.position + later + 1, self.positions)


@dataclass(frozen=True, slots=True)
class Page:
    """One key head's f32 matrices for a run of positions, which are its slots."""

    keys: Matrix  # [size, slots]
    values: Matrix  # [slots, value size]
    # From a slot and its product, or its weight, the same times any factor that its key, or its value, still lacks.
    with_key_factor: Callable[[Expr, Expr], Expr] = lambda slot, product: product
    with_value_factor: Callable[[Expr, Expr], Expr] = lambda slot, weight: weight

    def key_rows(self, slot: Expr, element: Expr) -> Expr:
        return self.keys(element, slot)

    def at(self, source: Callable[[Expr], Expr]) -> "Page":
        """A page whose every slot is the `source` of it in this one."""
        return Page(
            lambda element, slot: self.keys(element, source(slot)),
            lambda slot, column: self.values(source(slot), column),
            lambda slot, product: self.with_key_factor(source(slot), product),
            lambda slot, weight: self.with_value_factor(source(slot), weight),
        )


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
class Attention(Operation):
    """For each token and head, `softmax(score(query @ keys)) @ values` over the positions that it sees."""

    axes: tuple[Var, ...]  # The token, the head and the element of it.
    value: Expr  # The query: the fused prologue.
    shape: tuple[Expr, ...]  # Of the result: the tokens, the heads and the constant size of a value.
    column: Var  # The element of a value.
    epilogue: Epilogue  # At a token, a head and a column.

    name = "attention"

    @property
    def output(self) -> Buffer:
        return self.epilogue.place.buffer

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.output,)

    @property
    @abstractmethod
    def heads(self) -> Heads: ...

    @property
    def sequences(self) -> Expr:
        """How many sequences the tokens belong to."""
        return lift(1)

    @property
    @abstractmethod
    def longest_context(self) -> Expr:
        """At least as many positions as any token sees."""

    @property
    @abstractmethod
    def operand_type(self) -> DType | None:
        """The 16-bit type to which tensor cores may round the queries, keys, weights and values, if there is one."""

    @property
    def stored_as(self) -> str:
        return str(self.heads.dtype)

    @abstractmethod
    def step(self, sizes: Sizes) -> AttentionSizes: ...

    @abstractmethod
    def blocks(self, length: int) -> Expr:
        """How many blocks of up to `length` tokens there are. Some may be empty."""

    @abstractmethod
    def block(self, k: Builder, number: Expr, length: int) -> Iterator[QueryBlock]:
        """The block with this number, unless it is empty."""

    @abstractmethod
    def page(self, k: Builder, block: QueryBlock, key_head: Expr, index: Expr) -> Page: ...

    def query(self, token: Expr, head: Expr, element: Expr) -> Expr:
        return applied(self.value, self.axes, (token, head, element))

    def score(self, product: Expr, token: Expr, head: Expr, position: Expr) -> Expr:
        """The softmax's input: the product of a query and a key, with any scale, soft cap, bias and mask."""
        return product

    def sink(self, token: Expr, head: Expr) -> Expr | None:
        """One more score in a row's softmax, whose value is zero, if there is one."""
        return None

    def gives_zeros(self, denominator: Expr) -> Expr:
        """Whether a row with this denominator is zero, and not the NaN that zero over zero is."""
        return lift(False, boolean)

    def result(self, token: Expr, head: Expr, column: Expr, value: Expr) -> tuple[Load, Expr]:
        """Where an element of a row goes, and what any epilogue makes of it."""
        written: tuple[Load, Expr] = self.epilogue.place, self.epilogue.value
        return applied(written, (self.epilogue.total, *self.axes[:2], self.column), (value, token, head, column))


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
