"""Which tokens of which sequences make up the next step. No tensor is touched here."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import MappingProxyType
from typing import Final, TypeAlias

from bitlathe.llm.blocks import Prefix
from bitlathe.llm.pools import PagePool, Pool, StatePool, Table
from bitlathe.llm.sequences import Sequence

Drafts: TypeAlias = Mapping[Sequence, list[int]]  # Guesses at the tokens that will follow a sequence's own.

_NO_DRAFTS: Final[Drafts] = MappingProxyType({})


@dataclass(frozen=True, slots=True, eq=False)
class Chunk:
    """The positions of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int
    picked: int  # How many of the last ones' outputs are wanted.
    tables: list[Table]  # The sequence's blocks in each pool.
    draft: list[int]  # The tokens of the last ones, which lie beyond the sequence's end.

    @property
    def tokens(self) -> list[int]:
        return self.sequence.tokens[self.start : self.end - len(self.draft)] + self.draft

    @property
    def verified(self) -> int:
        """The end of the positions whose tokens are the sequence's own, now that it may have grown."""
        end, tokens = self.end - len(self.draft), self.sequence.tokens
        for guess in self.draft:
            if tokens[end : end + 1] != [guess]:
                break
            end += 1
        return end


class Scheduler:
    """First come, first served. Sequences get blocks in order of arrival, and are preempted in reverse.

    Any thread may append to `sequences`. The oldest always advances, provided that it would fit the cache alone.
    """

    def __init__(self, pools: Iterable[Pool], step_tokens: int, most_running: int, short_context: int = 0) -> None:
        """A sequence that outgrows a `short_context` is computed again from its start, as LongRoPE needs."""
        self.pools, self.step_tokens, self._short_context = list(pools), step_tokens, short_context
        self.most_running = min(most_running, step_tokens)  # Each has a token in every step.
        self.sequences: list[Sequence] = []
        self.tables: dict[Sequence, list[Table]] = {}  # One for each pool, of each running sequence in order.
        self.preemptions = 0
        self._page_size = self.pools[0].page_size
        self._is_changing = self._is_planned = False

    @property
    def running(self) -> list[Sequence]:
        return list(self.tables)

    def plan(self, drafts: Drafts = _NO_DRAFTS) -> list[Chunk]:
        """Admit and preempt sequences, and choose the next step's chunks. A plan may be dropped until `advance`.

        A chunk takes as much of a draft as there is room for. No sequence is preempted for one.
        """
        with self._changing():
            if self._is_planned and any(isinstance(pool, StatePool) for pool in self.pools):
                for sequence in self.running:  # The dropped step may have updated their states.
                    self._release(sequence)
            self._retire()
            count = 0
            while count < min(self.most_running, len(self.sequences)):
                sequence = self.sequences[count]
                if self._is_short(sequence) and len(sequence.tokens) > self._short_context:
                    while sequence in self.tables:  # The younger ones go too, so that those that run stay in order.
                        self._release(self.running[-1])
                    sequence.become_long()
                if sequence.is_over and sequence not in self.tables:
                    del self.sequences[count]
                elif self._grow(sequence) if sequence in self.tables else self._admit(sequence):
                    count += 1
                else:
                    break
            chunks = self._share(drafts)
            self._is_planned = bool(chunks)
            return chunks

    def advance(self, chunks: list[Chunk]) -> None:
        """Record that a step has put these chunks in the cache."""
        with self._changing():
            for chunk in chunks:
                chunk.sequence.computed = chunk.verified
                for table in chunk.tables:
                    table.advance(chunk.start)
            self._is_planned = False
            self._retire()

    def _share(self, drafts: Drafts) -> list[Chunk]:
        """Give each sequence an equal share of a step's tokens. What one does not need goes to the others."""
        ends = {each: len(each.tokens) + len(drafts.get(each, ())) for each in self.tables}
        ends |= {each: min(end, self._short_context) for each, end in ends.items() if self._is_short(each)}
        waiting = sorted(
            (each for each in ends if ends[each] > each.computed), key=lambda s: len(s.tokens) - s.computed
        )
        chunks, left = list[Chunk](), self.step_tokens
        for served, sequence in enumerate(waiting):
            start, tables = sequence.computed, self.tables[sequence]
            end = min(start + left // (len(waiting) - served), ends[sequence])
            for table in tables:  # States come last, since what they reserve depends on the final end.
                end = table.reserve(end)
            draft = drafts.get(sequence, [])[: max(end - len(sequence.tokens), 0)]
            if end > start:
                chunks.append(Chunk(sequence, start, end, max(end - max(sequence.wanted, start), 0), tables, draft))
            left -= end - start
        return chunks

    def _is_short(self, sequence: Sequence) -> bool:
        return self._short_context > 0 and not sequence.is_long

    def _admit(self, sequence: Sequence) -> bool:
        """Admit a waiting sequence if there are blocks for all its tokens, so that every prefill can finish."""
        size = self._page_size
        prefixes = sequence.prefixes(size)[: sequence.wanted // size] if sequence.shares_prefix else []
        pages = _longest_cached(prefixes, self.pools)
        for other in (other for other in self.tables if other.shares_prefix):
            common = _common_length(prefixes, other.prefixes(size))
            if common > pages and other.computed < common * size:
                other.branches.add(common * size)
                return False  # More of its prefix is on the way.
        requests = {pool: pool.request(sequence, pages) for pool in self.pools}
        if not all(pool.has_room(*request) for pool, request in requests.items()):
            return False
        if paged := [pool for pool in self.pools if isinstance(pool, PagePool)]:
            sequence.branches.add(_longest_cached(prefixes, paged) * size)  # Here it parts from an earlier sequence.
        sequence.computed = pages * size
        if sequence.reused is None:
            sequence.reused = sequence.computed
        self.tables[sequence] = [pool.table(sequence, pool.take(*request)) for pool, request in requests.items()]
        return True

    def _grow(self, sequence: Sequence) -> bool:
        """Give a sequence the blocks it needs, preempting the youngest. False if it was preempted itself."""
        while sequence in self.tables and not all(table.grow() for table in self.tables[sequence]):
            self._release(self.running[-1])
            self.preemptions += 1
        return sequence in self.tables

    def _retire(self) -> None:
        for sequence in self.running:
            if sequence.is_over:
                self._release(sequence)
                self.sequences.remove(sequence)

    def _release(self, sequence: Sequence) -> None:
        for pool, table in zip(self.pools, self.tables.pop(sequence), strict=True):
            pool.release(table.held)
        sequence.computed = 0

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Guard a change of state. After an interrupt or a fork within one, the cache is dropped and recomputed."""
        if self._is_changing:
            self.tables.clear()
            for pool in self.pools:
                pool.clear()
            for sequence in self.sequences:
                sequence.computed = 0
        self._is_changing = True
        yield
        self._is_changing = False


def _longest_cached(prefixes: list[Prefix], pools: Iterable[Pool]) -> int:
    """The most pages after which every pool can resume a sequence with these prefixes."""
    pools = list(pools)[::-1]  # The last remember least, and so are the quickest to ask.
    return next(n for n in range(len(prefixes), -1, -1) if all(pool.resumes(prefixes, n) for pool in pools))


def _common_length(a: list[Prefix], b: list[Prefix]) -> int:
    return bisect_left(range(min(len(a), len(b))), True, key=lambda page: a[page] != b[page])
