"""Where the softmax states of a block's rows go, when others have more of the same rows' pages.

A block's crews meet in shared memory. Blocks meet in a tree: each leaves its states in memory and takes a ticket, and
the last of a few neighbours merges theirs and goes on to the next level. So none waits for another, and a result does
not depend on which came last.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Final

from bitlathe.backends.attention import Record, SoftmaxState
from bitlathe.backends.gpu.attention.tiling import Tiling
from bitlathe.backends.gpu.launch import MOST_BLOCKS, PARTIALS, TICKETS
from bitlathe.backends.gpu.tickets import if_last
from bitlathe.graph.attention import Attention, QueryBlock
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Expr, IndexT, Size, ceil_div, iota, lift, minimum, round_up
from bitlathe.ir.types import f32, i32
from bitlathe.schedule.loops import shared_out
from bitlathe.targets import ptx

PARTS: Final = Size("parts")  # The most blocks that share the pages of the same rows.
_FAN_IN: Final = 8  # Of the tree. The loads of so many states are on their way at once.
_LANES: Final = ptx.COPY_BYTES // f32.nbytes


def tree_nodes(parts: IndexT) -> IndexT:
    """At least as many as a tree over so many blocks has. Each has a ticket, and a record for every row."""
    return parts + parts // 4 + 2


def record_length(value_size: int) -> int:
    return round_up(value_size + 2, _LANES)


class Merger:
    """For one block, which is a `part` of a `task` that has so many `parts`. Rows are numbered as in the block."""

    def __init__(
        self, k: Builder, attention: Attention, tiling: Tiling, block: QueryBlock, head: Expr, thread: Expr,
        task: Expr, part: Expr, parts: Expr,
    ) -> None:  # fmt: skip
        self.k, self.attention, self.tiling = k, attention, tiling
        self.block, self.head, self.thread, self.size = block, head, thread, attention.heads.value_size
        # The block's level of the tree: its first node, how many it has, and which of them is the block's.
        self.level, self.nodes = k.variable("level", task * tree_nodes(PARTS)), k.variable("nodes", parts)
        self.node = k.variable("node", part)
        if tiling.crews > 1:
            self.accumulators = k.shared("of_crews", f32, tiling.crews, tiling.rows, tiling.shared_record)
            self.statistics = k.shared("statistics", f32, 2, tiling.crews, tiling.rows)

    def take(self, crew: Expr, row: Expr, state: SoftmaxState, columns: Callable[[], Iterable[Expr]]) -> None:
        """Take some columns of a row's state from a thread of a crew."""
        with self.k.when(row < self.block.tokens * self.tiling.heads):
            if self.tiling.crews > 1:
                self._of_crew(crew, row).store(self.k, state, columns())
            else:
                self._pass_on(row, state, columns)

    def finish(self) -> None:
        """Merge the states, once all have been taken: first the block's crews, and then up the tree of blocks."""
        k, tiling = self.k, self.tiling
        if tiling.crews > 1:
            k.run(ptx.block_barrier())
            self._merge(lambda row: [self._of_crew(lift(crew), row) for crew in range(tiling.crews)])
        ticket = k.shared("ticket", i32, 1)[0]
        with k.while_(self.nodes > 1):
            parent = k.let("parent", self.node // _FAN_IN)
            first = k.let("first", self.level + parent * _FAN_IN)
            children = k.let("children", minimum(self.nodes - parent * _FAN_IN, _FAN_IN), MOST_BLOCKS)
            above = k.let("above", ceil_div(self.nodes, _FAN_IN))
            k.store(self.level, self.level + self.nodes)
            k.store(self.node, parent)
            k.store(self.nodes, 0)  # Any block but the last is done.
            with if_last(k, TICKETS[self.level + parent], children, ticket, self.thread, tiling.threads):
                k.store(self.nodes, above)
                self._merge(partial(self._of_children, first, children))

    def _merge(self, states: Callable[[Expr], list[SoftmaxState]]) -> None:
        """A team of threads takes each row, and reads at least a whole line of it at a time."""
        k, tiling, lanes = self.k, self.tiling, math.gcd(self.size, _LANES)
        team = max(tiling.threads >> (tiling.rows - 1).bit_length(), tiling.gpu.bank_row // ptx.COPY_BYTES)

        def columns() -> Iterable[Expr]:
            vectors = shared_out(k, self.size // lanes, self.thread % team, team, unrolled=False)
            return (vector * lanes + iota(lanes) for vector in vectors)

        for row in shared_out(k, tiling.rows, self.thread // team, tiling.threads // team, unrolled=False):
            with k.when(row < self.block.tokens * tiling.heads):
                first, *others = states(row)
                self._pass_on(row, first.merged(k, *others), columns)

    def _pass_on(self, row: Expr, state: SoftmaxState, columns: Callable[[], Iterable[Expr]]) -> None:
        k, heads = self.k, self.tiling.heads
        with k.when(self.nodes.equals(1)):
            state.finish(k, self.attention, self.block.token + row // heads, self.head + row % heads, columns())
        with k.otherwise():
            self._of_node(k.let("node", self.level + self.node), row).store(k, state, columns())

    def _of_crew(self, crew: Expr, row: Expr) -> Record:
        row_max, denominator = (self.statistics[which, crew, row] for which in range(2))
        return Record(row_max, denominator, lambda column: self.accumulators[crew, row, column])

    def _of_node(self, node: Expr, row: Expr) -> Record:
        start = (node * self.tiling.rows + row) * record_length(self.size)
        return Record.packed(lambda at: PARTIALS[start + at], self.size)

    def _of_children(self, first: Expr, count: Expr, row: Expr) -> list[SoftmaxState]:
        return [self._of_node(first + minimum(n, count - 1), row).only_if(count > n) for n in range(_FAN_IN)]
