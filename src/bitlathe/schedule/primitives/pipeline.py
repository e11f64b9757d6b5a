"""Software pipelining: filling a loop's buffers some iterations before they are used."""

from collections.abc import Collection
from dataclasses import replace

from bitlathe.analysis.accesses import Time
from bitlathe.analysis.dependences import reversal, shared_accesses
from bitlathe.ir.builder import loop_variable
from bitlathe.ir.expr import Buffer, Expr, Var, lift
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import Allocate, Block, For, If, Kernel, LoopKind, Stmt
from bitlathe.ir.walk import allocated, loads, relocated, substitute, written
from bitlathe.schedule.primitives.edit import Edit, copied


def pipeline(kernel: Kernel, var: Var, buffers: Collection[Buffer] = (), stages: int = 2) -> Kernel:
    """Multi-buffer the buffers that a loop allocates and its first statements fill, with a part for each stage.

    for i in range(n):        t[0] = fill(0)
        t = fill(i)     ->    for i in range(n):
        use(t)                    if i + 1 < n: t[(i + 1) % 2] = fill(i + 1)
                                  use(t[i % 2])
    """
    edit = Edit(kernel, f"pipeline {var.name}")
    loop = edit.loop(var)
    if stages < 2 or loop.kind not in (LoopKind.SERIAL, LoopKind.UNROLLED):
        edit.refuse("that takes 2 stages or more, and a loop whose iterations run in order.", loop)
    edit.require_fixed(loop)
    allocations = [stmt for stmt in loop.body if isinstance(stmt, Allocate)]
    own = {stmt.buffer for stmt in allocations if not buffers or stmt.buffer in buffers}
    rest = [stmt for stmt in loop.body if not isinstance(stmt, Allocate)]

    def fills(stmt: Stmt) -> bool:
        outputs = set(written(stmt)).difference(allocated(stmt))
        return bool(outputs) and outputs <= own

    count = next((position for position, stmt in enumerate(rest) if not fills(stmt)), len(rest))
    fill, use = tuple(rest[:count]), tuple(rest[count:])
    filled = [stmt for stmt in allocations if stmt.buffer in written(*fill)]
    others = tuple(stmt for stmt in allocations if stmt not in filled)
    needed = {load.buffer for load in loads(*fill)}
    if not (fill and use) or set(buffers) - {s.buffer for s in filled} or any(s.buffer in needed for s in others):
        edit.refuse("its first statements must fill buffers that it allocates, for the rest to use. Stage them.", loop)

    scope = edit.scope(loop)
    inner, private = scope.over(var, loop.extent), [stmt.buffer for stmt in allocations]
    parts = (shared_accesses(block, inner, (var, part)) for part, block in enumerate((fill, use)))
    found = [access for part in parts for access in part if access.place.buffer not in private]

    def retimed(time: Time) -> Time:
        return (time[0] - (stages - 1) * (time[1] == 0), *time[1:])

    edit.forbid(reversal(found, scope, retimed))
    rings = {stmt.buffer: replace(stmt.buffer, shape=(lift(stages), *stmt.buffer.shape)) for stmt in filled}

    def at(block: Block, iteration: Expr) -> Block:
        return relocated(
            substitute(block, {var: iteration}), rings, lambda access: (iteration % stages, *access.indices)
        )

    def ahead(iteration: Expr, block: Block) -> Stmt:
        return If(iteration < loop.extent, at(block, iteration), source=loop.source)

    first = loop_variable(f"{var.name}_first", stages - 1)
    prologue = For(first, lift(stages - 1), LoopKind.UNROLLED, (ahead(first, copied(fill)),), loop.source)
    steady = replace(loop, body=(ahead(var + (stages - 1), fill), *others, *at(use, var)))
    return edit.replacing(loop, simplify((*relocated(tuple(filled), rings), prologue, steady))).kernel
