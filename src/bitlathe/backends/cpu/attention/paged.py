"""Causal attention for a batch of sequences, whose keys and values lie in the pages of a cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from bitlathe.analysis.access_patterns import Sizes, at_sizes
from bitlathe.backends.cpu.attention.cost import SEGMENT_PAGES, AttentionSizes, Heads
from bitlathe.backends.cpu.attention.pages import Page
from bitlathe.backends.cpu.attention.softmax import Record, mean
from bitlathe.backends.cpu.attention.template import Attention, Part, Task, first_seen
from bitlathe.decode.pages import Pages
from bitlathe.ir.builder import Builder, array
from bitlathe.ir.compute import Compute, reduce, scatter
from bitlathe.ir.expr import Buffer, Expr, Op, ceil_div, lift, minimum, select, static
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.types import f32, i64
from bitlathe.schedule.policy import SAMPLED_ROWS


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


@dataclass(frozen=True, slots=True)
class Split(Composite):
    """A sequence with one token in the step has an extra task for each segment that it sees, but the last."""

    batch: Batch
    window: int | None
    page_size: int
    total: Buffer  # Of the extra tasks, for each key head.

    @staticmethod
    def of(batch: Batch, window: int | None, page_size: int) -> "Split":
        return Split(batch, window, page_size, array("extra_tasks", i64))

    def counting(self) -> Compute:
        return scatter((), lambda: self.total[()], lambda: reduce(Op.ADD, self.batch.lengths.shape[0], self.extra))

    def records(self, heads: Expr, size: Expr) -> Buffer:
        """[segments, sequences, heads, a record]: in this order, short contexts touch little of it."""
        sequences, pages = self.batch.block_table.shape
        return array("segments", f32, ceil_div(pages, SEGMENT_PAGES), sequences, heads, Record.length(static(size)))

    def extra(self, sequence: Expr) -> Expr:
        tokens = self.batch.starts[sequence + 1] - self.batch.starts[sequence]
        return select(tokens.equals(1), self.extra_at(self.batch.lengths[sequence]), 0)

    def extra_at(self, end: Expr) -> Expr:
        length = SEGMENT_PAGES * self.page_size
        return (end - 1) // length - first_seen(end, self.window) // length


@dataclass(frozen=True, slots=True)
class PagedAttention(Attention):
    """A token sees its sequence up to its own position. The queries are scaled already, and shaped like the output."""

    keys: Pages
    values: Pages
    batch: Batch
    may_round: bool = False  # Whether tensor cores may take the queries and the weights in the cache's own type.
    window: int | None = None  # The most positions that a token sees.
    split: Split | None = None
    records: Buffer | None = None  # Where the tasks of a split sequence leave their sums, for `Merge`.

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.output, self.records) if self.records else (self.output,)

    @property
    def sources(self) -> tuple[Buffer, ...]:
        return *self.keys.planes, *self.values.planes, self.batch.starts, self.batch.lengths, self.batch.block_table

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

    @property
    def samples(self) -> tuple[AttentionSizes, ...]:
        return tuple(
            AttentionSizes(self.key_heads, tokens, SAMPLED_ROWS[0], SAMPLED_ROWS[0] - tokens) for tokens in SAMPLED_ROWS
        )

    @property
    def segment_pages(self) -> int:
        return SEGMENT_PAGES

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
        segment = SEGMENT_PAGES * self.keys.slots if self.split and tokens == 1 else None
        return AttentionSizes(self.key_heads, tokens, positions, positions - tokens, segment)

    def tasks(self, k: Builder, length: int) -> Iterator[Task]:
        """By key head, and then by sequence. One that is split has its extra tasks before its block."""
        batch, split = self.batch, self.split

        def extra(sequence: Expr) -> Expr:
            return split.extra(sequence) if split else lift(0)

        def own(sequence: Expr) -> Expr:
            return extra(sequence) + batch.first_block(sequence + 1, length) - batch.first_block(sequence, length)

        count = batch.blocks(self.output.shape[0], length) + (split.total[()] if split else 0)
        for number in k.parallel(count * self.key_heads):
            found, left = k.variable("found", 0), k.variable("left", number % count)
            with k.while_(left >= own(found)):
                k.store(left, left - own(found))
                k.store(found, 1, Op.ADD)
            key_head, sequence = k.let("key_head", number // count), k.let("sequence", found)
            segment = k.let("segment", minimum(left, extra(sequence)))
            for _, token, position, tokens in batch.own_block(k, sequence, left - segment, length):
                part = self._part(k, sequence, segment)
                yield Task(sequence, key_head, token, tokens, position, position + tokens, self.window, part)

    def _part(self, k: Builder, sequence: Expr, index: Expr) -> Part | None:
        if not (self.split and (records := self.records)):
            return None
        is_split = k.let("is_split", self.split.extra(sequence) > 0)
        return Part(is_split, index, lambda head: Record(records, (index, sequence, head), self.values.size))

    def page(self, k: Builder, task: Task, index: Expr) -> Page:
        return self._page(k.let("page", self.batch.block_table[task.sequence, index]), task.key_head)

    def page_after(self, k: Builder, task: Task, index: Expr, pages: Expr) -> Page:
        """After a sequence's last comes the first of the next, or of the next head, unless that is partly empty."""
        lengths, slots = self.batch.lengths, self.keys.slots
        wraps = (task.sequence + 1).equals(lengths.shape[0])
        later = k.let("later", select(wraps, 0, task.sequence + 1))
        moves_on = k.let("moves_on", (index + 1 >= pages) & (lengths[later] >= slots))
        index = select(moves_on, first_seen(lengths[later], self.window) // slots, minimum(index + 1, pages - 1))
        page = k.let("page", self.batch.block_table[select(moves_on, later, task.sequence), index])
        return self._page(
            page, k.let("head", minimum(task.key_head + (moves_on & wraps).cast(i64), self.key_heads - 1))
        )

    def _page(self, page: Expr, head: Expr) -> Page:
        return Page(
            lambda element, slot: self.keys.level(page, head, slot, element),
            partial(self.values.level, page, head),
            partial(self.keys.factored, page, head),
            partial(self.values.factored, page, head),
        )

    def score(self, product: Expr, token: Expr, head: Expr, position: Expr) -> Expr:
        return product

    def store(self, k: Builder, point: tuple[Expr, Expr, Expr], total: Expr, norm: Expr) -> None:
        k.store(self.output[point], mean(total, norm))
