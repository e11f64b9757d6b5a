"""Prefetch the rows that a loop is about to reach through a list of indices, since no hardware can foresee them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Final

from bitlathe.analysis.access_patterns import step
from bitlathe.ir.affine import bounds
from bitlathe.ir.expr import Iota, Load, Memory, lift, minimum
from bitlathe.ir.stmt import For, LoopKind, Prefetch, Stmt, Store
from bitlathe.ir.walk import Tree, loads, rewrite, substitute, variables
from bitlathe.targets.cpu import Cpu

_AHEAD: Final = 16  # Steps.
_MOST_LINES: Final = 8


def with_rows_prefetched(tree: Tree, cpu: Cpu) -> Tree:
    def with_hints(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, For) or stmt.kind is LoopKind.UNROLLED:
            return stmt
        if not all(isinstance(each, Store) for each in stmt.body):
            return stmt
        hints = [hint for row in loads(*stmt.body) for hint in _hints(row, stmt, cpu)]
        return replace(stmt, body=(*hints, *stmt.body))

    return rewrite(tree, statement=with_hints)


def _hints(row: Load, loop: For, cpu: Cpu) -> Iterator[Prefetch]:
    is_far = row.buffer.memory is Memory.GLOBAL and bounds(row.buffer.nbytes).high > cpu.capacity(1)
    entries = [entry for entry in loads(*row.indices) if loop.var in variables(entry)]
    if not (is_far and row.lanes > 1 and len(entries) == 1 and not row.buffer.format):
        return
    (entry,) = entries
    if (
        entry.lanes > 1
        or entry.mask is not None
        or step(entry, loop.var) != 1
        or loop.var in variables(*entry.indices[:-1])
    ):
        return
    # A hint may be out of bounds, but the index that it is made of is really read.
    later = entry.buffer[*entry.indices[:-1], minimum(entry.indices[-1] + _AHEAD, entry.buffer.shape[-1] - 1)]
    *outer, column = substitute(row.indices, {entry: later, Iota(row.lanes): lift(0)})
    length, line = bounds(row.buffer.shape[-1]).high, cpu.line_bytes // row.dtype.scalar.nbytes
    # All of a short row is fetched at once, which spares each later pass over it a walk of the page tables.
    is_short = length <= _MOST_LINES * line and entry not in loads(row.indices[-1])
    first, count = (lift(0), int(length)) if is_short else (column, row.lanes)
    for offset in sorted({*range(0, count, line), count - 1}):
        yield Prefetch(row.buffer[*outer, first + offset], 0)
