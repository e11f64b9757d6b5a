"""Move the work that depends only on constants to a stage of its own, which runs when they change."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Final

from bitlathe.graph.graph import Graph, whole_results, writers_of
from bitlathe.graph.passes.dce import eliminate_dead_code
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import Buffer, Cast, Const, Expr, Load, Size, static
from bitlathe.ir.walk import loads, walk

_SMALL_ELEMENTS: Final = 1 << 16  # A constant of this size may be kept, however little it comes from.
_MOST_GROWTH: Final = 2


@dataclass(slots=True)
class Stages:
    early: Graph  # All its results are temporaries until it is known which of them the late graph reads.
    late: Graph
    constants: set[Buffer]  # Those that are given, and the early graph's results.
    weights: dict[Buffer, Compute] = field(default_factory=dict)  # What is packed for each weight of the late graph.
    biases: list[Buffer] = field(default_factory=list)  # From `fold_scales`. Each is finite only if its scale is.

    def is_constant(self, expr: Expr) -> bool:
        """Whether it is known early, given its loops."""
        unknown = (
            n for n in walk(expr) if isinstance(n, Size) or (isinstance(n, Load) and n.buffer not in self.constants)
        )
        return next(unknown, None) is None

    def hoist(self, definition: Compute) -> Buffer:
        self.constants.add(definition.output)
        return self.early.create(definition)


def fold_constants(graph: Graph, constants: Collection[Buffer]) -> Stages:
    """A view of a constant is never stored: its readers, in either stage, read through it."""
    writers, whole = writers_of(graph), whole_results(graph)
    given = {buffer for buffer in constants if is_static(buffer) and not writers[buffer]}
    stages, views = Stages(Graph(), Graph(), given), dict[Buffer, Compute]()

    def through_views(load: Load) -> Expr:
        view = views.get(load.buffer)
        return view.at(*load.indices)[1] if view and load.mask is None else load

    for operation in graph.operations:
        operation = operation.with_loads(through_views) if views.keys() & operation.reads else operation
        if isinstance(operation, Compute) and operation.output in whole and stages.is_constant(operation.value):
            if _is_view(operation.value):
                views[operation.output] = operation
            elif is_static(operation.output) and is_worth_storing(operation.shape, operation.reads):
                stages.hoist(operation)
                continue
        stages.late.operations.append(operation)
    stages.late = eliminate_dead_code(Graph(stages.late.operations, graph.temporaries - stages.constants))
    return stages


def is_static(buffer: Buffer) -> bool:
    return all(isinstance(each, Const) for each in (*buffer.shape, *(buffer.strides or ())))


def is_worth_storing(shape: Iterable[Expr], sources: Iterable[Buffer]) -> bool:
    """Whether to keep a constant. Not if it has far more elements than its sources, as a broadcast has."""
    most = _MOST_GROWTH * sum(math.prod(source.extents) for source in sources)
    return math.prod(map(static, shape)) <= max(most, _SMALL_ELEMENTS)


def _is_view(value: Expr) -> bool:
    """Whether a value only renames or widens elements, or is a number."""
    match value:
        case Cast(source, to):
            return to.bits > source.dtype.bits and _is_view(source)
        case Load(_, indices, None):
            return not loads(*indices)
    return isinstance(value, Const)
