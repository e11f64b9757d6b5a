"""Intrinsics that act on the world: they take 64-bit words, and run each time that they are written."""

from bitlathe.ir.expr import Intrinsic
from bitlathe.ir.types import i64


def effect(name: str, operands: int, pointers: tuple[int, ...], llvm: str, *declarations: str) -> Intrinsic:
    """`{out}.N` is operand N as a pointer. One whose result is never used need not define `{out}`."""
    casts = "".join(f"{{out}}.{n} = inttoptr i64 {{{n}}} to ptr\n" for n in pointers)
    return Intrinsic(name, (i64,) * operands, i64, casts + llvm, None, declarations)
