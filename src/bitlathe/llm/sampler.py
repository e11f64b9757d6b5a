"""Sampling tokens from logits. A compiled graph takes the softmax of the whole vocabulary, and NumPy searches it.

A GPU first selects the few tokens that a draw can fall on. The same code then draws among those, with the same result.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import compress
from typing import Final, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from bitlathe.backends.compiled import compile_graph
from bitlathe.graph.graph import Graph
from bitlathe.ir.builder import array
from bitlathe.ir.compute import reduce
from bitlathe.ir.expr import Expr, Op, Size
from bitlathe.ir.functions import flushed_exp, where
from bitlathe.ir.types import f32, i64
from bitlathe.llm.device_output import DeviceOutput
from bitlathe.llm.sampling import Sampling
from bitlathe.targets.host import host

Floats: TypeAlias = NDArray[np.float32]

_RUN: Final = 512
_SELECTED: Final = 1, 64, 128  # How many tokens a GPU selects. Each count is a kernel of its own.
_SHARPEST: Final = 1e30  # Of 1 / temperature and of its inverse, so that both are finite in f32.
_LEAST_WEIGHT: Final = float(np.finfo(np.float32).tiny)


@dataclass(frozen=True, slots=True)
class Draw:
    row: int  # Of the logits.
    sampling: Sampling
    uniform: float  # In [0, 1). Nothing else is random, so a choice does not depend on the batch.
    steer: Callable[[Floats], Floats] | None = None  # From the model's logits to those that are sampled.
    token: int | None = None  # If it is given, nothing is sampled, and only its log-probability is wanted.


@dataclass(frozen=True, slots=True)
class Choice:
    token: int
    logprobs: dict[int, float] | None  # The likeliest tokens in order, and then the chosen one if it is not among them.


class _Softmax(NamedTuple):
    """One row's unnormalised softmax. The tokens are viewed as a matrix, each of whose rows is a run of `_RUN`."""

    logits: Floats
    weights: Floats  # The likeliest token's is 1. Zeros fill the last run.
    sums: Floats  # Of each run. A draw finds its run, and then its token.
    tops: Floats  # The heaviest of each column, in rising order. They tell how light a token can be and still matter.


def choose(logits: Floats | DeviceOutput, draws: list[Draw], threads: int) -> list[Choice | None]:
    """Sample a token for each draw, or give None where the logits are not finite."""
    if not isinstance(logits, DeviceOutput):
        return _among_all(logits, draws, threads)
    needs = [0 if draw.steer else _candidates(draw.sampling, logits.width) for draw in draws]
    few, rest = [*compress(draws, needs)], [*compress(draws, (not need for need in needs))]
    of_few = iter(_among_largest(logits, max(needs), few, threads) if few else ())
    first, last = (end((draw.row for draw in rest), default=0) for end in (min, max))
    moved = [replace(draw, row=draw.row - first) for draw in rest]
    of_rest = iter(_among_all(logits[first : last + 1], moved, threads) if rest else ())
    return [next(of_few if need else of_rest) for need in needs]


def _candidates(sampling: Sampling, vocabulary: int) -> int:
    """How many of the likeliest tokens a GPU should select for a draw. Zero if it needs every logit."""
    kept = (sampling.top_k or vocabulary) if sampling.temperature else 1
    if sampling.logprobs is not None or kept >= vocabulary:
        return 0
    return next((min(count, vocabulary) for count in _SELECTED if kept <= count), 0)


def _among_largest(logits: DeviceOutput, count: int, draws: list[Draw], threads: int) -> list[Choice | None]:
    """The selected tokens stand for the vocabulary, in its order. One more that has no weight stands for all others."""
    tokens, values = logits.largest(count)
    order, selected = tokens.argsort(axis=1), np.full((len(tokens), count + 1), -np.inf, np.float32)
    selected[:, :count] = np.take_along_axis(values, order, axis=1)
    choices = zip(draws, _among_all(selected, draws, threads), strict=True)
    return [choice and Choice(tokens.item(draw.row, order[draw.row, choice.token]), None) for draw, choice in choices]


def _among_all(logits: Floats, draws: list[Draw], threads: int) -> list[Choice | None]:
    own = sampled = [draw.row for draw in draws]  # Log-probabilities are the model's own, whatever is sampled.
    if any(draw.steer for draw in draws):
        rows = [draw.steer(logits[draw.row]) if draw.steer else logits[draw.row] for draw in draws]
        sampled, own = [*range(len(draws))], [*range(len(draws))]
        for at, draw in enumerate(draws):
            if draw.steer and draw.sampling.logprobs is not None:
                own[at] = len(rows)
                rows.append(logits[draw.row])
        logits = np.stack(rows) if rows[1:] else rows[0][None]
    best = {row: int(logits[row].argmax()) for row in {*sampled, *own}}  # A NaN counts as the greatest.
    maxima = {row: logits.item(row, token) for row, token in best.items()}
    heats = [0 if draw.token is not None else draw.sampling.temperature for draw in draws]
    wanted = [(row, heat) for row, heat in zip(sampled, heats, strict=True) if heat]
    wanted += [(row, 1) for row, draw in zip(own, draws, strict=True) if draw.sampling.logprobs is not None]
    weighed = (
        _softmax_kernel(logits.shape[1]).weigh(logits, maxima, list(dict.fromkeys(wanted)), threads) if wanted else {}
    )

    def choice(draw: Draw, row: int, own_row: int, heat: float) -> Choice | None:
        count = draw.sampling.logprobs
        if not math.isfinite(maxima[row] + maxima[own_row]):
            return None
        token = _sample(weighed[row, heat], draw) if heat else best[row] if draw.token is None else draw.token
        if count is None:
            return Choice(token, None)
        listed = [*(_likeliest(weighed[own_row, 1], count).tolist() if count else ()), token]
        log_total = math.log(weighed[own_row, 1].sums.sum(dtype=float))
        return Choice(token, {each: logits.item(own_row, each) - maxima[own_row] - log_total for each in listed})

    return [*map(choice, draws, sampled, own, heats)]


