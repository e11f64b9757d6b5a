"""The blocks of a user's kernel, dealt to a GPU's threads.

All blocks of one shape have one layout: that of a tensor core's sums if any of them is such a product, and otherwise
with neighbouring elements in neighbouring threads. So a block that is only used element by element stays in registers.
"""

import math
from dataclasses import dataclass, replace

from bitlathe.backends.gpu.dot.match import MOST_HELD, WarpGrid, dots_in
from bitlathe.backends.gpu.dot.multiply import Multiplication
from bitlathe.backends.gpu.dot.tiles import swizzled
from bitlathe.backends.gpu.loops import across_warp
from bitlathe.ir.affine import bounds
from bitlathe.ir.builder import Builder, loop_variable
from bitlathe.ir.compute import Compute, without_reductions
from bitlathe.ir.expr import (
    Buffer,
    Const,
    Expr,
    Load,
    Memory,
    Reduce,
    ceil_div,
    lift,
    minimum,
    static,
    unflatten,
)
from bitlathe.ir.reductions import identity
from bitlathe.ir.stmt import Block, For, LoopKind
from bitlathe.ir.walk import allocated, loads, relocated, substitute, walk
from bitlathe.schedule.sweeps import definition_of, outermost, with_sweeps
from bitlathe.targets.nvidia import Gpu

Shape = tuple[Expr, ...]


def deal_blocks(body: Block, threads: int, gpu: Gpu) -> tuple[Block, list[str]]:
    """The factors of its products must be tiles. Also returns the names of the tensor cores' instructions."""
    sweeps = {sweep: definition_of(sweep) for sweep in outermost(body, LoopKind.BLOCK)}
    dots, grids = dots_in(body, gpu), dict[Shape, WarpGrid]()
    for sweep, dot in dots.items():
        shape = sweeps[sweep].shape
        grids[shape] = WarpGrid.best(dot.core, tuple(map(static, shape)), threads // gpu.warp, gpu)
    products = {sweep: Multiplication(dot, grids[sweeps[sweep].shape], gpu) for sweep, dot in dots.items()}

    def deal(shape: Shape) -> _Deal:
        return _Deal(shape, threads, grids.get(shape))

    teams = {sweep: 1 if sweep in products else _team(each, threads, gpu.warp) for sweep, each in sweeps.items()}
    elsewhere = {load.buffer for load in loads(*with_sweeps(body, lambda sweep: ()))}
    elsewhere |= {
        load.buffer
        for sweep, each in sweeps.items()
        for load in loads(each.place, each.value)
        if teams[sweep] > 1 or not _is_own(load, each)
    }
    held = {
        buffer: replace(buffer, shape=(lift(threads), deal(buffer.shape).steps), memory=Memory.REGISTER)
        for buffer in allocated(*body)
        if buffer.memory is Memory.SCRATCH and buffer not in elsewhere and deal(buffer.shape).is_unrolled
    }

    def dealt(sweep: For) -> Block:
        k, definition = Builder(), sweeps[sweep]
        for thread in k.loop(loop_variable("thread", threads), threads, LoopKind.THREADS):
            own = _Thread(k, definition, deal(definition.shape), thread, held)
            if sweep in products:
                own.multiply(products[sweep])
            elif teams[sweep] > 1:
                own.reduce(teams[sweep])
            else:
                own.sweep()
        return tuple(stmt.written_at(sweep.source) for stmt in k.block())

    body = swizzled(with_sweeps(body, dealt), [tile for each in products.values() for tile in each.tiles])
    return relocated(body, held), [*dict.fromkeys(each.name for each in products.values())]


@dataclass(frozen=True, slots=True)
class _Deal:
    shape: Shape
    threads: int
    grid: WarpGrid | None

    @property
    def steps(self) -> Expr:
        return lift(self.grid.steps) if self.grid else ceil_div(math.prod(self.shape, start=lift(1)), self.threads)

    @property
    def is_unrolled(self) -> bool:
        return isinstance(self.steps, Const) and self.steps.value <= MOST_HELD

    def point(self, thread: Expr, step: Expr) -> tuple[Shape, Expr]:
        """A thread's element in one step, and whether it has one."""
        if self.grid:
            return self.grid.point(thread, step), self.grid.has_work(thread)
        position = step * self.threads + thread
        return unflatten(position, self.shape), position < math.prod(self.shape, start=lift(1))


@dataclass(frozen=True, slots=True)
class _Thread:
    """One thread's share of one store to a block."""

    k: Builder
    definition: Compute
    deal: _Deal
    thread: Expr
    held: dict[Buffer, Buffer]

    def sweep(self) -> None:
        k, steps = self.k, self.deal.steps
        for step in k.unrolled(static(steps)) if self.deal.is_unrolled else k.serial(steps):
            point, exists = self.deal.point(self.thread, step)
            with k.when(exists):
                place, value = self._at(point, step)
                k.store(place, without_reductions(k, value))

    def reduce(self, team: int) -> None:
        """A team past the end repeats the last element, since a warp exchanges values only as a whole."""
        k, shape, teams = self.k, self.definition.shape, self.deal.threads // team
        size, member = math.prod(shape, start=lift(1)), self.thread % team

        def together(k: Builder, reduction: Reduce) -> Expr:
            total = k.variable("total", identity(reduction.op, reduction.dtype))
            for trip in k.serial(ceil_div(reduction.extent - member, team), "trip"):
                term = substitute(reduction.body, {reduction.axis: trip * team + member})
                k.store(total, without_reductions(k, term), reduction.op)
            return across_warp(k, reduction.op, k.let("own", total), team)

        for turn in k.serial(ceil_div(size, teams), "turn"):
            position = turn * teams + self.thread // team
            place, value = self.definition.at(*unflatten(minimum(position, size - 1), shape))
            result = k.let("result", without_reductions(k, value, together))
            with k.when((position < size) & member.equals(0)):
                k.store(place, result)

    def multiply(self, product: Multiplication) -> None:
        starting, grid = replace(self, definition=replace(self.definition, value=product.dot.start)), product.grid
        elements = [starting._at(grid.point(self.thread, step), step) for step in map(lift, range(grid.steps))]
        with self.k.when(grid.has_work(self.thread)):
            totals = product.totals(self.k, self.thread, [start for _, start in elements])
            for (place, _), total in zip(elements, totals, strict=True):
                self.k.store(place, total)

    def _at(self, point: Shape, step: Expr) -> tuple[Load, Expr]:
        return relocated(self.definition.at(*point), self.held, lambda access: (self.thread, step))


def _team(definition: Compute, threads: int, warp: int) -> int:
    """The threads for one element: as many of a warp as would be idle."""
    reductions = [node for node in walk(definition.value) if isinstance(node, Reduce)]
    if not reductions or any(node.dtype.bits != 32 for node in reductions):
        return 1
    idle = threads / max(bounds(math.prod(definition.shape, start=lift(1))).high, 1)
    return 1 << max(int(min(idle, warp)), 1).bit_length() - 1


def _is_own(access: Load, definition: Compute) -> bool:
    pairs = zip(access.indices, definition.axes, definition.shape, strict=False)
    is_same = all(index is axis or (extent is lift(1) and index is lift(0)) for index, axis, extent in pairs)
    return access.buffer.shape == definition.shape and is_same
