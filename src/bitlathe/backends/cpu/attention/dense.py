"""Attention whose keys, values and scores are any expressions, as a graph's are."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

from bitlathe.backends.cpu.attention.template import AttentionKernel
from bitlathe.graph.attention import AttentionSizes, QueryBlock
from bitlathe.graph.dense_attention import DenseAttention
from bitlathe.ir.affine import bounds
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Const, Expr, Size
from bitlathe.ir.walk import variables
from bitlathe.schedule.policy import SAMPLED_ROWS

_SEGMENT_POSITIONS: Final = 2048


@dataclass(frozen=True, slots=True)
class DenseKernel(AttentionKernel[DenseAttention]):
    @property
    def segment_pages(self) -> int | None:
        """Long rows are cut into segments, since their sums would drift in one f32 accumulator."""
        is_long = bounds(self.attention.positions).high > _SEGMENT_POSITIONS
        return _SEGMENT_POSITIONS // self.attention.page_size if is_long else None

    @property
    def samples(self) -> tuple[AttentionSizes, ...]:
        tokens, positions = self.attention.shape[0], self.attention.positions
        lengths = {var.name for var in variables(tokens, positions) if isinstance(var, Size)}
        sampled = SAMPLED_ROWS[: 1 if isinstance(tokens, Const) else 2]
        return tuple(self.step(dict.fromkeys(lengths, length)) for length in sampled)

    def tasks(self, k: Builder, length: int) -> Iterator[tuple[QueryBlock, Expr, None]]:
        blocks = self.attention.blocks(length)
        for task in k.parallel(blocks * (self.attention.shape[1] // self.attention.group)):
            for block in self.attention.block(k, task % blocks, length):
                yield block, k.let("key_head", task // blocks), None
