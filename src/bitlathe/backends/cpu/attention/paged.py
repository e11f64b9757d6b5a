"""Causal attention for a batch of sequences, whose keys and values lie in the pages of a cache."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from bitlathe.analysis.access_patterns import Sizes
from bitlathe.backends.cpu.attention.cost import SEGMENT_PAGES
from bitlathe.backends.cpu.attention.template import AttentionKernel, Part, record_in, record_length
from bitlathe.graph.attention import AttentionSizes, Page, QueryBlock, first_seen
from bitlathe.graph.paged_attention import Batch, PagedAttention
from bitlathe.ir.builder import Builder, array
from bitlathe.ir.compute import Compute, reduce, scatter
from bitlathe.ir.expr import Buffer, Expr, Op, ceil_div, minimum, select, static
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.types import f32, i64
from bitlathe.schedule.policy import SAMPLED_ROWS


@dataclass(frozen=True, slots=True)
class Split(Composite):
    """A sequence with one token in the step has an extra task for each segment that it sees, but the last."""

    batch: Batch
    window: int | None
    page_size: int
    total: Buffer = field(default_factory=lambda: array("extra_tasks", i64))  # For each key head.

    def counting(self) -> Compute:
        return scatter((), lambda: self.total[()], lambda: reduce(Op.ADD, self.batch.lengths.shape[0], self.extra))

    def records(self, heads: Expr, size: Expr) -> Buffer:
        """[segments, sequences, heads, a record]: in this order, short contexts touch little of it."""
        sequences, pages = self.batch.block_table.shape
        return array("segments", f32, ceil_div(pages, SEGMENT_PAGES), sequences, heads, record_length(static(size)))

    def extra(self, sequence: Expr) -> Expr:
        tokens = self.batch.starts[sequence + 1] - self.batch.starts[sequence]
        return select(tokens.equals(1), self.extra_at(self.batch.lengths[sequence]), 0)

    def extra_at(self, end: Expr) -> Expr:
        length = SEGMENT_PAGES * self.page_size
        return (end - 1) // length - first_seen(end, self.window) // length


@dataclass(frozen=True, slots=True)
class PagedKernel(AttentionKernel[PagedAttention]):
    split: Split
    records: Buffer  # Where the tasks of a split sequence leave their softmax states, for `Merge`.

    segment_pages = SEGMENT_PAGES

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.attention.output, self.records

    @property
    def samples(self) -> tuple[AttentionSizes, ...]:
        return tuple(
            AttentionSizes(self.attention.key_heads, tokens, SAMPLED_ROWS[0], SAMPLED_ROWS[0] - tokens)
            for tokens in SAMPLED_ROWS
        )

    def step(self, sizes: Sizes) -> AttentionSizes:
        whole = self.attention.step(sizes)
        return replace(whole, segment=SEGMENT_PAGES * self.attention.keys.slots) if whole.tokens == 1 else whole

    def tasks(self, k: Builder, length: int) -> Iterator[tuple[QueryBlock, Expr, Part]]:
        """Tasks go by key head, and then by sequence. A split sequence has its extra tasks before its block."""
        batch, extra = self.attention.batch, self.split.extra

        def own(sequence: Expr) -> Expr:
            return extra(sequence) + batch.first_block(sequence + 1, length) - batch.first_block(sequence, length)

        count = self.attention.blocks(length) + self.split.total[()]
        for number in k.parallel(count * self.attention.key_heads):
            found, left = k.variable("found", 0), k.variable("left", number % count)
            with k.while_(left >= own(found)):
                k.store(left, left - own(found))
                k.store(found, 1, Op.ADD)
            key_head, sequence = k.let("key_head", number // count), k.let("sequence", found)
            segment = k.let("segment", minimum(left, extra(sequence)))
            for block in self.attention.block_of(k, sequence, left - segment, length):
                record = partial(record_in, self.records, self.attention.heads.value_size, segment, sequence)
                yield block, key_head, Part(k.let("is_split", extra(sequence) > 0), segment, record)

    def page_after(self, k: Builder, block: QueryBlock, key_head: Expr, index: Expr, pages: Expr) -> Page:
        """After a sequence's last page comes the next sequence's first, or the next head's, if that one is full."""
        lengths, slots = self.attention.batch.lengths, self.attention.keys.slots
        wraps = (block.sequence + 1).equals(lengths.shape[0])
        later = k.let("later", select(wraps, 0, block.sequence + 1))
        moves_on = k.let("moves_on", (index + 1 >= pages) & (lengths[later] >= slots))
        index = select(
            moves_on, first_seen(lengths[later], self.attention.window) // slots, minimum(index + 1, pages - 1)
        )
        page = k.let("page", self.attention.batch.block_table[select(moves_on, later, block.sequence), index])
        head = k.let("head", minimum(key_head + (moves_on & wraps).cast(i64), self.attention.key_heads - 1))
        return self.attention.cached_page(page, head)
