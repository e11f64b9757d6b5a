"""Primitives that change the shape of a loop nest."""

from dataclasses import replace
from itertools import pairwise
from typing import Literal

from bitlathe.analysis.accesses import Time
from bitlathe.analysis.dependences import reversal, shared_accesses
from bitlathe.ir.affine import bounds
from bitlathe.ir.builder import counter, loop_variable, twin
from bitlathe.ir.expr import Expr, Var, ceil_div, lift, maximum
from bitlathe.ir.printer import show
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import Allocate, Block, For, If, Kernel, Let, LoopKind, Stmt
from bitlathe.ir.walk import loads, substitute, variables, walk
from bitlathe.schedule.primitives.edit import Edit, copied, under, with_guards_inside

Tail = Literal["guard", "cut", "perfect"]


def split(
    kernel: Kernel, var: Var, factor: int, tail: Tail = "guard", names: tuple[str, str] | None = None
) -> tuple[Kernel, Var, Var]:
    """Split a loop, and return the outer and inner variables too. The tail is guarded, or cut off as its own loop.

    for i in range(n):        for o in range(ceil(n / factor)):
        body(i)         ->        for j in range(factor):
                                      if o * factor + j < n: body(o * factor + j)
    """
    edit = Edit(kernel, f"split {var.name} by {factor}")
    loop = edit.loop(var)
    if factor < 1:
        edit.refuse("split by 1 or more.")
    edit.require_fixed(loop)
    extent = _count(loop)
    is_whole = simplify(extent % factor) is lift(0)
    if tail == "perfect" and not is_whole and not edit.scope(loop).proves((extent % factor).equals(0)):
        edit.refuse(f'{factor} does not always divide {show(extent)}. Use tail="guard" or tail="cut".', loop)
    count = ceil_div(extent, factor) if tail == "guard" else extent // factor
    outer_name, inner_name = names or (f"{var.name}o", f"{var.name}i")
    outer, inner = counter(outer_name, count), loop_variable(inner_name, factor)
    index = outer * factor + inner
    body = substitute(loop.body, {var: index})
    body = under(index < extent, body) if tail == "guard" and not is_whole else body
    nest: Block = (
        replace(loop, var=outer, extent=count, body=(For(inner, lift(factor), loop.kind, body, loop.source),)),
    )
    if tail == "cut" and not is_whole:
        rest = loop_variable(f"{var.name}_tail", factor)
        body = copied(substitute(loop.body, {var: count * factor + rest}))
        nest += (replace(loop, var=rest, extent=extent % factor, body=body),)
    return edit.replacing(loop, nest).kernel, outer, inner


