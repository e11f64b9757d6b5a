"""A user's own kernel on a CPU. A program is a task, its threads run in turn, and its blocks go to the templates."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Final

from bitlathe.backends.cpu.gemm.template import Contraction
from bitlathe.backends.cpu.gemm.view import Epilogue, Loops, View
from bitlathe.backends.cpu.loops import ByRule
from bitlathe.errors import KernelError
from bitlathe.ir.builder import counter, free_parameters
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import (
    Binary,
    Buffer,
    Const,
    Expr,
    Memory,
    Op,
    Reduce,
    Var,
    binary,
    fma,
    lift,
    maximum,
    static,
    unflatten,
)
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import Allocate, Block, For, Kernel, Let, LoopKind, Stmt, Store
from bitlathe.ir.types import f32
from bitlathe.ir.walk import loads, relocated, rewrite, variables, walk, written
from bitlathe.schedule.whole_tiles import blend_local_masks, specialise_whole_tiles, trim_loops
from bitlathe.targets.cpu import Cpu

_MOST_STACK_BYTES: Final = 4096  # For one array. A larger one could not stay in registers anyway.
_MOST_SCRATCH_BYTES: Final = 1 << 30


@dataclass(frozen=True, slots=True)
class Custom(Composite):
    """One launch: a nest of parallel loops, or statements that one program runs."""

    name: str
    body: Block

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(buffer for buffer in written(*self.body) if buffer.memory is Memory.GLOBAL)

    def build(self, cpu: Cpu) -> Kernel:
        loops, body = directly_nested(self.body, LoopKind.PARALLEL)
        body = specialise_whole_tiles(simplify(trim_loops(simplify(body))), [loop.var for loop in loops])
        body = rewrite(relocated(body, _cpu_memories(body)), statement=contracted)
        body = with_sweeps(blend_local_masks(body), lambda sweep: _sweep(definition_of(sweep), cpu.one_core()))
        task, count, numbering = numbered(loops)
        body = (For(task, count, LoopKind.PARALLEL, numbering + rewrite(body, statement=_in_turn)),)
        return Kernel("custom", free_parameters(body), body)


def launches(name: str, body: Block) -> tuple[list[Custom], list[Buffer]]:
    """Also returns what they pass to each other in memory."""
    is_single = not any(map(_is_parallel, body))
    outermost = [stmt for stmt in body if isinstance(stmt, Allocate)]
    lasting = [
        stmt
        for stmt in outermost
        if not is_single or stmt.buffer.memory is Memory.GLOBAL or variables(*stmt.buffer.shape)
    ]
    between = {stmt.buffer: replace(stmt.buffer, memory=Memory.GLOBAL) for stmt in lasting}
    body = relocated(tuple(stmt for stmt in body if stmt not in lasting), between)
    parts = (Custom(name, tuple(run)) for _, run in groupby(body, lambda stmt: _is_parallel(stmt) and stmt))
    return [part for part in parts if part.writes], [*between.values()]


def directly_nested(body: Block, kind: LoopKind) -> tuple[list[For], Block]:
    loops = []
    while len(body) == 1 and isinstance(loop := body[0], For) and loop.kind is kind:
        loops.append(loop)
        body = loop.body
    return loops, body


def outermost(body: Block, kind: LoopKind) -> list[For]:
    """The first loop of each nest of that kind."""
    loops = [node for node in walk(*body) if isinstance(node, For) and node.kind is kind]
    inner = {stmt for loop in loops for stmt in loop.body}
    return [loop for loop in loops if loop not in inner]


def numbered(loops: list[For]) -> tuple[Var, Expr, Block]:
    """Directly nested loops as one: its variable, its extent, and what gives theirs their values."""
    shape = tuple(simplify(maximum(loop.extent, 0)) for loop in loops)
    number = counter("number", count := math.prod(shape, start=lift(1)))
    return number, count, tuple(map(Let, (loop.var for loop in loops), unflatten(number, shape)))


def definition_of(sweep: For) -> Compute:
    loops, (store,) = directly_nested((sweep,), LoopKind.BLOCK)
    assert isinstance(store, Store)
    value = store.value if store.combine is None else binary(store.combine, store.place, store.value)
    return Compute(tuple(loop.var for loop in loops), tuple(loop.extent for loop in loops), store.place, value)


def matrix_product(definition: Compute) -> tuple[Reduce, Expr, Expr] | None:
    """Its sum, and the factors that its rows and its columns move."""
    match definition:
        case Compute((i, j), shape, place, Reduce(Op.ADD, k, depth, Binary(Op.MUL, x, w)) as total) if (
            all(isinstance(extent, Const) and extent.value > 1 for extent in (*shape, depth))
            and place.indices == (i, j)
            and place.mask is None
            and (variables(x) & {i, j, k}, variables(w) & {i, j, k}) == ({i, k}, {j, k})
            and not any(isinstance(node, Reduce) for node in walk(x, w))
            and all(load.buffer is not place.buffer for load in loads(total))
            and loads(x)
            and loads(w)
        ):
            return total, x, w
    return None


def contracted(stmt: Stmt) -> Stmt:
    """`place += a * b` rounds once, where the target can."""
    match stmt:
        case Store(place, Binary(Op.MUL, a, b), Op.ADD) if place.dtype.is_float:
            return Store(place, fma(a, b, place), source=stmt.source)
    return stmt


def _is_parallel(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and stmt.kind is LoopKind.PARALLEL


def _cpu_memories(body: Block) -> dict[Buffer, Buffer]:
    moved = {}
    for stmt in (node for node in walk(*body) if isinstance(node, Allocate)):
        buffer, nbytes = stmt.buffer, static(stmt.buffer.nbytes)
        if nbytes > _MOST_SCRATCH_BYTES:
            raise KernelError(
                f"{buffer.name} takes {nbytes:,} bytes in each program. Keep it below 1 GiB.", stmt.source
            )
        if buffer.memory is Memory.SHARED or nbytes > _MOST_STACK_BYTES:
            moved[buffer] = replace(buffer, memory=Memory.SCRATCH)
    return moved


def _in_turn(stmt: Stmt) -> Stmt:
    is_concurrent = isinstance(stmt, For) and stmt.kind in (LoopKind.THREADS, LoopKind.PARALLEL)
    return replace(stmt, kind=LoopKind.SERIAL) if isinstance(stmt, For) and is_concurrent else stmt


def with_sweeps(block: Block, lower: Callable[[For], Block]) -> Block:
    """With something in the place of each store to a block."""
    sweeps = set(outermost(block, LoopKind.BLOCK))

    def lowered(stmt: Stmt) -> Stmt | Block:
        if not (stmt in sweeps and isinstance(stmt, For)):
            return stmt
        return lower(stmt) if written(stmt) else ()  # Nothing is left of a store to an empty block.

    return rewrite(block, statement=lowered)


def _sweep(definition: Compute, core: Cpu) -> Block:
    if not (found := matrix_product(definition)) or definition.value.dtype != f32:
        return ByRule(definition).as_one_task(core).body
    (total, x, w), result = found, Var("total", f32)
    axes = (*zip(definition.axes, definition.shape, strict=True), (total.axis, total.extent))
    rows, columns, depth = (Loops((var,), (extent,)) for var, extent in axes)
    view = View(Loops(), rows, columns, depth, x, w, Epilogue(result, definition.place, result))
    return Contraction(view).build(core).body
