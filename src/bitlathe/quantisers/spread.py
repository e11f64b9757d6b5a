"""Scales from each block's spread. They suit values that are about normal, and elements that have no extremes."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Final, NamedTuple

import numpy as np

from bitlathe.formats.codec import Array, spread
from bitlathe.formats.elements import Element, code_values
from bitlathe.formats.format import Format
from bitlathe.quantisers.columns import rounded_columns
from bitlathe.quantisers.fitting import Fit

_SAMPLES: Final = 4096
_TRIED: Final = np.geomspace(0.5, 3, 48)  # Times the scale at which an element's levels have a spread of 1.
_STRETCHES: Final = (1, 0.85, 1.2, 1.5)


class Normal(NamedTuple):
    """How an element best rounds values of the standard normal distribution."""

    scale: float
    error: float  # The mean square.


@lru_cache(maxsize=64)
def on_normal_values(element: Element) -> Normal:
    from scipy.special import ndtri  # Slow to import.

    sample = np.random.default_rng(0).permutation(ndtri((np.arange(_SAMPLES) + 0.5) / _SAMPLES))
    levels = np.extract(np.isfinite(code_values(element)), code_values(element)).astype(float)
    scales = _TRIED[:, None] / np.sqrt(np.mean(levels**2))
    rounded = rounded_columns(np.tile(sample, (len(scales), 1)), Format(element), {"scale": scales}, None)
    errors = rounded.squared_errors().mean(axis=1)
    # A trellis's errors are noisy, so each is averaged with its neighbours'.
    smooth = np.convolve(np.pad(errors, 1, "edge"), np.ones(3) / 3, "valid")
    return Normal(float(scales[smooth.argmin(), 0]), float(smooth.min()))


def spread_fits(values: Array, format: Format, searches: bool) -> Iterator[Fit]:
    """The fit that would be best for normal values with each block's variance, and if it `searches`, some near it."""
    shape, element = (len(values), values.shape[1]), format.element
    counts, has_origin = block_sums(np.ones((1, shape[1])), format, shape), bool(format.zero or format.minimum)
    means = block_sums(values, format, shape) / counts if has_origin else np.zeros(format.part_shape(shape))
    centred = values - spread(means, format, shape) if has_origin else values
    scales = np.sqrt(block_sums(np.square(centred, dtype=float), format, shape) / counts)
    middle = float(np.nanmean(np.nan_to_num(code_values(element), posinf=0, neginf=0))) * has_origin
    for stretch in _STRETCHES if searches else (1,):
        own = scales * (stretch * on_normal_values(element).scale)
        yield Fit(own, means - middle * own)


def block_sums(values: Array, format: Format, shape: tuple[int, int]) -> Array:
    """The sum of each block of a matrix of that shape. A single row stands for all."""
    height, width = format.block(shape)
    sums = np.add.reduceat(values, np.arange(0, shape[1], width), axis=1, dtype=float)
    sums = np.broadcast_to(sums, (shape[0], sums.shape[1]))
    return sums if height == 1 else np.asarray(np.add.reduceat(sums, np.arange(0, shape[0], height)))