def fuse(kernel: Kernel, first: Var, second: Var, name: str | None = None) -> tuple[Kernel, Var]:
    """Make one loop of two, of which the first holds the second or is followed by it. Also returns its variable.

    for i in range(m):                                     for i in range(n): a(i)
        for j in range(n):  ->  for f in range(m * n):     for j in range(n): b(j)  ->  for i in range(n):
            body(i, j)              body(f // n, f % n)                                     a(i); b(i)
    """
    edit = Edit(kernel, f"fuse {first.name} and {second.name}")
    a, b = edit.loop(first), edit.loop(second)
    if a.kind is not b.kind:
        edit.refuse(f"one is {a.kind.value} and the other {b.kind.value}. Fuse them first.", a, b)
    edit.require_fixed(a, b)
    edit.require_fixed(b, a)
    if a.body == (b,):
        if first in variables(b.extent):
            edit.refuse("one loop's extent depends on the other.", b)
        both = counter(name or f"{first.name}_{second.name}", extent := _count(a) * _count(b))
        body = substitute(b.body, {first: both // _count(b), second: both % _count(b)})
        return edit.replacing(a, (replace(a, var=both, extent=extent, body=body),)).kernel, both

    between = _between(kernel, a, b)
    if between is None or not all(isinstance(stmt, Allocate) for stmt in between):
        edit.refuse("the first must hold the second and nothing else, or be followed by it.", a, b)
    scope = edit.scope(a)
    if a.extent is not b.extent and not scope.proves(a.extent.equals(b.extent)):
        edit.refuse(f"their extents, {show(a.extent)} and {show(b.extent)}, may differ. Split them alike first.", a, b)
    found = [
        access
        for part, loop in enumerate((a, b))
        for access in shared_accesses(loop.body, scope.over(loop.var, loop.extent), (part, loop.var))
    ]
    edit.forbid(reversal(found, scope, lambda time: (time[1], time[0], *time[2:])))
    both = twin(first, name) if name else first
    fused = replace(a, var=both, body=substitute(a.body + b.body, {first: both, second: both}))
    edit = edit.replacing([a, *between, b], (*between, fused))
    edit.require_independent([both])
    return edit.kernel, both


def reorder(kernel: Kernel, *order: Var) -> Kernel:
    """Put directly nested loops in the given order, outermost first."""
    edit = Edit(kernel, f"reorder {', '.join(var.name for var in order)}")
    loops = [edit.loop(var) for var in order]
    if len(set(order)) != len(order) or not order:
        edit.refuse("name each loop once.")
    outermost = next(node for node in walk(*kernel.body) if node in loops)
    assert isinstance(outermost, For)
    nest = [node for node in walk(*with_guards_inside((outermost,))) if isinstance(node, For) and node.var in order]
    for outer, inner in pairwise(nest):
        if outer.body != (inner,):
            edit.refuse("each loop must hold the next and nothing else. Use fission, or name those between.", outer)
    if len(nest) != len(order):
        edit.refuse("each loop must hold the next and nothing else.", *loops)
    for loop in nest:
        edit.require_fixed(loop, outermost)
        if not variables(loop.extent).isdisjoint(order):
            edit.refuse("one loop's extent depends on another.", loop)

    is_trusted, old = all(loop.kind is LoopKind.INDEPENDENT for loop in nest), [loop.var for loop in nest]
    body = nest[-1].body
    if not is_trusted:
        scope = inner_scope = edit.scope(outermost)
        for loop in nest:
            inner_scope = inner_scope.over(loop.var, loop.extent)

        def retimed(time: Time) -> Time:
            return (*(time[old.index(var)] for var in order), *time[len(old) :])

        edit.forbid(reversal(shared_accesses(body, inner_scope, tuple(old)), scope, retimed))
    for var in reversed(order):
        body = (replace(nest[old.index(var)], body=body),)
    edit = edit.replacing(outermost, body)
    edit.require_independent(() if is_trusted else order)
    return edit.kernel


def fission(kernel: Kernel, var: Var, after: int = 1) -> Kernel:
    """Cut a loop in two, with any loops and guards that it holds alone. The second part keeps their variables.

    for i in range(n):        for i2 in range(n):
        a(i)            ->        a(i2)
        b(i)                  for i in range(n):
                                  b(i)
    """
    edit = Edit(kernel, f"cut {var.name} in two")
    loop = edit.loop(var)
    scope = inner_scope = edit.scope(loop)
    layers: list[For | If] = []
    body: Block = (loop,)
    while len(body) == 1 and _is_layer(layer := body[0]) and isinstance(layer, For | If):
        edit.require_fixed(layer, loop)
        layers.append(layer)
        if isinstance(layer, For):
            inner_scope, body = inner_scope.over(layer.var, layer.extent), layer.body
        else:
            inner_scope, body = inner_scope.given(layer.condition), layer.then
    ends = [position + 1 for position, stmt in enumerate(body) if not isinstance(stmt, Allocate)]
    if not 0 < after < len(ends):
        edit.refuse(f"it has {len(ends)} statement{'s' * (len(ends) != 1)}, so none follows the first {after}.", loop)
    cut = ends[after - 1]
    used = {load.buffer for load in loads(*body[:cut])}
    moved = tuple(stmt for stmt in body[:cut] if isinstance(stmt, Allocate) and stmt.buffer not in used)
    first, second = tuple(stmt for stmt in body[:cut] if stmt not in moved), moved + body[cut:]
    needed = {load.buffer for load in loads(*second)} | variables(*second)
    for stmt in first:
        if isinstance(stmt, Allocate) and stmt.buffer in needed:
            edit.refuse(f"both parts use {stmt.buffer.name}. Lift it out of {var.name} with expand=True.", stmt)
        if isinstance(stmt, Let) and stmt.var in needed:
            edit.refuse(f"both parts use {stmt.var.name}. Use fission before vectorize.", stmt)

    outer = tuple(layer.var for layer in layers if isinstance(layer, For))
    found = [
        a for part, block in enumerate((first, second)) for a in shared_accesses(block, inner_scope, (*outer, part))
    ]
    edit.forbid(reversal(found, scope, lambda time: (time[len(outer)], *time)))
    for layer in reversed(layers):
        first, second = (
            (replace(layer, body=part),) if isinstance(layer, For) else under(layer.condition, part)
            for part in (first, second)
        )
    return edit.replacing(loop, copied(first) + second).kernel


def _is_layer(stmt: Stmt) -> bool:
    return stmt.kind is not LoopKind.BLOCK if isinstance(stmt, For) else isinstance(stmt, If) and not stmt.otherwise


def _count(loop: For) -> Expr:
    return loop.extent if bounds(loop.extent).low >= 0 else maximum(loop.extent, 0)


def _between(kernel: Kernel, a: Stmt, b: Stmt) -> Block | None:
    """The statements between `a` and `b`, or None unless they are in one block, in this order."""
    blocks = [kernel.body, *(field for node in walk(*kernel.body) for field in node.fields if type(field) is tuple)]
    block = next(block for block in blocks if any(stmt is a for stmt in block))
    later = block[block.index(a) + 1 :]
    return later[: later.index(b)] if b in later else None
