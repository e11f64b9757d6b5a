"""Remove operations whose results nothing needs."""

from bitlathe.graph.graph import Graph, Operation, reads
from bitlathe.ir.expr import Buffer


def eliminate_dead_code(graph: Graph) -> Graph:
    needed: set[Buffer] = set()
    kept: list[Operation] = []
    for operation in reversed(graph.operations):
        if operation.output in needed or operation.output not in graph.temporaries:
            kept.append(operation)
            needed.update(reads(operation))
    return Graph(kept[::-1], graph.temporaries & needed)
