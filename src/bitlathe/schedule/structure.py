"""Where each kind of loop may stand."""

from typing import Final

from bitlathe.ir.expr import Const, Memory, Size
from bitlathe.ir.stmt import Allocate, Block, For, If, LoopKind, Stmt, While
from bitlathe.ir.walk import loads, variables

MOST_COPIES: Final = 1 << 14  # Of statements, once loops are unrolled. More would take minutes to compile.


def misplaced(body: Block) -> tuple[str, Stmt] | None:
    """A rule that is broken, and the statement that breaks it."""
    for stmt in body:
        if copies((stmt,)) > MOST_COPIES:
            return f"unrolling would make more than {MOST_COPIES:,} statements. Unroll less.", stmt
    return _misplaced(body, None, in_threads=False)


def copies(block: Block) -> int:
    def of(stmt: Stmt) -> int:
        match stmt:
            case For(_, Const(int(count)), LoopKind.UNROLLED, body):
                return max(count, 0) * copies(body)
        return max(copies(_inside(stmt)), 1)

    return sum(map(of, block))


def _misplaced(block: Block, parent: Stmt | None, in_threads: bool) -> tuple[str, Stmt] | None:
    only_child_of = parent.kind if isinstance(parent, For) and len(block) == 1 else None
    for stmt in block:
        match stmt:
            case For(var, extent, LoopKind.PARALLEL):
                if parent is not None and only_child_of is not LoopKind.PARALLEL:
                    return f"{var.name} is not the outermost loop, as a parallel one must be. Reorder first.", stmt
                if loads(extent) or not all(isinstance(each, Size) for each in variables(extent)):
                    return f"the extent of a parallel loop must follow from shapes alone, unlike {var.name}'s.", stmt
            case For(var, extent, LoopKind.THREADS | LoopKind.UNROLLED) if not isinstance(extent, Const):
                return f"the extent of {var.name} is not a constant. Split it first.", stmt
            case For(var, _, LoopKind.THREADS) if in_threads and only_child_of is not LoopKind.THREADS:
                return (
                    f"loops over threads must hold each other and nothing else, unlike {var.name}. Use fission.",
                    stmt,
                )
            case For(kind=LoopKind.BLOCK) if in_threads:
                return "an operation on a whole block takes all the threads, so it cannot be inside one.", stmt
            case Allocate(buffer) if buffer.memory is Memory.SHARED and in_threads:
                return f"{buffer.name} would be inside a thread. Put it outside the loops over threads.", stmt
        is_threads = isinstance(stmt, For) and stmt.kind is LoopKind.THREADS
        if problem := _misplaced(_inside(stmt), stmt, in_threads or is_threads):
            return problem
    return None


def _inside(stmt: Stmt) -> Block:
    return stmt.body if isinstance(stmt, For | While) else stmt.then + stmt.otherwise if isinstance(stmt, If) else ()
