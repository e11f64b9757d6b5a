"""A user's own kernel on a GPU. A program is a block of threads.

What stands outside the loops over threads is run by all of them alike, or by the first if it stores to memory. A
barrier goes wherever a statement may touch what another thread has used since the last one.
"""

import math
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile
from typing import Final

from bitlathe.analysis.accesses import Access, Scope, accesses, own_accesses
from bitlathe.analysis.bounds_checks import TRUE
from bitlathe.analysis.dependences import hazards, meeting
from bitlathe.backends.gpu.blocks import deal_blocks
from bitlathe.backends.gpu.dot.copies import asynchronous_copies
from bitlathe.backends.gpu.dot.match import program_threads
from bitlathe.backends.gpu.dot.tiles import accumulate_in_place, factors_as_tiles
from bitlathe.backends.gpu.launch import Launch
from bitlathe.errors import KernelError
from bitlathe.graph.groups import Custom
from bitlathe.ir.builder import free_parameters, loop_variable
from bitlathe.ir.expr import Buffer, Memory, Var, lift, round_up, static
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import Allocate, Block, For, If, Kernel, Let, LoopKind, Stmt, While
from bitlathe.ir.walk import allocated, loads, relocated, rewrite, substitute, walk, written
from bitlathe.schedule.sweeps import contracted, directly_nested, numbered, outermost
from bitlathe.schedule.whole_tiles import trim_loops
from bitlathe.targets import ptx
from bitlathe.targets.nvidia import RESERVED_SHARED_BYTES, Gpu

_MOST_STAGES: Final = 3  # Iterations whose copies shared memory holds at once, if it has room.
_MOST_THREADS: Final = 1024
_MOST_LOCAL_BYTES: Final = 1 << 19  # Of one thread. What is not in registers goes to its stack.


@lru_cache(maxsize=256)
def custom_launch(custom: Custom, gpu: Gpu) -> Launch:
    programs, body = directly_nested(custom.body, LoopKind.PARALLEL)
    threads, body = _thread_count(body, gpu), simplify(trim_loops(simplify(body)))
    tiled = rewrite(factors_as_tiles(accumulate_in_place(body, gpu), gpu), statement=contracted)
    for stages in range(_MOST_STAGES, 0, -1):
        body, instructions = deal_blocks(asynchronous_copies(tiled, threads, stages), threads, gpu)
        body = _placed(_by_one_thread(body, _uniform(body)))
        if _bytes_of(_allocations(body, is_shared=True), gpu) <= _shared_limit(gpu):
            break
    shared, body = _hoisted(body, gpu)
    body = _Barriers(body).block(body, Scope(), [])[0] if threads > 1 else body

    thread = loop_variable("thread", threads)

    def own_share(stmt: Stmt) -> Stmt:
        if stmt not in teams:
            return stmt
        loops, inside = directly_nested((stmt,), LoopKind.THREADS)
        number, count, numbering = numbered(loops)
        return If(thread < count, substitute(numbering, {number: thread}) + inside)

    teams = _teams(body)
    block, count, numbering = numbered(programs)
    team = For(thread, lift(threads), LoopKind.THREADS, (*shared, *numbering, *rewrite(body, statement=own_share)))
    grid = (For(block, count, LoopKind.PARALLEL, (team,)),)
    kernel = Kernel("custom", free_parameters(grid), grid)
    return Launch(kernel, ", ".join(instructions) or "as written", {"program": {"thread": threads}})


def _teams(body: Block) -> list[For]:
    return outermost(body, LoopKind.THREADS)


def _thread_count(body: Block, gpu: Gpu) -> int:
    most = 1
    for team in _teams(body):
        count = math.prod(static(loop.extent) for loop in directly_nested((team,), LoopKind.THREADS)[0])
        if count > _MOST_THREADS:
            raise KernelError(
                f"this takes {count:,} threads, and a block has {_MOST_THREADS:,}. Split it.", team.source
            )
        most = max(most, count)
    has_blocks = any(isinstance(node, For) and node.kind is LoopKind.BLOCK for node in walk(*body))
    return round_up(max(most, program_threads(body, gpu)), gpu.warp) if has_blocks else most


def _uniform(body: Block) -> set[Buffer]:
    """Registers of which every thread keeps an equal copy."""
    return {buffer for buffer in allocated(*body) if buffer.memory is Memory.REGISTER} - set(written(*_teams(body)))


def _by_one_thread(block: Block, uniform: set[Buffer]) -> Block:
    def placed(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Allocate | Let) or (isinstance(stmt, For) and stmt.kind is LoopKind.THREADS):
            return stmt
        if not _teams((stmt,)) and uniform.isdisjoint(set(written(stmt)).difference(allocated(stmt))):
            return For(loop_variable("first", 1), lift(1), LoopKind.THREADS, (stmt,), stmt.source)
        if isinstance(stmt, If):
            return replace(stmt, then=tuple(map(placed, stmt.then)), otherwise=tuple(map(placed, stmt.otherwise)))
        return replace(stmt, body=tuple(map(placed, stmt.body))) if isinstance(stmt, For | While) else stmt

    return tuple(map(placed, block))


