"""Compute once what several operations compute alike."""

from collections import Counter
from functools import cache

from bitlathe.graph.graph import Graph, Operation, readers_of, reads, with_loads, writers_of
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import Buffer, Expr, Load, Reduce, Var
from bitlathe.ir.walk import substitute, walk


def eliminate_common_subexpressions(graph: Graph) -> Graph:
    readers, writers, versions = readers_of(graph), writers_of(graph), Counter[Buffer]()
    firsts: dict[object, Buffer] = {}
    twins: dict[Buffer, Buffer] = {}

    def renamed(load: Load) -> Expr:
        return Load(twins.get(load.buffer, load.buffer), load.indices, load.mask)

    operations: list[Operation] = []
    for operation in graph.operations:
        if isinstance(operation, Compute):
            output = operation.output
            operation = with_loads(operation, renamed) if twins.keys() & reads(operation) else operation
            if output in graph.temporaries and len(writers[output]) == 1:
                first = firsts.setdefault((*_meaning(operation), *(versions[b] for b in reads(operation))), output)
                if first is not output and all(isinstance(reader, Compute) for reader in readers[output]):
                    twins[output] = first
                    continue
        operations.append(operation)
        versions[operation.output] += 1
    return Graph(operations, graph.temporaries - twins.keys())


def _meaning(operation: Compute) -> tuple[object, ...]:
    """With its loops numbered, so that equal definitions are one expression."""
    loops = [*operation.axes, *(node.axis for node in walk(operation.value) if isinstance(node, Reduce))]
    numbered = substitute((operation.value, *operation.place.indices), {v: _loop(at) for at, v in enumerate(loops)})
    output = operation.output
    return *numbered, operation.shape, output.shape, output.strides, output.format


@cache
def _loop(number: int) -> Var:
    return Var(f"loop{number}")
