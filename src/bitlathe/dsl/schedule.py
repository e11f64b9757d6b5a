"""Scheduling primitives. Each names loops by their variables and returns a new kernel, or refuses.

Legality rests on each loop's kind: independent loops may run in any order, serial ones may not.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

from bitlathe.dsl.builder import loop_variable
from bitlathe.dsl.compute import REDUCTIONS, identity
from bitlathe.errors import ScheduleError
from bitlathe.ir.expr import Const, Expr, Fold, Load, Memory, Var, ceil_div, iota, lift, select
from bitlathe.ir.stmt import Allocate, Block, For, If, Kernel, LoopKind, Stmt, Store
from bitlathe.ir.walk import masked, rewrite, substitute, variables, walk


def split(kernel: Kernel, var: Var, factor: int) -> tuple[Kernel, Var, Var]:
    """Also returns the outer and the inner variable.

    for i in range(n):        for o in range(ceil(n / factor)):
        body(i)         ->        for j in range(factor):
                                      if o * factor + j < n: body(o * factor + j)
    """
    loop = find_loop(kernel, var)
    if factor < 1 or loop.kind is LoopKind.PARALLEL:
        raise ScheduleError(f"cannot split {var.name} by {factor}: split by 1 or more, before making a loop parallel.")
    count = ceil_div(loop.extent, factor)
    outer, inner = loop_variable(f"{var.name}o", count), loop_variable(f"{var.name}i", factor)
    index = outer * factor + inner
    body = substitute(loop.body, {var: index})
    if count * factor is not loop.extent:
        body = _guarded(body, index < loop.extent)
    nest = For(outer, count, loop.kind, (For(inner, lift(factor), loop.kind, body),))
    return _replace_loop(kernel, loop, (nest,)), outer, inner


def reorder(kernel: Kernel, *order: Var) -> Kernel:
    """Put directly nested loops in the given order, outermost first."""
    loops = [find_loop(kernel, var) for var in order]
    nest = [node for node in walk(*kernel.body) if isinstance(node, For) and node in loops]
    names = ", ".join(var.name for var in order)
    if len(nest) != len(order) or any(outer.body != (inner,) for outer, inner in pairwise(nest)):
        raise ScheduleError(f"cannot reorder {names}: each loop must hold the next and nothing else.")
    if any(variables(loop.extent) & set(order) for loop in loops):
        raise ScheduleError(f"cannot reorder {names}: one loop's extent depends on another.")
    if any(loop.kind is LoopKind.PARALLEL for loop in loops):
        raise ScheduleError(f"cannot reorder {names}: a parallel loop stays outermost. Reorder first.")
    ordered = [loop for loop in loops if loop.kind is not LoopKind.INDEPENDENT]
    if ordered != [loop for loop in nest if loop in ordered]:
        raise ScheduleError(f"cannot reorder {names}: loops that are not independent must keep their order.")
    body = nest[-1].body
    for loop in reversed(loops):
        body = (replace(loop, body=body),)
    return _replace_loop(kernel, nest[0], body)


def parallel(kernel: Kernel, var: Var) -> Kernel:
    """Make the iterations of the outermost loop tasks for the threads."""
    loop = find_loop(kernel, var)
    if loop.kind is not LoopKind.INDEPENDENT:
        raise ScheduleError(f"cannot run {var.name} in parallel: its iterations are {loop.kind.value}.")
    if kernel.body != (loop,):
        raise ScheduleError(f"cannot run {var.name} in parallel: it is not the outermost loop. Reorder first.")
    return replace(kernel, body=(replace(loop, kind=LoopKind.PARALLEL),))


def vectorize(kernel: Kernel, var: Var) -> Kernel:
    """Make a loop's iterations the lanes of vectors; its guards become masks.

    A serial loop must be a reduction. Its terms are then added as a tree, which can change how floats round.
    """
    loop = find_loop(kernel, var)
    if not isinstance(loop.extent, Const) or int(loop.extent.value).bit_count() != 1:
        raise ScheduleError(f"cannot vectorize {var.name}: its extent is not a constant power of two. Split it first.")
    if any(isinstance(node, Expr) and node.lanes > 1 for node in walk(*loop.body)):
        raise ScheduleError(f"cannot vectorize {var.name}: it already holds vectors.")
    lanes = int(loop.extent.value)
    body = substitute(_widen_registers(loop.body, lanes), {var: iota(lanes)})
    store = _spread_store if loop.kind is LoopKind.INDEPENDENT else _fold_store
    return _replace_loop(kernel, loop, _predicate(body, None, store, var) if lanes > 1 else body)


def find_loop(kernel: Kernel, var: Var) -> For:
    for node in walk(*kernel.body):
        if isinstance(node, For) and node.var is var:
            return node
    raise ScheduleError(f"kernel {kernel.name} has no loop over {var.name}. Use the variables that `split` returned.")


def _replace_loop(kernel: Kernel, loop: For, block: Block) -> Kernel:
    return rewrite(kernel, statement=lambda stmt: block if stmt is loop else stmt)


def _guarded(body: Block, condition: Expr) -> Block:
    """The guard goes inside directly nested loops, so that they can still be reordered."""
    match body:
        case (For() as loop,):
            return (replace(loop, body=_guarded(loop.body, condition)),)
    return (If(condition, body),)


def _widen_registers(body: Block, lanes: int) -> Block:
    """Each lane needs its own copy of what one iteration allocates."""
    local = [node.buffer for node in walk(*body) if isinstance(node, Allocate)]
    wide = {buffer: replace(buffer, dtype=buffer.dtype.vector(lanes)) for buffer in local}
    return rewrite(
        body,
        lambda expr: wide[expr.buffer][expr.indices] if isinstance(expr, Load) and expr.buffer in wide else expr,
        lambda stmt: Allocate(wide[stmt.buffer]) if isinstance(stmt, Allocate) else stmt,
    )


def _predicate(body: Block, mask: Expr | None, store: Callable[[Store, Expr | None, Var], Stmt], var: Var) -> Block:
    result: list[Stmt] = []
    for stmt in body:
        match stmt:
            case If(condition, then, ()) if condition.lanes > 1:
                result += _predicate(then, condition if mask is None else mask & condition, store, var)
            case If(condition, then, ()):
                result.append(If(condition, _predicate(then, mask, store, var)))
            case For(extent=extent) if extent.lanes == 1:
                result.append(replace(stmt, body=_predicate(stmt.body, mask, store, var)))
            case Allocate(buffer) if buffer.memory is Memory.REGISTER:
                result.append(stmt)
            case Store():
                result.append(store(stmt if mask is None else masked(stmt, mask), mask, var))
            case _:
                raise ScheduleError(f"cannot vectorize {var.name}: its lanes would differ in a {type(stmt).__name__}.")
    return tuple(result)


def _spread_store(store: Store, mask: Expr | None, var: Var) -> Stmt:
    if store.place.lanes == 1:
        raise ScheduleError(
            f"cannot vectorize {var.name}: every lane would write one place of {store.place.buffer.name}."
        )
    return store


def _fold_store(store: Store, mask: Expr | None, var: Var) -> Stmt:
    reads_total = any(isinstance(node, Load) and node.buffer is store.place.buffer for node in walk(store.value))
    if store.combine not in REDUCTIONS or store.place.lanes > 1 or store.value.lanes == 1 or reads_total:
        raise ScheduleError(f"cannot vectorize {var.name}: its iterations are serial, and not a plain reduction.")
    terms = store.value if mask is None else select(mask, store.value, identity(store.combine, store.value.dtype))
    return replace(store, value=Fold(store.combine, terms))
