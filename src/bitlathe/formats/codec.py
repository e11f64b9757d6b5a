"""The reference encoder and decoder of every format, in NumPy."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from bitlathe.errors import FormatError
from bitlathe.formats.format import Float, Format, Int

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True, slots=True)
class Encoded:
    """A matrix in a format, one code to an array element: the form that no machine has shaped."""

    format: Format
    codes: Array  # [rows, columns]
    scales: Array | None  # [rows, groups]


def code_range(element: Int) -> tuple[int, int]:
    """The least and greatest code that the encoder produces.

    Two's complement has one more code below zero than above. At 8 bits it is not worth a lopsided grid.
    """
    return (element.lowest if element.bits < 8 else -element.highest), element.highest


def encode(values: Array, format: Format, name: str = "the weight") -> Encoded:
    """Round a matrix to the nearest values of `format`, ties to even."""
    _check_finite(values, name)
    if isinstance(format.element, Float):
        return Encoded(format, _narrow(values, format.element, f"{name} has values"), None)

    rows, columns = values.shape
    groups, width = format.groups(columns), min(format.group or columns, columns)
    grouped = np.zeros((rows, groups, width), np.float32)
    grouped.reshape(rows, groups * width)[:, :columns] = _narrow(values, Float(8, 23), f"{name} has values")

    lowest, highest = code_range(format.element)
    top, bottom = grouped.max(axis=2, initial=0), grouped.min(axis=2, initial=0)
    if lowest == -highest:
        exact_scales = np.maximum(top, -bottom) / np.float32(highest)
    else:  # The peak takes the extra code, so the scale has the opposite sign.
        exact_scales = np.where(top > -bottom, top, bottom) / np.float32(lowest)
    scales = _narrow(exact_scales, format.scale_element, f"{name} needs scales")
    if format.scale_element.bits < 32:
        # Down among the subnormals, a scale that rounded towards zero would clip its group, or erase it.
        short = np.abs(scales.astype(np.float32)) * np.float32(1 + 2**-7) < np.abs(exact_scales)
        scales.view(np.uint16)[short] += 1

    divisors = scales.astype(np.float32)
    grouped /= np.where(divisors == 0, np.float32(1), divisors)[:, :, None]
    np.clip(np.rint(grouped, out=grouped), lowest, highest, out=grouped)
    return Encoded(format, grouped.astype(np.int8).reshape(rows, groups * width)[:, :columns], scales)


def decode(encoded: Encoded) -> NDArray[np.float32]:
    values = encoded.codes.astype(np.float32)
    if encoded.scales is not None:
        columns = np.arange(values.shape[1])
        values *= encoded.scales.astype(np.float32)[:, columns // (encoded.format.group or max(len(columns), 1))]
    return values


def _check_finite(values: Array, name: str) -> None:
    if not np.isfinite(values).all():
        kind = "NaN" if np.isnan(values).any() else "infinite"
        raise FormatError(f"{name} holds {kind} values. Replace them, or get an undamaged copy of the weights.")


def _narrow(values: Array, element: Float, subject: str) -> Array:
    if values.dtype == element.numpy:
        return values
    with np.errstate(over="ignore"):
        narrow = values.astype(element.numpy)
    if not np.isfinite(narrow).all():
        raise FormatError(
            f"{subject} as large as {float(np.abs(values).max()):.3g}, but {element} ends at "
            f"{element.largest:.5g}. Scale the values down, or use a format with more range."
        )
    return narrow
