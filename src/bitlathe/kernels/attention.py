"""The attention template: causal, grouped-query, over a paged cache, with an online softmax.

A task takes one key head and a few tokens of one sequence. Its rows are those tokens' query heads. Every row visits
the pages in order, and a page past its position leaves it exactly as it was, so its bits depend on nothing but its
own query, keys and values.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from bitlathe.dsl.builder import Builder
from bitlathe.ir.expr import (
    Buffer,
    Expr,
    Fold,
    Load,
    Op,
    Var,
    ceil_div,
    exp,
    fma,
    iota,
    lift,
    maximum,
    minimum,
    select,
    static,
)
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.layout import repeat
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.types import f32, i32
from bitlathe.ir.walk import applied
from bitlathe.kernels.nests import Sizes, Summary, at_sizes, needed_once
from bitlathe.kernels.tiling import register_tiles, vectors
from bitlathe.solver.attention import Heads, attention_candidates, solve_attention
from bitlathe.targets.cpu import Cpu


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
class Attention(Composite):
    """`output[t, h] = softmax(query(t, h) @ keys) @ values`, over t's sequence up to t's own position."""

    axes: tuple[Var, ...]  # The token, the head and the element of it.
    value: Expr  # The query: the fused prologue, scale included.
    keys: Buffer  # [pages, key heads, head size, page size]
    values: Buffer  # [pages, key heads, page size, head size]
    batch: Batch
    output: Buffer  # [tokens, heads, head size]
    may_round: bool = False  # Whether tensor cores may take the queries and the weights in the cache's own type.

    @property
    def name(self) -> str:
        return "attention"

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.output,)

    def build(self, target: Cpu) -> Kernel:
        return _Template(self, target).kernel()

    @property
    def heads(self) -> Heads:
        key_heads, size, page_size = map(static, self.keys.shape[1:])
        return Heads(key_heads, static(self.output.shape[1]) // key_heads, size, page_size, self.keys.dtype.bits)

    def summary(self, sizes: Sizes, target: Cpu) -> Summary:
        """For one sequence, of `sizes["context"]` positions if that is given."""
        heads, tokens = self.heads, at_sizes(self.output.shape[0], sizes)
        s, positions = solve_attention(heads, target), max(sizes.get("context", 0), tokens)
        chosen = attention_candidates(heads, s, s.tokens, tokens, positions, target)
        return Summary(
            "attention",
            target.fma,
            f"{self.keys.dtype} keys and values, read a vector at a time",
            {
                "registers": {"row": s.rows, "position": s.vectors * target.lanes},
                "task": {"row": min(s.tokens, tokens) * heads.group, "position": heads.page_size},
            },
            chosen,
            replace(chosen.nest, accesses=needed_once(chosen.nest.accesses)),
            4 * chosen.nest.iterations * (1 - (tokens - 1) / 2 / positions),
        )


class _Template:
    def __init__(self, attention: Attention, target: Cpu) -> None:
        self.k, self.a, self.target = Builder(), attention, target
        heads = attention.heads
        self.key_heads = heads.key_heads
        self.heads = heads.group
        self.size = heads.size
        self.page_size = heads.page_size
        self.schedule = solve_attention(heads, target)

    def kernel(self) -> Kernel:
        k, batch, per_task = self.k, self.a.batch, self.schedule.tokens
        blocks = batch.blocks(self.a.output.shape[0], per_task)
        for task in k.parallel(blocks * self.key_heads):
            for sequence, token, position, tokens in batch.block(k, k.let("block", task % blocks), per_task):
                self.attend(sequence, k.let("key_head", task // blocks), token, position, tokens)
        return k.kernel("attention")

    def attend(self, sequence: Expr, key_head: Expr, token: Expr, position: Expr, tokens: Expr) -> None:
        k, a, heads, size, page_size = self.k, self.a, self.heads, self.size, self.page_size
        capacity, rows, lanes = self.schedule.tokens * heads, tokens * heads, math.gcd(size, self.target.lanes)
        queries, outputs = k.scratch("queries", f32, capacity, size), k.scratch("outputs", f32, capacity, size)
        scores = k.scratch("scores", f32, capacity, page_size)
        peaks, decays = k.scratch("peaks", f32, capacity), k.scratch("decays", f32, capacity)
        norms = k.scratch("norms", f32, capacity)
        slots = iota(page_size)

        def point(row: Expr, column: Expr) -> tuple[Expr, Expr, Expr]:
            return token + row // heads, key_head * heads + row % heads, column

        for row in k.serial(rows, "row"):
            k.store(peaks[row], -math.inf)
            k.store(norms[row], 0)
            for column in vectors(k, size, lanes):
                k.store(queries[row, column], applied(a.value, a.axes, point(row, column)))
                k.store(outputs[row, column], 0)

        pages = k.let("pages", ceil_div(position + tokens, page_size))
        for index in k.serial(pages, "page"):
            page = k.let("page", a.batch.block_table[sequence, index])
            following = k.let("following", a.batch.block_table[sequence, minimum(index + 1, pages - 1)])
            visible = position + 1 - index * page_size  # The slots of this page that the first token sees.
            self.product(
                scores,
                queries,
                _Page(a.keys, page, key_head),
                _Page(a.values, page, key_head),
                rows,
                initial=lambda row, column: lift(0, f32),
                depth=lambda row: lift(size),
            )
            for row in k.serial(rows, "row"):
                seen = slots.cast(i32) < minimum(visible + row // heads, page_size).cast(i32)  # As wide as a score.
                score = k.let("score", select(seen, scores[row, slots], -math.inf))
                peak = k.let("peak", maximum(Fold(Op.MAX, score), peaks[row]))
                k.store(decays[row], exp(peaks[row] - peak))
                k.store(peaks[row], peak)
                k.store(scores[row, slots], score - peak)
            for row in k.serial(rows, "row"):
                weights = k.let("weights", exp(scores[row, slots]))
                k.store(scores[row, slots], weights)
                k.store(norms[row], fma(norms[row], decays[row], Fold(Op.ADD, weights)))
            self.product(
                outputs,
                scores,
                _Page(a.values, page, key_head),
                _Page(a.keys, following, key_head),
                rows,
                initial=lambda row, column: outputs[row, column] * decays[row],
                depth=lambda row: minimum(visible + row // heads, page_size),  # noqa: B023
            )

        for row in k.serial(rows, "row"):
            for column in vectors(k, size, lanes):
                k.store(a.output[point(row, column)], outputs[row, column] / norms[row])

    def product(
        self,
        result: Buffer,
        left: Buffer,
        right: "_Page",
        upcoming: "_Page",
        rows: Expr,
        initial: Callable[[Expr, Expr], Expr],
        depth: Callable[[Expr], Expr],
    ) -> None:
        """`result = initial + left @ right`, each row to its own `depth`, fetching the `upcoming` page meanwhile."""
        k, columns = self.k, result.extents[1]
        lanes = math.gcd(columns, self.target.lanes)
        width = math.gcd(columns // lanes, self.schedule.vectors)
        per_line = self.target.family.line_bytes // right.cache.dtype.nbytes

        def added(total: Expr, row: Expr, step: Expr, column: Expr) -> Expr:
            return fma(left[row, step], right.at(step, column).cast(f32), total)

        for first, count in register_tiles(k, rows, self.schedule.rows, self.schedule.unit):
            mapping = repeat(count, width).spatial(1, lanes)
            for block in k.serial(columns // (width * lanes), "block"):
                origin = block * width * lanes
                sums = k.registers("sums", f32.vector(lanes), count * width)
                for register, (m, n) in k.tasks(mapping):
                    k.store(sums[register], initial(first + m, origin + n))
                shared = k.let("shared", maximum(depth(first), 0))
                for step in k.serial(shared, "step"):
                    for line in k.unrolled(ceil_div(width * lanes, per_line)):
                        k.prefetch(upcoming.at(lift(0), step * columns + origin + line * per_line), level=1)
                    for register, (m, n) in k.tasks(mapping):
                        k.store(sums[register], added(sums[register], first + m, step, origin + n))
                # Only the later rows go on. A zero weight would not do for the others, since a value may be infinite.
                for extra in k.serial(depth(first + count - 1) - shared, "extra"):
                    for register, (m, n) in k.tasks(mapping):
                        total = added(sums[register], first + m, shared + extra, origin + n)
                        k.store(sums[register], select(shared + extra < depth(first + m), total, sums[register]))
                for register, (m, n) in k.tasks(mapping):
                    k.store(result[first + m, origin + n], sums[register])


@dataclass(frozen=True, slots=True)
class _Page:
    """One head's matrix in one page of the keys or the values."""

    cache: Buffer
    page: Expr
    head: Expr

    def at(self, row: Expr, column: Expr) -> Load:
        return self.cache[self.page, self.head, row, column]
