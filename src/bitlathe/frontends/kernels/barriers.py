"""A loop over threads with barriers in it, as several loops that have none.

    for t in threads(n):          v: [n]
        v = a(t)                  for t in threads(n): v[t] = a(t)
        barrier()           ->    for t in threads(n): b(t, v[t])
        b(t, v)

So a barrier is just the end of such a loop. A CPU runs them in turn, and a GPU gets barriers back where they matter.
"""

from dataclasses import replace
from itertools import groupby

from bitlathe.analysis.accesses import Scope, statements
from bitlathe.errors import KernelError
from bitlathe.ir.builder import twin
from bitlathe.ir.expr import Buffer, Expr, Node, Var, lift, node
from bitlathe.ir.stmt import Allocate, Block, For, If, Source, Stmt, Store, While
from bitlathe.ir.walk import allocated, loads, relocated, substitute, variables, walk, written


@node
class Barrier(Stmt):
    source: Source | None = None


def without_barriers(loop: For) -> Block:
    varying, expanded = _varying(loop), set[Buffer]()

    def cut(block: Block) -> Block:
        runs = [(is_common, [*run]) for is_common, run in groupby(block, _holds_barrier)]
        lasting = [stmt for stmt in block if isinstance(stmt, Allocate) and _outlives_its_run(stmt, runs)]
        if lasting:
            each = {stmt.buffer: replace(stmt.buffer, shape=(loop.extent, *stmt.buffer.shape)) for stmt in lasting}
            varying.update(new for old, new in each.items() if old in varying)
            expanded.update(each.values())
            rest = tuple(stmt for stmt in block if stmt not in lasting)
            return relocated(tuple(lasting), each) + cut(relocated(rest, each, lambda at: (loop.var, *at.indices)))
        return tuple(new for is_common, run in runs for new in (together(run) if is_common else apart(run)))

    def apart(run: list[Stmt]) -> Block:
        thread = twin(loop.var)
        return (replace(loop, var=thread, body=substitute(tuple(run), {loop.var: thread})),)

    def together(run: list[Stmt]) -> Block:
        return tuple(control(stmt) for stmt in run if not isinstance(stmt, Barrier))

    def control(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For):
            return replace(stmt, extent=common(stmt.extent, stmt), body=cut(stmt.body))
        if isinstance(stmt, While):
            return replace(stmt, condition=common(stmt.condition, stmt), body=cut(stmt.body))
        assert isinstance(stmt, If)
        return replace(stmt, condition=common(stmt.condition, stmt), then=cut(stmt.then), otherwise=cut(stmt.otherwise))

    def common(expr: Expr, stmt: Stmt) -> Expr:
        """A loop's extent or a branch's condition, as thread 0 has it. All the threads must agree on it."""
        first = relocated(expr, {each: each for each in expanded}, lambda at: (lift(0), *at.indices[1:]))
        if _differs(first, loop.var, varying):
            reason = "not every thread may come to the barrier in here. Move the barrier out of this statement."
            raise KernelError(reason, stmt.source)
        return first

    return cut(loop.body)


def _holds_barrier(stmt: Stmt) -> bool:
    return any(isinstance(each, Barrier) for each in walk(stmt))


def _outlives_its_run(allocation: Allocate, runs: list[tuple[bool, list[Stmt]]]) -> bool:
    elsewhere = (stmt for _, run in runs if allocation not in run for stmt in run)
    return any(load.buffer is allocation.buffer for load in loads(*elsewhere))


def _varying(loop: For) -> set[Buffer]:
    """The buffers of a loop over threads whose contents may differ from thread to thread."""
    own, varying = allocated(*loop.body), set[Buffer]()
    causes = [
        (stmt.place.buffer, cause)
        for stmt, scope, _ in statements(loop.body, Scope())
        if isinstance(stmt, Store)
        for cause in (stmt, *scope.conditions, *(extent for _, extent in scope.loops))
    ]
    causes += [(buffer, each.condition) for each in walk(loop) if isinstance(each, While) for buffer in written(each)]
    while found := {b for b, cause in causes if b in own and b not in varying and _differs(cause, loop.var, varying)}:
        varying |= found
    return varying


def _differs(cause: Node, thread: Var, varying: set[Buffer]) -> bool:
    return thread in variables(cause) or any(load.buffer in varying for load in loads(cause))
