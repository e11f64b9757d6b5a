"""The networks that guess a sequence's next token: a smaller model, or the model's own multi-token head."""

import math
from typing import Final, NamedTuple, cast

import numpy as np

from bitlathe.ir.expr import Buffer
from bitlathe.llm.limits import Limits
from bitlathe.llm.runner import Output, Runner
from bitlathe.llm.sampler import Draw, Floats, choose
from bitlathe.llm.sampling import Sampling
from bitlathe.llm.scheduler import Chunk, Drafts
from bitlathe.llm.sequences import Sequence
from bitlathe.llm.speculation.cost import StepCost

_GREEDY: Final = Sampling(1, logprobs=0)
_MOST_UNREAD: Final = 1024  # The hidden states that a sequence keeps for its head. Earlier ones are never read.


class Prediction(NamedTuple):
    token: int
    probability: float


class _Shadow(Sequence):
    """A sequence's tokens from the `first` on, in a predictor's cache. It wants the logits that follow its draft."""

    def __init__(self, leader: Sequence, first: int, shares_prefix: bool) -> None:
        super().__init__(leader.tokens[first:], shares_prefix)
        self.leader, self.first, self.drafted = leader, first, 0

    @property
    def wanted(self) -> int:
        return len(self.tokens) + self.drafted - 1

    @property
    def is_complete(self) -> bool:
        return self.leader.is_over


class DraftModel:
    """A smaller model with a cache of its own. A draft never stays in that cache, so none has to be undone."""

    def __init__(self, runner: Runner, limits: Limits) -> None:
        self.runner, self.cost, self._scheduler = runner, StepCost(runner.net), runner.scheduler(limits)
        self._shadows: dict[Sequence, _Shadow] = {}

    def can_extend(self, sequence: Sequence, drafted: int) -> bool:
        """Whether it can guess what follows a draft of this length."""
        return len(sequence.tokens) + drafted <= self.runner.context

    def observe(self, chunks: list[Chunk], outputs: list[Output]) -> None:
        """Take note of a step of the main model."""
        self._shadows = {sequence: shadow for sequence, shadow in self._shadows.items() if not shadow.is_over}

    def predict(self, drafts: Drafts) -> dict[Sequence, Prediction]:
        """What follows each sequence's draft. One for which the cache has no room is left out."""
        predictions, vocabulary = dict[Sequence, Prediction](), self.runner.geometry.vocabulary
        asked: dict[Sequence, list[int]] = {}
        for sequence, draft in drafts.items():
            shadow = self._shadow_of(sequence)
            # The main model's embedding may have more padding.
            shadow.tokens += (token % vocabulary for token in sequence.tokens[shadow.first + len(shadow.tokens) :])
            shadow.drafted, asked[shadow] = len(draft), [token % vocabulary for token in draft]
        while asked and (chunks := self._scheduler.plan(asked)):
            logits = self._step(chunks)
            self._scheduler.advance(chunks)
            answered = [cast(_Shadow, chunk.sequence) for chunk in chunks if chunk.picked]
            choices = choose(logits, [Draw(row, _GREEDY, 0) for row in range(len(answered))], self.runner.threads)
            for own, choice in zip(answered, choices, strict=True):
                if asked.pop(own, None) is not None and choice and choice.logprobs:
                    predictions[own.leader] = Prediction(choice.token, math.exp(choice.logprobs[choice.token]))
            if all(chunk.start >= len(chunk.sequence.tokens) for chunk in chunks):  # Another step would be the same.
                break
        return predictions

    def _shadow_of(self, sequence: Sequence) -> _Shadow:
        if sequence not in self._shadows:
            self._scheduler.sequences.append(shadow := self._new_shadow(sequence))
            self._shadows[sequence] = shadow
        return self._shadows[sequence]

    def _new_shadow(self, sequence: Sequence) -> _Shadow:
        return _Shadow(sequence, 0, sequence.shares_prefix)

    def _step(self, chunks: list[Chunk]) -> Output:
        return self.runner.step(chunks)[0]


class MultiTokenHead(DraftModel):
    """One more layer, which takes each token with the hidden state that predicted it.

    For a sequence's own tokens those states are the main model's. For a draft's they are the head's own.
    """

    def __init__(self, runner: Runner, limits: Limits, hidden: Buffer) -> None:
        super().__init__(runner, limits)
        self._hidden, self._zeros = hidden, np.zeros(runner.widths[1], np.float32)
        self._unread: dict[Sequence, dict[int, Floats]] = {}  # By the position of the token that each predicted.

    def can_extend(self, sequence: Sequence, drafted: int) -> bool:
        last = len(sequence.tokens) + drafted - 1
        return last in self._unread.get(sequence, ()) and super().can_extend(sequence, drafted)

    def observe(self, chunks: list[Chunk], outputs: list[Output]) -> None:
        hidden, row = outputs[1][:], 0
        for chunk in chunks:
            sequence, shadow = chunk.sequence, self._shadows.get(chunk.sequence)
            read = shadow.first + shadow.computed if shadow else 0
            first = max(read, sequence.computed + 1 - _MOST_UNREAD)
            if shadow and first > read:
                shadow.is_cancelled = True
            older = self._unread.get(sequence, {}).items()
            rows = {at: values for at, values in older if first <= at <= chunk.start}
            new = hidden[row : row + max(sequence.computed - chunk.start, 0)].copy()
            self._unread[sequence] = rows | dict(enumerate(new, chunk.start + 1))
            row += chunk.end - chunk.start
        self._unread = {sequence: rows for sequence, rows in self._unread.items() if not sequence.is_over}
        super().observe(chunks, outputs)

    def _new_shadow(self, sequence: Sequence) -> _Shadow:
        return _Shadow(sequence, min(self._unread[sequence]), shares_prefix=False)

    def _step(self, chunks: list[Chunk]) -> Output:
        """After a preemption, zeros stand for the states that are gone."""
        rows, shadows = list[Floats](), {chunk: cast(_Shadow, chunk.sequence) for chunk in chunks}
        for chunk, shadow in shadows.items():
            unread = self._unread.get(shadow.leader, {})
            rows += (unread.get(shadow.first + at, self._zeros) for at in range(chunk.start, chunk.end))
        logits, hidden = self.runner.step(chunks, {self._hidden: np.stack(rows)})
        for chunk, own in zip((chunk for chunk in chunks if chunk.picked), hidden[:].copy(), strict=True):
            self._unread.get(shadows[chunk].leader, {})[shadows[chunk].first + chunk.end] = own
        return logits
