"""Every buffer becomes one-dimensional, and every access a single offset."""

from dataclasses import replace
from functools import cache

from bitlathe.ir.affine import flatten
from bitlathe.ir.expr import Buffer, Expr, Load, lift
from bitlathe.ir.stmt import Allocate, Kernel
from bitlathe.ir.walk import rewrite


def flatten_buffers(kernel: Kernel) -> Kernel:
    @cache
    def flat(buffer: Buffer) -> Buffer:
        last = _offset(buffer, tuple(extent - 1 for extent in buffer.shape))
        return Buffer(buffer.name, buffer.dtype, (last + 1,), buffer.memory)

    def access(expr: Expr) -> Expr:
        if isinstance(expr, Load):
            return Load(flat(expr.buffer), (_offset(expr.buffer, expr.indices),), expr.mask)
        return expr

    kernel = rewrite(kernel, access, lambda stmt: Allocate(flat(stmt.buffer)) if isinstance(stmt, Allocate) else stmt)
    return replace(kernel, parameters=tuple(flat(p) if isinstance(p, Buffer) else p for p in kernel.parameters))


def _offset(buffer: Buffer, indices: tuple[Expr, ...]) -> Expr:
    if buffer.strides is None:
        return flatten(indices, buffer.shape)
    return sum((index * stride for index, stride in zip(indices, buffer.strides, strict=True)), lift(0))
