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


def norm_bound(width: int, gain: Stored | None, bias: Stored | None, offset: float = 0) -> Bound:
    """A bound on each element of a norm's result. Divided by it, the result's length is at most sqrt(2)."""
    return lambda: np.full(width, math.sqrt(width)) * (np.abs(_values(gain) + offset) + np.abs(_values(bias)))


def table_bound(table: Stored) -> Bound:
    """The `norm_bound` of any row of a table."""
    return cache(lambda: np.full(table.shape[1], _row_lengths(table, np.ones(table.shape[1])).max()))


def sum_bound(first: Bound, second: Bound) -> Bound:
    """The `norm_bound` of a sum, from those of its terms. A model with no norm before its branches needs it."""
    return cache(lambda: np.full_like(each := first(), each.max() + second().max()))


def projection_bound(normed: Bound, matrix: Stored, bias: Stored | None) -> Bound:
    """A bound on each output of a linear layer whose input is a norm's result, with the `norm_bound` `normed`."""

    @cache
    def bound() -> Array:
        radii = normed()[matrix.order() if matrix.order else ...]
        return np.asarray(_row_lengths(matrix, radii) + np.abs(_values(bias)))

    return bound


def rotated_bound(pairs: int, amplitude: float, bound: Array) -> Array:
    """A bound on heads after RoPE, which mixes each of their first elements with the one `pairs` away."""
    mixed = amplitude * np.hypot(bound[..., :pairs], bound[..., pairs : 2 * pairs])
    return np.concatenate([mixed, mixed, bound[..., 2 * pairs :]], axis=-1)


def fits_f16(bound: Bound) -> bool:
    """Whether elements with this bound can be rounded to f16 as they are."""
    least, greatest = np.exp2(_SAFE_EXPONENTS)
    return bool(least <= bound().max() <= greatest)


def f16_factors(bound: Bound, shape: tuple[int, int]) -> Array:
    """[2, heads, head size]: the powers of two that bring each element into f16's range, and their inverses."""
    _, exponents = np.frexp(np.broadcast_to(bound(), shape))
    shifts = np.clip(np.clip(exponents, *_SAFE_EXPONENTS) - exponents, -_WIDEST_SHIFT, _WIDEST_SHIFT)
    return np.ldexp(1.0, [shifts, -shifts])


def _row_lengths(matrix: Stored, factors: Array) -> Array:
    """The length of each row, with its elements multiplied by `factors`."""
    rows, columns = matrix.shape
    step = round_up(ceil_div(_PIECE_ELEMENTS, columns), matrix.format.rows_together((rows, columns)))
    pieces = (decode(matrix.read(start, min(start + step, rows))) for start in range(0, rows, step))
    return np.concatenate([np.sqrt(np.square(piece, dtype=float) @ factors**2) for piece in pieces])


def _values(vector: Stored | None) -> Array:
    return decode(vector.read(0, 1))[0].astype(float) if vector else np.zeros(())
