"""Storing truth values as bytes, where LLVM would pack a vector of them into bits."""

from dataclasses import replace
from functools import cache

from bitlathe.ir.expr import Binary, Buffer, Expr, Load, Op, binary
from bitlathe.ir.stmt import Allocate, Kernel, Prefetch, Stmt, Store
from bitlathe.ir.types import boolean, u8
from bitlathe.ir.walk import rewrite


def expand_booleans(kernel: Kernel) -> Kernel:
    @cache
    def as_bytes(buffer: Buffer) -> Buffer:
        return replace(buffer, dtype=u8.vector(buffer.dtype.lanes)) if buffer.dtype.scalar == boolean else buffer

    def read(expr: Expr) -> Expr:
        if isinstance(expr, Load) and expr.dtype.scalar == boolean:
            return Load(as_bytes(expr.buffer), expr.indices, expr.mask).differs(0)
        return expr

    def write(stmt: Stmt) -> Stmt:
        match stmt:
            case Allocate(buffer):
                return Allocate(as_bytes(buffer))
            case Store(Binary(Op.NE, Load() as place) as held, value, combine):
                return Store(place, (value if combine is None else binary(combine, held, value)).cast(u8))
            case Prefetch(Binary(Op.NE, Load() as place), level):
                return Prefetch(place, level)
        return stmt

    kernel = rewrite(kernel, read, write)
    return replace(kernel, parameters=tuple(as_bytes(p) if isinstance(p, Buffer) else p for p in kernel.parameters))
