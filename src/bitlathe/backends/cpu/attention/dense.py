"""Attention whose keys, values and scores are any expressions, as a graph's are."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

from bitlathe.analysis.access_patterns import Sizes, at_sizes
from bitlathe.backends.cpu.attention.cost import AttentionSizes, Heads
from bitlathe.backends.cpu.attention.pages import Page
from bitlathe.backends.cpu.attention.softmax import mean
from bitlathe.backends.cpu.attention.template import Attention, Task
from bitlathe.backends.cpu.gemm.view import Epilogue
from bitlathe.ir.affine import bounds
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Buffer, Const, Expr, Load, Size, Var, ceil_div, lift, minimum, select, static
from bitlathe.ir.simplify import simplify
from bitlathe.ir.types import f32
from bitlathe.ir.walk import applied, loads, variables
from bitlathe.schedule.policy import SAMPLED_ROWS

_SEGMENT_POSITIONS: Final = 2048


@dataclass(frozen=True, slots=True)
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
    def sources(self) -> tuple[Buffer, ...]:
        return tuple(load.buffer for load in loads(self.key, self.cell, self.scored, self.epilogue.value))

    @property
    def heads(self) -> Heads:
        stored = max((load.dtype for load in loads(self.key) if load.dtype.is_float), key=lambda t: t.bits, default=f32)
        return Heads(self.group, static(self.shape[3]), static(self.shape[4]), self.page_size, stored, False)

    @property
    def segment_pages(self) -> int | None:
        """Long sums in one f32 accumulator would drift."""
        return _SEGMENT_POSITIONS // self.page_size if bounds(self.shape[2]).high > _SEGMENT_POSITIONS else None

    @property
    def samples(self) -> tuple[AttentionSizes, ...]:
        lengths = {var.name for var in variables(self.shape[0], self.shape[2]) if isinstance(var, Size)}
        sampled = SAMPLED_ROWS[: 1 if isinstance(self.shape[0], Const) else 2]
        return tuple(self.step(dict.fromkeys(lengths, length)) for length in sampled)

    def step(self, sizes: Sizes) -> AttentionSizes:
        tokens, heads, positions = (at_sizes(extent, sizes) for extent in self.shape[:3])
        diagonal = None if self.diagonal is None else at_sizes(self.diagonal + 1, sizes) - 1
        return AttentionSizes(max(heads // self.group, 1), tokens, positions, diagonal)

    def tasks(self, k: Builder, length: int) -> Iterator[Task]:
        tokens, heads, positions = self.shape[:3]
        blocks = ceil_div(tokens, length)
        for task in k.parallel(blocks * (heads // self.group)):
            token = k.let("token", simplify(task % blocks * length))
            count = k.let("tokens", simplify(minimum(tokens - token, length)))
            position = None if self.diagonal is None else self.diagonal + token
            yield Task(lift(0), k.let("key_head", task // blocks), token, count, position, positions)

    def page(self, k: Builder, task: Task, index: Expr) -> Page:
        _, head, element = self.axes
        first, start = task.key_head * self.group, index * self.page_size
        return Page(
            lambda i, slot: applied(self.key, (head, self.position, element), (first, start + slot, i)),
            lambda slot, i: applied(self.cell, (head, self.position, self.column), (first, start + slot, i)),
        )

    def score(self, product: Expr, token: Expr, head: Expr, position: Expr) -> Expr:
        return applied(self.scored, (self.product, *self.axes[:2], self.position), (product, token, head, position))

    def store(self, k: Builder, point: tuple[Expr, Expr, Expr], total: Expr, norm: Expr) -> None:
        is_zero = norm.equals(0) if self.hidden_rows_are_zero else self.shape[2].equals(0)
        result = mean(total, select(is_zero, 1, norm))
        written: tuple[Load, Expr] = self.epilogue.place, self.epilogue.value
        k.store(*applied(written, (self.epilogue.total, *self.axes[:2], self.column), (result, *point)))
