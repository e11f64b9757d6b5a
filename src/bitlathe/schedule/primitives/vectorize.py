"""A loop's iterations as the lanes of vectors."""

from dataclasses import dataclass, field, replace
from typing import Final

from bitlathe.analysis.accesses import Access, Scope
from bitlathe.analysis.bounds_checks import only_if
from bitlathe.analysis.dependences import reductions_commute, reversal, shared_accesses
from bitlathe.ir.builder import loop_variable, nested
from bitlathe.ir.expr import Buffer, Const, Expr, Fold, Memory, Var, binary, iota, lift, select
from bitlathe.ir.printer import show
from bitlathe.ir.reductions import REDUCTIONS, identity
from bitlathe.ir.stmt import Allocate, Block, For, If, Kernel, Let, LoopKind, Print, Stmt, Store
from bitlathe.ir.walk import Tree, allocated, loads, masked, relocated, substitute, variables, walk, written
from bitlathe.schedule.primitives.edit import Edit

MOST_LANES: Final = 256
_PLAIN: Final = (LoopKind.SERIAL, LoopKind.INDEPENDENT, LoopKind.UNROLLED)


def vectorize(kernel: Kernel, var: Var) -> Kernel:
    """Make a loop's iterations lanes: each statement runs for all before the next does, and branches become masks.

    The terms of a reduction over the loop are combined as a tree.
    """
    edit = Edit(kernel, f"vectorize {var.name}")
    loop = edit.loop(var)
    lanes = int(loop.extent.value) if isinstance(loop.extent, Const) else 0
    if lanes.bit_count() != 1 or not 0 < lanes <= MOST_LANES:
        edit.refuse(f"its extent is not a constant power of two, up to {MOST_LANES}. Split it first.", loop)
    if any(isinstance(node, Expr) and node.lanes > 1 for node in walk(*loop.body)):
        edit.refuse("it already holds vectors, or an instruction.", loop)
    if loop.kind in (LoopKind.PARALLEL, LoopKind.THREADS):
        edit.refuse(f"it is a {loop.kind.value} loop. Split it first, and vectorize the inner part.", loop)
    scope = None if loop.kind is LoopKind.INDEPENDENT else edit.scope(loop)
    if scope and lanes > 1:
        _check_order(edit, loop, scope)
    # Each lane needs its own copy of what one iteration allocates.
    own = {buffer: replace(buffer, dtype=buffer.dtype.vector(lanes)) for buffer in allocated(*loop.body)}
    body = substitute(relocated(loop.body, own), {var: iota(lanes)})
    branches = any(isinstance(node, If) and len(allocated(node)) < len(own) for node in walk(*body))
    body = _Vectorizer(edit, lanes, branches).block(body, None, scope) if lanes > 1 else body
    return edit.replacing(loop, body).kernel


def _check_order(edit: Edit, loop: For, scope: Scope) -> None:
    own = allocated(*loop.body)

    def are_folded(a: Access, b: Access) -> bool:
        """Whether two accesses commute. Two lanes of one store cannot both add to an element, unless all do."""
        varies = any(
            loop.var in variables(x.place) or set(own) & {load.buffer for load in loads(x.place)} for x in (a, b)
        )
        return reductions_commute(a, b) and (a is not b or not varies)

    found = shared_accesses(loop.body, scope.over(loop.var, loop.extent), (loop.var,))
    edit.forbid(reversal(found, scope, lambda time: time[1:], are_folded))


def _cleared(buffer: Buffer) -> Block:
    """Statements that zero a buffer of vectors, since a store to some of its lanes reads the others."""
    point = tuple(loop_variable(f"{buffer.name}_clear{dim}", extent) for dim, extent in enumerate(buffer.shape))
    return nested(
        zip(point, buffer.shape, strict=True), LoopKind.UNROLLED, (Store(buffer[point], lift(0, buffer.dtype)),)
    )


