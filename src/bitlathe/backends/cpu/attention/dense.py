"""Attention whose keys, values and scores are any expressions, as a graph's are."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

from bitlathe.backends.cpu.attention.pages import Page
from bitlathe.backends.cpu.attention.softmax import mean
from bitlathe.backends.cpu.attention.template import AttentionKernel, Task
from bitlathe.graph.attention import AttentionSizes, DenseAttention
from bitlathe.ir.affine import bounds
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Const, Expr, Load, Size, ceil_div, lift, minimum, select
from bitlathe.ir.simplify import simplify
from bitlathe.ir.walk import applied, variables
from bitlathe.schedule.policy import SAMPLED_ROWS

_SEGMENT_POSITIONS: Final = 2048


@dataclass(frozen=True, slots=True)
class DenseKernel(AttentionKernel[DenseAttention]):
    @property
    def segment_pages(self) -> int | None:
        """Long sums in one f32 accumulator would drift."""
        return (
            _SEGMENT_POSITIONS // self.attention.page_size
            if bounds(self.attention.shape[2]).high > _SEGMENT_POSITIONS
            else None
        )

    @property
    def samples(self) -> tuple[AttentionSizes, ...]:
        lengths = {
            var.name for var in variables(self.attention.shape[0], self.attention.shape[2]) if isinstance(var, Size)
        }
        sampled = SAMPLED_ROWS[: 1 if isinstance(self.attention.shape[0], Const) else 2]
        return tuple(self.step(dict.fromkeys(lengths, length)) for length in sampled)

    def tasks(self, k: Builder, length: int) -> Iterator[Task]:
        tokens, heads, positions = self.attention.shape[:3]
        blocks = ceil_div(tokens, length)
        for task in k.parallel(blocks * (heads // self.attention.group)):
            token = k.let("token", simplify(task % blocks * length))
            count = k.let("tokens", simplify(minimum(tokens - token, length)))
            position = None if self.attention.diagonal is None else self.attention.diagonal + token
            yield Task(lift(0), k.let("key_head", task // blocks), token, count, position, positions)

    def page(self, k: Builder, task: Task, index: Expr) -> Page:
        _, head, element = self.attention.axes
        first, start = task.key_head * self.attention.group, index * self.attention.page_size
        return Page(
            lambda i, slot: applied(
                self.attention.key, (head, self.attention.position, element), (first, start + slot, i)
            ),
            lambda slot, i: applied(
                self.attention.cell, (head, self.attention.position, self.attention.column), (first, start + slot, i)
            ),
        )

    def score(self, product: Expr, token: Expr, head: Expr, position: Expr) -> Expr:
        return applied(
            self.attention.scored,
            (self.attention.product, *self.attention.axes[:2], self.attention.position),
            (product, token, head, position),
        )

    def store(self, k: Builder, point: tuple[Expr, Expr, Expr], total: Expr, norm: Expr) -> None:
        is_zero = norm.equals(0) if self.attention.hidden_rows_are_zero else self.attention.shape[2].equals(0)
        result = mean(total, select(is_zero, 1, norm))
        written: tuple[Load, Expr] = self.attention.epilogue.place, self.attention.epilogue.value
        k.store(
            *applied(
                written,
                (self.attention.epilogue.total, *self.attention.axes[:2], self.attention.column),
                (result, *point),
            )
        )
