"""Find the products in a row that move less if each core takes a block of rows through all of them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Final

from bitlathe.analysis.access_patterns import Sizes, array_name, nest_of
from bitlathe.analysis.fusion import Chain, Sharing
from bitlathe.graph.fusion.contractions import match_contraction
from bitlathe.graph.graph import Graph, readers_of
from bitlathe.graph.groups import RowBlock
from bitlathe.graph.passes.inline import inline
from bitlathe.ir.builder import loop_variable
from bitlathe.ir.compute import Compute, compute
from bitlathe.ir.expr import Buffer, Const, Expr, Interval, Load, Memory, Var, lift, static
from bitlathe.ir.operation import Operation
from bitlathe.ir.types import i64
from bitlathe.ir.walk import loads, rewrite, substitute, variables
from bitlathe.schedule.caches import usable_bytes
from bitlathe.targets.cpu import Cpu

_TASKS_PER_CORE: Final = 4  # With fewer, the core that ends last holds up the others for too long.
_LONGEST_CHAIN: Final = 16  # The search takes more than linear time in a chain's length.


def chain_of(graph: Graph, operations: Sequence[Compute], sizes: Sizes) -> Chain:
    """The fusion model's chain for operations that follow each other in `graph`."""
    return Chain([nest_of(op, sizes) for op in operations], {*map(array_name, _results(graph, operations))})


def share_tiles(graph: Graph, cpu: Cpu) -> list[RowBlock]:
    """The blocks that save traffic through a core's own largest cache. Only static shapes can be modelled."""
    found, readers = list[RowBlock](), readers_of(graph)
    for rows, run in groupby(graph.operations, lambda operation: _rows(operation, graph)):
        operations = [operation for operation in run if rows and isinstance(operation, Compute)]
        for some in (operations[at : at + _LONGEST_CHAIN] for at in range(0, len(operations), _LONGEST_CHAIN)):
            if _products(graph, some) > 1:
                found += _best_blocks(_with_readers(graph, some, readers), some, cpu)
    return found


def _rows(operation: Operation, graph: Graph) -> int:
    """The rows to cut blocks from, or 0. A weight has its own tiling if it reads x in place, or differs by row."""
    if not isinstance(operation, Compute) or not _is_static(operation):
        return 0
    found = match_contraction(operation, graph)
    if found and found.weight and (found.converted is None or operation.axes[0] in variables(found.w)):
        return 0
    return static(operation.shape[0])


def _with_readers(graph: Graph, some: Sequence[Compute], readers: Mapping[Buffer, list[Operation]]) -> Graph:
    """All of the graph that bears on some operations."""
    return Graph([*some, *(reader for operation in some for reader in readers[operation.output])], graph.temporaries)


def _best_blocks(graph: Graph, operations: list[Compute], cpu: Cpu) -> list[RowBlock]:
    chain, capacity = chain_of(graph, operations, {}), 8 * usable_bytes(cpu.levels[-3])

    def in_blocks(members: range) -> Sharing | None:
        if not _can_block(graph, operations[members.start : members.stop]):
            return None
        return chain.in_blocks(members, capacity, _TASKS_PER_CORE * cpu.cores)

    groups = (group for group in chain.partition(capacity, in_blocks) or () if len(group.operators) > 1)
    return [_blocked(operations[g.operators.start : g.operators.stop], *g.tile.values()) for g in groups]


def _is_static(operation: Operation) -> bool:
    if not isinstance(operation, Compute) or not operation.axes or operation.place.indices != operation.axes:
        return False
    extents = (*operation.shape, *(extent for buffer in operation.reads for extent in buffer.shape))
    return operation.shape == operation.output.shape and all(isinstance(extent, Const) for extent in extents)


def _products(graph: Graph, operations: Sequence[Compute]) -> int:
    return sum(match_contraction(operation, graph) is not None for operation in operations)


def _results(graph: Graph, operations: Sequence[Compute]) -> list[Buffer]:
    inside = {id(operation) for operation in operations}
    read_elsewhere = {buffer for other in graph.operations if id(other) not in inside for buffer in other.reads}
    outputs = (operation.output for operation in operations)
    return [buffer for buffer in outputs if buffer in read_elsewhere or buffer not in graph.temporaries]


def _can_block(graph: Graph, operations: Sequence[Compute]) -> bool:
    """Whether a row of the one result needs only the same row of everything else that they write."""
    result, local = operations[-1].output, {operation.output for operation in operations[:-1]}
    accesses = [(operation, access) for operation in operations for access in loads(operation.value)]
    return (
        _products(graph, operations) > 1  # One product takes its neighbours as a prologue and an epilogue anyway.
        and _results(graph, operations) == [result]
        and result.format is None
        and len({operation.shape[0] for operation in operations}) == 1
        and all(access.indices[0] is operation.axes[0] for operation, access in accesses if access.buffer in local)
        and not any(access.buffer is result for _, access in accesses)
        and not any(a.buffer.format and a.buffer in graph.temporaries and a.buffer not in local for _, a in accesses)
    )


def _blocked(operations: Sequence[Compute], block: int) -> RowBlock:
    rows, body, held = static(operations[0].shape[0]), Graph(), dict[Buffer, Buffer]()
    start = Var("start", i64, Interval(0, rows - block))
    for operation in operations:
        first, shape = operation.axes[0], (lift(block), *operation.shape[1:])
        row = loop_variable(first.name, block)

        def in_block(expr: Expr, row: Var = row) -> Expr:
            if isinstance(expr, Load) and expr.buffer in held:
                return Load(held[expr.buffer], (row, *expr.indices[1:]), expr.mask)
            return expr

        value = substitute(rewrite(operation.value, in_block), {first: start + row})
        own = held[operation.output] = replace(operation.output, shape=shape, memory=Memory.SCRATCH, strides=None)
        body.create(Compute((row, *operation.axes[1:]), shape, own[row, *operation.axes[1:]], value))
    copy = compute(own.name, shape, lambda *point: own[point])
    body.update(replace(copy, place=operations[-1].output[start + copy.axes[0], *copy.axes[1:]]))
    return RowBlock(tuple(operations), rows, block, start, inline(body))