@dataclass(frozen=True, slots=True)
class _Vectorizer:
    """Vectorises statements under a mask. A scope is None where every active lane is known to be in bounds."""

    edit: Edit
    count: int
    branches: bool  # Whether some branch of its body may write what was allocated outside that branch.
    masks: dict[Buffer, Expr | None] = field(default_factory=dict)  # The mask under which each was allocated.

    def block(self, body: Block, mask: Expr | None, scope: Scope | None) -> Block:
        return tuple(new for stmt in body for new in self.statement(stmt, mask, scope))

    def statement(self, stmt: Stmt, mask: Expr | None, scope: Scope | None) -> Block:
        match stmt:
            case If(condition):
                return self.branch(replace(stmt, condition=self.read(condition, mask, scope)), mask, scope)
            case For(var, extent, kind, body) if kind in _PLAIN and self.read(extent, mask, scope).lanes == 1:
                return (replace(stmt, body=self.block(body, mask, scope and scope.over(var, extent))),)
            case Allocate(buffer) if buffer.memory is not Memory.SHARED:
                self.masks[buffer] = mask
                return (stmt, *_cleared(buffer)) if self.branches else (stmt,)
            case Store():
                return (self.store(stmt, mask, scope),)
        if not isinstance(stmt, Print):
            self.edit.refuse("its lanes could not take this statement together.", stmt)
        return ()

    def branch(self, stmt: If, mask: Expr | None, scope: Scope | None) -> Block:
        condition, before = stmt.condition, list[Stmt]()
        if condition.lanes == 1:
            then = self.block(stmt.then, mask, scope and scope.given(condition))
            otherwise = self.block(stmt.otherwise, mask, scope and scope.given(~condition))
            return (replace(stmt, then=then, otherwise=otherwise),)
        if not {load.buffer for load in loads(condition)}.isdisjoint(written(stmt)):
            before.append(Let(taken := Var("taken", condition.dtype), condition, stmt.source))
            condition = taken
        yes, no = (side if mask is None else mask & side for side in (condition, ~condition))
        return (*before, *self.block(stmt.then, yes, scope), *self.block(stmt.otherwise, no, scope))

    def store(self, store: Store, mask: Expr | None, scope: Scope | None) -> Store:
        place, value, combine = store.place, self.read(store.value, mask, scope), store.combine
        indices = self.read(place.indices, mask, scope)
        is_own = place.buffer.dtype.lanes > 1
        if any(index.lanes > 1 for index in indices) and not is_own:
            return replace(store, place=self.read(place, mask, scope), value=value)
        if self.read(place, mask, scope) is not place or (place.mask is not None and place.mask.lanes > 1):
            self.edit.refuse(f"{show(place)} may be out of bounds when no lane takes it.", store)
        if is_own and mask is not None and mask is not self.masks[place.buffer]:  # The other lanes keep what they had.
            return replace(
                store,
                value=select(mask, value if combine is None else binary(combine, place, value), place),
                combine=None,
            )
        if is_own:
            return replace(store, value=value)
        if combine not in REDUCTIONS:
            self.edit.refuse(f"every lane would write {show(place)}.", store)
        assert combine
        terms = value if mask is None else select(mask, value, identity(combine, value.dtype))
        return replace(store, value=Fold(combine, terms.broadcast(self.count)))

    def read(self, tree: Tree, mask: Expr | None, scope: Scope | None) -> Tree:
        for load in loads(*tree) if isinstance(tree, tuple) else loads(tree):  # type: ignore[arg-type]
            if load.buffer.dtype.lanes > 1 and (load.mask is not None or any(i.lanes > 1 for i in load.indices)):
                self.edit.refuse(f"the lanes would read different places of their own {load.buffer.name}. Lift it out.")
        if mask is None:
            return tree
        tree = masked(tree, mask)
        return tree if scope is None else only_if(mask, tree, scope, lambda load: load.lanes == 1)
