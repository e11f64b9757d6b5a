"""What a network keeps between steps, and the inputs that say where a step's tokens lie in it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Final

from bitlathe.graph.ops.cache import PagedCache
from bitlathe.graph.ops.scans import RecurrentCache
from bitlathe.graph.paged_attention import Batch
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Buffer, Expr, Size
from bitlathe.ir.types import i64
from bitlathe.llm.limits import Demand
from bitlathe.llm.pools import ZERO_STATE, PagePool, PageTable, Pool, StatePool, StateTable, pages_of_window
from bitlathe.llm.scheduler import Chunk
from bitlathe.runtime.sizes import evaluate

_LONGEST_CHUNK: Final = 2048  # Beyond its window, a sequence gains nothing from pages for more positions than this.
_STATES_OF_A_SEQUENCE: Final = 6  # The zeros, its own, and its snapshots.


@dataclass(frozen=True, slots=True)
class Paging:
    """The KV caches of the layers that have one window, or none. They share a pool of pages, and a block table."""

    window: int | None
    pages: Size  # So that one compiled model serves a cache of any size.
    slots: Buffer  # [tokens]
    batch: Batch
    layers: list[PagedCache] = field(default_factory=list)

    @property
    def buffers(self) -> list[Buffer]:
        return [*dict.fromkeys(buffer for layer in self.layers for buffer in layer.buffers)]


class Caches:
    def __init__(self, tokens: Size, context: int, page_size: int) -> None:
        self._tokens, self._context, self._page_size = tokens, context, page_size
        self.table_width, self.states, sequences = Size("table_width"), Size("states"), Size("sequences")
        self.starts, self.lengths = array("starts", i64, sequences + 1), array("lengths", i64, sequences)
        sources, targets = array("sources", i64, sequences), array("targets", i64, tokens)
        self.recurrent = RecurrentCache(self.states, self.starts, sources, targets)  # Its first slot stays zero.
        self.pagings: list[Paging] = []  # From the widest window to the narrowest.
        self.picked_starts: Buffer | None = None  # As `starts`, among the picked tokens, if any layer has only those.

    def paging(self, window: int | None) -> Paging:
        window = window if window and window < self._context else None
        if known := next((each for each in self.pagings if each.window == window), None):
            return known
        suffix = f"_{window}" if window else ""
        table = array(f"block_table{suffix}", i64, self.lengths.shape[0], self.table_width)
        slots, batch = array(f"slots{suffix}", i64, self._tokens), Batch(self.starts, self.lengths, table)
        self.pagings.append(paging := Paging(window, Size(f"pages{suffix}"), slots, batch))
        self.pagings.sort(key=lambda each: -(each.window or self._context))
        return paging

    def picked(self, paging: Paging) -> Batch:
        """The batch of the picked tokens alone. They are the last of each sequence's, which may have none."""
        self.picked_starts = self.picked_starts or array("picked_starts", i64, *self.starts.shape)
        return replace(paging.batch, starts=self.picked_starts)

    @property
    def buffers(self) -> list[Buffer]:
        return [*(buffer for paging in self.pagings for buffer in paging.buffers), *self.recurrent.buffers]

    def demands(self) -> dict[Expr, Demand]:
        """What a sequence wants of each pool, by the size that counts the pool's blocks."""
        demands, size = dict[Expr, Demand](), self._page_size
        whole = math.ceil(self._context / size)
        for paging in self.pagings:
            needed = min(pages_of_window(paging.window, size), whole) if paging.window else whole
            useful = min(needed + _LONGEST_CHUNK // size, whole)
            demands[paging.pages] = Demand(_block_bytes(paging.buffers, paging.pages), 1, needed, useful)
        if states := self.recurrent.buffers:
            demands[self.states] = Demand(_block_bytes(states, self.states), 2, 2, _STATES_OF_A_SEQUENCE)
        return demands

    def inputs(self, chunks: Sequence[Chunk]) -> dict[Buffer, list[int]]:
        """The elements of each of its inputs, for a step."""
        size, lengths = self._page_size, [chunk.end for chunk in chunks]
        width = 1 << ((max(lengths) - 1) // size).bit_length()  # It seldom changes, since a GPU prepares each new one.
        inputs = {self.starts: [0, *accumulate(chunk.end - chunk.start for chunk in chunks)], self.lengths: lengths}
        if self.picked_starts:
            inputs[self.picked_starts] = [0, *accumulate(chunk.picked for chunk in chunks)]
        for index, paging in enumerate(self.pagings):
            slots, table = inputs[paging.slots], inputs[paging.batch.block_table] = list[int](), list[int]()
            for chunk in chunks:
                own = chunk.tables[index]
                assert isinstance(own, PageTable) and max(own.held) < own.pool.total
                pages = ([0] * own.first + own.held)[:width]
                slots += (pages[at // size] * size + at % size for at in range(chunk.start, chunk.end))
                table += pages + [0] * (width - len(pages))
        if self.recurrent.buffers:
            sources, targets = inputs[self.recurrent.sources], inputs[self.recurrent.targets] = list[int](), list[int]()
            for chunk in chunks:
                own = chunk.tables[-1]
                assert isinstance(own, StateTable) and max(own.held) < own.pool.total
                sources.append(own.source - ZERO_STATE)
                targets += (block - ZERO_STATE for block in own.targets(chunk.end))
        return inputs

    def pools(self, blocks: dict[Expr, int]) -> list[Pool]:
        """A pool for each paging, and then any for recurrent states, given the sizes that `demands` names."""
        paged = [PagePool(blocks[paging.pages], self._page_size, paging.window) for paging in self.pagings]
        return [*paged, StatePool(blocks[self.states] - 1, self._page_size)] if self.recurrent.buffers else [*paged]


def _block_bytes(buffers: list[Buffer], count: Size) -> int:
    return sum(evaluate(buffer.nbytes, {count: 1}) for buffer in buffers)
