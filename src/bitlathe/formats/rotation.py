"""The orthogonal transform that a rotated format stores its rows in: fixed signs, then Hadamard's, block by block.

It spreads a large weight, or a large input, over its block. The signs are the Rudin-Shapiro sequence, whose own
transform is flat, so that a row of equal values is spread too.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray


def signs(block: int) -> NDArray[np.float32]:
    """What each element of a block is multiplied by first. It includes the factor that keeps lengths."""
    place = np.arange(block)
    return np.asarray(_sign_of(place & place >> 1) / np.sqrt(block), np.float32)


def rotated(rows: NDArray[np.float32], block: int, inverse: bool = False) -> NDArray[np.float32]:
    if block == 1:
        return rows
    matrix = _matrix(block).T if inverse else _matrix(block)
    return np.asarray((rows.astype(np.float32, copy=False).reshape(-1, block) @ matrix).reshape(rows.shape))


@cache
def _matrix(block: int) -> NDArray[np.float32]:
    place = np.arange(block)
    return np.asarray(signs(block)[:, None] * _sign_of(place[:, None] & place), np.float32)


def _sign_of(bits: NDArray[np.int64]) -> NDArray[np.float64]:
    return np.where(np.bitwise_count(bits) % 2, -1.0, 1.0)
