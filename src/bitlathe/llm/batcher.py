"""The engine's loop: plan a step, run it, and hand each sequence its outputs."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

import numpy as np

from bitlathe.errors import ContextError
from bitlathe.llm.continuation import Continuation
from bitlathe.llm.limits import Limits
from bitlathe.llm.runner import Output, Runner
from bitlathe.llm.sampler import Draw, Floats, choose
from bitlathe.llm.sampling import Sampling
from bitlathe.llm.scheduler import Chunk, Drafts
from bitlathe.llm.sequences import Sequence
from bitlathe.llm.speculation.drafter import Drafter
from bitlathe.locks import fork_safe_lock


class Reading(Sequence):
    """A prefill-only sequence, whose logits are kept from the position `first` on."""

    def __init__(self, tokens: list[int], first: int, vocabulary: int) -> None:
        super().__init__(tokens, shares_prefix=False)
        self.logits = np.empty((len(tokens) - first, vocabulary), np.float32)
        self._first = self._kept = first

    @property
    def wanted(self) -> int:
        return self._kept

    @property
    def is_complete(self) -> bool:
        return self._kept == len(self.tokens)

    def keep(self, rows: Floats, end: int) -> None:
        self.logits[self._kept - self._first : end - self._first] = rows
        self._kept = end


class Batcher:
    """Continuous batching with no thread of its own: whoever waits for a sequence runs steps, which serve them all."""

    def __init__(self, runner: Runner, limits: Limits, drafter: Drafter | None = None) -> None:
        self.runner, self.scheduler, self.context = runner, runner.scheduler(limits), runner.context
        self.drafter, self._turn = drafter, fork_safe_lock()

    def continuation(
        self,
        prompt: list[int],
        sampling: Sampling,
        end_tokens: frozenset[int] = frozenset(),
        shares_prefix: bool = True,
    ) -> Continuation:
        return Continuation(self._checked(prompt), sampling, self.context, end_tokens, shares_prefix)

    def logits(self, tokens: list[int], first: int = 0) -> Floats:
        """A row for every token from the position `first` on."""
        reading = Reading(self._checked(tokens), first, self.runner.widths[0])
        with self.serving([reading]):
            while not reading.is_complete:
                self.step()
        return reading.logits

    @contextmanager
    def serving(self, sequences: Iterable[Sequence]) -> Iterator[None]:
        """Schedule `sequences` within the block. Leaving takes no lock, so even the garbage collector may do it."""
        sequences = list(sequences)
        try:
            self.scheduler.sequences.extend(sequences)
            yield
        finally:
            for sequence in sequences:
                sequence.is_cancelled = True

    def step(self, drafts: bool = True) -> None:
        """Run a step, or wait for the one that another thread is running."""
        # Each step has its own lock. With one for all, a thread that runs step after step could keep the others out.
        with (turn := self._turn):
            if turn is self._turn:
                if chunks := self.scheduler.plan(self._drafts() if drafts else {}):
                    outputs = self.runner.step(chunks)
                    self._deliver(chunks, outputs[0])
                    self.scheduler.advance(chunks)
                    if self.drafter:
                        self.drafter.observe(chunks, outputs)
                self._turn = fork_safe_lock()

    def _drafts(self) -> Drafts:
        if not self.drafter:
            return {}
        scheduler, decoding, others = self.scheduler, list[Continuation](), 0
        for sequence in (each for each in scheduler.sequences[: scheduler.most_running] if not each.is_over):
            unread = len(sequence.tokens) - sequence.computed
            if isinstance(sequence, Continuation) and unread == 1 and sequence in scheduler.tables:
                decoding.append(sequence)
            else:
                others += unread
        return self.drafter.propose(decoding, min(others, scheduler.step_tokens))

    def _deliver(self, chunks: list[Chunk], logits: Output) -> None:
        row, draws, drafts = 0, list[Draw](), dict[Continuation, list[int]]()
        for chunk in chunks:
            match chunk.sequence:
                case Continuation() as sequence if chunk.picked:
                    draws += sequence.draws(row, drafts.setdefault(sequence, chunk.draft))
                case Reading() as reading if chunk.picked:
                    reading.keep(logits[row : row + chunk.picked], chunk.end)
            row += chunk.picked
        choices = iter(choose(logits, draws, self.runner.threads) if draws else ())
        for sequence, draft in drafts.items():
            sequence.accept([*islice(choices, len(draft) + 1)], draft)

    def _checked(self, tokens: list[int]) -> list[int]:
        if len(tokens) > self.context:
            raise ContextError(
                f"the prompt has {len(tokens)} tokens, but the KV cache holds {self.context}. "
                "Shorten it, or allow more with cache_bytes (--cache-bytes)."
            )
        return tokens
