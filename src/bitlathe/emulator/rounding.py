"""Correct rounding from float64 to the narrower floating-point types, in every mode."""

from collections.abc import Callable
from typing import Any, Final

import ml_dtypes
import numpy as np

from bitlathe.emulator.types import Array, DType

TO_INTEGER: Final[dict[str, Callable[[Array], Array]]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
}
MODES: Final = ("rn", "rz", "rm", "rp")

float_info: Final[Callable[[DType], Any]] = ml_dtypes.finfo


def round_to(exact: Array, dtype: DType, mode: str, fraction_bits: int | None = None) -> Array:
    """`exact` as `dtype`, with fewer bits of fraction than that has if `fraction_bits` says so."""
    if mode == "rn" and fraction_bits is None and dtype in (np.float16, np.float32, np.float64):
        return exact.astype(dtype)  # ml_dtypes, unlike NumPy, goes by way of float32 and so rounds twice.
    info = float_info(dtype)
    exponent = np.maximum(np.frexp(exact)[1] - 1, info.minexp) - (fraction_bits or info.nmant)
    rounded = np.ldexp(TO_INTEGER[mode](np.ldexp(exact, -exponent)), exponent)
    # Rounding towards zero never makes a finite number infinite.
    low = -float(info.max) if mode in ("rz", "rp") else -np.inf
    high = float(info.max) if mode in ("rz", "rm") else np.inf
    return np.where(np.isinf(exact), exact, np.clip(rounded, low, high)).astype(dtype)


def sticky_sum(a: Array, b: Array, mode: str) -> Array:
    """The float64 sum, made odd if it is inexact, so that rounding it again is like rounding once."""
    total = -(-a - b) if mode == "rm" else a + b  # Rounding down, x - x is -0.
    from_b = total - a
    error = (a - (total - from_b)) + (b - from_b)
    inexact = np.abs(error) > 0
    if not inexact.any():
        return total
    truncated = total.view(np.int64) - (inexact & ((error < 0) != (total < 0)))
    odd: Array = (truncated | inexact).view(np.float64)
    return odd


def flush(x: Array) -> Array:
    """Flush subnormal numbers to zeros of the same sign."""
    return np.where(np.abs(x) < float_info(x.dtype).smallest_normal, np.copysign(np.zeros_like(x), x), x)


def saturate(x: Array) -> Array:
    """Clamp to [0, 1], with NaN as 0."""
    return np.where(x > 0, np.minimum(x, np.ones_like(x)), np.zeros_like(x))


def rectify(x: Array) -> Array:
    """ReLU: negative numbers become 0, and NaN stays."""
    return np.where(x <= 0, np.zeros_like(x), x)
