"""Functions as plain arithmetic, where LLVM would call a C library for them, one lane at a time."""

from collections.abc import Callable
from typing import Final

from bitlathe.codegen import approximations
from bitlathe.ir.expr import Expr, Math, MathOp, select
from bitlathe.ir.functions import copy_sign, fabs
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.types import f32
from bitlathe.ir.walk import rewrite
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu


def _round(x: Expr) -> Expr:
    whole_from = 2.0 ** (23 if x.dtype.scalar == f32 else 52)
    return select(fabs(x) < whole_from, copy_sign(fabs(x) + whole_from - whole_from, x), x)


def _floor(x: Expr) -> Expr:
    return _round(x) - (_round(x) > x).cast(x.dtype)


_ROUNDINGS: Final[dict[MathOp, Callable[..., Expr]]] = {
    MathOp.ROUND: _round,
    MathOp.FLOOR: _floor,
    MathOp.CEIL: lambda x: -_floor(-x),
    MathOp.TRUNC: lambda x: copy_sign(_floor(fabs(x)), x),
}
_APPROXIMATIONS: Final = {op: getattr(approximations, op.value) for op in MathOp if not op.is_basic}


def expand_math(kernel: Kernel, target: Cpu | Gpu) -> Kernel:
    # Every instruction set with a fused multiply-add can round, too.
    can_round = isinstance(target, Gpu) or target.machine.family.fuses_multiply_add
    kernel = _expanded(kernel, _APPROXIMATIONS)
    return kernel if can_round else _expanded(kernel, _ROUNDINGS)


def _expanded(kernel: Kernel, meanings: dict[MathOp, Callable[..., Expr]]) -> Kernel:
    def expand(expr: Expr) -> Expr:
        return meanings[expr.op](*expr.operands) if isinstance(expr, Math) and expr.op in meanings else expr

    return rewrite(kernel, expand)
