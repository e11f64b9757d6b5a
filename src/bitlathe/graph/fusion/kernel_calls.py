"""Fuse elementwise work into a user's kernel: into its loads as a prologue, or into its stores as an epilogue."""

import math
from dataclasses import replace
from typing import Final

from bitlathe.analysis.access_patterns import nominal, operations
from bitlathe.analysis.accesses import Scope, accesses
from bitlathe.analysis.bounds_checks import with_mask
from bitlathe.graph.graph import Graph, readers_of, writers_of
from bitlathe.graph.kernel_call import KernelCall
from bitlathe.ir.affine import bounds
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import Buffer, Expr, Load, Var, lift, select
from bitlathe.ir.stmt import Stmt, Store
from bitlathe.ir.walk import Tree, loads, rewrite, substitute

_CHEAP_OPERATIONS: Final = 4  # A prologue of no more than these is worth repeating for each load.


def fuse_into_kernels(graph: Graph) -> Graph:
    for call in [operation for operation in graph.operations if isinstance(operation, KernelCall)]:
        while step := not call.is_laid_out and _next_fusion(graph, call):
            absorbed, fused = step
            graph, call = graph.with_changes({id(call): [fused], id(absorbed): []}), fused
    return graph


def _next_fusion(graph: Graph, call: KernelCall) -> tuple[Compute, KernelCall] | None:
    """An operation that the call can take in, and the call with it."""
    touched, written = {*call.reads}, {*call.writes}
    neighbours = [each for each in graph.computes if each.output in touched or not written.isdisjoint(each.reads)]
    if not (candidates := [*filter(_is_plain, neighbours)]):
        return None
    readers, writers = readers_of(graph), writers_of(graph)
    position = next(at for at, operation in enumerate(graph.operations) if operation is call)
    unready = {buffer for operation in graph.operations[position:] for buffer in operation.writes}
    for each in candidates:
        if len(writers[each.output]) > 1:
            continue
        # It moves to the call's place, so it must not pass a write to what it reads, or a read of what it writes.
        (own,) = writers[each.output]
        is_stale = any(own < at <= position for source in each.reads for at in writers[source])
        if is_stale or any(each.output in passed.reads for passed in graph.operations[position : own + 1]):
            continue
        is_prologue = readers[each.output] == [call] and each.output in graph.temporaries
        if is_prologue and (operations(each.value) <= _CHEAP_OPERATIONS or _reads_once(call, each.output)):
            return each, replace(call, body=_with_prologue(call.body, each))
        match [access for access in loads(each.value) if access.buffer in unready]:
            case [Load(buffer, indices, None) as access] if (
                (indices, buffer.shape, writers[buffer]) == (each.axes, each.shape, [position])
                and buffer in graph.temporaries
                and readers[buffer] == [call, each]
                and _only_stores(call, buffer)
            ):
                return each, replace(call, body=_with_epilogue(call.body, each, access))
    return None


def _is_plain(operation: Compute) -> bool:
    is_packed = any(load.buffer.format for load in loads(operation.place, operation.value))
    is_whole = (operation.place.indices, operation.shape) == (operation.axes, operation.output.shape)
    return is_whole and not operation.reduces and not is_packed


def _reads_once(call: KernelCall, buffer: Buffer) -> bool:
    """Whether the call reads each element of `buffer` about once, counting the lanes that a mask turns off."""
    found = (access for access in accesses(call.body, Scope()) if access.place.buffer is buffer)
    count = sum(a.place.lanes * math.prod(_most(extent) for _, extent in a.scope.loops) for a in found)
    return count < 2 * math.prod(map(_most, buffer.shape))


def _most(extent: Expr) -> float:
    """An extent's upper bound, or its nominal value if a symbolic size leaves it with none."""
    return high if (high := bounds(extent).high) < math.inf else nominal(extent)


def _only_stores(call: KernelCall, buffer: Buffer) -> bool:
    found = [access for access in accesses(call.body, Scope()) if access.place.buffer is buffer]
    return bool(found) and all(access.is_write and not access.combine for access in found)


def _with_prologue(tree: Tree, producer: Compute) -> Tree:
    def produced(expr: Expr) -> Expr:
        if not (isinstance(expr, Load) and expr.buffer is producer.output):
            return expr
        value = _masked(producer.at(*expr.indices)[1], expr.mask)
        return (value if expr.mask is None else select(expr.mask, value, lift(0, value.dtype))).broadcast(expr.lanes)

    return rewrite(tree, produced)


def _with_epilogue(tree: Tree, reader: Compute, access: Load) -> Tree:
    def finished(stmt: Stmt) -> Stmt:
        if not (isinstance(stmt, Store) and stmt.place.buffer is access.buffer):
            return stmt
        stored, mask = Var("stored", access.dtype), stmt.place.mask
        value = _masked(substitute(reader.value, {access: stored}), mask)
        value = substitute(value, {stored: stmt.value, **dict(zip(reader.axes, stmt.place.indices, strict=True))})
        return replace(stmt, place=Load(reader.output, stmt.place.indices, mask), value=value)

    return rewrite(tree, statement=finished)


def _masked(value: Expr, mask: Expr | None) -> Expr:
    if mask is None:
        return value
    return rewrite(value, lambda expr: with_mask(expr, mask) if isinstance(expr, Load) and expr.indices else expr)
