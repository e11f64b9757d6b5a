"""Pairs of accesses that meet at an element, one of them writing it, and whose order therefore matters.

Each access has a *time*: its places in blocks and its loops' variables. A primitive says how it changes times, and isl
looks for a pair whose order would be lost. The loops of a built-in operator are marked independent and taken at their
word. A user's loops are always checked.
"""

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from typing import TypeAlias

from bitlathe.analysis.accesses import Access, Scope, Time, Visit, accesses
from bitlathe.analysis.presburger import example
from bitlathe.ir.builder import twin
from bitlathe.ir.expr import Buffer, Expr, Load, Var, lift
from bitlathe.ir.printer import show
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import Block, For
from bitlathe.ir.types import boolean
from bitlathe.ir.walk import allocated, relocated, substitute, variables

Pair: TypeAlias = tuple[Access, Access]


@dataclass(frozen=True, slots=True)
class Conflict:
    pair: Pair
    points: tuple[dict[str, int], dict[str, int]] | None  # Where they meet. None if it is only that they may.

    def __str__(self) -> str:
        first, second = (
            f"{show(access.place)} is {'updated' if access.combine else 'written' if access.is_write else 'read'}"
            + (f" at {', '.join(f'{name}={value}' for name, value in point.items())}" if point else "")
            for access, point in zip(self.pair, self.points or ({}, {}), strict=True)
        )
        return f"{first} and {second}, which {'are' if self.points else 'may be'} the same element"


def shared_accesses(block: Block, scope: Scope, time: Time = ()) -> list[Access]:
    """A block's accesses to buffers that outlive it. What it allocates is new each time that it runs."""
    private = allocated(*block)
    return [access for access in accesses(block, scope, time) if access.place.buffer not in private]


def reductions_commute(a: Access, b: Access) -> bool:
    """Whether both are updates by one operator. Those commute over the reals, though floats may round differently."""
    return a.combine is not None and a.combine is b.combine


def hazards(earlier: Sequence[Access], later: Sequence[Access]) -> Iterator[Pair]:
    return (
        (a, b) for a, b in product(earlier, later) if a.place.buffer is b.place.buffer and (a.is_write or b.is_write)
    )


def meeting(pair: Pair, outer: Scope, when: Callable[[Time, Time], Expr]) -> Conflict | None:
    """A conflict if the pair can touch one element at times of which `when` holds, in one pass through `outer`."""
    visits = [Visit(access.scope, outer.variables) for access in pair]
    (a_mask, *a), (b_mask, *b) = (v.seen(x.mask, *x.place.indices) for v, x in zip(visits, pair, strict=True))
    times = (
        tuple(v.variables[t] if isinstance(t, Var) else t for t in x.time) for v, x in zip(visits, pair, strict=True)
    )
    same = (first.equals(second) for first, second in zip(a, b, strict=True))
    found = example(when(*times), *visits[0].facts, *visits[1].facts, a_mask, b_mask, *same)
    if found is None or not found.is_real:
        return Conflict(pair, None) if found else None

    def point(visit: Visit, access: Access) -> dict[str, int]:
        used = variables(access.place)
        named = {var: own for var, own in visit.variables.items() if var is not own or var in used}
        return {var.name: found.values.get(own, 0) for var, own in named.items()}

    return Conflict(pair, (point(visits[0], pair[0]), point(visits[1], pair[1])))


def reversal(
    found: Sequence[Access],
    outer: Scope,
    retimed: Callable[[Time], Time],
    commute: Callable[[Access, Access], bool] = reductions_commute,
) -> Conflict | None:
    """A pair whose order would be lost if each access ran at the time that `retimed` gives it."""

    def is_lost(a: Time, b: Time) -> Expr:
        return precedes(a, b) & ~precedes(retimed(a), retimed(b))

    conflicts = (meeting(pair, outer, is_lost) for pair in hazards(found, found) if not commute(*pair))
    return next(filter(None, conflicts), None)


def races(loop: For, outer: Scope, buffers: Collection[Buffer] | None = None) -> Iterator[Conflict]:
    """The conflicts between a loop's iterations, in some buffers or in all."""
    found = shared_accesses(loop.body, outer.over(loop.var, loop.extent), (loop.var,))
    found = [access for access in found if buffers is None or access.place.buffer in buffers]
    found = [*{(access.place, access.scope, access.is_write, access.is_atomic): access for access in found}.values()]
    unordered = (pair for pair in hazards(found, found) if not (pair[0].is_atomic and pair[1].is_atomic))
    pairs = (pair for pair in unordered if not _are_apart(pair, loop.var))
    return filter(None, (meeting(pair, outer, lambda a, b: lift(a[0]) < b[0]) for pair in pairs))


def may_repeat(
    place: Load, scope: Scope, outer: Scope, among: Sequence[Var], changing: Collection[Buffer] = ()
) -> bool:
    """Whether `place` may be one element at two points of `scope` that differ in the variables `among`.

    Both points lie in one pass through the `outer` scope. Unlike `meeting`, it takes equal loads to give equal values,
    unless their buffer is `changing`. So `x[start[0] + i]` is proved not to repeat.
    """
    twins = {var: twin(var) for var in scope.variables[len(outer.loops) :]}
    own = scope.loops[len(outer.loops) :], scope.conditions[len(outer.conditions) :], place
    loops, conditions, other = substitute(relocated(own, {buffer: replace(buffer) for buffer in changing}), twins)
    both = Scope((*scope.loops, *loops), (*scope.conditions, *conditions))
    same = [simplify(a - b).equals(0) for a, b in zip(place.indices, other.indices, strict=True)]
    masks = [each.mask for each in (place, other) if each.mask is not None]
    differ = precedes(tuple(among), tuple(twins[var] for var in among))
    return both.example(reduce(operator.and_, same + masks, differ)) is not None


def _are_apart(pair: Pair, var: Var) -> bool:
    """Whether both have `var` itself as one subscript, so that different iterations never meet. It spares isl."""
    return any(a is b is var for a, b in zip(pair[0].place.indices, pair[1].place.indices, strict=True))


def precedes(a: Time, b: Time) -> Expr:
    ways, equal = list[Expr](), list[Expr]()
    for x, y in zip(a, b, strict=False):
        if not (isinstance(x, int) and isinstance(y, int)):
            ways.append(reduce(operator.and_, equal, lift(x) < y))
            equal.append(lift(x).equals(y))
        elif x != y:
            ways += [reduce(operator.and_, equal, lift(1, boolean))] if x < y else []
            break
    return reduce(operator.or_, ways, lift(0, boolean))
