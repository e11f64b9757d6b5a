"""Conditions that keep an index inside an edge, and how much room they leave."""

import math
from collections.abc import Collection, Iterator

from bitlathe.ir.affine import Sum, bounds, conjuncts, may_wrap
from bitlathe.ir.expr import Binary, Expr, Op, Var
from bitlathe.ir.simplify import recombined, simplify
from bitlathe.ir.types import i64
from bitlathe.ir.walk import loads, variables


def edges_in(*tests: Expr | None) -> Iterator[Binary]:
    """The parts of some conditions that compare indices."""
    for part in (part for test in tests if test is not None for part in conjuncts(test)):
        match part:
            case Binary(Op.LT | Op.LE, a, b) if a.dtype.scalar == i64 and not loads(a, b):
                yield from () if any(map(may_wrap, (a, b, _slack(part).expression()))) else (part,)


def slack(
    edge: Binary, inner: Collection[Var], along: Var | None = None, everywhere: bool = True
) -> tuple[int, Expr] | None:
    """`weight` and `rest`. If `weight * along + rest >= 0`, the edge holds in all lanes, whatever the inner variables.

    With `everywhere` false it is a necessary condition instead: where it fails, the edge holds in no lane and for no
    inner variables. None if there is no such form.
    """
    room, moving = _slack(edge), {*inner, along}
    weight, rest = 0, Sum({}, room.constant)
    for term, factor in room.terms.items():
        if term is along:
            weight = factor
        elif term.lanes == 1 and variables(term).isdisjoint(moving):
            rest += Sum({term: factor})
        elif math.isinf(end := bounds(term)[(factor > 0) != everywhere]):
            return None
        else:
            rest += Sum({}, factor * int(end))
    return weight, rest.expression()


def is_exact(edge: Binary, inner: Collection[Var], along: Var | None = None) -> bool:
    """Whether the lanes and the inner variables make no difference to an edge's slack."""
    return slack(edge, inner, along) == slack(edge, inner, along, everywhere=False)


def _slack(edge: Binary) -> Sum:
    return Sum.of(simplify(recombined(edge.b - edge.a - int(edge.op is Op.LT))))
