"""Take guards and masks out of the steps of a loop that do not need them.

for i in range(n):                     for i in range(first, end):
    y[i] = x[i - 1] where i >= 1   ->      y[i] = x[i - 1]
                                       for i in the other steps:
                                           y[i] = x[i - 1] where i >= 1
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from bitlathe.analysis.edges import edges_in, is_exact, slack
from bitlathe.ir.builder import loop_variable
from bitlathe.ir.expr import Binary, Const, Expr, Var, ceil_div, lift, maximum, minimum, select
from bitlathe.ir.simplify import recombined, simplify
from bitlathe.ir.stmt import Block, For, If, Let, LoopKind, Store
from bitlathe.ir.types import boolean
from bitlathe.ir.walk import loads, substitute, walk


@dataclass(frozen=True, slots=True)
class _Negative:
    """A condition holds, in all lanes and inner steps, wherever `weight * variable + rest` is negative."""

    weight: int
    rest: Expr


def partition(loop: For) -> Block:
    """Split a loop into the steps that need no masks, and the others.

    Stores' masks go first: a masked store is slow, and loads' masks may never all hold at once, as in a concatenation.
    """
    loop = _trimmed(loop)
    stores = (node.place.mask for node in walk(*loop.body) if isinstance(node, Store))
    inner, edges = _divided(loop, stores)
    inner, nearer_edges = _divided(inner, (load.mask for load in loads(*inner.body)))
    return (inner, *nearer_edges, *edges)


def _trimmed(loop: For) -> For:
    """A loop stops where a guard around its whole body does."""
    match loop.body:
        case (If(Binary() as edge, then, ()),) if edge in edges_in(edge) and is_exact(edge, _inner(loop), loop.var):
            form = _as_negative(edge, loop)
            if form and form.weight >= 0:
                return _trimmed(replace(loop, extent=_steps(loop, [form])[1], body=then))
    return loop


def _divided(loop: For, masks: Iterable[Expr | None]) -> tuple[For, Block]:
    """The loop over the steps where the masks hold, and one over the others if there are any."""
    found = ((edge, _as_negative(edge, loop)) for edge in dict.fromkeys(edges_in(*masks)))
    # Only independent steps may be put off until after later ones.
    forms = {c: form for c, form in found if form and (form.weight >= 0 or loop.kind is LoopKind.INDEPENDENT)}
    if not forms:
        return loop, ()
    first, end = _steps(loop, forms.values())
    inside, outside = simplify((end - first, loop.extent - (end - first)))
    body = simplify(recombined(substitute(loop.body, {c: lift(1, boolean).broadcast(c.lanes) for c in forms})))
    step, edge = loop_variable(loop.var.name, inside), loop_variable("edge", outside)
    edges = For(edge, outside, loop.kind, (Let(loop.var, select(edge < first, edge, edge + inside)), *loop.body))
    if first is lift(0) and outside is lift(1) and isinstance(inside, Const):  # Its masks are then constants.
        edges = replace(edges, body=simplify(substitute(loop.body, {loop.var: inside})))
    if first is lift(0):
        return replace(loop, extent=inside, body=body), (edges,)
    return For(step, inside, loop.kind, (Let(loop.var, first + step), *body)), (edges,)


def _as_negative(edge: Binary, loop: For) -> _Negative | None:
    form = slack(edge, _inner(loop), loop.var)
    return _Negative(-form[0], simplify(-1 - form[1])) if form else None


def _inner(loop: For) -> set[Var]:
    return {node.var for node in walk(*loop.body) if isinstance(node, For | Let)}


def _steps(loop: For, forms: Iterable[_Negative]) -> tuple[Expr, Expr]:
    """The first step in which all the conditions hold, and the step after the last."""
    first, end = lift(0), loop.extent
    for form in forms:
        if form.weight > 0:
            end = minimum(end, ceil_div(-form.rest, form.weight))
        elif form.weight < 0:
            first = maximum(first, form.rest // -form.weight + 1)
        else:
            end = minimum(end, select(form.rest < 0, loop.extent, 0))
    first = lift(0) if first is lift(0) else simplify(minimum(first, loop.extent))
    return first, simplify(maximum(first, end))
