"""How likely a guess is to be accepted, by the fate of earlier guesses that had the same evidence."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Final, NamedTuple

_PRIOR_TRIALS: Final = 8  # What an estimate is worth, beside the trials that refine it.
_FADING: Final = 0.98  # A trial's weight after each later one, since texts change in kind.
_EVEN_MATCH: Final = 4  # The length of a match whose next token is right half the time.
_CONFIDENCES: Final = 5


class Evidence(NamedTuple):
    """What speaks for a guess, in coarse steps. Zero stands for none of that kind."""

    match: int  # The bit length of the length of a match that the guess continues.
    confidence: int  # A draft model's probability of it, from 1 to `_CONFIDENCES`.

    @staticmethod
    def of(match_length: int, probability: float | None = None) -> "Evidence":
        confidence = 0 if probability is None else min(int(probability * _CONFIDENCES) + 1, _CONFIDENCES)
        return Evidence(match_length.bit_length(), confidence)

    @property
    def prior(self) -> float:
        """As if the match and the model erred independently."""
        by_model = max(self.confidence - 0.5, 0) / _CONFIDENCES
        return 1 - _EVEN_MATCH / (_EVEN_MATCH + (1 << self.match >> 1)) * (1 - by_model)


@dataclass(slots=True)
class Tally:
    """Recent trials, and the hits among them."""

    hits: float = 0
    trials: float = 0

    def rate(self, prior: float) -> float:
        return (self.hits + _PRIOR_TRIALS * prior) / (self.trials + _PRIOR_TRIALS)

    def record(self, is_hit: bool) -> None:
        self.fade()
        self.hits += is_hit
        self.trials += 1

    def fade(self) -> None:
        self.hits *= _FADING
        self.trials *= _FADING


class Acceptance:
    """The chance of a guess, if those before it were right. A sequence's estimates start from those of `everyone`."""

    def __init__(self, everyone: "Acceptance | None" = None) -> None:
        self._everyone, self._tallies = everyone, defaultdict[Evidence, Tally](Tally)

    def chance(self, evidence: Evidence) -> float:
        return self._tallies[evidence].rate(self._everyone.chance(evidence) if self._everyone else evidence.prior)

    def record(self, evidence: Evidence, is_hit: bool) -> None:
        self._tallies[evidence].record(is_hit)
        if self._everyone:
            self._everyone.record(evidence, is_hit)
