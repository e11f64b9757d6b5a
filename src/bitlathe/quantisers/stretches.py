"""The kernel that searches for scales. A vector's lanes are blocks.

It rounds a block at each stretch of its range, fits a line to the levels by weighted least squares, and keeps the fit
that explains most. No multiply-add is fused, so every CPU finds the same scales.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Final, NamedTuple

import numpy as np

from bitlathe.decode.lanewise import nearest_code, value_of
from bitlathe.formats.codec import Array
from bitlathe.formats.elements import Element
from bitlathe.formats.format import F32, Format
from bitlathe.formats.rounding import is_signed, levels_of
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Buffer, Expr, Load, Op, Size, ceil_div, iota, lift, minimum, select
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.types import f32, u32
from bitlathe.ir.walk import masked
from bitlathe.runtime.direct import call
from bitlathe.runtime.loader import NativeKernel, load_kernel
from bitlathe.targets.host import host

_NOISE: Final = 2e-6  # Gains are known to about this share of a block's energy, so a fit that near stays.
_TOGETHER: Final = 3  # The stretches of one pass over a block. Their sums stay in registers.


class _Search(NamedTuple):
    """What the kernel knows of a format."""

    element: Element
    zero: Element | None
    has_minimum: bool
    is_minimum_signed: bool


def fit_stretches(x: Array, weights: Array, centres: Array, stretches: Sequence[float], format: Format) -> Array:
    """A row of slopes and a row of intercepts, for blocks that are the columns of `x`, in units of their first scales.

    With a minimum, `x` is less each block's centre. The slope is 0 where nothing beats the first stretch, unfitted.
    """
    zero, least = format.zero, format.minimum
    zeros = None if zero is None else zero.element if zero.element.bits <= 8 and not zero.is_scaled else F32.element
    search = _Search(format.element, zeros, bool(least), bool(least and is_signed(least)))
    fits, inputs = np.empty((2, x.shape[1]), np.float32), (centres.astype(np.float32), np.array(stretches, np.float32))
    call(_kernel(search), (*x.shape, len(stretches), x, weights, *inputs, fits), threads=1)
    return fits


@lru_cache(maxsize=64)
def _kernel(search: _Search) -> NativeKernel:
    return load_kernel(f"stretches {search!r}", partial(_built, search, host().lanes), host())


def _nearest(value: Expr, element: Element) -> Expr:
    return value if element.is_wide else value_of(nearest_code(value, element).bitcast(u32), element)


def _built(search: _Search, lanes: int) -> Kernel:
    k, (size, count, tried) = Builder(), map(Size, ("size", "count", "tried"))
    xs, weights = (_unaligned(name, (size, count), (count, lift(1))) for name in ("x", "weights"))
    centres, stretches = _unaligned("centres", (count,), (lift(1),)), _unaligned("stretches", (tried,), (lift(1),))
    fits, levels = _unaligned("fits", (lift(2), count), (count, lift(1))), levels_of(search.element)
    middle = (levels.lowest + levels.highest) / 2 if search.zero or search.has_minimum else 0

    def sums(number: int) -> list[Load]:
        return [k.variable("sum", lift(0, f32).broadcast(lanes)) for _ in range(number)]

    for vector in k.parallel(ceil_div(count, lanes)):
        blocks = vector * lanes + iota(lanes)
        exists = k.let("exists", blocks < count)
        centre = k.let("centre", masked(centres[blocks], exists))

        def values(blocks: Expr = blocks, exists: Expr = exists) -> Iterator[tuple[Expr, Expr]]:
            for row in k.serial(size, "row"):
                x, weight = (k.let("value", masked(each[row, blocks], exists)) for each in (xs, weights))
                yield x, weight

        def shift_at(stretch: Expr, centre: Expr = centre) -> Expr:
            return k.let(
                "shift", _nearest(middle - centre * stretch, search.zero) if search.zero else lift(middle, f32)
            )

        def level(x: Expr, stretch: Expr, shift: Expr) -> Expr:
            if not (search.zero or search.has_minimum):
                return k.let("level", _nearest(x * stretch, search.element))
            return k.let("level", _nearest(x * stretch + shift, search.element) - shift)

        (total, sum_x, energy, error), shift = sums(4), shift_at(one := lift(1, f32))
        for x, weight in values():
            miss = k.let("miss", x - level(x, one, shift))
            for place, term in ((total, one), (sum_x, x), (energy, x * x), (error, miss * miss)):
                k.store(place, weight * term, Op.ADD)
        best, best_slope, best_origin = sums(3)
        k.store(best, select(error > energy * _NOISE, energy - error, lift(np.inf, f32)))

        for some in k.serial(ceil_div(tried, _TOGETHER), "some"):
            own = [k.let("stretch", stretches[minimum(some * _TOGETHER + at, tried - 1)]) for at in range(_TOGETHER)]
            trials = [(stretch, shift_at(stretch), sums(3)) for stretch in own]
            for x, weight in values():
                for stretch, shift, (xq, qq, sum_q) in trials:
                    weighted = k.let("weighted", weight * (q := level(x, stretch, shift)))
                    k.store(xq, weighted * x, Op.ADD)
                    k.store(qq, weighted * q, Op.ADD)
                    if search.has_minimum:
                        k.store(sum_q, weighted, Op.ADD)
            for stretch, shift, (xq, qq, sum_q) in trials:
                slope, intercept = xq / qq, lift(0, f32)
                if search.has_minimum:
                    slope = (xq - sum_x * sum_q / total) / (qq - sum_q * sum_q / total)
                    intercept = (sum_x - slope * sum_q) / total
                gain, origin = slope * xq + intercept * sum_x, intercept - slope * shift
                is_better = (gain > best) & (slope * stretch > 0)
                if search.has_minimum and not search.is_minimum_signed:
                    is_better &= centre + origin <= 0
                is_better = k.let("is_better", is_better)
                for place, value in ((best_slope, slope), (best_origin, origin), (best, gain)):
                    k.store(place, select(is_better, value, place))
        for row, value in enumerate((best_slope, best_origin)):
            k.store(masked(fits[row, blocks], exists), value)
    return k.kernel("stretches", (size, count, tried, xs, weights, centres, stretches, fits))


def _unaligned(name: str, shape: tuple[Expr, ...], strides: tuple[Expr, ...]) -> Buffer:
    """An array of f32 that need not be aligned."""
    return Buffer(name, f32, shape, strides=strides)
