"""Decoding in 16-bit floats, two weights to an operation, for the formats where that gives each its nearest value.

A code's bits are masked into a float, which makes an exact *level*. Only the last multiplication rounds.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Final, TypeAlias

import numpy as np

from bitlathe.decode.lanewise import fits_half
from bitlathe.decode.scaling import Scaling
from bitlathe.formats.codec import Array
from bitlathe.formats.elements import E8M0, Element, Float, Int, code_values
from bitlathe.formats.format import BF16, F16, Format
from bitlathe.ir.expr import Expr, Intrinsic, fma, lift, maximum, minimum
from bitlathe.ir.types import DType, bf16, f32, float_type, u32
from bitlathe.targets import ptx

# Takes an f32 for each row, several times over. Gives each as a 16-bit float, twice for each of the thread's rows.
Spread: TypeAlias = Callable[..., Sequence[Expr]]

_EACH_HALF: Final = 0x00010001
_LEAST_HALF: Final = 2.0**-24
_MOST_REST: Final = 7  # What an f16 has beyond a bf16's bits, in its own last places.


@dataclass(frozen=True, slots=True)
class Codes:
    """A word for each row, with a code in each byte from bit `start` on. Its other bits may hold anything."""

    words: Expr
    start: int


def has_whole_zeros(format: Format) -> bool:
    return format.zero is not None and isinstance(format.zero.element, Int) and not format.zero.is_scaled


@lru_cache(maxsize=256)
def is_exact_in(format: Format, wide: Element) -> bool:
    """Whether a float holds every value that the format can have."""
    if format.minimum or (format.zero and not has_whole_zeros(format)):
        return False
    if not format.scale:
        return _holds(wide, _levels(format))
    return _is_small(format.scale) and _holds(wide, np.outer(_levels(format), _levels(format.scale)))


@dataclass(frozen=True, slots=True)
class Halves:
    format: Format
    half: Float

    @staticmethod
    @lru_cache(maxsize=256)
    def of(format: Format, half: Element) -> "Halves | None":
        assert isinstance(half, Float)
        element, halves = format.element, Halves(format, half)
        has_fields = isinstance(element, Int) or (isinstance(element, Float) and fits_half(element))
        if not has_fields or (format.zero and not has_whole_zeros(format)) or not _holds(half, _levels(format)):
            return None
        shared = (part for part in (format.scale, format.minimum) if part)
        are_held = all(part == Format(half) or (_is_small(part) and is_exact_in(part, half)) for part in shared)
        return halves if are_held or (not format.minimum and (halves._splits_power or halves._splits_half)) else None

    def pairs(self, codes: Sequence[Codes], scaling: Scaling, spread: Spread) -> list[Expr]:
        """For each row, the weights of every word's even bytes, and then those of every word's odd bytes."""
        levels = [self._level(each, byte, scaling.zero, spread) for byte in (0, 1) for each in codes]
        unit, scale = self._unit, scaling.scale
        if scale is not None and self._splits_power:
            excess, power = spread(minimum(scale * (1 / _LEAST_HALF), 1) * unit, maximum(scale, _LEAST_HALF))
            return [_fma(_fma(level, excess), power) for level in levels]
        if scale is not None and unit != 1 and self._largest_scale * unit <= self.half.largest:
            scale = scale * unit
        elif unit != 1:
            levels = [_fma(level, unit) for level in levels]
        if scale is None:
            return levels
        if self._splits_half:
            upper = (scale.bitcast(u32) & 0xFFFF0000).bitcast(f32)
            high, low = spread(upper, scale - upper)
            return [_fma(level, high, _fma(level, low)) for level in levels]
        factors = spread(scale) if scaling.minimum is None else spread(scale, scaling.minimum)
        return [_fma(level, *factors) for level in levels]

    @property
    def _splits_power(self) -> bool:
        """What a power of two has below f16's least goes with the unit."""
        return self.format.scale == Format(E8M0) and self.half == F16.element

    @property
    def _splits_half(self) -> bool:
        """An f16 is the sum of two bf16. If the lesser's products are exact, adding the greater's rounds once."""
        products = np.outer(_levels(self.format), range(_MOST_REST + 1))
        return self.format.scale == F16 and self.half == BF16.element and _holds(self.half, products)

    @property
    def _largest_scale(self) -> float:
        scale = self.format.scale
        assert scale
        return scale.element.largest if isinstance(scale.element, Float) else float(np.abs(_levels(scale)).max())

    @property
    def _unit(self) -> float:
        """What the levels are still to be multiplied by."""
        if isinstance(element := self.format.element, Float):
            return 2.0 ** (self.half.bias - element.bias)
        return 1 if self.half.mantissa >= 8 else 2.0 ** (self.half.mantissa - 1)

    def _level(self, codes: Codes, byte: int, zero: Expr | None, spread: Spread) -> Expr:
        element, half, dtype = self.format.element, self.half, float_type(self.half)
        if isinstance(element, Float):
            up = half.bits - element.bits - codes.start - 8 * byte
            mask = (1 << element.bits - 1) - 1 << half.mantissa - element.mantissa
            fields = shifted(codes.words, up - half.exponent + element.exponent) & mask * _EACH_HALF
            return ptx.masked_or(codes.words << up, 0x8000 * _EACH_HALF, fields).bitcast(dtype)
        assert isinstance(element, Int)
        words, mask = codes.words >> 8 * byte, ((1 << element.bits) - 1 << codes.start) * _EACH_HALF
        if self._unit == 1:  # Under the exponent at which its lowest bit counts one, a code is added to a power of two.
            power = half.mantissa - codes.start
            bits = ptx.masked_or(words, mask, (half.bias + power << half.mantissa) * _EACH_HALF)
            factor, offset = 1.0, element.lowest - 2.0**power
        else:  # The mantissa is too short for that. But any byte, as it stands, counts the least subnormal.
            bits, factor, offset = words & mask, 2.0 ** (half.bias - codes.start), element.lowest
        if zero is None:
            return _fma(bits.bitcast(dtype), factor, offset / self._unit)
        return _fma(bits.bitcast(dtype), factor, *spread((offset - zero) * (1 / self._unit)))


