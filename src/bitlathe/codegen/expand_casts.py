"""Casts as steps that LLVM has. For narrow floats it would call helpers that may not exist."""

from typing import Final

from bitlathe.ir.expr import Cast, Expr, lift, minimum, select
from bitlathe.ir.types import DType, bf16, boolean, f8e4m3, f8e5m2, f16, f32, i32, u8, u16, u32
from bitlathe.ir.walk import Tree, rewrite
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu

_MAGNITUDE: Final = 0x7FFFFFFF
_INFINITY: Final = 0x7F800000
_REBIAS: Final = (127 - 15) << 23  # From f16's exponent to f32's.
# The bits of each type's mantissa, and its codes for what is too large and for NaN.
_NARROW: Final = {f16: (10, 0x7C00, 0x7E00), f8e5m2: (2, 0x7C, 0x7E), f8e4m3: (3, 0x7F, 0x7F)}


def expand_casts(tree: Tree, target: Cpu | Gpu) -> Tree:
    converts_f16 = isinstance(target, Gpu) or target.machine.family.converts_f16

    def expand(expr: Expr) -> Expr:
        if not isinstance(expr, Cast):
            return expr
        source, to = expr.source, expr.to
        if source.dtype.scalar == f8e5m2:
            return expand(expand((source.bitcast(u8).cast(u16) << 8).bitcast(f16).cast(f32)).cast(to))
        if source.dtype.scalar == f8e4m3:  # Its bits fit inside those of an f16, whose bias is greater by 8.
            bits = source.bitcast(u8).cast(u16)
            half = select((bits & 0x7F).equals(0x7F), 0x7E00, (bits & 0x7F) << 7) | (bits & 0x80) << 8
            return expand((expand(half.bitcast(f16).cast(f32)) * 256).cast(to))
        if to in (f8e4m3, f8e5m2):
            return _narrowed(expand(source.cast(f32)).bitcast(u32), to).cast(u8).bitcast(to)
        if source.dtype.scalar == bf16:
            return expand((source.bitcast(u16).cast(u32) << 16).bitcast(f32).cast(to))
        if source.dtype.scalar == f16 and not converts_f16:
            return expand(_widen_f16(source.bitcast(u16).cast(u32)).cast(to))
        if (source.dtype.scalar == f16 or to in (f16, bf16)) and f32 not in (source.dtype.scalar, to):
            return expand(expand(source.cast(f32)).cast(to))
        if to == boolean:
            return source.differs(0)
        if source.dtype.is_float and to.is_integer and to.bits < 32:
            return source.cast(i32).cast(to)
        if to == bf16 and not isinstance(target, Gpu):
            return _narrow_to_bf16(source.bitcast(u32)).cast(u16).bitcast(bf16)
        if to == f16 and not converts_f16:
            return _narrowed(source.bitcast(u32), f16).cast(u16).bitcast(f16)
        return expr

    return rewrite(tree, expand)


def _widen_f16(bits: Expr) -> Expr:
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + select(magnitude >= 0x7C00, lift(2 * _REBIAS, u32), _REBIAS)
    # A subnormal is a count of 2**-24. As the low bits of 0.5, it needs no arithmetic on subnormal f32 values.
    subnormal = ((magnitude | 0x3F000000).bitcast(f32) - 0.5).bitcast(u32)
    return (select(magnitude < 0x400, subnormal, normal) | (bits & 0x8000) << 16).bitcast(f32)


def _narrowed(bits: Expr, to: DType) -> Expr:
    mantissa, overflow, nan = _NARROW[to]
    magnitude, rebias = bits & _MAGNITUDE, 128 - (1 << to.bits - mantissa - 2) << 23
    normal = minimum(_round_off(magnitude - rebias, 23 - mantissa), overflow)
    # Beside this number, the last bit of an f32 is the type's least subnormal.
    shifter = lift(rebias + (24 - mantissa << 23), u32).bitcast(f32)
    subnormal = (magnitude.bitcast(f32) + shifter).bitcast(u32) & (2 << mantissa) - 1
    number = select(magnitude < rebias + (1 << 23), subnormal, normal)
    return select(magnitude > _INFINITY, nan, number) | bits >> 31 << to.bits - 1


def _narrow_to_bf16(bits: Expr) -> Expr:
    return select((bits & _MAGNITUDE) > _INFINITY, bits >> 16 | 0x40, _round_off(bits, 16))


def _round_off(bits: Expr, count: int) -> Expr:
    """Drop the low `count` bits, to the nearest, ties to even. A carry runs on into the exponent, as it should."""
    return bits + ((1 << count - 1) - 1) + (bits >> count & 1) >> count
