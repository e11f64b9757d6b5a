"""Loops that are given and not derived, such as a user's kernel, as an operation of a graph."""

from dataclasses import dataclass, replace
from itertools import groupby

from bitlathe.graph.groups import Custom
from bitlathe.ir.expr import Buffer, Call, Expr, Memory
from bitlathe.ir.operation import Operation
from bitlathe.ir.stmt import Allocate, Block, For, LoopKind, Print, Stmt
from bitlathe.ir.walk import allocated, loads, relocated, rewrite, variables, walk, written
from bitlathe.locks import cached_property
from bitlathe.schedule.primitives.replace import Unspelled
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu


@dataclass(frozen=True)
class KernelCall(Operation):
    label: str
    body: Block
    is_laid_out: bool = False  # Whether it runs along the last axis of each array, so that none may be fused away.

    @property
    def name(self) -> str:
        return self.label

    @cached_property
    def pinned(self) -> tuple[Buffer, ...]:
        """The graph's buffers that it reads or writes: one that it writes only in part must keep its other elements."""
        own = set(allocated(*self.body))
        return tuple(dict.fromkeys(load.buffer for load in loads(*self.body) if load.buffer not in own))

    @cached_property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(buffer for buffer in written(*self.body) if buffer in self.pinned)

    @property
    def has_effects(self) -> bool:
        return any(isinstance(node, Print) for node in walk(*self.body))

    def loops(self) -> Block:
        return self.body


def spelled(body: Block, target: Cpu | Gpu) -> Block:
    """With each of a user's own instructions in its spelling for the target."""

    def spell(expr: Expr) -> Expr:
        if isinstance(expr, Call) and isinstance(expr.intrinsic, Unspelled):
            return expr.intrinsic.spelling(target)(*expr.operands)
        return expr

    return rewrite(body, spell)


def launches_of(name: str, body: Block) -> tuple[list[Custom], list[Buffer]]:
    """One launch for each nest of parallel loops and each run between, and the buffers that they share in memory."""
    is_single = not any(map(_is_parallel, body))
    outermost = [stmt for stmt in body if isinstance(stmt, Allocate)]
    lasting = [
        stmt
        for stmt in outermost
        if not is_single or stmt.buffer.memory is Memory.GLOBAL or variables(*stmt.buffer.shape)
    ]
    between = {stmt.buffer: replace(stmt.buffer, memory=Memory.GLOBAL) for stmt in lasting}
    body = relocated(tuple(stmt for stmt in body if stmt not in lasting), between)
    parts = (Custom(name, tuple(run)) for _, run in groupby(body, lambda stmt: _is_parallel(stmt) and stmt))
    return [part for part in parts if part.writes], [*between.values()]


def _is_parallel(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and stmt.kind is LoopKind.PARALLEL
