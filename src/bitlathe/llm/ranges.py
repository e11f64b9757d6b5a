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
    """Divided by this, a norm's result also has a Euclidean length of at most the root of two."""
    return lambda: math.sqrt(gain.shape[0]) * (_magnitudes(gain) + _magnitudes(bias))


def projection_bound(normed: Bound, matrix: Stored, bias: Stored | None) -> Bound:
    """Of a norm's result times a matrix, given the `norm_bound`."""

    @cache
    def bound() -> Array:
        radii, (rows, columns) = normed()[matrix.order() if matrix.order else ...], matrix.shape
        step = round_up(ceil_div(_PIECE_ELEMENTS, columns), matrix.format.rows_together((rows, columns)))
        pieces = (decode(matrix.read(start, min(start + step, rows))) for start in range(0, rows, step))
        lengths = [np.sqrt(np.square(piece, dtype=float) @ radii**2) for piece in pieces]
        return np.asarray(np.concatenate(lengths) + _magnitudes(bias))

    return bound


def rotation_bound(heads: Bound) -> Bound:
    """RoPE turns each element with the one half a head away."""
    return lambda: np.hypot(each := heads(), np.roll(each, each.shape[-1] // 2, axis=-1))


def f16_factors(bound: Bound, shape: tuple[int, int]) -> Array:
    """For each head and element, what it is multiplied by before it is rounded to f16, and then the inverse."""
    _, exponents = np.frexp(np.broadcast_to(bound(), shape))
    shifts = np.clip(np.clip(exponents, *_SAFE_EXPONENTS) - exponents, -_WIDEST_SHIFT, _WIDEST_SHIFT)
    return np.ldexp(1.0, [shifts, -shifts])


def _magnitudes(vector: Stored | None) -> Array:
    return np.abs(decode(vector.read(0, 1))[0], dtype=float) if vector else np.zeros(())
