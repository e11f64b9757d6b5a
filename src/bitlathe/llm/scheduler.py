"""Which tokens of which sequences make up the next step. No tensor is touched here."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile

from bitlathe.llm.blocks import Blocks
from bitlathe.llm.sequences import Chunk, Sequence


class Scheduler:
    """First come, first served. Sequences get blocks in order of arrival, and are preempted in reverse.

    Any thread may append to `sequences`. The oldest always advances, provided that it would fit the cache alone.
    """

    def __init__(self, blocks: Blocks, step_tokens: int, most_running: int) -> None:
        self.blocks, self.step_tokens = blocks, step_tokens
        self.most_running = min(most_running, step_tokens)  # Each has a token in every step.
        self.sequences: list[Sequence] = []
        self.preemptions = 0
        self._is_changing = False

    @property
    def running(self) -> list[Sequence]:
        return list(takewhile(lambda sequence: sequence.blocks, self.sequences[: self.most_running]))

    def plan(self) -> list[Chunk]:
        """Admit and preempt sequences, and choose the next step's chunks. A plan may be dropped until `advance`."""
        with self._changing():
            self._retire()
            running: list[Sequence] = []
            while len(running) < min(self.most_running, len(self.sequences)):
                sequence = self.sequences[len(running)]
                if sequence.is_over and not sequence.blocks:
                    del self.sequences[len(running)]
                elif self._grow(sequence) if sequence.blocks else self._admit(sequence, running):
                    running.append(sequence)
                else:
                    break
        return self._share(running)

    def advance(self, chunks: list[Chunk]) -> None:
        """Record that a step has put these chunks' keys and values in the cache."""
        with self._changing():
            for chunk in chunks:
                sequence, size = chunk.sequence, self.blocks.size
                sequence.computed = chunk.end
                for index in range(chunk.start // size, chunk.end // size) if sequence.shares_prefix else ():
                    self.blocks.remember(sequence.tokens, sequence.blocks, index)
            self._retire()

    def _share(self, running: list[Sequence]) -> list[Chunk]:
        """Give each sequence an equal share of a step's tokens. What one does not need goes to the others."""
        chunks, left = list[Chunk](), self.step_tokens
        for sequence in sorted(running, key=lambda each: len(each.tokens) - each.computed):
            start = sequence.computed
            end = min(start + left // (len(running) - len(chunks)), len(sequence.tokens))
            chunks.append(Chunk(sequence, start, end, max(end - max(sequence.wanted, start), 0)))
            left -= end - start
        return chunks

    def _admit(self, sequence: Sequence, running: list[Sequence]) -> bool:
        """Admit a waiting sequence if there are blocks for all its tokens, so that every prefill can finish."""
        tokens, size = sequence.tokens, self.blocks.size
        limit = sequence.wanted if sequence.shares_prefix else 0
        found = self.blocks.find(tokens, limit)
        end = (len(found) + 1) * size
        unread = (other for other in running if other.shares_prefix and other.computed < end <= limit)
        if any(other.tokens[:end] == tokens[:end] for other in unread):
            return False  # Its next block is on the way.
        sequence.blocks = self.blocks.take(found, self.blocks.needed(len(tokens)) - len(found)) or []
        if sequence.blocks:
            sequence.computed = len(found) * size
            if sequence.reused is None:
                sequence.reused = sequence.computed
        return bool(sequence.blocks)

    def _grow(self, sequence: Sequence) -> bool:
        """Give a sequence the blocks it needs, preempting the youngest. False if it was preempted itself."""
        while sequence.blocks and len(sequence.blocks) < self.blocks.needed(len(sequence.tokens)):
            if fresh := self.blocks.take([], 1):
                sequence.blocks += fresh
            else:
                self._release(self.running[-1])
                self.preemptions += 1
        return bool(sequence.blocks)

    def _retire(self) -> None:
        for sequence in self.running:
            if sequence.is_over:
                self._release(sequence)
                self.sequences.remove(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.blocks.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Guard a change of state. After an interrupt or a fork within one, the cache is dropped and recomputed."""
        if self._is_changing:
            self.blocks = Blocks(self.blocks.total, self.blocks.size)
            for sequence in self.sequences:
                sequence.blocks, sequence.computed = [], 0
        self._is_changing = True
        yield
        self._is_changing = False
