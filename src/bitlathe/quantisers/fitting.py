"""The scale and the origin of each block, before either is rounded: a value is near `level * scale + origin`.

Blocks come as the columns of a matrix, so that a sum over each of them runs along memory.
"""

import math
from typing import Final, NamedTuple

import numpy as np

from bitlathe.formats.codec import Array
from bitlathe.formats.elements import E8M0
from bitlathe.formats.format import Format
from bitlathe.formats.rounding import is_signed, levels_of
from bitlathe.quantisers.stretches import fit_stretches

_STRETCHES: Final = 12  # Tried for each block.


class Fit(NamedTuple):
    scale: Array
    origin: Array


def fit_range(blocks: Array, format: Format) -> Fit:
    """Min-max scaling, as the formats' specifications give it: a block's extremes go to the element's."""
    assert format.scale
    levels, top, bottom = levels_of(format.element), blocks.max(axis=0).astype(float), blocks.min(axis=0).astype(float)
    if format.zero or format.minimum:
        bottom = bottom if format.minimum and is_signed(format.minimum) else np.minimum(bottom, 0)
        scale = ((np.maximum(top, 0) if format.zero else top) - bottom) / (levels.highest - levels.lowest)
        if format.scale.element == E8M0:
            scale = np.ldexp(1.0, _binade(scale) + 1)
        return Fit(scale, bottom - levels.lowest * scale)

    peak, extreme = np.where(top > -bottom, top, bottom), max(levels.lowest, levels.highest, key=abs)
    if format.scale.element == E8M0:  # MX keeps the peak's binade, and so may clip the peak.
        scale = np.ldexp(1.0, _binade(peak) - _binade(np.array(levels.highest or extreme)))
    elif levels.lowest != -levels.highest and (is_signed(format.scale) or levels.lowest * levels.highest >= 0):
        scale = peak / extreme  # On a lopsided grid the peak takes the longer side, whatever its sign.
    else:
        scale = np.maximum(top / levels.highest, bottom / levels.lowest)
    return Fit(scale + 0.0, np.zeros_like(scale))  # Adding zero makes -0 positive.


def error_weights(blocks: Array, importance: Array | None) -> Array:
    """What each squared error counts for. Equal weights would clip large values, and a model feels that the most."""
    magnitudes = np.abs(blocks)
    peaks = magnitudes.max(axis=0)
    magnitudes /= np.where(peaks == 0, 1, peaks)
    magnitudes += magnitudes.mean(axis=0)
    return np.asarray(magnitudes if importance is None else magnitudes * importance)


def fit_search(blocks: Array, weights: Array, format: Format) -> Fit:
    """Round each block at several stretches of its range, fit each by least squares, and keep the least error."""
    assert format.scale
    start, levels = fit_range(blocks, format), levels_of(format.element)
    unit = np.where(start.scale.astype(np.float32) == 0, 1, start.scale)
    has_shift = bool(format.zero or format.minimum)
    middle = (levels.lowest + levels.highest) / 2 if has_shift else 0
    centre = start.origin / unit + middle
    # In units of the first scale nothing overflows. About its centre, a block far from zero loses no precision.
    taken = centre if format.minimum else np.zeros_like(centre)
    x = blocks / unit.astype(np.float32)
    if format.minimum:
        x -= taken.astype(np.float32)
    x, weights = np.ascontiguousarray(x, np.float32), np.ascontiguousarray(weights, np.float32)
    slope, origin = fit_stretches(x, weights, centre, [1, *_stretches(format, len(x))], format)
    is_found = (slope != 0) & (start.scale != 0)
    return Fit(np.where(is_found, slope, 1) * start.scale, np.where(is_found, taken + origin, centre - middle) * unit)


def _stretches(format: Format, size: int) -> list[float]:
    """Factors to try, from putting the peak on the last level but one to clipping it, the more so with few levels."""
    assert format.scale
    levels = levels_of(format.element)
    extreme, neighbour = levels.values[:2] if -levels.lowest > levels.highest else levels.values[:-3:-1]
    clipping = 4 + max(math.log2(size / 32), 0)
    stretches = np.geomspace(max(neighbour / extreme, 2 / 3), 1 + clipping / len(levels.values), _STRETCHES)
    is_lopsided = levels.lowest < 0 < levels.highest != -levels.lowest
    if is_lopsided and is_signed(format.scale) and format.parts.keys() == {"scale"}:
        return [*stretches, *stretches[::2] * (levels.highest / levels.lowest if extreme < 0 else -1)]
    return [*stretches]


def _binade(values: Array) -> Array:
    """floor(log2(|value|)), read from the exponent, since a logarithm may round up."""
    return np.where(values == 0, -1000, np.frexp(values)[1] - 1)
