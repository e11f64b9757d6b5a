"""How well a model predicts a text, and how far it is from a reference. The method is llama-perplexity's.

Only the second half of each window is scored, so that every token has some context.
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Final

import numpy as np

from bitlathe.checkpoints.assemble import as_matrix
from bitlathe.errors import ModelError
from bitlathe.formats.codec import Array
from bitlathe.llm.batcher import Batcher
from bitlathe.llm.timing import decode_rate, prompt_rate
from bitlathe.progress import Progress

_DECODE_STEPS: Final = 64
_TIMED_RUNS: Final = 3


@dataclass(frozen=True, slots=True)
class Score:
    name: str
    megabytes: float
    bits_per_weight: float
    perplexity: float
    kl_divergence: float | None  # These two are None for the reference itself.
    top_token_agreement: float | None
    prompt_tokens_per_second: float
    decode_tokens_per_second: float


class Evaluation:
    """Scores models against the first one scored, whose predictions, of up to gigabytes, wait in a `scratch` file."""

    def __init__(self, windows: Sequence[list[int]], scratch: IO[bytes], progress: Progress) -> None:
        self._windows, self._reference, self._progress = windows, scratch, progress

    def score(self, name: str, batcher: Batcher) -> Score:
        is_reference = self._reference.tell() == 0
        self._reference.seek(0)
        surprises, divergences, agreements = [], [], []
        for own, following in self._predictions(name, batcher):
            surprises.append(-own[np.arange(len(own)), following])
            if is_reference:
                self._reference.write(own.data)
                continue
            theirs = np.frombuffer(self._reference.read(own.nbytes), own.dtype).reshape(own.shape)
            divergences.append((np.exp(theirs) * (theirs - own)).sum(axis=1, dtype=float))
            agreements.append(theirs.argmax(axis=1) == own.argmax(axis=1))

        net = batcher.runner.net
        weights = sum(math.prod(matrix.extents) for matrix in net.matrices)
        nbytes = sum(matrix.format.nbytes(*matrix.extents) for matrix in net.matrices if matrix.format)
        nbytes += sum(2 * s.shape[1] for m, s in net.matrices.items() if s.channels and m.format == s.format)
        vectors = sum(stored.format.nbytes(*as_matrix(stored.shape)) for stored in net.vectors.values())
        with np.errstate(over="ignore"):
            perplexity = float(np.exp(np.mean(surprises, dtype=float)))
        return Score(
            name,
            (nbytes + vectors) / 1e6,
            8 * nbytes / weights,
            perplexity,
            None if is_reference else max(float(np.mean(divergences)), 0),
            None if is_reference else float(np.mean(agreements)),
            *self._rates(name, batcher),
        )

    def _predictions(self, name: str, batcher: Batcher) -> Iterator[tuple[Array, list[int]]]:
        """For each window, the log-probabilities that are scored, and the tokens that really follow."""
        for done, window in enumerate(self._windows):
            self._progress(f"Scoring {name}", done, len(self._windows))
            half = len(window) // 2
            logits = batcher.logits(window[:-1], half)
            if not np.isfinite(logits).all():
                raise ModelError(f"{name} gives logits that are not finite. Use a format with more range.")
            logits -= logits.max(axis=1, keepdims=True)
            logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
            yield logits, window[half + 1 :]

    def _rates(self, name: str, batcher: Batcher) -> list[float]:
        self._progress(f"Timing {name}", 0, 0)
        length = len(self._windows[0])
        runs = ((prompt_rate, length), (decode_rate, min(length, _DECODE_STEPS)))
        return [statistics.median(rate(batcher, count) for _ in range(_TIMED_RUNS)) for rate, count in runs]
