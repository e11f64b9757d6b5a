"""Users' own kernels in a graph. No other pass sees them: each works on the stretches between.

Elementwise work next to one moves inside it, into its loads as a prologue or into its stores as an epilogue.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Final

from bitlathe.analysis.access_patterns import operations
from bitlathe.analysis.accesses import Scope, accesses
from bitlathe.analysis.bounds_checks import with_mask
from bitlathe.backends.cpu.custom import launches
from bitlathe.backends.cpu.loops import ByRule
from bitlathe.graph.fusion.groups import Grouped
from bitlathe.graph.graph import Graph, KernelCall, Operation, reads
from bitlathe.graph.weights import Weights
from bitlathe.ir.affine import bounds
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import Buffer, Call, Expr, Load, Var, lift, select
from bitlathe.ir.stmt import Stmt, Store
from bitlathe.ir.walk import Tree, loads, rewrite, substitute
from bitlathe.schedule.primitives.replace import Unspelled
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu

_CHEAP_OPERATIONS: Final = 4  # A prologue of no more than these is worth repeating for each load.


def stretches_of(graph: Graph, fuse: Callable[[Graph], Graph]) -> list[Graph]:
    """The operations before each call and after the last. Each has as its temporaries only what no other part uses."""
    ends = pairwise([0, *(call.position for call in graph.calls), len(graph.operations)])
    parts = [graph.operations[start:end] for start, end in ends]
    users = Counter(buffer for part in parts for buffer in {b for op in part for b in (*reads(op), op.output)})
    crossing = {b for b, count in users.items() if count > 1}.union(*(call.touches for call in graph.calls))
    return [fuse(Graph(part, graph.temporaries - crossing)) for part in parts]


def group_around_calls(
    graph: Graph, target: Cpu | Gpu, fuse: Callable[[Graph], Graph], group: Callable[..., Grouped]
) -> Grouped:
    stretches = stretches_of(graph, fuse)
    fuser = _Fuser(stretches, list(graph.calls), graph.temporaries)
    for number in range(len(graph.calls)):
        fuser.take_epilogues(number)
        fuser.take_prologues(number)

    result = Grouped([], set(graph.temporaries), {})
    for stretch, call in zip(stretches, [*fuser.calls, None], strict=True):
        grouped = group(stretch, target, result.weights)
        result.groups.extend(grouped.groups)
        result.temporaries.update(grouped.temporaries)
        if call:
            body = rewrite(call.body, lambda expr: _spelled(expr, target))
            own, between = launches(call.name, Weights(result.weights, target).decoded(body))
            result.groups.extend([*map(ByRule, call.copies), *own])
            result.temporaries.update(between)
    return result


class _Fuser:
    """Stretch n comes before call n. Nothing is written twice, so a value can be computed later."""

    def __init__(self, stretches: list[Graph], calls: list[KernelCall], temporaries: set[Buffer]) -> None:
        self.stretches, self.calls, self.temporaries = [each.operations for each in stretches], calls, temporaries

    def take_prologues(self, number: int) -> None:
        for stretch in self.stretches[: number + 1]:
            for producer in [op for op in reversed(stretch) if isinstance(op, Compute) and self._is_plain(op)]:
                call, buffer = self.calls[number], producer.output
                is_only_reader = self._readers(buffer) == [call] and buffer in self.temporaries
                is_copied = any(buffer in reads(copy) for copy in call.copies)
                if (
                    is_only_reader
                    and not is_copied
                    and (operations(producer.value) <= _CHEAP_OPERATIONS or _reads_once(call, buffer))
                ):
                    self.calls[number] = replace(call, body=_with_prologue(call.body, producer))
                    stretch[:] = [operation for operation in stretch if operation is not producer]

    def take_epilogues(self, number: int) -> None:
        following = self.stretches[number + 1]
        for reader in [op for op in following if isinstance(op, Compute) and self._is_plain(op)]:
            call = self.calls[number]
            unready = {*call.writes, *(operation.output for operation in following)}
            match [access for access in loads(reader.value) if access.buffer in unready]:
                case [Load(buffer, indices, None) as access] if (
                    (indices, buffer.shape) == (reader.axes, reader.shape)
                    and buffer in self.temporaries
                    and _only_stores(call, buffer)
                    and self._readers(buffer, besides=call) == [reader]
                ):
                    self.calls[number] = replace(call, body=_with_epilogue(call.body, reader, access))
                    following[:] = [operation for operation in following if operation is not reader]

    def _readers(self, buffer: Buffer, besides: object = None) -> list[Operation | KernelCall]:
        operations = (op for stretch in self.stretches for op in stretch if buffer in reads(op))
        return [*operations, *(call for call in self.calls if buffer in call.touches and call is not besides)]

    @staticmethod
    def _is_plain(operation: Compute) -> bool:
        is_packed = any(load.buffer.format for load in loads(operation.place, operation.value))
        is_whole = (operation.place.indices, operation.shape) == (operation.axes, operation.output.shape)
        return is_whole and not operation.reduces and not is_packed


def _reads_once(call: KernelCall, buffer: Buffer) -> bool:
    """About once, counting the lanes that a mask turns off."""
    found = (access for access in accesses(call.body, Scope()) if access.place.buffer is buffer)
    count = sum(a.place.lanes * math.prod(bounds(extent).high for _, extent in a.scope.loops) for a in found)
    return count < 2 * math.prod(buffer.extents)


def _only_stores(call: KernelCall, buffer: Buffer) -> bool:
    found = [access for access in accesses(call.body, Scope()) if access.place.buffer is buffer]
    is_new = all(copy.output is not buffer for copy in call.copies)
    return is_new and bool(found) and all(access.is_write and not access.combine for access in found)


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


def _spelled(expr: Expr, target: Cpu | Gpu) -> Expr:
    if isinstance(expr, Call) and isinstance(expr.intrinsic, Unspelled):
        return expr.intrinsic.spelling(target)(*expr.operands)
    return expr
