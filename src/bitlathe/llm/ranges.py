"""Proved bounds on a model's keys and values, and the powers of two that bring them into f16's range.

A norm's result has a bounded length whatever the text, so by Cauchy and Schwarz a projection of it is bounded too.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Final, TypeAlias

import numpy as np

from bitlathe.checkpoints.stored import Stored
from bitlathe.formats.codec import Array, decode
from bitlathe.ir.expr import ceil_div, round_up

Bound: TypeAlias = Callable[[], Array]  # On the magnitude of each element of a token's row. A call reads weights.

# The exponents between which a bound needs no factor. They leave room above for the error of quantised weights, and
# below for typical elements, which are some tens of times smaller than their bound.
_SAFE_EXPONENTS: Final = (-2, 14)
_WIDEST_SHIFT: Final = 120  # So that a factor and its inverse are both normal in f32.
_PIECE_ELEMENTS: Final = 1 << 20


def norm_bound(gain: Stored, bias: Stored | None) -> Bound:
    """A bound on each element of a norm's result. Divided by it, the result's length is at most sqrt(2)."""
    return lambda: math.sqrt(gain.shape[0]) * (_magnitudes(gain) + _magnitudes(bias))


def projection_bound(normed: Bound, matrix: Stored, bias: Stored | None) -> Bound:
    """A bound on each output of a linear layer whose input is a norm's result, with the `norm_bound` `normed`."""

    @cache
    def bound() -> Array:
        radii, (rows, columns) = normed()[matrix.order() if matrix.order else ...], matrix.shape
        step = round_up(ceil_div(_PIECE_ELEMENTS, columns), matrix.format.rows_together((rows, columns)))
        pieces = (decode(matrix.read(start, min(start + step, rows))) for start in range(0, rows, step))
        lengths = [np.sqrt(np.square(piece, dtype=float) @ radii**2) for piece in pieces]
        return np.asarray(np.concatenate(lengths) + _magnitudes(bias))

    return bound


def rotation_bound(heads: Bound) -> Bound:
    """A bound after RoPE, which mixes each element with the one half a head away."""
    return lambda: np.hypot(each := heads(), np.roll(each, each.shape[-1] // 2, axis=-1))


def fits_f16(bound: Bound) -> bool:
    """Whether elements with this bound can be rounded to f16 as they are."""
    least, greatest = np.exp2(_SAFE_EXPONENTS)
    return bool(least <= bound().max() <= greatest)


def f16_factors(bound: Bound, shape: tuple[int, int]) -> Array:
    """[2, heads, head size]: the powers of two that bring each element into f16's range, and their inverses."""
    _, exponents = np.frexp(np.broadcast_to(bound(), shape))
    shifts = np.clip(np.clip(exponents, *_SAFE_EXPONENTS) - exponents, -_WIDEST_SHIFT, _WIDEST_SHIFT)
    return np.ldexp(1.0, [shifts, -shifts])


def _magnitudes(vector: Stored | None) -> Array:
    return np.abs(decode(vector.read(0, 1))[0], dtype=float) if vector else np.zeros(())
