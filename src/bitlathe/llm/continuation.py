"""A sequence that is being generated."""

from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from bitlathe.llm.sampler import Choice, Draw
from bitlathe.llm.sampling import Sampling
from bitlathe.llm.sequences import Sequence

FinishReason: TypeAlias = Literal["stop", "length"]


class Continuation(Sequence):
    """A prompt that grows by a token for each row of logits."""

    def __init__(
        self, prompt: list[int], sampling: Sampling, context: int, end_tokens: frozenset[int], shares_prefix: bool
    ) -> None:
        super().__init__(prompt, shares_prefix)
        self.sampling, self.prompt_length = sampling, len(prompt)
        self.logprobs: dict[int, dict[int, float]] = {}  # By position.
        self.has_overflowed = False
        self._most = min(len(prompt) + sampling.max_tokens, context + 1)  # The last token needs no place in the cache.
        self._end_tokens = frozenset() if sampling.ignore_eos else end_tokens
        self._uniforms: NDArray[np.float64] | None = None

    @property
    def wanted(self) -> int:
        return len(self.tokens) - 1

    @property
    def is_complete(self) -> bool:
        return self.has_overflowed or self.ending(len(self.tokens)) is not None

    @property
    def tokens_left(self) -> int:
        return self._most - len(self.tokens)

    def ending(self, length: int) -> FinishReason | None:
        """The finish reason if the sequence ends at `length` tokens, or else None."""
        if length > self.prompt_length and self.tokens[length - 1] in self._end_tokens:
            return "stop"
        return "length" if length == self._most else None

    def draws(self, row: int, draft: list[int]) -> list[Draw]:
        """How to sample the next token from `row` of the logits, and what follows each of a draft's from the next rows.

        A position always gets the same random number, so a draft cannot change a token.
        """
        if self.sampling.temperature and self._uniforms is None:
            self._uniforms = np.random.default_rng(self.sampling.seed).random(self._most - self.prompt_length)
        first, uniforms = len(self.tokens) - self.prompt_length, self._uniforms
        return [
            Draw(row + ahead, self.sampling, 0 if uniforms is None else uniforms.item(first + ahead))
            for ahead in range(len(draft) + 1)
        ]

    def accept(self, choices: list[Choice | None], draft: list[int]) -> None:
        """Append the choices of `draws`, up to the first that differs from the draft."""
        for choice, guess in zip(choices, (*draft, None), strict=True):
            if choice is None:
                self.has_overflowed = True
                return
            if choice.logprobs is not None:
                self.logprobs[len(self.tokens)] = choice.logprobs
            self.tokens.append(choice.token)
            if choice.token != guess or self.is_complete:
                return