def shifted(words: Expr, up: int) -> Expr:
    return words << up if up >= 0 else words >> -up


def _is_small(format: Format) -> bool:
    return format.element.bits <= 8 and not format.parts


def _levels(format: Format) -> Array:
    """Every finite value of the element, less any zero point."""
    values = code_values(format.element).astype(float)
    if format.zero and has_whole_zeros(format):
        return np.unique(np.subtract.outer(values, code_values(format.zero.element)))
    return np.extract(np.isfinite(values), values)


def _holds(wide: Element, values: Array) -> bool:
    with np.errstate(over="ignore"):
        return bool((values.astype(float_type(wide).numpy).astype(float) == values).all())


def _fma(pairs: Expr, factor: Expr | float, term: Expr | float = -0.0) -> Expr:
    return _fma_of(pairs.dtype)(pairs, *(lift(each, pairs.dtype).broadcast(pairs.lanes) for each in (factor, term)))


@cache
def _fma_of(dtype: DType) -> Intrinsic:
    name, scalar = str(dtype.scalar), "bfloat" if dtype.scalar == bf16 else "half"
    bits, floats = f"<{dtype.lanes} x i16>", f"<{dtype.lanes} x {scalar}>"
    operands = ", ".join(f"{floats} {{out}}.{at}" for at in range(3))
    lines = [
        *(f"{{out}}.{at} = bitcast {bits} {{{at}}} to {floats}" for at in range(3)),
        f"{{out}}.sum = call {floats} @llvm.fma.v{dtype.lanes}{name}({operands})",
        f"{{out}} = bitcast {floats} {{out}}.sum to {bits}",
    ]
    return Intrinsic(
        f"fma_{name}", (dtype,) * 3, dtype, "\n".join(lines), lambda *x: fma(*(y.cast(f32) for y in x)).cast(dtype)
    )
