"""What is refused in a user's kernel once all of it has been read."""

from bitlathe.analysis.accesses import Scope, statements
from bitlathe.analysis.bounds_checks import refuse_strays
from bitlathe.analysis.dependences import races
from bitlathe.errors import KernelError
from bitlathe.ir.expr import Buffer, Expr, Memory, Reduce, Size
from bitlathe.ir.stmt import Allocate, Block, For, If, LoopKind, While
from bitlathe.ir.walk import loads, variables, walk
from bitlathe.schedule.structure import misplaced

_RACE_REMEDIES = {
    LoopKind.PARALLEL: "Programs run side by side, so give each a part of its own.",
    LoopKind.THREADS: "Threads run side by side, so give each a part of its own, or put a barrier() between the two.",
}


def check(body: Block) -> None:
    """Refuse escaping values, misplaced loops, and those accesses out of bounds and races that are certain."""
    _refuse_escapes(body, set())
    if problem := misplaced(body):
        raise KernelError(problem[0], problem[1].source)
    refuse_strays(body)
    for stmt, scope, _ in statements(body, Scope()):
        if isinstance(stmt, For) and stmt.kind in _RACE_REMEDIES:
            for conflict in (conflict for conflict in races(stmt, scope) if conflict.points):
                lines = sorted(
                    {access.statement.source for access in conflict.pair}, key=lambda at: at.line if at else 0
                )
                raise KernelError(f"{conflict}. {_RACE_REMEDIES[stmt.kind]}", "\n    ".join(map(str, lines)))


def _refuse_escapes(block: Block, outer: set[Expr | Buffer]) -> None:
    known = set(outer)
    for stmt in block:
        exprs = [child for child in stmt.children if isinstance(child, Expr)]
        own = {node.axis for node in walk(*exprs) if isinstance(node, Reduce)} | {getattr(stmt, "var", None)}
        used = {var for var in variables(*exprs) - own if not isinstance(var, Size)}
        if not known >= used | {load.buffer for load in loads(*exprs) if load.buffer.memory is not Memory.GLOBAL}:
            reason = "this uses a value from inside a loop or a branch that has ended. Carry it out in a variable."
            raise KernelError(reason, stmt.source)
        match stmt:
            case Allocate(buffer):
                known.add(buffer)
            case For(var, body=body):
                _refuse_escapes(body, known | {var})
            case While(body=body):
                _refuse_escapes(body, known)
            case If(_, then, otherwise):
                _refuse_escapes(then, known)
                _refuse_escapes(otherwise, known)
