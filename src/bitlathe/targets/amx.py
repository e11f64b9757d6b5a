"""Intel's AMX: eight tile registers, each of up to 16 rows of 64 bytes."""

from collections.abc import Sequence
from functools import cache
from typing import Final

from bitlathe.ir.effects import effect
from bitlathe.ir.expr import Expr, Intrinsic, fma, lift, select
from bitlathe.ir.layout import Axis, repeat
from bitlathe.ir.types import DType, bf16, f32, i8, i32, u8, u32
from bitlathe.targets.instruction import Factors, Instruction, InstructionOperand, TileUnit

FEATURES: Final = ("amx-tile", "amx-int8", "amx-bf16")
_ROWS: Final = 16


def _flushed(x: Expr) -> Expr:
    bits = x.bitcast(u32)
    return select((bits & 0x7F800000).equals(0), bits & 0x80000000, bits).bitcast(f32)


def flushing_multiply_add(sums: Expr, factors: Factors) -> Expr:
    """Accumulate products as the bf16 instructions do, which take every subnormal, in or out, as zero."""
    sums = _flushed(sums)
    for weight, activation in factors:
        sums = _flushed(fma(_flushed(weight), _flushed(activation), sums))
    return sums


def _two_chains(sums: Expr, factors: Factors) -> Expr:
    """Accumulate as `tdpbf16ps` does: the even products and the odd ones are summed apart, from zero."""
    even, odd = (flushing_multiply_add(lift(0, f32), factors[first::2]) for first in (0, 1))
    return _flushed(_flushed(sums) + _flushed(even + odd))


@cache
def _load_configuration(content: bytes) -> Intrinsic:
    name, escaped = f"@tiles.{content.hex()}", "".join(f"\\{byte:02X}" for byte in content)
    declaration = f'{name} = private unnamed_addr constant [64 x i8] c"{escaped}", align 64'
    return effect("configure_tiles", 0, (), f"call void @llvm.x86.ldtilecfg(ptr {name})", declaration)


def _configure(registers: Sequence[InstructionOperand]) -> Intrinsic:
    """The `ldtilecfg` for these registers: the palette, then each one's bytes in a row, then each one's rows."""
    widths = b"".join((held.vector.nbytes // held.vectors).to_bytes(2, "little") for held in registers)
    heights = bytes(held.vectors for held in registers)
    return _load_configuration(b"\1".ljust(16, b"\0") + widths.ljust(32, b"\0") + heights.ljust(16, b"\0"))


_TILES: Final = TileUnit(
    side=2,
    configure=_configure,
    release=effect("release_tiles", 0, (), "call void @llvm.x86.tilerelease()"),
    zero=effect("zero_tile", 1, (), "call void @llvm.x86.tilezero(i8 {0})"),
    load=effect("load_tile", 3, (1,), "call void @llvm.x86.tileloadd64(i8 {0}, ptr {out}.1, i64 {2})"),
    store=effect("store_tile", 3, (1,), "call void @llvm.x86.tilestored64(i8 {0}, ptr {out}.1, i64 {2})"),
)


def _product(name: str, depth: int, sums: DType, weights: DType, activations: DType) -> Instruction:
    """A tile instruction. Each row of its weights is one operand of the vector instruction for the same elements."""
    slots = 4 // weights.nbytes
    return Instruction(
        name,
        InstructionOperand(sums, repeat(_ROWS, 1).spatial(1, 16)),
        InstructionOperand(weights, repeat(1, depth // slots).spatial(16, 1).spatial(1, slots, axis=Axis.SLOT)),
        InstructionOperand(activations, repeat(_ROWS, 1).spatial(1, depth // slots).spatial(1, slots, axis=Axis.SLOT)),
        llvm=f"call void @llvm.x86.{name}(i8 {{0}}, i8 {{2}}, i8 {{1}})",
        operations=0,
        per_cycle=1 / _ROWS,
        latency=_ROWS,
        tiles=_TILES,
        rounding=None if sums.is_integer else _two_chains,
    )


INSTRUCTIONS: Final = (
    _product("tdpbsud", 64, i32, u8, i8),
    _product("tdpbsud", 32, i32, u8, i8),  # For scales that change every 32 columns.
    _product("tdpbf16ps", 32, f32, bf16, bf16),
)
