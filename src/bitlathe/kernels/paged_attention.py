"""Causal attention for a batch of sequences, whose keys and values lie in the pages of a cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from bitlathe.decode.pages import Pages
from bitlathe.dsl.builder import Builder
from bitlathe.ir.expr import Buffer, Expr, lift, maximum, minimum, select, static
from bitlathe.ir.fingerprint import Composite
from bitlathe.kernels.attention import Attention, Page, Task
from bitlathe.kernels.nests import Sizes, at_sizes
from bitlathe.solver.attention import Heads, Step
from bitlathe.solver.policy import SAMPLED_ROWS


@dataclass(frozen=True, slots=True)
class Batch(Composite):
    """Which tokens of a step belong to which sequence, and where each sequence's keys and values are."""

    starts: Buffer  # [sequences + 1]: sequence s has the step's tokens starts[s] up to starts[s + 1].
    lengths: Buffer  # [sequences]: its positions in the cache. The step's tokens are the last of them.
    block_table: Buffer  # [sequences, pages]: the page that holds each run of its positions.

    def blocks(self, tokens: Expr, length: int) -> Expr:
        """Sequence s starts at block starts[s] // length + s, which leaves room for each one's ragged end."""
        return tokens // length + self.lengths.shape[0]

    def block(self, k: Builder, number: Expr, length: int) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        """Unless it is empty: its sequence, its first token, that one's position, and how many tokens it has."""
        found = k.variable("found", 0)
        for later in k.serial(self.lengths.shape[0] - 1, "later"):
            k.store(found, select(self.starts[later + 1] // length + later < number, later + 1, found))
        sequence = k.let("sequence", found)
        start, end = self.starts[sequence], self.starts[sequence + 1]
        token = k.let("token", start + (number - start // length - sequence) * length)
        with k.when(token < end):
            position = k.let("position", self.lengths[sequence] - (end - token))
            yield sequence, token, position, k.let("tokens", minimum(end - token, length))


@dataclass(frozen=True, slots=True)
class PagedAttention(Attention):
    """A token sees its sequence up to its own position. The queries are scaled already, and shaped like the output."""

    keys: Pages
    values: Pages
    batch: Batch
    may_round: bool = False  # Whether tensor cores may take the queries and the weights in the cache's own type.
    window: int | None = None  # The most positions that a token sees.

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
    def samples(self) -> tuple[Step, ...]:
        return tuple(Step(self.key_heads, tokens, SAMPLED_ROWS[0], SAMPLED_ROWS[0] - tokens) for tokens in SAMPLED_ROWS)

    def first_seen(self, position: Expr) -> Expr:
        return maximum(position + 1 - self.window, 0) if self.window else lift(0)

    def sees(self, end: Expr, position: Expr) -> Expr:
        """For the token just before `end`. Both may be counted from anywhere."""
        return (position < end) & (position >= end - self.window) if self.window else position < end

    def step(self, sizes: Sizes) -> Step:
        """For one sequence, of `sizes["context"]` positions if that is given."""
        tokens = at_sizes(self.output.shape[0], sizes)
        positions = max(sizes.get("context", 0), tokens)
        positions = min(positions, tokens + self.window - 1) if self.window else positions
        return Step(self.key_heads, tokens, positions, positions - tokens)

    def tasks(self, k: Builder, length: int) -> Iterator[Task]:
        blocks = self.batch.blocks(self.output.shape[0], length)
        for task in k.parallel(blocks * self.key_heads):
            for sequence, token, position, tokens in self.batch.block(k, k.let("block", task % blocks), length):
                key_head = k.let("key_head", task // blocks)
                yield Task(sequence, key_head, token, tokens, position, position + tokens, self.window)

    def page(self, k: Builder, task: Task, index: Expr) -> Page:
        place = k.let("page", self.batch.block_table[task.sequence, index]), task.key_head
        return Page(
            lambda element, slot: self.keys.level(*place, slot, element),
            partial(self.values.level, *place),
            partial(self.keys.factored, *place),
            partial(self.values.factored, *place),
        )

    def score(self, product: Expr, token: Expr, head: Expr, position: Expr) -> Expr:
        return product

    def store(self, k: Builder, point: tuple[Expr, Expr, Expr], total: Expr, norm: Expr) -> None:
        k.store(self.output[point], total * (1 / norm))
