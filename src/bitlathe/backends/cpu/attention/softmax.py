"""The arithmetic of a softmax that is taken in pieces."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Final

import numpy as np

from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Buffer, Expr, Load, fma, iota, lift, maximum, pick, round_up, select
from bitlathe.ir.types import SHIFTER, f32, i32
from bitlathe.schedule.loops import vectors

LOWEST: Final = float(np.finfo(np.float32).min)  # A peak stays finite, since a row may see nothing of a piece.
ABREAST: Final = 4  # Vectors in a trip of the loops between the products, to hide the latency of their long chains.
_POWER_OF_TWO: Final = (
    1.0,
    0.693146978,
    0.24022242,
    0.0555073377,
    0.00967151753,
    0.00132647352,
)  # Minimax, within 1/2.


@dataclass(frozen=True, slots=True)
class SoftmaxState:
    """What one row has gathered from some positions. Each one's weight is `exp(score - peak)`."""

    peak: Expr
    norm: Expr  # Of the weights.
    totals: Callable[[Expr], Expr]  # Of the weighted values, by element.


@dataclass(frozen=True, slots=True)
class Record:
    """SoftmaxState in memory, along a buffer's last axis: the totals, then the peak, then the norm."""

    buffer: Buffer
    place: tuple[Expr, ...]
    size: int

    @staticmethod
    def length(size: int) -> int:
        return round_up(size + 2, 16)  # Whole lines, which no other thread writes.

    @property
    def sums(self) -> SoftmaxState:
        return SoftmaxState(self._at(self.size), self._at(self.size + 1), self._at)

    def set(self, k: Builder, sums: SoftmaxState, lanes: int) -> None:
        for column in columns(k, self.size, lanes):
            k.store(self._at(column), sums.totals(column))
        k.store(self._at(self.size), sums.peak)
        k.store(self._at(self.size + 1), sums.norm)

    def absorb(self, k: Builder, later: SoftmaxState, is_first: Expr, lanes: int) -> None:
        """Take in the next segment's sums. If either saw nothing, the result is exactly the other."""
        with k.when(is_first):
            self.set(k, later, lanes)
        with k.otherwise():
            own = self.sums
            peak = k.let("peak", maximum(own.peak, later.peak))
            factors = k.let("factors", weight(select(iota(2) < 1, own.peak, later.peak) - peak))

            def merged(earlier: Expr, added: Expr) -> Expr:
                return fma(added, pick(factors, [1]), earlier * pick(factors, [0]))

            self.set(
                k,
                SoftmaxState(peak, merged(own.norm, later.norm), lambda i: merged(own.totals(i), later.totals(i))),
                lanes,
            )

    def _at(self, element: Expr | int) -> Load:
        return self.buffer[*self.place, element]


def columns(k: Builder, size: int, lanes: int) -> Iterator[Expr]:
    return vectors(k, size, math.gcd(size, ABREAST * lanes))


def mean(total: Expr, norm: Expr) -> Expr:
    return total * (1 / norm)


def weight(x: Expr) -> Expr:
    """`exp(x)` for x <= 0, to 2e-7, in two thirds of the operations: only its error beside 1 matters to a softmax."""
    x, shifter = maximum(-88.0, x), SHIFTER + 127  # There the exponent's bits are zero. A NaN passes through.
    shifted = fma(x, math.log2(math.e), shifter)
    fraction, series = fma(x, math.log2(math.e), shifter - shifted), lift(_POWER_OF_TWO[-1], f32)
    for coefficient in _POWER_OF_TWO[-2::-1]:
        series = fma(series, fraction, coefficient)
    return series * (shifted.bitcast(i32) << 23).bitcast(f32)
