"""Plain copies from global to shared memory, made asynchronous, and in a loop started some iterations ahead.

for i in range(n):              start the copies of the first iterations, into a ring of stages
    tile = x[f(i)]       ->     for i in range(n):
    use(tile)                       wait for its copies, and for every thread to have left the iteration before
                                    start those of a later one, into the stage that is now free
                                    use(ring[i % stages])
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Final

from bitlathe.analysis.accesses import Scope
from bitlathe.backends.gpu.dot.tiles import Uses
from bitlathe.ir.affine import run_alignment
from bitlathe.ir.builder import Builder, loop_variable
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import Buffer, Const, Expr, Load, Memory, iota, lift, static, unflatten
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import Allocate, Block, For, Let, LoopKind, Stmt
from bitlathe.ir.walk import allocated, loads, relocated, rewrite, substitute, variables, written
from bitlathe.schedule.loops import shared_out
from bitlathe.schedule.sweeps import definition_of, outermost, with_blocks
from bitlathe.targets import ptx

_IN_ORDER: Final = LoopKind.SERIAL, LoopKind.UNROLLED, LoopKind.INDEPENDENT


def asynchronous_copies(body: Block, threads: int, stages: int) -> Block:
    """A loop keeps so many iterations' copies in shared memory. With 1, or outside a loop, each is waited for."""
    copies = _copies_in(body)

    def pipelined(stmt: Stmt) -> Stmt | Block:
        if isinstance(stmt, For) and stmt.kind in _IN_ORDER and stages > 1:
            return _pipelined(stmt, copies, threads, stages)
        return stmt

    body = rewrite(body, statement=pipelined)
    return with_blocks(body, partial(_waited_for, copies=_copies_in(body), threads=threads))


def _copies_in(body: Block) -> dict[Stmt, Compute]:
    uses, sweeps = Uses(body), ((sweep, definition_of(sweep)) for sweep in outermost(body, LoopKind.BLOCK))
    return {sweep: definition for sweep, definition in sweeps if _is_copy(definition, uses)}


def _is_copy(copy: Compute, uses: Uses) -> bool:
    """Whether it alone fills shared memory, from an array that stays as it is, in whole, aligned runs of 16 bytes."""
    source, length = copy.value, _run_length(copy)
    if not isinstance(source, Load) or (source.buffer.memory, copy.output.memory) != (Memory.GLOBAL, Memory.SHARED):
        return False
    if uses.writers[source.buffer] or not uses.fill_of(copy.output) or copy.place.mask is not None:
        return False
    if any(load.buffer.memory is Memory.SHARED for load in loads(*source.children)):  # Another copy may fill that.
        return False
    if not all(isinstance(extent, Const) for extent in copy.shape) or static(copy.shape[-1]) % length:
        return False
    runs = copy.shape[-1] // length
    run, lane, last = loop_variable("run", runs), loop_variable("lane", length), copy.axes[-1]
    for access in (copy.place, source):
        offset = simplify(substitute(access.buffer.offset(access.indices), {last: run * length + iota(length)}))
        if offset.lanes == 1 or run_alignment(access.buffer, offset) < ptx.COPY_BYTES:
            return False
    if source.mask is None:
        return True
    first, any_other = (substitute(source.mask, {last: run * length + at}) for at in (0, lane))
    return Scope((*copy.domain.items(), (run, runs), (lane, lift(length)))).proves(first.equals(any_other))


def _run_length(copy: Compute) -> int:
    return ptx.COPY_BYTES // copy.output.dtype.nbytes


def _start(k: Builder, copies: Iterable[Compute], threads: int) -> None:
    for copy in copies:
        length = _run_length(copy)
        shape = (*copy.shape[:-1], copy.shape[-1] // length)
        for thread in k.loop(loop_variable("thread", threads), threads, LoopKind.THREADS):
            for number in shared_out(k, math.prod(map(static, shape)), thread, threads):
                *outer, run = unflatten(number, shape)
                place, source = copy.at(*outer, run * length)
                assert isinstance(source, Load)
                k.run(ptx.copy_16_bytes(place, source.buffer[source.indices], source.mask))


def _waited_for(block: Block, copies: Mapping[Stmt, Compute], threads: int) -> Block:
    """Copies that follow each other share one wait."""
    k = Builder()
    for _, group in groupby(block, lambda stmt: stmt in copies or isinstance(stmt, Allocate)):
        statements = [*group]
        for stmt in (stmt for stmt in statements if stmt not in copies):
            k.add(stmt)
        if run := [copies[stmt] for stmt in statements if stmt in copies]:
            k.run(ptx.block_barrier())
            _start(k, run, threads)
            for call in (ptx.commit_copies(), ptx.wait_for_copies(0), ptx.block_barrier()):
                k.run(call)
    return k.block()


def _pipelined(loop: For, copies: Mapping[Stmt, Compute], threads: int, stages: int) -> Stmt | Block:
    """A copy that is the same in every iteration is made once."""
    own = {stmt.buffer for stmt in loop.body if isinstance(stmt, Allocate)}
    changing, named = {*written(loop), *allocated(loop)}, {stmt.var for stmt in loop.body if isinstance(stmt, Let)}

    def can_start_early(copy: Compute) -> bool:
        read = (copy.value, *copy.place.indices)
        is_known = changing.isdisjoint(load.buffer for load in loads(*read)) and named.isdisjoint(variables(*read))
        return is_known and copy.output in own

    if not (early := {stmt: copies[stmt] for stmt in loop.body if stmt in copies and can_start_early(copies[stmt])}):
        return loop
    moving = [copy for copy in early.values() if loop.var in variables(copy.place, copy.value)]
    rings: dict[Buffer, Buffer] = {c.output: replace(c.output, shape=(lift(stages), *c.output.shape)) for c in moving}
    filled, k = {copy.output for copy in early.values()}, Builder()

    def at(iteration: Expr, copy: Compute) -> Compute:
        place, value = substitute((copy.place, copy.value), {loop.var: iteration})
        return replace(copy, place=rings[copy.output][iteration % stages, *place.indices], value=value)

    def start(iteration: Expr) -> None:
        """A group is committed even if it is empty, so that a wait always counts back by the same number."""
        with k.when(iteration < count):
            _start(k, (at(iteration, copy) for copy in moving), threads)
        k.run(ptx.commit_copies())

    allocations = [stmt for stmt in loop.body if isinstance(stmt, Allocate) and stmt.buffer in filled]
    for allocation in relocated(tuple(allocations), rings):
        k.add(allocation)
    count = k.let("count", loop.extent)
    k.run(ptx.block_barrier())  # An outer loop may have used the stages.
    with k.when(count > 0):
        _start(k, (copy for copy in early.values() if copy not in moving), threads)
    for first in k.serial(stages - 1, "first"):
        start(first)
    rest = tuple(stmt for stmt in loop.body if stmt not in early and stmt not in allocations)
    for index in k.loop(loop.var, count, LoopKind.SERIAL):
        k.run(ptx.wait_for_copies(stages - 2))
        k.run(ptx.block_barrier())
        start(index + (stages - 1))
        for stmt in relocated(rest, rings, lambda access: (loop.var % stages, *access.indices)):
            k.add(stmt)
    return k.block()
