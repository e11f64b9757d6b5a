"""What paged and dense attention share, and all that `backends/attention.py` needs to compute either."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from bitlathe.analysis.access_patterns import Sizes
from bitlathe.analysis.footprint import Numbers
from bitlathe.analysis.nest import Access, Nest
from bitlathe.analysis.subspaces import identity
from bitlathe.graph.contraction import Epilogue
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Buffer, Expr, Load, Var, lift, maximum, minimum
from bitlathe.ir.operation import Operation
from bitlathe.ir.types import DType, boolean
from bitlathe.ir.walk import applied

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
