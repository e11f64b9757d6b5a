"""In a user's kernel, a guard or a mask at an array's edge should cost nothing in the tiles that are whole."""

import operator
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import reduce
from typing import TypeGuard

from bitlathe.analysis.accesses import Scope, statements
from bitlathe.analysis.bounds_checks import TRUE, inside
from bitlathe.analysis.edges import edges_in, is_exact, slack
from bitlathe.ir.affine import lane_stride
from bitlathe.ir.expr import (
    Binary,
    Call,
    Const,
    Expr,
    Fold,
    Load,
    Memory,
    Node,
    Pick,
    Size,
    Var,
    binary,
    lift,
    minimum,
    select,
)
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import Block, For, If, Let, LoopKind, Stmt, Store, While
from bitlathe.ir.walk import allocated, loads, rewrite, substitute, variables, walk


def trim_loops(block: Block) -> Block:
    """A loop ends where a guard would skip all the rest of it."""
    return rewrite(block, statement=lambda s: _trimmed(s) if isinstance(s, For) and s.kind is LoopKind.SERIAL else s)


def specialise_whole_tiles(block: Block, bound: Collection[Var]) -> Block:
    """As soon as the loops decide that a tile is whole, it takes a copy of the code without the tests."""
    sweeps = _in_sweeps(block)
    plain = [stmt for stmt, _, _ in statements(block, Scope()) if stmt not in sweeps]
    inner = {stmt.var for stmt in plain if isinstance(stmt, For) and stmt.kind is LoopKind.UNROLLED}
    edges = [edge for stmt in plain if isinstance(stmt, If | Store) for edge in _edges(stmt)]
    if whole := _whole(edges, inner, bound):
        return (If(whole[0], specialise_whole_tiles(simplify(substitute(block, whole[1])), bound), block),)
    return tuple(_inside(stmt, bound) for stmt in block)


def blend_local_masks(block: Block) -> Block:
    """A task's own memory can be read and written whole, which is far quicker, and lets registers stay registers."""

    def is_whole(expr: Expr) -> TypeGuard[Load]:
        if not isinstance(expr, Load) or expr.buffer.memory is Memory.GLOBAL:
            return False
        return expr.lanes > 1 and expr.mask is not None and inside(expr) is TRUE

    def blended(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, Store) or stmt in sweeps:
            return stmt
        place, value = stmt.place, stmt.value
        # Lanes that the store leaves out need not be zero, unless they move.
        unused = None if any(isinstance(node, Fold | Pick | Call) for node in walk(value)) else place.mask

        def read(expr: Expr) -> Expr:
            if not is_whole(expr) or expr.mask is None:
                return expr
            whole = expr.buffer[expr.indices].broadcast(expr.lanes)
            return whole if expr.mask is unused else select(expr.mask, whole, lift(0, expr.dtype))

        value = rewrite(value, read)
        is_run = lane_stride(simplify(place.buffer.offset(place.indices)))  # Lanes that it leaves out are its own.
        if not is_whole(place) or place.mask is None or not is_run or is_run[1] != 1:
            return replace(stmt, value=value)
        whole = place.buffer[place.indices]
        value = value if stmt.combine is None else binary(stmt.combine, whole, value)
        return Store(whole, select(place.mask, value, whole), source=stmt.source)

    sweeps = _in_sweeps(block)
    return rewrite(block, statement=blended)


def _in_sweeps(block: Block) -> set[Node]:
    """The nodes inside sweeps, whose edges the back end's own rules handle."""
    return {n for each in walk(*block) if isinstance(each, For) and each.kind is LoopKind.BLOCK for n in walk(each)}


def _inside(stmt: Stmt, bound: Collection[Var]) -> Stmt:
    match stmt:
        case For(var, kind=kind, body=body) if kind not in (LoopKind.UNROLLED, LoopKind.BLOCK):
            return replace(stmt, body=specialise_whole_tiles(body, {*bound, var}))
        case While(body=body):
            return replace(stmt, body=specialise_whole_tiles(body, bound))
        case If(_, then, otherwise):
            then, otherwise = (tuple(_inside(each, bound) for each in arm) for arm in (then, otherwise))
            return replace(stmt, then=then, otherwise=otherwise)
    return stmt


def _whole(edges: list[Binary], inner: Collection[Var], bound: Collection[Var]) -> tuple[Expr, dict[Expr, Expr]] | None:
    """The condition that some edges hold at every inner point, and what they then are."""
    worst = {edge: form[1] for edge in edges if not is_exact(edge, inner) and (form := slack(edge, inner))}
    decided = {
        edge: simplify(room >= 0)
        for edge, room in worst.items()
        if all(var in bound or isinstance(var, Size) for var in variables(room))
    }
    decided = {edge: holds for edge, holds in decided.items() if not isinstance(holds, Const)}
    if not decided:
        return None
    met: dict[Expr, Expr] = {edge: TRUE.broadcast(edge.lanes) for edge in decided}
    return reduce(operator.and_, dict.fromkeys(decided.values())), met


def _trimmed(loop: For) -> Stmt:
    own, inner = allocated(loop), {node.var for node in walk(*loop.body) if isinstance(node, For | Let)}

    def limit(edge: Binary, everywhere: bool) -> Expr | None:
        """The first step in which the edge does not hold at every inner point, or holds at none."""
        form = slack(edge, inner, loop.var, everywhere)
        return simplify(form[1] // -form[0] + 1) if form and form[0] < 0 else None

    found = [(stmt, scope) for stmt, scope, _ in statements(loop.body, Scope()) if isinstance(stmt, If | Store)]
    limits = [
        [limit(edge, False) for edge in edges_in(*scope.conditions, stmt.place.mask)]
        for stmt, scope in found
        if isinstance(stmt, Store) and stmt.place.buffer not in own
    ]
    common = [end for some in limits[:1] for end in some if end is not None and all(end in each for each in limits)]
    if not common:
        return loop
    met = {
        edge: TRUE.broadcast(edge.lanes) for stmt, _ in found for edge in _edges(stmt) if limit(edge, True) in common
    }
    return replace(loop, extent=reduce(minimum, dict.fromkeys(common), loop.extent), body=substitute(loop.body, met))


def _edges(stmt: If | Store) -> Iterator[Binary]:
    return edges_in(stmt.condition) if isinstance(stmt, If) else edges_in(*(load.mask for load in loads(stmt)))
