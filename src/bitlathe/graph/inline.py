"""Fuse elementwise work into what reads it, as a prologue, wherever that repeats no arithmetic."""

from collections import Counter
from dataclasses import replace
from typing import Final

from bitlathe.dsl.compute import Compute
from bitlathe.graph.graph import Graph, Operation, reads
from bitlathe.graph.prune import prune
from bitlathe.ir.expr import Buffer, Expr, Load, Reduce
from bitlathe.ir.functions import where
from bitlathe.ir.walk import loads, rewrite, variables, walk
from bitlathe.kernels.nests import operations as operations_in

_MOST_NODES: Final = 300  # Passes recurse through an expression, so a long chain is cut.


def inline(graph: Graph) -> Graph:
    readers = Counter(buffer for operation in graph.operations for buffer in reads(operation))
    # A read of a buffer that is updated in place must not be moved past the update.
    mutable = {operation.output for operation in graph.operations} - graph.temporaries
    producers: dict[Buffer, Compute] = {}

    def fused(consumer: Operation) -> Operation:
        accesses = loads(consumer.value)
        sites = Counter(access.buffer for access in accesses)
        loops = {*consumer.axes, *(node.axis for node in walk(consumer.value) if isinstance(node, Reduce))}
        bodies: dict[Expr, Expr] = {}
        for access in accesses:
            producer = producers.get(access.buffer)
            once = readers[access.buffer] == sites[access.buffer] == 1 and loops <= variables(*access.indices)
            if producer and (once or _is_view(producer)) and not any(map(producers.get, _indirect(access))):
                body = producer.at(*access.indices)[1]
                bodies[access] = body if access.mask is None else where(access.mask, body)
        return replace(consumer, value=rewrite(consumer.value, lambda expr: bodies.get(expr, expr)))

    operations: list[Operation] = []
    for operation in graph.operations:
        operations.append(result := fused(operation))
        is_plain = result.output in graph.temporaries and result.output.format is None
        is_plain = is_plain and sum(1 for _ in walk(result.value)) + operations_in(result.value) <= _MOST_NODES
        if is_plain and isinstance(result, Compute) and not result.reduces and mutable.isdisjoint(reads(result)):
            producers[result.output] = result
    return prune(Graph(operations, graph.temporaries))


def _is_view(definition: Compute) -> bool:
    """Whether it only renames elements, with no table of indices and nothing to decode."""
    value = definition.value
    return isinstance(value, Load) and value.buffer.format is None and not _indirect(value)


def _indirect(access: Load) -> list[Buffer]:
    return [load.buffer for load in loads(access)[1:]]
