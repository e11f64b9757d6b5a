"""A sequence that is being generated."""

from typing import Final, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from bitlathe.errors import BitlatheError, ModelError
from bitlathe.llm.constraints import Guide
from bitlathe.llm.penalties import penalised
from bitlathe.llm.sampler import Choice, Draw, Floats
from bitlathe.llm.sampling import Sampling
from bitlathe.llm.sequences import Sequence

Ending: TypeAlias = Literal["stop", "length"]

_LONGEST_FORCED: Final = 64  # In one step. Each token takes a row of logits.


class Continuation(Sequence):
    """A prompt that grows by a token for each row of logits. `sample` numbers the continuations of one prompt."""

    def __init__(
        self,
        prompt: list[int],
        sampling: Sampling,
        context: int,
        end_tokens: frozenset[int],
        shares_prefix: bool,
        guide: Guide | None = None,
        sample: int = 0,
    ) -> None:
        super().__init__(prompt, shares_prefix)
        self.sampling, self.prompt_length, self.guide = sampling, len(prompt), guide
        self.logprobs: dict[int, dict[int, float]] = {0: {}}  # By position.
        self.failure: BitlatheError | None = None
        # The first tokens of the prompt, whose log-probabilities are known or are not wanted.
        self.scored = 1 if sampling.echo and sampling.logprobs is not None else len(prompt)
        self._most = min(len(prompt) + sampling.max_tokens, context + 1)  # The last token needs no place in the cache.
        self._end_tokens = frozenset() if sampling.ignore_eos else end_tokens
        self._fulfilled: int | None = None  # The length at which its guide allows nothing more.
        self._seed = [sampling.seed, sample] if sample and sampling.seed is not None else sampling.seed
        self._uniforms: NDArray[np.float64] | None = None

    @property
    def wanted(self) -> int:
        return (self.scored if self.scored < self.prompt_length else len(self.tokens)) - 1

    @property
    def is_complete(self) -> bool:
        return bool(self.failure or (self.scored == self.prompt_length and self.ending(len(self.tokens))))

    @property
    def draft_room(self) -> int:
        """The most tokens that are worth guessing. The last one needs no guess."""
        return self._most - len(self.tokens) - 1

    def is_end_token(self, position: int) -> bool:
        return position >= self.prompt_length and self.tokens[position] in self._end_tokens

    def ending(self, length: int) -> Ending | None:
        """How the sequence ends at `length` tokens, if it does."""
        if length == self._fulfilled or self.is_end_token(length - 1):
            return "stop"
        return "length" if length == self._most else None

    def forced(self) -> list[int]:
        """The next tokens that its guide leaves no choice in."""
        return self.guide.forced()[: min(self.draft_room, _LONGEST_FORCED)] if self.guide else []

    def scoring(self, row: int, rows: int) -> list[Draw]:
        """The draws that score the prompt's next tokens, from `rows` rows of logits that start at `row`."""
        tokens = self.tokens[self.scored : min(self.scored + rows, self.prompt_length)]
        return [Draw(row + at, self.sampling, 0, token=token) for at, token in enumerate(tokens)]

    def score(self, choice: Choice | None) -> None:
        if self._record(choice, self.scored):
            self.scored += 1

    def draw(self, row: int) -> Draw:
        """How to sample the next token from `row` of the logits.

        A position always gets the same random number, so neither the batch nor a draft can change a token.
        """
        steer = self._steered if self.guide or self.sampling.changes_logits else None
        if not self.sampling.temperature:
            return Draw(row, self.sampling, 0, steer)
        if self._uniforms is None:
            self._uniforms = np.random.default_rng(self._seed).random(self._most - self.prompt_length)
        return Draw(row, self.sampling, self._uniforms.item(len(self.tokens) - self.prompt_length), steer)

    def append(self, choice: Choice | None) -> None:
        if choice and self.guide and self.guide.advance(choice.token):
            self._fulfilled = len(self.tokens) + 1  # First, since another thread may read each token as it comes.
        if self._record(choice, len(self.tokens)) and choice:
            self.tokens.append(choice.token)

    def _record(self, choice: Choice | None, position: int) -> bool:
        if self.guide and (failure := self.guide.failure):
            self.failure = failure
        elif choice is None:
            self.failure = ModelError("the model's logits are not finite: its values overflow. Try f32 weights.")
        elif choice.logprobs is not None:
            self.logprobs[position] = choice.logprobs
        return not self.failure

    def _steered(self, logits: Floats) -> Floats:
        if self.sampling.changes_logits:
            logits = penalised(logits, self.sampling, self.tokens, self.prompt_length)
        return self.guide.masked(logits) if self.guide else logits