class _SoftmaxKernel:
    """The compiled softmax for one size of vocabulary. It runs on the host, whatever the model's target."""

    def __init__(self, vocabulary: int) -> None:
        g, count, runs = Graph(), Size("count"), math.ceil(vocabulary / _RUN)
        logits, rows = array("logits", f32, Size("rows"), vocabulary), array("chosen", i64, count)
        maxima, sharpness = array("maxima", f32, count), array("sharpness", f32, count)

        def weight(i: Expr, token: Expr) -> Expr:
            return where(token < vocabulary, flushed_exp((logits[rows[i], token] - maxima[i]) * sharpness[i]))

        w = g.compute("weights", (count, runs * _RUN), weight)
        sums = g.compute("sums", (count, runs), lambda i, run: reduce(Op.ADD, _RUN, lambda j: w[i, run * _RUN + j]))
        tops = g.compute("tops", (count, _RUN), lambda i, j: reduce(Op.MAX, runs, lambda run: w[i, run * _RUN + j]))
        self._buffers = logits, rows, maxima, sharpness, *map(g.output, (w, sums, tops))
        self._widths = runs * _RUN, runs, _RUN
        self._program = compile_graph(g, "softmax", host()).program

    def weigh(
        self, logits: Floats, maxima: dict[int, float], wanted: list[tuple[int, float]], threads: int
    ) -> dict[tuple[int, float], _Softmax]:
        """The softmax for each wanted pair of a row of the logits and a temperature."""
        rows = np.array([row for row, _ in wanted], np.int64)
        sharpness = [1 / min(max(temperature, 1 / _SHARPEST), _SHARPEST) for _, temperature in wanted]
        weights, sums, tops = (np.empty((len(wanted), width), np.float32) for width in self._widths)
        arrays = (
            logits,
            rows,
            np.array([maxima[row] for row, _ in wanted], np.float32),
            np.array(sharpness, np.float32),
            weights,
            sums,
            tops,
        )
        self._program(dict(zip(self._buffers, arrays, strict=True)), threads)
        tops.sort()
        return {pair: _Softmax(logits[pair[0]], weights[i], sums[i], tops[i]) for i, pair in enumerate(wanted)}


_softmax_kernel: Final = cache(_SoftmaxKernel)


def _sample(row: _Softmax, draw: Draw) -> int:
    top_k, top_p, min_p = draw.sampling.top_k or len(row.logits), draw.sampling.top_p, draw.sampling.min_p
    if (is_cut := top_k < len(row.logits)) or min_p:
        tokens = _likeliest(row, top_k, _LEAST_WEIGHT if is_cut else max(min_p, _LEAST_WEIGHT))
        mass = (row.weights[tokens] if is_cut else row.sums).sum(dtype=float)
        tokens = np.sort(tokens) if top_p == 1 else _nucleus(row, tokens, top_p * mass)
        tokens = tokens[row.weights[tokens] >= min_p]
        return int(tokens[_inverse_cdf(row.weights[tokens], draw.uniform)[0]])
    run, uniform = _inverse_cdf(row.sums, draw.uniform)
    column, uniform = _inverse_cdf(row.weights[run * _RUN : (run + 1) * _RUN], uniform)
    token = run * _RUN + column
    return token if top_p == 1 else _kept_or_redrawn(row, token, top_p, uniform)


def _kept_or_redrawn(row: _Softmax, token: int, top_p: float, uniform: float) -> int:
    """Top-p by rejection: keep a token that is in the nucleus, or else draw again. It seldom needs a sort."""
    total, weight = float(row.sums.sum()), row.weights[token]
    if weight + row.tops[: row.tops.searchsorted(weight)].sum() > (1 - top_p) * total:
        return token
    tops = row.tops[::-1]
    enough = tops.astype(float).cumsum().searchsorted(top_p * total)
    # If the tops fall short: together, the tokens below this weight cannot reach into the nucleus.
    least = tops.item(enough) if enough < _RUN else (1 - top_p) * total / len(row.logits) / 2
    (tokens,) = (row.weights >= least).nonzero()
    nucleus = _nucleus(row, tokens[(-row.weights[tokens]).argsort(kind="stable")], top_p * total)
    return token if token in nucleus else int(nucleus[_inverse_cdf(row.weights[nucleus], uniform)[0]])


def _nucleus(row: _Softmax, ranked: NDArray[np.intp], mass: float) -> NDArray[np.intp]:
    return ranked[: row.weights[ranked].astype(float).cumsum().searchsorted(mass) + 1]


def _inverse_cdf(weights: Floats, uniform: float) -> tuple[int, float]:
    """The index at which the weights' CDF reaches `uniform`, and how far into that weight, which is uniform too."""
    ends = weights.astype(float).cumsum()
    point = min(uniform * ends.item(-1), math.nextafter(ends.item(-1), 0))
    index = int(ends.searchsorted(point, side="right"))
    return index, (point - (ends.item(index - 1) if index else 0)) / weights.item(index)


def _likeliest(row: _Softmax, count: int, least: float = 0) -> NDArray[np.intp]:
    """The top `count` tokens in order, of those that weigh at least `least`. Ties go to the lowest id."""
    if count <= _RUN:
        least = max(least, 0.999 * row.tops.item(-count))  # Rounding may swap two weights that are nearly equal.
    (tokens,) = (row.weights[: len(row.logits)] >= least).nonzero()
    return tokens[(-row.logits[tokens]).argsort(kind="stable")[:count]]
