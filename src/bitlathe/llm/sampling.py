"""Choosing the next token from logits."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitlathe.errors import BitlatheError, ModelError


@dataclass(frozen=True, slots=True)
class Sampling:
    """Temperature comes first, then top-k, then top-p. A temperature of 0 is greedy, and a `top_k` of 0 keeps all."""

    max_tokens: int
    temperature: float
    top_k: int | None
    top_p: float
    seed: int | None
    ignore_eos: bool

    def __post_init__(self) -> None:
        for name in ("max_tokens", "top_k", "seed"):
            value = getattr(self, name)
            if not (value is None and name != "max_tokens") and not (isinstance(value, Integral) and int(value) >= 0):
                raise _invalid(name, value, "a whole number, 0 or more")
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature < math.inf):
            raise _invalid("temperature", self.temperature, "0 for greedy decoding, or a positive number")
        if not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            raise _invalid("top_p", self.top_p, "a number above 0 and at most 1")

    def choose(self, logits: NDArray[np.float32], random: np.random.Generator) -> int:
        best = int(logits.argmax())  # A NaN counts as the greatest.
        if not math.isfinite(logits[best]):
            raise ModelError("the model's logits are not finite: its values overflow. Try f32 weights.")
        if self.temperature == 0:
            return best
        tokens = np.arange(len(logits))
        if self.top_k and self.top_k < len(logits):
            tokens = np.sort(np.argpartition(logits, -self.top_k)[-self.top_k :])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - logits[best]) / self.temperature)
        if self.top_p < 1:
            mass = self.top_p * weights.sum()
            # Together, the tokens below this weight cannot reach into the nucleus, so they need no sorting.
            likely = np.flatnonzero(weights >= (1 - self.top_p) * weights.sum() / len(weights) / 2)
            order = likely[np.argsort(-weights[likely], kind="stable")]
            nucleus = order[: np.searchsorted(np.cumsum(weights[order]), mass) + 1]
            tokens, weights = tokens[nucleus], weights[nucleus]
        totals = np.cumsum(weights)
        return int(tokens[np.searchsorted(totals, random.random() * totals[-1], side="right")])


def _invalid(name: str, value: Any, wanted: str) -> BitlatheError:
    return BitlatheError(f"{name} is {value!r}. Use {wanted}.")
