"""The blocks of a user's kernel, dealt to a GPU's threads.

All blocks of one shape have one layout: that of a tensor core's sums if any of them is such a product, and otherwise
with neighbouring elements in neighbouring threads. So a block that is only used element by element stays in registers.
"""

import math
from dataclasses import dataclass, replace
from typing import Final

from bitlathe.backends.gpu.loops import across_warp
from bitlathe.graph.fusion.contractions import match_matrices
from bitlathe.ir.affine import bounds
from bitlathe.ir.builder import Builder, loop_variable
from bitlathe.ir.compute import Compute, without_reductions
from bitlathe.ir.expr import (
    Buffer,
    Cast,
    Const,
    Expr,
    Load,
    Memory,
    Reduce,
    ceil_div,
    iota,
    join,
    lift,
    minimum,
    pick,
    static,
    unflatten,
)
from bitlathe.ir.layout import Axis
from bitlathe.ir.reductions import identity
from bitlathe.ir.stmt import Block, For, LoopKind
from bitlathe.ir.types import f32, u32
from bitlathe.ir.walk import allocated, loads, relocated, substitute, walk
from bitlathe.schedule.sweeps import definition_of, outermost, with_sweeps
from bitlathe.targets.instruction import InstructionOperand
from bitlathe.targets.nvidia import Gpu, WarpInstruction

Shape = tuple[Expr, ...]
_MOST_STEPS: Final = 128  # That are unrolled, and so the most elements of one block that a thread holds.


def deal_blocks(body: Block, threads: int, gpu: Gpu) -> tuple[Block, list[str]]:
    """Also returns the names of the tensor cores' instructions that it uses."""
    sweeps = {sweep: definition_of(sweep) for sweep in outermost(body, LoopKind.BLOCK)}
    products = {sweep: found for sweep, each in sweeps.items() if (found := _tensor_core(each, gpu))}
    cores = {sweeps[sweep].shape: instruction for sweep, instruction in products.items()}

    def deal(shape: Shape) -> _Deal:
        return _Deal(shape, threads, cores.get(shape))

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

    return relocated(with_sweeps(body, dealt), held), [*dict.fromkeys(each.name for each in products.values())]


@dataclass(frozen=True, slots=True)
class _Deal:
    shape: Shape
    threads: int
    core: WarpInstruction | None

    @property
    def steps(self) -> Expr:
        if self.core:
            return lift(ceil_div(self._tiles * self.core.warp, self.threads) * self.per_tile)
        return ceil_div(math.prod(self.shape, start=lift(1)), self.threads)

    @property
    def is_unrolled(self) -> bool:
        return isinstance(self.steps, Const) and self.steps.value <= _MOST_STEPS

    @property
    def per_tile(self) -> int:
        assert self.core
        return self.core.sums.layout.length // self.core.warp

    def point(self, thread: Expr, step: Expr) -> tuple[Shape, Expr]:
        """And whether there is one."""
        if not self.core:
            position = step * self.threads + thread
            return unflatten(position, self.shape), position < math.prod(self.shape, start=lift(1))
        (row, column), exists = self.corner(thread, step // self.per_tile)
        own = step % self.per_tile
        place = {
            Axis.THREAD: thread % self.core.warp,
            Axis.LANE: own // self.core.slots,
            Axis.SLOT: own % self.core.slots,
        }
        across, down = self.core.sums.layout.coordinates(place)
        return (row + down, column + across), exists

    def corner(self, thread: Expr, turn: Expr) -> tuple[Shape, Expr]:
        """Of the tile of sums that a warp takes in one turn."""
        assert self.core
        tile, columns = (
            turn * (self.threads // self.core.warp) + thread // self.core.warp,
            static(self.shape[1]) // self.core.height,
        )
        return (tile // columns * self.core.rows, tile % columns * self.core.height), tile < self._tiles

    @property
    def _tiles(self) -> int:
        assert self.core
        return math.prod(map(static, self.shape)) // (self.core.rows * self.core.height)


@dataclass(frozen=True, slots=True)
class _Thread:
    """Its share of one store to a block."""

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

    def multiply(self, core: WarpInstruction) -> None:
        k, (i, j), found = self.k, self.definition.axes, match_matrices(self.definition)
        assert found
        x, w, (axis_k,) = found.x, found.w, found.depth.variables

        def words(operand: InstructionOperand, factor: Expr, axis: Expr, first: Expr, start: Expr) -> Expr:
            layout, parts = operand.layout, []
            for word in range(layout.extent(Axis.LANE)):
                row, column = layout.coordinates({Axis.THREAD: self.thread % core.warp, Axis.LANE: lift(word)})
                run = start + column + iota(layout.extent(Axis.SLOT))
                parts.append(substitute(_narrow(factor), {axis: first + row, axis_k: run}))
            return join(parts).bitcast(u32)

        for turn in k.unrolled(static(self.deal.steps) // self.deal.per_tile, "turn"):
            (row, column), exists = self.deal.corner(self.thread, turn)
            with k.when(exists):
                sums = k.variable("sums", lift(0, core.sums.element).broadcast(self.deal.per_tile))
                for step in k.serial(found.depth.size // core.depth, "step"):
                    a = words(core.weights, x, i, row, step * core.depth)
                    b = words(core.activations, w, j, column, step * core.depth)
                    k.store(sums, core.multiply(sums, a, b))
                for own in range(self.deal.per_tile):
                    step = turn * self.deal.per_tile + own
                    k.store(self._at(self.deal.point(self.thread, step)[0], step)[0], pick(sums, [own]))

    def _at(self, point: Shape, step: Expr) -> tuple[Load, Expr]:
        return relocated(self.definition.at(*point), self.held, lambda access: (self.thread, step))


def _tensor_core(definition: Compute, gpu: Gpu) -> WarpInstruction | None:
    """One that takes the factors just as they are stored."""
    if not (found := match_matrices(definition)) or len(definition.axes) != 2:
        return None
    extents = tuple(map(static, (*definition.shape, found.depth.size)))
    for core in gpu.instructions[1:]:
        types = {_narrow(factor).dtype for factor in (found.x, found.w)}, definition.value.dtype
        is_exact = types == ({core.weights.element}, core.sums.element) and core.weights.element != f32
        if is_exact and not any(
            n % unit for n, unit in zip(extents, (core.rows, core.height, core.depth), strict=True)
        ):
            return core
    return None


def _narrow(factor: Expr) -> Expr:
    return factor.source if isinstance(factor, Cast) and isinstance(factor.source, Load) else factor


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
