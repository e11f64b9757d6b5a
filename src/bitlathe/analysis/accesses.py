"""Every access under a block: what it touches, what is known where it stands, and when it runs."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Final, TypeAlias

from bitlathe.analysis.presburger import Example, Unknown, example
from bitlathe.ir.builder import twin
from bitlathe.ir.expr import (
    Binary,
    Broadcast,
    Cast,
    Const,
    Expr,
    Interval,
    Iota,
    Load,
    Op,
    Reduce,
    Select,
    Size,
    Var,
    lift,
)
from bitlathe.ir.stmt import Block, For, If, Let, Print, Stmt, Store, While
from bitlathe.ir.types import boolean, i64
from bitlathe.ir.walk import atomic_element

# An access's places in blocks and its loops' variables, outermost first. Times sort in the order of execution.
Time: TypeAlias = tuple[Expr | int, ...]

_ANY_WORD: Final = Interval(-(1 << 63), (1 << 63) - 1)


@dataclass(frozen=True, slots=True)
class Scope:
    loops: tuple[tuple[Var, Expr], ...] = ()  # Each with its extent.
    conditions: tuple[Expr, ...] = ()

    @property
    def variables(self) -> tuple[Var, ...]:
        return tuple(var for var, _ in self.loops)

    def over(self, var: Var, extent: Expr) -> "Scope":
        return replace(self, loops=(*self.loops, (var, extent)))

    def given(self, condition: Expr) -> "Scope":
        return replace(self, conditions=(*self.conditions, condition))

    def example(self, condition: Expr) -> Example | None:
        """A point in the scope where a condition holds in some lane. None proves that there is no such point."""
        visit = Visit(self, self.variables)
        return example(*visit.facts, *visit.seen(condition))

    def proves(self, claim: Expr) -> bool:
        return self.example(~claim) is None


class Visit:
    """One pass through a scope, in terms of integers alone. It has its own copy of each variable that is not shared."""

    def __init__(self, scope: Scope, shared: Collection[Var]) -> None:
        self.variables = {var: var if var in shared else twin(var) for var in scope.variables}
        facts = (*(var < extent for var, extent in scope.loops), *scope.conditions)
        self.facts = [seen for fact in facts for seen in self.seen(fact)]

    def seen(self, *exprs: Expr) -> tuple[Expr, ...]:
        """The expressions as one lane has them at one moment. A load is unknown, and may differ at any other."""
        done: dict[Expr, Expr] = {}

        def visit(expr: Expr) -> Expr:
            if expr not in done:
                done[expr] = abstracted(expr)
            return done[expr]

        def abstracted(expr: Expr) -> Expr:
            match expr:
                case Const() | Size():
                    return expr
                case Var() if expr in self.variables:
                    return self.variables[expr]
                case Var(name, dtype, known):
                    return Unknown(name, dtype.scalar, known)
                case Iota(count):
                    return Var("lane", i64, Interval(0, count - 1))
                case Broadcast(source):
                    return visit(source)
                case Binary(op, a, b):
                    return Binary(op, visit(a), visit(b))
                case Select():
                    return Select(*map(visit, expr.fields))
                case Cast(source, to):
                    return Cast(visit(source), to)
            return Unknown("data", expr.dtype.scalar, _ANY_WORD)

        return tuple(map(visit, exprs))


@dataclass(frozen=True, slots=True)
class Access:
    place: Load
    statement: Stmt
    scope: Scope
    time: Time
    is_write: bool = False
    combine: Op | None = None
    is_atomic: bool = False

    @property
    def mask(self) -> Expr:
        return lift(1, boolean) if self.place.mask is None else self.place.mask


def statements(block: Block, scope: Scope, time: Time = ()) -> Iterator[tuple[Stmt, Scope, Time]]:
    """Every statement under a block, with its scope and its time. Parents come first."""
    for position, stmt in enumerate(block):
        now = (*time, position)
        yield stmt, scope, now
        match stmt:
            case For(var, extent, _, body):
                yield from statements(body, scope.over(var, extent), (*now, var))
            case While(_, body):
                yield from statements(body, scope.over(trip := _trip(), Unknown("trips")), (*now, trip))
            case If(condition, then, otherwise):
                yield from statements(then, scope.given(condition), (*now, 0))
                yield from statements(otherwise, scope.given(~condition), (*now, 1))


def accesses(block: Block, scope: Scope, time: Time = ()) -> list[Access]:
    return [access for each in statements(block, scope, time) for access in own_accesses(*each)]


def own_accesses(stmt: Stmt, scope: Scope, time: Time = ()) -> Iterator[Access]:
    """A statement's accesses, without those of its body. A load comes after those that it depends on."""
    read: tuple[Expr, ...] = ()
    when: Time = (*time, -1)
    match stmt:
        case Store(place, value):
            read = (*(child for child in place.children if isinstance(child, Expr)), value)
        case Let(_, expr) | For(_, expr) | If(expr):
            read = (expr,)
        case Print(_, values):
            read = values
        case While(condition):
            read, scope, when = (condition,), scope.over(trip := _trip(), Unknown("trips")), (*time, trip, -1)
    updated = atomic_element(stmt)
    for load, inner in _loads(read, scope, set()):
        yield Access(load, stmt, inner, when, is_write=load is updated, is_atomic=load is updated)
    if isinstance(stmt, Store):
        yield Access(stmt.place, stmt, scope, (*time, 0), True, stmt.combine)


def _trip() -> Var:
    return Var("trip", i64, Interval(0))


def _loads(exprs: Collection[object], scope: Scope, seen: set[Expr]) -> Iterator[tuple[Load, Scope]]:
    for expr in exprs:
        if not isinstance(expr, Expr) or expr in seen:
            continue
        seen.add(expr)
        if isinstance(expr, Reduce):
            yield from _loads([expr.extent], scope, seen)
            yield from _loads([expr.body], scope.over(expr.axis, expr.extent), set(seen))
        else:
            yield from _loads(expr.children, scope, seen)
        if isinstance(expr, Load):
            yield expr, scope