def _placed(body: Block) -> Block:
    """An array whose every access starts with the thread's own indices is split among their registers."""
    teams, uniform = _teams(body), _uniform(body)
    outside = rewrite(body, statement=lambda stmt: () if stmt in teams else stmt)
    ranks: dict[Buffer, set[int | None]] = {load.buffer: {None} for load in loads(*outside)}
    for team in teams:
        loops = directly_nested((team,), LoopKind.THREADS)[0]
        own, inner = tuple(loop.var for loop in loops), tuple(loop.extent for loop in loops[1:])
        for load in loads(team):
            is_own = load.indices[: len(own)] == own and load.buffer.shape[1 : len(own)] == inner
            ranks.setdefault(load.buffer, set()).add(len(own) if is_own else None)

    moved = {buffer: replace(buffer, memory=Memory.REGISTER) for buffer in allocated(*teams)}
    for buffer in allocated(*outside):
        rank, *others = ranks.get(buffer, {0})
        if rank is not None and not others and buffer.memory is not Memory.SHARED:
            moved[buffer] = replace(buffer, shape=buffer.shape[rank:], memory=Memory.REGISTER)
        elif buffer not in uniform:
            moved[buffer] = replace(buffer, memory=Memory.SHARED)
    return relocated(body, moved, lambda at: at.indices[len(at.indices) - len(moved[at.buffer].shape) :])


def _allocations(body: Block, is_shared: bool) -> list[Allocate]:
    """The allocations in shared memory, or else those outside it, the largest first."""
    every = sorted((n for n in walk(*body) if isinstance(n, Allocate)), key=lambda n: -static(n.buffer.nbytes))
    return [each for each in every if (each.buffer.memory is Memory.SHARED) == is_shared]


def _bytes_of(allocations: list[Allocate], gpu: Gpu) -> int:
    sizes, tile = (static(each.buffer.nbytes) for each in allocations), ptx.TILE_ALIGNMENT
    return sum(round_up(size, tile if size >= tile else gpu.levels[0].granule) for size in sizes)


def _shared_limit(gpu: Gpu) -> int:
    return gpu.capacity(0) - RESERVED_SHARED_BYTES


def _hoisted(body: Block, gpu: Gpu) -> tuple[Block, Block]:
    """The allocations of shared memory, the largest first, and the rest. None reuses space, for want of a barrier."""
    shared, local = (_allocations(body, is_shared) for is_shared in (True, False))
    limits = (
        (shared, "shared memory", "program", _shared_limit(gpu)),
        (local, "registers and stack", "thread", _MOST_LOCAL_BYTES),
    )
    for some, memory, owner, limit in limits:
        if (needed := _bytes_of(some, gpu)) > limit:
            largest = some[0].buffer
            raise KernelError(
                f"each {owner} needs {needed:,} bytes of {memory}, and {gpu.architecture} gives it {limit:,}. "
                f"{largest.name} takes the most, {static(largest.nbytes):,}. Use smaller tiles, or a narrower type.",
                some[0].source,
            )
    return tuple(shared), rewrite(body, statement=lambda stmt: () if stmt in shared else stmt)


class _Barriers:
    def __init__(self, body: Block) -> None:
        self._common = {buffer for buffer in written(*body) if buffer.memory is not Memory.REGISTER}

    def block(self, block: Block, scope: Scope, pending: list[Access]) -> tuple[Block, list[Access]]:
        """`pending` is what may have been used since the last barrier. So is the list that it returns, at its end."""
        result: list[Stmt] = []
        for stmt in block:
            pending = [] if _is_barrier(stmt) else pending
            own = self._shared(accesses((stmt,), scope))
            if any(meeting(pair, scope, lambda a, b: TRUE) for pair in hazards(pending, own)):
                result.append(_barrier())
                pending = []
            head = self._shared([*own_accesses(stmt, scope)])
            if isinstance(stmt, If):
                (then, first), (otherwise, second) = (
                    self.block(arm, scope, head) for arm in (stmt.then, stmt.otherwise)
                )
                stmt, own = replace(stmt, then=then, otherwise=otherwise), first + second
            elif isinstance(stmt, While) or (isinstance(stmt, For) and stmt.kind is not LoopKind.THREADS):
                body, last = self.block(
                    stmt.body, scope.over(stmt.var, stmt.extent) if isinstance(stmt, For) else scope, head
                )
                unguarded = tuple(takewhile(lambda each: not _is_barrier(each), stmt.body))
                is_carried = any(hazards(last, head + self._shared(accesses(unguarded, scope))))
                stmt, own = (
                    replace(stmt, body=(*body, _barrier()) if is_carried else body),
                    head + last * (not is_carried),
                )
            result.append(stmt)
            pending = pending + own
        return tuple(result), pending

    def _shared(self, found: list[Access]) -> list[Access]:
        return [access for access in found if access.place.buffer in self._common]


def _is_barrier(stmt: Stmt) -> bool:
    return isinstance(stmt, Let) and stmt.value is ptx.block_barrier()


def _barrier() -> Stmt:
    return Let(Var("_"), ptx.block_barrier())
