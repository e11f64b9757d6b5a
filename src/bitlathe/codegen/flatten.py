"""Every buffer becomes one-dimensional, and every access a single offset."""

from dataclasses import replace
from functools import cache

from bitlathe.ir.expr import Buffer, Expr, Load, lift
from bitlathe.ir.simplify import recombined, simplify
from bitlathe.ir.stmt import Allocate, Kernel
from bitlathe.ir.walk import rewrite


def flatten_buffers(kernel: Kernel) -> Kernel:
    @cache
    def flat(buffer: Buffer) -> Buffer:
        last = buffer.offset(tuple(extent - 1 for extent in buffer.shape))
        return replace(buffer, shape=(simplify(last + 1),), strides=buffer.strides and (lift(1),), format=None)

    def access(expr: Expr) -> Expr:
        if isinstance(expr, Load):
            return Load(flat(expr.buffer), (recombined(expr.buffer.offset(expr.indices)),), expr.mask)
        return expr

    kernel = rewrite(kernel, access, lambda stmt: Allocate(flat(stmt.buffer)) if isinstance(stmt, Allocate) else stmt)
    return replace(kernel, parameters=tuple(flat(p) if isinstance(p, Buffer) else p for p in kernel.parameters))
