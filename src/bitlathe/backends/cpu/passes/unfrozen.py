"""Layers whose weights may change between calls, and so are read where they lie.

The contraction template transposes each panel of such a weight into the first-level cache as it goes. That is one pass
over the weight's memory, where packing it for each call would be three.
"""

from collections.abc import Collection
from dataclasses import replace

from bitlathe.analysis.access_patterns import gathers
from bitlathe.backends.cpu.passes.layouts import choose_layouts
from bitlathe.formats.format import F32
from bitlathe.graph.fusion.contractions import Match, match_contraction
from bitlathe.graph.graph import Graph
from bitlathe.graph.loop import LoopEdge
from bitlathe.graph.ops import nn
from bitlathe.graph.passes.constants import Stages, is_static
from bitlathe.graph.passes.pack_weights import channels_last, laid_out, match_layer
from bitlathe.ir.compute import Compute, compute
from bitlathe.ir.expr import Buffer, Expr, Op, Reduce, ceil_div, fma, iota, lift, minimum, static
from bitlathe.ir.operation import Operation
from bitlathe.ir.types import f32
from bitlathe.ir.walk import loads, substitute
from bitlathe.targets.cpu import Cpu


def choose_layouts_around(graph: Graph, weights: Collection[Buffer], cpu: Cpu) -> Graph:
    """Give the temporaries the layouts that they would have if these weights were packed."""
    g = Graph([], set(graph.temporaries))
    stages = Stages(g, graph, set(weights))  # What it hoists runs in the same call.
    layers: dict[int, Match] = {}  # By position.
    for operation in _with_invariants_packed(graph, weights, cpu, g.temporaries):
        if (layer := match_layer(operation, stages)) is None:
            is_early = operation.reads and stages.constants.issuperset(operation.reads)
            if is_early and all(is_static(each) and each in graph.temporaries for each in operation.writes):
                stages.constants.update(operation.writes)
        elif _is_dot_products(layer, cpu):
            operation = _as_reduction(layer)
        elif layer.columns.variables:
            layers[len(g.operations)], operation = layer, _as_if_packed(channels_last(layer))
        else:  # A depthwise convolution's few weights are transposed, to run along its channels.
            operation = laid_out(channels_last(layer), stages).rebuilt()
        g.operations.append(operation)

    computed = g.temporaries.intersection(load.buffer for layer in layers.values() for load in loads(layer.w))
    result = choose_layouts(Graph(g.operations, g.temporaries - computed), cpu)
    for position, layer in layers.items():
        moved = match_contraction(result.operations[position], result)
        assert moved is not None
        # The sum has its own order again, which is that of the weight's memory.
        result.operations[position] = replace(layer, definition=moved.definition, x=moved.x).rebuilt()
    return Graph(result.operations, result.temporaries | computed)


def _with_invariants_packed(
    graph: Graph, weights: Collection[Buffer], cpu: Cpu, temporaries: set[Buffer]
) -> list[Operation]:
    """A weight that every step of a loop reads is transposed once, before the loop, into strips of one vector."""
    operations, start, stages = list[Operation](), None, Stages(Graph(), graph, set(weights))
    for operation in graph.operations:
        if isinstance(operation, LoopEdge):
            start = len(operations) if operation.is_start else None
        elif start is not None and (layer := match_layer(operation, stages)) and layer.is_linear:
            strips, w = _in_strips(layer, cpu.lanes)
            operations.insert(start, strips)
            temporaries.add(strips.output)
            operation = replace(layer, w=w).rebuilt()
        operations.append(operation)
    return operations


def _in_strips(layer: Match, lanes: int) -> tuple[Compute, Expr]:
    """A copy of the layer's weight, and the layer's factor as a read of that."""

    def element(strip: Expr, step: Expr, lane: Expr) -> Expr:
        column = minimum(strip * lanes + lane, layer.columns.size - 1)
        return layer.fixed(substitute(layer.w, layer.columns.at(column) | layer.depth.at(step)))

    strips, column = (
        compute("strips", (ceil_div(layer.columns.size, lanes), layer.depth.size, lanes), element),
        layer.columns.position,
    )
    return strips, strips.output[column // lanes, layer.depth.position, column % lanes]


def _is_dot_products(layer: Match, cpu: Cpu) -> bool:
    """Whether one row meets a weight that lies along the sum, so that no element would repay its transposition."""
    if layer.rows.size is not lift(1) or layer.batch.variables or len(layer.depth.variables) != 1:
        return False
    return not gathers(*substitute((layer.x, layer.w), {layer.depth.variables[0]: iota(cpu.lanes)}))


def _as_reduction(layer: Match) -> Compute:
    """Its terms are no bare products, so it goes to the rules, which put the lanes along the sum."""
    (step,), (length,) = layer.depth.variables, layer.depth.extents
    return replace(layer.definition, value=Reduce(Op.ADD, step, length, fma(layer.x, layer.w, lift(0, f32))))


def _as_if_packed(layer: Match) -> Compute:
    rows, columns = map(static, layer.weight_shape)
    return replace(layer, w=nn.weight("weight", (rows, columns), F32)[layer.weight_indices]).rebuilt()
