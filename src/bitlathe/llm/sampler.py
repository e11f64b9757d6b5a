"""Choosing tokens from logits. A compiled graph weighs the whole vocabulary; what is left here is to look things up."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Final, TypeAlias

import numpy as np
from numpy.typing import NDArray

from bitlathe.dsl.builder import array
from bitlathe.dsl.compute import reduce
from bitlathe.graph.compile import compile_graph
from bitlathe.graph.graph import Graph
from bitlathe.ir.expr import Expr, Op, Size, ceil_div
from bitlathe.ir.functions import flushed_exp, where
from bitlathe.ir.types import f32, i64
from bitlathe.llm.sampling import Sampling
from bitlathe.targets.host import host

Floats: TypeAlias = NDArray[np.float32]

_RUN: Final = 256  # Tokens whose weights are summed together. A draw finds its run, and then its token.
_SHARPEST: Final = 1e30  # Of 1 / temperature and of its inverse, so that both are finite in f32.


@dataclass(frozen=True, slots=True)
class Draw:
    row: int  # Of the logits.
    sampling: Sampling
    uniform: float  # In [0, 1). Nothing else is random, so a choice does not depend on the batch.


@dataclass(frozen=True, slots=True)
class Choice:
    token: int
    logprobs: dict[int, float] | None  # The likeliest tokens in order, and then the chosen one if it is not among them.


def choose(logits: Floats, draws: list[Draw], threads: int) -> list[Choice | None]:
    """None where the logits are not finite."""
    best = logits.argmax(axis=1)  # A NaN counts as the greatest.
    peaks = logits[np.arange(len(logits)), best]
    # Log-probabilities are the model's own: those at a temperature of 1.
    wanted = [(draw.row, draw.sampling.temperature) for draw in draws if draw.sampling.temperature]
    wanted += [(draw.row, 1) for draw in draws if draw.sampling.logprobs is not None]
    weighed = _scales(logits.shape[1]).weigh(logits, peaks, list(dict.fromkeys(wanted)), threads) if wanted else {}

    def choice(draw: Draw) -> Choice | None:
        row, sampling, logprobs = draw.row, draw.sampling, None
        if not math.isfinite(peaks[row]):
            return None
        token = _sample(logits[row], *weighed[row, sampling.temperature], draw) if sampling.temperature else best[row]
        if sampling.logprobs is not None:
            listed = [*_likeliest(logits[row], sampling.logprobs).tolist(), int(token)]
            log_total = math.log(weighed[row, 1][1].sum(dtype=float))
            logprobs = {each: float(logits[row, each]) - float(peaks[row]) - log_total for each in listed}
        return Choice(int(token), logprobs)

    return [choice(draw) for draw in draws]


class _Scales:
    """Softmax before its division, on the host: each token's weight beside the likeliest's, and each run's sum."""

    def __init__(self, vocabulary: int) -> None:
        g, count, self._runs = Graph(), Size("count"), ceil_div(vocabulary, _RUN)
        logits, rows = array("logits", f32, Size("rows"), vocabulary), array("chosen", i64, count)
        peaks, sharpness = array("peaks", f32, count), array("sharpness", f32, count)

        def weight(i: Expr, token: Expr) -> Expr:
            return where(token < vocabulary, flushed_exp((logits[rows[i], token] - peaks[i]) * sharpness[i]))

        weights = g.compute("weights", (count, self._runs * _RUN), weight)
        sums = g.compute(
            "sums", (count, self._runs), lambda i, run: reduce(Op.ADD, _RUN, lambda j: weights[i, run * _RUN + j])
        )
        self._buffers = logits, rows, peaks, sharpness, g.output(weights), g.output(sums)
        self._program = compile_graph(g, "softmax", host()).program

    def weigh(
        self, logits: Floats, peaks: Floats, wanted: list[tuple[int, float]], threads: int
    ) -> dict[tuple[int, float], tuple[Floats, Floats]]:
        """The weights and the sums, for each pair of a row and a temperature."""
        rows = np.array([row for row, _ in wanted], np.int64)
        sharpness = [1 / min(max(temperature, 1 / _SHARPEST), _SHARPEST) for _, temperature in wanted]
        weights, sums = (np.empty((len(wanted), width), np.float32) for width in (self._runs * _RUN, self._runs))
        arrays = logits, rows, peaks[rows], np.array(sharpness, np.float32), weights, sums
        self._program(dict(zip(self._buffers, arrays, strict=True)), threads)
        return dict(zip(wanted, zip(weights, sums, strict=True), strict=True))


_scales: Final = cache(_Scales)


def _sample(logits: Floats, weights: Floats, sums: Floats, draw: Draw) -> int:
    top_k, top_p = draw.sampling.top_k, draw.sampling.top_p
    if top_k and top_k < len(logits):
        tokens = np.sort(_likeliest(logits, top_k))
        if top_p == 1:
            return int(tokens[_place(weights[tokens], draw.uniform)[0]])
        total = weights[tokens].sum(dtype=float)
    elif top_p == 1:
        run, uniform = _place(sums, draw.uniform)
        return run * _RUN + _place(weights[run * _RUN : (run + 1) * _RUN], uniform)[0]
    else:
        total = sums.sum(dtype=float)
        # Together, the tokens below this weight cannot reach into the nucleus, so they need no sorting.
        tokens = np.flatnonzero(weights >= np.float32((1 - top_p) * total / len(logits) / 2))
    return int(tokens[_in_nucleus(weights[tokens], top_p * total, draw.uniform)])


def _place(weights: Floats, uniform: float) -> tuple[int, float]:
    """Lay the weights end to end: the one that is `uniform` of the way along, and how far into it that is."""
    ends = weights.cumsum(dtype=float)
    point = min(uniform * ends[-1], math.nextafter(ends[-1], 0))
    index = int(ends.searchsorted(point, side="right"))
    return index, (point - (ends[index - 1] if index else 0)) / float(weights[index])


def _in_nucleus(weights: Floats, mass: float, uniform: float) -> int:
    """Sorting values is much quicker than sorting indices, so the one that is drawn is found again by its value."""
    ranked = np.sort(weights)[::-1]
    ends = ranked.cumsum(dtype=float)
    rank = int(ends.searchsorted(uniform * ends[min(int(ends.searchsorted(mass)), len(ends) - 1)]))
    return int(np.flatnonzero(weights == ranked[rank])[rank - np.count_nonzero(weights > ranked[rank])])


def _likeliest(logits: Floats, count: int) -> NDArray[np.intp]:
    """In order. Of equals, the lowest token comes first."""
    if count == 0:
        return np.empty(0, np.intp)
    # As many tokens as these reach the least of them, so that few need to be sorted.
    peaks = logits[: len(logits) // (4 * _RUN) * 4 * _RUN].reshape(-1, 4 * _RUN).max(axis=0, initial=-np.inf)
    tokens = np.flatnonzero(logits >= np.sort(peaks if count <= len(peaks) else logits)[-min(count, len(logits))])
    return tokens[np.argsort(-logits[tokens], kind="stable")[:count]]
