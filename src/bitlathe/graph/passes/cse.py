"""Compute once what several operations compute alike."""

from collections import Counter, defaultdict
from functools import cache

from bitlathe.graph.graph import Graph, pinned_in, writers_of
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import Buffer, Expr, Load, Reduce, Var
from bitlathe.ir.operation import Operation
from bitlathe.ir.walk import substitute, walk


def eliminate_common_subexpressions(graph: Graph) -> Graph:
    pinned, writers, versions = pinned_in(graph), writers_of(graph), Counter[Buffer]()
    alike = defaultdict[object, list[Compute]](list)  # By what they read, which is cheap to compare and seldom equal.
    twins, meaning = dict[Buffer, Buffer](), cache(_meaning)

    def renamed(load: Load) -> Expr:
        return Load(twins.get(load.buffer, load.buffer), load.indices, load.mask)

    operations: list[Operation] = []
    for operation in graph.operations:
        operation = operation.with_loads(renamed) if twins.keys() & operation.reads else operation
        if isinstance(operation, Compute) and (output := operation.output) in graph.temporaries:
            earlier = alike[operation.shape, *((buffer, versions[buffer]) for buffer in operation.reads)]
            if len(writers[output]) == 1:
                first = next((each for each in earlier if meaning(each) == meaning(operation)), None)
                if first and output not in pinned:
                    twins[output] = first.output
                    continue
                earlier.append(operation)
        operations.append(operation)
        versions.update(operation.writes)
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
