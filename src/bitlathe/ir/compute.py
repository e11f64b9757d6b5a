"""Saying what to compute, and not how: an element as a function of its indices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from bitlathe.ir.builder import Builder, counter, loop_variable
from bitlathe.ir.expr import Buffer, Expr, Index, Load, Node, Op, Reduce, Var, lift
from bitlathe.ir.operation import Operation
from bitlathe.ir.reductions import identity
from bitlathe.ir.stmt import Kernel, LoopKind
from bitlathe.ir.walk import applied, substitute, walk


@dataclass(frozen=True)
class Compute(Operation):
    """`place = value` at every point of a box. No two points have the same place."""

    axes: tuple[Var, ...]
    shape: tuple[Expr, ...]
    place: Load
    value: Expr

    @property
    def output(self) -> Buffer:
        return self.place.buffer

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.output,)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.value, *self.place.indices

    def with_expressions(self, expressions: tuple[Expr, ...]) -> Self:
        return replace(self, place=Load(self.output, expressions[1:], self.place.mask), value=expressions[0])

    @property
    def domain(self) -> dict[Var, Expr]:
        return dict(zip(self.axes, self.shape, strict=True))

    @property
    def reduces(self) -> bool:
        return any(isinstance(node, Reduce) for node in walk(self.value))

    def at(self, *point: Expr) -> tuple[Load, Expr]:
        """The place and the value at one point."""
        return applied((self.place, self.value), self.axes, point)


def axes_of(shape: Sequence[Index], names: Sequence[str] = ()) -> tuple[Var, ...]:
    return tuple(map(loop_variable, names or [f"i{position}" for position in range(len(shape))], shape))


def compute(name: str, shape: Sequence[Index], element: Callable[..., Expr], loops: Sequence[str] = ()) -> Compute:
    """A new array. `loops` names its axes."""
    axes, extents = axes_of(shape, loops), tuple(map(lift, shape))
    value = element(*axes)
    return Compute(axes, extents, Buffer(name, value.dtype, extents)[axes], value)


def scatter(shape: Sequence[Index], place: Callable[..., Load], element: Callable[..., Expr]) -> Compute:
    """An update of part of an array, in place. The caller promises that the places are distinct and in bounds."""
    axes = axes_of(shape)
    target = place(*axes)
    return Compute(axes, tuple(map(lift, shape)), target, element(*axes).cast(target.dtype))


def reduce(op: Op, extent: Index, term: Callable[[Expr], Expr], name: str = "r") -> Expr:
    axis = counter(name, lift(extent))
    return Reduce(op, axis, lift(extent), term(axis))


def reductions_in(expr: Expr) -> list[Reduce]:
    """The reductions in `expr` that lie inside no other."""
    found, seen, pending = list[Reduce](), set[Node](), list[Node]([expr])
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            found += [node] if isinstance(node, Reduce) else []
            pending += () if isinstance(node, Reduce) else node.children[::-1]
    return found


def serial_reduction(k: Builder, reduction: Reduce) -> Expr:
    total = k.variable("total", identity(reduction.op, reduction.dtype).broadcast(reduction.lanes))
    for _ in k.loop(reduction.axis, reduction.extent, LoopKind.SERIAL):
        k.store(total, without_reductions(k, reduction.body), reduction.op)
    return total


def without_reductions(k: Builder, expr: Expr, lower: Callable[[Builder, Reduce], Expr] = serial_reduction) -> Expr:
    """`expr` with each outermost reduction replaced by its result, whose loops `lower` adds to `k`."""
    while reductions := reductions_in(expr):
        expr = substitute(expr, {reductions[0]: lower(k, reductions[0])})
    return expr


def loop_nest(definition: Compute, name: str) -> Kernel:
    """The plain loops of a definition: what the scheduling primitives start from."""
    k = Builder()

    def nest(depth: int) -> None:
        if depth == len(definition.axes):
            k.store(definition.place, without_reductions(k, definition.value))
            return
        for _ in k.loop(definition.axes[depth], definition.shape[depth], LoopKind.INDEPENDENT):
            nest(depth + 1)

    nest(0)
    return k.kernel(name)
