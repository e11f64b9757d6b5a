"""Remove operations whose results nothing needs."""

from bitlathe.graph.graph import Graph
from bitlathe.ir.expr import Buffer
from bitlathe.ir.operation import Operation


def eliminate_dead_code(graph: Graph) -> Graph:
    needed: set[Buffer] = set()
    kept: list[Operation] = []
    for operation in reversed(graph.operations):
        if operation.has_effects or any(each in needed or each not in graph.temporaries for each in operation.writes):
            kept.append(operation)
            needed.update(operation.reads)
    return Graph(kept[::-1], {each for operation in kept for each in operation.writes} & graph.temporaries)
