"""Updates through indices that may repeat, such as `out[ids[i]] += 1`, in loops whose iterations run side by side.

Two programs or threads that update one element at once would lose an update. So unless the places are proved to be
distinct, that loop becomes serial, and the result is the one that Python gives.
"""

from dataclasses import replace

from bitlathe.analysis.accesses import Scope, statements
from bitlathe.analysis.bounds_checks import TRUE
from bitlathe.analysis.dependences import hazards, may_repeat, meeting, shared_accesses
from bitlathe.ir.expr import Var
from bitlathe.ir.stmt import Block, For, LoopKind, Stmt
from bitlathe.ir.walk import rewrite, walk, written


def with_ordered_updates(body: Block) -> Block:
    """The body, with serial loops in the place of the parallel ones that could lose an update."""
    ordered = set[Var]()
    for stmt, scope, _ in statements(body, Scope()):
        if isinstance(stmt, For) and stmt.kind in (LoopKind.PARALLEL, LoopKind.THREADS) and _may_lose(stmt, scope):
            # A parallel loop cannot stand inside a serial one.
            ordered.update(loop.var for loop in walk(stmt) if isinstance(loop, For) and loop.kind is stmt.kind)

    def in_turn(stmt: Stmt) -> Stmt:
        return replace(stmt, kind=LoopKind.SERIAL) if isinstance(stmt, For) and stmt.var in ordered else stmt

    return rewrite(body, statement=in_turn)


def _may_lose(loop: For, outer: Scope) -> bool:
    """Whether two iterations may store to one element by the same statement, and that element may also be read."""
    found = shared_accesses(loop.body, outer.over(loop.var, loop.extent), (loop.var,))
    reads = [access for access in found if access.combine or not access.is_write]
    return any(
        may_repeat(store.place, store.scope, outer, [loop.var], written(loop))
        and any(meeting(pair, outer, lambda a, b: TRUE) for pair in hazards([store], reads))
        for store in found
        if store.is_write and not store.is_atomic and loop.var not in store.place.indices
    )
