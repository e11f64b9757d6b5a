"""Handing a nest of loops over to the back end, as one store to a whole block."""

from dataclasses import replace

from bitlathe.analysis.accesses import Scope
from bitlathe.analysis.dependences import may_repeat
from bitlathe.ir.builder import nested
from bitlathe.ir.expr import Const, Expr, Var, lift
from bitlathe.ir.printer import show
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import Block, If, Kernel, LoopKind, Store
from bitlathe.ir.walk import loads, substitute, variables
from bitlathe.schedule.primitives.edit import Edit, copied
from bitlathe.schedule.sweeps import directly_nested, terms_of
from bitlathe.schedule.whole_tiles import trim_loops


def block(kernel: Kernel, var: Var) -> Kernel:
    """Make a loop and those inside it a store to a block, which the back end schedules as it does a kernel's own.

    for i in range(m):
        for k in range(n):             ->  y[0:m] += sum(x[0:m, k] for k in range(n))
            y[i] += x[i, k]
    """
    edit = Edit(kernel, f"make {var.name} a block")
    loop = edit.loop(var)
    nest, body = directly_nested(simplify(trim_loops((loop,))), LoopKind.SERIAL)
    loops, store = {each.var: each.extent for each in nest}, body[0] if len(body) == 1 else None
    if not isinstance(store, Store) or store.place.lanes > 1 or variables(store.place).isdisjoint(loops):
        edit.refuse("it takes plain loops around one store to an array, with no guards but those of splits.", loop)
    if not variables(*loops.values()).isdisjoint(loops):
        edit.refuse("one loop's extent depends on another.", loop)
    if any(load.buffer is store.place.buffer for load in loads(store.value, *store.place.children, *loops.values())):
        edit.refuse(f"{store.place.buffer.name} is read as it is written. Stage it first.", store)
    outer, axes = edit.scope(loop), [each for each in loops if each in variables(store.place)]
    inner = replace(outer, loops=(*outer.loops, *loops.items()))
    if (len(axes) < len(loops) and not store.combine) or may_repeat(store.place, inner, outer, axes):
        edit.refuse(f"{show(store.place)} may be one element at two points of the block.", store)
    terms = terms_of(store, loops)
    sweep = nested(terms.domain.items(), LoopKind.BLOCK, (replace(store, value=terms.value),))
    return edit.replacing(loop, _with_fixed_shapes(sweep, [*loops.values()], outer)).kernel


def _with_fixed_shapes(sweep: Block, extents: list[Expr], scope: Scope) -> Block:
    """The short tile that a split leaves at the end gets a copy of its own, so that both have constant extents."""
    for tile in (var for var in scope.variables if {var} in map(variables, extents)):
        if isinstance(count := dict(scope.loops)[tile], Const):
            extent = next(each for each in extents if variables(each) == {tile})
            whole, short = (simplify(substitute(extent, {tile: at})) for at in (lift(0), count - 1))
            if not loads(extent) and scope.given(tile < count - 1).proves(extent.equals(whole)):
                others = [each for each in extents if each is not extent]
                arms = (_with_fixed_shapes(substitute(sweep, {extent: n}), others, scope) for n in (whole, short))
                then, otherwise = map(copied, arms)
                return (If(tile < count - 1, then, otherwise),)
    return sweep
