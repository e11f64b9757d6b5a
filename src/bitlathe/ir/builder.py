"""How Bitlathe's own kernels are written: Python runs once, and each line that it passes adds IR.

k = Builder()
for i in k.parallel(rows):
    for j in k.serial(columns):
        with k.when(j <= i):
            k.store(y[i, j], x[i, j] * 2)
kernel = k.kernel("double_lower_triangle")
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Final

from bitlathe.ir.affine import bounds, may_wrap
from bitlathe.ir.expr import Buffer, Const, Expr, Index, Interval, Load, Memory, Op, Size, Value, Var, iota, lift
from bitlathe.ir.layout import Axis, Layout
from bitlathe.ir.stmt import (
    Allocate,
    Block,
    For,
    If,
    Kernel,
    Let,
    LoopKind,
    Parameter,
    Prefetch,
    Source,
    Stmt,
    Store,
    While,
)
from bitlathe.ir.types import DType
from bitlathe.ir.walk import walk

MOST_TASKS: Final = 64  # For `in_tasks`: enough to share among cores, and few enough to cost nothing.


def loop_variable(name: str, extent: Index) -> Var:
    last = math.inf if may_wrap(lift(extent)) else bounds(lift(extent)).high - 1  # It is an index, whatever ends it.
    return Var(name, lift(extent).dtype, Interval(0, max(last, 0)))


def counter(name: str, extent: Expr) -> Var:
    """A variable for a loop that may be scheduled. Only a constant extent bounds it, as other loops may be split."""
    return loop_variable(name, extent) if isinstance(extent, Const) else Var(name, extent.dtype, Interval(0))


def twin(var: Var, name: str | None = None) -> Var:
    return Var(name or var.name, var.type, var.bounds)


def array(name: str, dtype: DType, *shape: Index, memory: Memory = Memory.GLOBAL) -> Buffer:
    return Buffer(name, dtype, tuple(map(lift, shape)), memory)


def nested(loops: Iterable[tuple[Var, Expr]], kind: LoopKind, body: Block, source: Source | None = None) -> Block:
    """Wrap `body` in loops, given as pairs of a variable and an extent, outermost first."""
    for var, extent in reversed([*loops]):
        body = (For(var, extent, kind, body, source),)
    return body


def coordinates(mapping: Layout, step: Expr) -> tuple[Expr, ...]:
    """The coordinates that a vector's lanes take in one step of a task mapping."""
    return tuple(map(lift, mapping.coordinates({Axis.STEP: step, Axis.LANE: iota(mapping.extent(Axis.LANE))})))


def free_parameters(body: Block) -> tuple[Parameter, ...]:
    """The global buffers and the sizes that `body` needs from its caller."""
    accessed = dict.fromkeys(node.buffer for node in walk(*body) if isinstance(node, Load))
    buffers = [buffer for buffer in accessed if buffer.memory in (Memory.GLOBAL, Memory.PARAMETER)]
    extents = [extent for buffer in buffers for extent in (*buffer.shape, *(buffer.strides or ()))]
    return (*buffers, *(node for node in walk(*body, *extents) if isinstance(node, Size)))


