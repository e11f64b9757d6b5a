"""Intrinsics with side effects. They take 64-bit words, and are never merged or removed."""

from bitlathe.ir.expr import Intrinsic
from bitlathe.ir.types import i64


def effect(name: str, operands: int, pointers: tuple[int, ...], llvm: str, *declarations: str) -> Intrinsic:
    """An intrinsic with side effects. In `llvm`, `{out}.N` is operand N as a pointer, and `{out}` is optional."""
    casts = "".join(f"{{out}}.{n} = inttoptr i64 {{{n}}} to ptr\n" for n in pointers)
    return Intrinsic(name, (i64,) * operands, i64, casts + llvm, None, declarations)
