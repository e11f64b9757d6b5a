"""The engine's loop: plan a step, run it, and hand each sequence its outputs."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from bitlathe.errors import ContextError
from bitlathe.llm.constraints import Guide
from bitlathe.llm.continuation import Continuation
from bitlathe.llm.limits import Limits
from bitlathe.llm.runner import Output, Runner
from bitlathe.llm.sampler import Floats, choose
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
        self.drafted = self.accepted = 0  # The tokens of all drafts so far, and those of them that were kept.

    def continuation(
        self,
        prompt: list[int],
        sampling: Sampling,
        end_tokens: frozenset[int] = frozenset(),
        shares_prefix: bool = True,
        guide: Guide | None = None,
        sample: int = 0,
    ) -> Continuation:
        return Continuation(self._checked(prompt), sampling, self.context, end_tokens, shares_prefix, guide, sample)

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
        """Tokens that a constraint forces are a draft that is sure to be kept."""
        scheduler, drafts = self.scheduler, dict[Sequence, list[int]]()
        guessing, other_rows = list[Continuation](), 0
        for sequence in (each for each in scheduler.sequences[: scheduler.most_running] if not each.is_over):
            unread = len(sequence.tokens) - sequence.computed
            if isinstance(sequence, Continuation) and (forced := sequence.forced()):
                drafts[sequence] = forced
            elif isinstance(sequence, Continuation) and unread == 1 and sequence in scheduler.tables:
                guessing.append(sequence)
                continue
            other_rows += unread + len(drafts.get(sequence, ()))
        guesses = self.drafter.propose(guessing, min(other_rows, scheduler.step_tokens)) if self.drafter else {}
        for sequence in (each for each in guessing if each in guesses):
            drafts[sequence] = sequence.guide.allowed(guesses[sequence]) if sequence.guide else guesses[sequence]
        return drafts

    def _deliver(self, chunks: list[Chunk], logits: Output) -> None:
        """Sample each sequence's next token, and then one more for each token of its draft that has come true."""
        end, pending = 0, list[tuple[Continuation, int, list[int]]]()
        for chunk in (chunk for chunk in chunks if chunk.picked):
            row, end = end, end + chunk.picked
            match chunk.sequence:
                case Reading() as reading:
                    reading.keep(logits[row:end], chunk.end)
                case Continuation() as sequence:
                    scoring = sequence.scoring(row, chunk.picked)
                    for choice in choose(logits, scoring, self.runner.threads) if scoring else ():
                        sequence.score(choice)
                    if row + len(scoring) < end and not sequence.is_complete:
                        pending.append((sequence, row + len(scoring), chunk.draft))
            self.drafted += len(chunk.draft)
        while pending:
            draws = [sequence.draw(row) for sequence, row, _ in pending]
            for (sequence, *_), choice in zip(pending, choose(logits, draws, self.runner.threads), strict=True):
                sequence.append(choice)
            pending = [
                (sequence, row + 1, draft[1:])
                for sequence, row, draft in pending
                if draft[:1] == sequence.tokens[-1:] and not sequence.is_complete
            ]
            self.accepted += len(pending)

    def _checked(self, tokens: list[int]) -> list[int]:
        if len(tokens) > self.context:
            raise ContextError(
                f"the prompt has {len(tokens)} tokens, but the KV cache holds {self.context}. "
                "Shorten it, or allow more with cache_bytes (--cache-bytes)."
            )
        return tokens