class Builder:
    def __init__(self) -> None:
        self._blocks: list[list[Stmt]] = [[]]

    def block(self) -> Block:
        assert len(self._blocks) == 1, "a loop was left by `break` or `return`"
        return tuple(self._blocks[0])

    def kernel(self, name: str, parameters: tuple[Parameter, ...] | None = None) -> Kernel:
        return Kernel(name, parameters or free_parameters(self.block()), self.block())

    def add(self, stmt: Stmt) -> None:
        self._blocks[-1].append(stmt)

    def let(self, name: str, value: Value, below: int | None = None) -> Expr:
        """Compute a value once, here. With `below`, the caller promises that it lies from zero up to that."""
        value = lift(value)
        if isinstance(value, Const) or (isinstance(value, Var) and below is None):
            return value
        var = Var(name, value.dtype, bounds(value) if below is None else Interval(0, below - 1))
        self.add(Let(var, value))
        return var

    def run(self, call: Expr) -> None:
        """Call an intrinsic for its effect."""
        self.let("_", call)

    def scratch(self, name: str, dtype: DType, *shape: int) -> Buffer:
        return self._allocate(array(name, dtype, *shape, memory=Memory.SCRATCH))

    def shared(self, name: str, dtype: DType, *shape: int) -> Buffer:
        return self._allocate(array(name, dtype, *shape, memory=Memory.SHARED))

    def registers(self, name: str, dtype: DType, *shape: int) -> Buffer:
        return self._allocate(array(name, dtype, *shape, memory=Memory.REGISTER))

    def variable(self, name: str, initial: Value) -> Load:
        """A mutable scalar or vector in a register, with its initial value."""
        place = self.registers(name, lift(initial).dtype)[()]
        self.store(place, initial)
        return place

    def store(self, place: Load, value: Value, combine: Op | None = None) -> None:
        self.add(Store(place, lift(value, place.dtype), combine))

    def prefetch(self, place: Load, level: int) -> None:
        self.add(Prefetch(place, level))

    def loop(self, var: Var, extent: Index, kind: LoopKind) -> Iterator[Var]:
        with self._block(lambda body: For(var, lift(extent), kind, body)):
            yield var

    def serial(self, extent: Index, name: str = "i") -> Iterator[Expr]:
        return self._counted(name, extent, LoopKind.SERIAL)

    def unrolled(self, extent: int, name: str = "u") -> Iterator[Expr]:
        return self._counted(name, extent, LoopKind.UNROLLED)

    def parallel(self, extent: Index) -> Iterator[Expr]:
        return self.loop(loop_variable("task", extent), extent, LoopKind.PARALLEL)

    def in_tasks(self, count: Expr, tasks: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Loop over items that may be too small to be tasks: each task, and each of its equal share of the items."""
        for task in self.parallel(tasks):
            first = self.let("first", task * count // tasks)
            for at in self.serial((task + 1) * count // tasks - first, "at"):
                yield task, self.let("item", first + at)

    def box(self, extents: Sequence[Expr], kind: LoopKind) -> Iterator[tuple[Expr, ...]]:
        """A nest of loops, the first outermost."""
        if not extents:
            yield ()
            return
        for index in self._counted("i", extents[0], kind):
            for rest in self.box(extents[1:], kind):
                yield index, *rest

    def grid(self, blocks: Index, threads: int) -> Iterator[tuple[Expr, Expr]]:
        """Loop over a GPU's launch grid: each block, and each of its threads."""
        for block in self.parallel(blocks):
            for thread in self.loop(loop_variable("thread", threads), threads, LoopKind.THREADS):
                yield block, thread

    def tasks(self, mapping: Layout) -> Iterator[tuple[Expr, tuple[Expr, ...]]]:
        """Unroll a task mapping: each step, with its coordinates."""
        for step in self.unrolled(mapping.extent(Axis.STEP), "step"):
            yield step, coordinates(mapping, step)

    def when(self, condition: Expr) -> AbstractContextManager[None]:
        return self._block(lambda body: If(condition, body))

    def otherwise(self) -> AbstractContextManager[None]:
        """The other branch of the `when` just before it."""
        branch = self._blocks[-1].pop()
        assert isinstance(branch, If) and not branch.otherwise, "`otherwise` must follow `when`"
        return self._block(lambda body: replace(branch, otherwise=body))

    def while_(self, condition: Expr) -> AbstractContextManager[None]:
        return self._block(lambda body: While(condition, body))

    def _counted(self, name: str, extent: Index, kind: LoopKind) -> Iterator[Expr]:
        if lift(extent) is lift(1):
            return iter([lift(0)])
        return self.loop(loop_variable(name, extent), extent, kind)

    def _allocate(self, buffer: Buffer) -> Buffer:
        self.add(Allocate(buffer))
        return buffer

    @contextmanager
    def _block(self, close: Callable[[Block], Stmt]) -> Iterator[None]:
        self._blocks.append([])
        yield
        body = tuple(self._blocks.pop())
        self.add(close(body))
