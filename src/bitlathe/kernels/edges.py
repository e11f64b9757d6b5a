"""A guard or a mask at an array's edge should cost nothing in the tiles that are whole."""

import math
import operator
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import reduce

from bitlathe.dsl.accesses import Scope, statements
from bitlathe.dsl.bounds import TRUE
from bitlathe.ir.affine import Sum, bounds, may_wrap
from bitlathe.ir.expr import Binary, Const, Expr, Op, Size, Var, minimum
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import Block, For, If, Let, LoopKind, Stmt, Store, While
from bitlathe.ir.types import i64
from bitlathe.ir.walk import allocated, loads, rewrite, substitute, variables, walk


def trim_loops(block: Block) -> Block:
    """A loop ends where a guard would skip all the rest of it."""
    return rewrite(block, statement=lambda s: _trimmed(s) if isinstance(s, For) and s.kind is LoopKind.SERIAL else s)


def specialise_whole_tiles(block: Block, bound: Collection[Var] = ()) -> Block:
    """As soon as the loops decide that a tile is whole, it takes a copy of the code without the tests."""
    sweeps = {n for each in walk(*block) if isinstance(each, For) and each.kind is LoopKind.BLOCK for n in walk(each)}
    plain = [stmt for stmt, _, _ in statements(block, Scope()) if stmt not in sweeps]
    inner = {stmt.var for stmt in plain if isinstance(stmt, For) and stmt.kind is LoopKind.UNROLLED}
    edges = [edge for stmt in plain if isinstance(stmt, If | Store) for edge in _edges(stmt)]
    if whole := _whole(edges, inner, bound):
        return (If(whole[0], specialise_whole_tiles(simplify(substitute(block, whole[1])), bound), block),)
    return tuple(_inside(stmt, bound) for stmt in block)


def _inside(stmt: Stmt, bound: Collection[Var]) -> Stmt:
    match stmt:
        case For(kind=LoopKind.BLOCK):
            axes = {node.var for node in walk(stmt) if isinstance(node, For)}
            (store,) = (node for node in walk(stmt) if isinstance(node, Store))
            whole = _whole([*_edges(store)], axes, bound)
            return If(whole[0], simplify(substitute((stmt,), whole[1])), (stmt,)) if whole else stmt
        case For(var, kind=kind, body=body) if kind is not LoopKind.UNROLLED:
            return replace(stmt, body=specialise_whole_tiles(body, {*bound, var}))
        case While(body=body):
            return replace(stmt, body=specialise_whole_tiles(body, bound))
        case If(_, then, otherwise):
            then, otherwise = (tuple(_inside(each, bound) for each in arm) for arm in (then, otherwise))
            return replace(stmt, then=then, otherwise=otherwise)
    return stmt


def _whole(edges: list[Binary], inner: Collection[Var], bound: Collection[Var]) -> tuple[Expr, dict[Expr, Expr]] | None:
    """The condition that some edges hold at every inner point, and what they then are."""
    worst = {edge: _without(_slack(edge), inner, is_worst=True) for edge in edges}
    decided = {
        edge: simplify(slack.expression() >= 0)
        for edge, slack in worst.items()
        if slack and slack != _slack(edge) and all(v in bound or isinstance(v, Size) for v in variables(*slack.terms))
    }
    decided = {edge: holds for edge, holds in decided.items() if not isinstance(holds, Const)}
    if not decided:
        return None
    return reduce(operator.and_, dict.fromkeys(decided.values())), {
        edge: TRUE.broadcast(edge.lanes) for edge in decided
    }


def _trimmed(loop: For) -> Stmt:
    own, inner = allocated(loop), {node.var for node in walk(*loop.body) if isinstance(node, For | Let)}
    found = [(s, scope) for s, scope, _ in statements(loop.body, Scope()) if isinstance(s, Store)]
    guards = [
        {edge for test in (*scope.conditions, store.place.mask) if test is not None for edge in _conjuncts(test)}
        for store, scope in found
        if store.place.buffer not in own
    ]
    limits = [{edge: _limit(edge, loop.var, inner) for edge in some} for some in guards]
    common = [
        limit
        for limit in (limits[0].values() if limits else ())
        if limit is not None and all(limit in each.values() for each in limits)
    ]
    met = {edge: TRUE for each in limits for edge, limit in each.items() if limit in common and _is_scalar(edge, inner)}
    return (
        replace(loop, extent=reduce(minimum, common, loop.extent), body=substitute(loop.body, met)) if common else loop
    )


def _limit(edge: Binary, var: Var, inner: Collection[Var]) -> Expr | None:
    """The least value of a variable from which the edge holds at no inner point."""
    best = _without(_slack(edge), inner, is_worst=False)
    weight = best.terms.get(var, 0) if best else 0
    if not best or weight >= 0 or var in variables(rest := (best + Sum({var: -weight})).expression()):
        return None
    return simplify(rest // -weight + 1)


def _is_scalar(edge: Binary, inner: Collection[Var]) -> bool:
    return edge.lanes == 1 and variables(edge).isdisjoint(inner)


def _edges(stmt: If | Store) -> Iterator[Binary]:
    tests = [stmt.condition] if isinstance(stmt, If) else [load.mask for load in loads(stmt)]
    return (edge for test in tests if test is not None for edge in _conjuncts(test))


def _conjuncts(test: Expr) -> Iterator[Binary]:
    """Those that compare indices."""
    match test:
        case Binary(Op.AND, a, b):
            yield from (*_conjuncts(a), *_conjuncts(b))
        case Binary(Op.LT | Op.LE, a, b) if a.dtype.scalar == i64 and not loads(test) and not may_wrap(a - b):
            yield test


def _slack(edge: Binary) -> Sum:
    """The edge holds where this is not negative."""
    return Sum.of(edge.b - edge.a - int(edge.op is Op.LT))


def _without(slack: Sum, inner: Collection[Var], is_worst: bool) -> Sum | None:
    """At the end of each term's range over the inner variables and the lanes. None if one has no end."""
    for term, weight in slack.terms.items():
        if term.lanes > 1 or not variables(term).isdisjoint(inner):
            end = bounds(term)[(weight > 0) != is_worst]
            if math.isinf(end):
                return None
            slack = slack + Sum({term: -weight}, weight * int(end))
    return slack
