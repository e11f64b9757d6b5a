"""Let a CPU's narrow products of floats read a caller's f32 matrix where it is.

Converting f32 to f32 only moves the rows to other cache sets, which takes many columns to repay. The bits are the same.
"""

from dataclasses import replace
from typing import Final

from bitlathe.formats.format import F32
from bitlathe.graph.fusion.contractions import match_contraction
from bitlathe.graph.graph import Graph, writers_of
from bitlathe.graph.passes.dce import eliminate_dead_code
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import Load, static
from bitlathe.ir.operation import Operation
from bitlathe.ir.walk import loads, substitute

_MOST_COLUMNS: Final = 1024  # Measured on Zen 3.


def skip_needless_copies(graph: Graph) -> Graph:
    writers = writers_of(graph)

    def is_copy(operation: Compute) -> bool:
        source = operation.value
        is_plain = isinstance(source, Load) and loads(source) == [source] and source.mask is None
        return is_plain and not any(load.buffer.format or writers[load.buffer] for load in loads(source))

    conversions = (op for op in graph.computes if op.output.format == F32)
    if not (copies := {op.output: op for op in conversions if is_copy(op)}):
        return graph

    def direct(operation: Operation) -> Operation:
        found = match_contraction(operation, graph)
        if not found or not found.weight or (x := found.converted) is None or x.buffer not in copies:
            return operation
        assert found.weight.format
        if found.weight.format.is_scaled or static(found.columns.size) > _MOST_COLUMNS:
            return operation
        return operation.with_expressions(substitute(operation.expressions, {x: copies[x.buffer].at(*x.indices)[1]}))

    return eliminate_dead_code(replace(graph, operations=[*map(direct, graph.operations)]))
