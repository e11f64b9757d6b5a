"""An access is proved to be in bounds, or it is proved not to be and is refused, or it is checked as it runs."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Final

from bitlathe.analysis.accesses import Access, Scope, accesses, own_accesses
from bitlathe.errors import KernelError
from bitlathe.ir.builder import array, loop_variable
from bitlathe.ir.expr import Buffer, Const, Expr, Fold, Load, Memory, Op, Reduce, Size, Var, lift, pick
from bitlathe.ir.printer import show
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import Allocate, Block, For, If, LoopKind, Print, Source, Stmt, Store, While
from bitlathe.ir.types import boolean, i32
from bitlathe.ir.walk import Tree, loads, rewrite, substitute, variables

TRUE: Final = lift(1, boolean)
_REMEDY: Final = "Keep it inside with `if`, a mask or `pad`."


@dataclass(frozen=True, slots=True)
class Check:
    """An access that may be out of bounds. If it ever is, it touches nothing and `flag` becomes positive."""

    flag: Buffer
    text: str
    source: Source | None

    def error(self) -> KernelError:
        return KernelError(f"{self.text} went out of bounds, and was skipped there. {_REMEDY}", self.source)


def inside(place: Load) -> Expr:
    sides = ((index >= 0, index < extent) for index, extent in zip(place.indices, place.buffer.shape, strict=True))
    undecided = (side for pair in sides for side in map(simplify, pair) if side is not TRUE.broadcast(side.lanes))
    return simplify(reduce(operator.and_, undecided, TRUE))


def is_inside(place: Load, scope: Scope) -> bool:
    return scope.example(_strays(place)) is None


def only_if(condition: Expr, tree: Tree, scope: Scope, among: Callable[[Load], bool] = lambda load: True) -> Tree:
    """The tree with `condition` as a mask on each load that could be out of bounds where that does not hold."""
    regardless = loads(condition)

    def masked(expr: Expr) -> Expr:
        if isinstance(expr, Load) and among(expr) and expr not in regardless and not is_inside(expr, scope):
            return with_mask(expr, condition)
        return expr

    return rewrite(tree, masked)


def refuse_strays(block: Block) -> None:
    for access in accesses(block, Scope()):
        found = access.scope.example(_strays(access.place))
        if found and (found.is_general or access.scope.example(access.mask & inside(access.place)) is None):
            shown = (var for var in found.values if isinstance(var, Var) and var in variables(access.place))
            point = ", ".join(sorted(f"{var.name}={found.values[var]}" for var in shown)) if found.is_real else ""
            if found.is_general or not any(isinstance(var, Size) for var in variables(inside(access.place))):
                shape = ", ".join(map(show, access.place.buffer.shape))
                reason = f"{show(access.place)} is outside its shape [{shape}]{f' at {point}' if point else ''}."
                raise KernelError(f"{reason} {_REMEDY}", access.statement.source)


def guarded(tree: Tree, found: Sequence[Access], outer: Scope) -> tuple[Tree, list[tuple[Check, Expr]]]:
    """Mask the accesses that are not proved in bounds. Each gets a check, and an i32 that is positive if it strays."""
    checks: list[tuple[Check, Expr]] = []
    changes: list[dict[Load, Load]] = []

    for access in {access.place: access for access in found if not is_inside(access.place, access.scope)}.values():
        place = reduce(substitute, changes, access.place)  # Its own indices may have been masked.
        strays = _strays(place).cast(i32)
        strays = Fold(Op.MAX, _padded(strays)) if strays.lanes > 1 else strays
        for var, extent in reversed(access.scope.loops[len(outer.loops) :]):
            if var in variables(strays) or not (isinstance(extent, Const) and extent.value > 0):
                strays = Reduce(Op.MAX, var, reduce(substitute, changes, extent), strays)
        checks.append((Check(array("strayed", i32), show(access.place), access.statement.source), strays))
        changes.append({place: with_mask(place, inside(place))})
    return reduce(substitute, changes, tree), checks


def with_checks(block: Block, scope: Scope, checks: list[Check]) -> Block:
    """Put a test before each statement that may go out of bounds, and add it to `checks`. Prints are dropped."""
    result: list[Stmt] = []
    for stmt in block:
        if isinstance(stmt, Print):
            continue
        is_sweep = isinstance(stmt, For) and stmt.kind is LoopKind.BLOCK
        first_test = If(stmt.condition, (), source=stmt.source) if isinstance(stmt, While) else stmt
        found = accesses((stmt,), scope) if is_sweep else list(own_accesses(first_test, scope))
        head, own = guarded(stmt if is_sweep else _head(stmt), found, scope)
        checks += (check for check, _ in own)
        tests = tuple(each for check, strays in own for each in _test(check, strays, is_sweep))
        match stmt, head:
            case For(var, extent, _, body), For() if not is_sweep:
                head = replace(head, body=with_checks(body, scope.over(var, extent), checks))
            case While(_, body), While():
                head = replace(head, body=with_checks(body, scope, checks) + tests)
            case If(condition, then, otherwise), If():
                then = with_checks(then, scope.given(condition), checks)
                head = replace(head, then=then, otherwise=with_checks(otherwise, scope.given(~condition), checks))
        result += (*tests, head)
    return tuple(result)


def _head(stmt: Stmt) -> Stmt:
    if isinstance(stmt, If):
        return replace(stmt, then=(), otherwise=())
    return replace(stmt, body=()) if isinstance(stmt, For | While) else stmt


def _test(check: Check, strays: Expr, is_sweep: bool) -> Block:
    raised = Store(check.flag[()], lift(1, i32))
    if not is_sweep:
        return (If(strays > 0, (raised,)),)
    found, only = array("strays", i32, 1, memory=Memory.SCRATCH), loop_variable("only", 1)
    return (
        Allocate(found),
        For(only, lift(1), LoopKind.BLOCK, (Store(found[only], strays),)),
        If(found[0] > 0, (raised,)),
    )


def _strays(place: Load) -> Expr:
    return ~inside(place) if place.mask is None else place.mask & ~inside(place)


def with_mask(place: Load, mask: Expr) -> Load:
    return Load(place.buffer, place.indices, mask if place.mask is None else place.mask & mask)


def _padded(vector: Expr) -> Expr:
    """A vector padded to a power of two of lanes, by repeating its last."""
    return pick(vector, (min(lane, vector.lanes - 1) for lane in range(1 << (vector.lanes - 1).bit_length())))
