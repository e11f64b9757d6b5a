"""What the primitives share: finding a loop, the reasons to refuse, and putting something in a loop's place."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from bitlathe.analysis.accesses import Scope, statements
from bitlathe.analysis.dependences import Conflict, races
from bitlathe.errors import ScheduleError
from bitlathe.ir.builder import twin
from bitlathe.ir.expr import Buffer, Expr, Reduce, Var
from bitlathe.ir.printer import show
from bitlathe.ir.stmt import Block, For, If, Kernel, Let, LoopKind, Stmt
from bitlathe.ir.walk import allocated, loads, relocated, rewrite, substitute, variables, walk, written
from bitlathe.schedule.structure import misplaced

SIDE_BY_SIDE = (LoopKind.PARALLEL, LoopKind.THREADS, LoopKind.INDEPENDENT)


@dataclass(frozen=True, slots=True)
class Edit:
    """A kernel that one primitive is rewriting, with the checks that can refuse the rewrite."""

    kernel: Kernel
    action: str  # What follows "cannot".

    def refuse(self, reason: str, *culprits: Stmt) -> NoReturn:
        lines = dict.fromkeys(str(stmt.source or show((stmt,)).partition("\n")[0]) for stmt in culprits)
        raise ScheduleError("\n    ".join([f"cannot {self.action}: {reason}", *lines]))

    def forbid(self, conflict: Conflict | None, consequence: str = "Their order would change.") -> None:
        if conflict:
            self.refuse(f"{conflict}. {consequence}", *(access.statement for access in conflict.pair))

    def loop(self, var: Var) -> For:
        loop = next((node for node in walk(*self.kernel.body) if isinstance(node, For) and node.var is var), None)
        if loop is None:
            self.refuse(f"there is no loop over {var.name}. Use the variables that `split` returned.")
        if loop.kind is LoopKind.BLOCK:
            self.refuse(f"{var.name} is an axis of a block, which the compiler lays out. Write a loop.", loop)
        return loop

    def scope(self, stmt: Stmt) -> Scope:
        return next(scope for found, scope, _ in statements(self.kernel.body, Scope()) if found is stmt)

    def require_fixed(self, stmt: For | If, *blocks: Stmt) -> None:
        """Refuse if a loop's extent or a guard's condition reads what `stmt` or `blocks` write."""
        expr = stmt.extent if isinstance(stmt, For) else stmt.condition
        if changed := [load.buffer for load in loads(expr) if load.buffer in written(stmt, *blocks)]:
            self.refuse(f"{show(expr)} changes as {changed[0].name} is written. Give it a name before the loop.", stmt)

    def require_independent(self, variables: Collection[Var], buffers: Collection[Buffer] | None = None) -> None:
        """Refuse if any parallel or independent loop over one of `variables` has a race."""
        for stmt, scope, _ in statements(self.kernel.body, Scope()):
            if isinstance(stmt, For) and stmt.var in variables and stmt.kind in SIDE_BY_SIDE:
                self.forbid(next(races(stmt, scope, buffers), None), f"{stmt.var.name} would have a race.")

    def replacing(self, old: Stmt | Sequence[Stmt], new: Block) -> "Edit":
        """Put `new` in the place of the first of the `old` statements, and remove the others."""
        first, *others = [old] if isinstance(old, Stmt) else old
        return self.becoming(rewrite(self.kernel, statement=lambda s: new if s is first else () if s in others else s))

    def becoming(self, kernel: Kernel) -> "Edit":
        if problem := misplaced(kernel.body):
            self.refuse(*problem)
        return replace(self, kernel=kernel)


def copied(block: Block) -> Block:
    """A deep copy of a block, with fresh variables, allocations and statements."""
    declared = [n.axis if isinstance(n, Reduce) else n.var for n in walk(*block) if isinstance(n, For | Let | Reduce)]
    block = relocated(block, {buffer: replace(buffer) for buffer in allocated(*block)})
    return rewrite(
        substitute(block, {var: twin(var) for var in declared}), statement=lambda stmt: stmt.written_at(stmt.source)
    )


def under(condition: Expr, body: Block) -> Block:
    """Guard `body` by `condition`. The guard goes inside directly nested loops, so that they can still be reordered."""
    match body:
        case (For() as loop,) if loop.kind is not LoopKind.BLOCK and not loads(condition, loop.extent):
            assert loop.var not in variables(condition)
            return (replace(loop, body=under(condition, loop.body)),)
    return (If(condition, body, source=body[0].source),) if body else ()


def with_guards_inside(block: Block) -> Block:
    return rewrite(
        block, statement=lambda s: under(s.condition, s.then) if isinstance(s, If) and not s.otherwise else s
    )
