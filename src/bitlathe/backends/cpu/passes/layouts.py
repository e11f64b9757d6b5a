"""Give each temporary the order of axes that the products around it want, so that a chain converts only at its ends.

A product with a weight writes along its columns, and reads along the last loop of its sum. Any other operation runs
along the axis that is innermost in what it reads, or else in what it writes.
"""

from dataclasses import replace
from typing import Final, TypeVar

from bitlathe.graph.fusion.contractions import match_contraction
from bitlathe.graph.graph import Graph, pinned_in, whole_results
from bitlathe.graph.kernel_call import KernelCall
from bitlathe.ir.affine import Sum
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import Buffer, Const, Load, Var, lift
from bitlathe.ir.operation import Operation
from bitlathe.ir.simplify import simplify
from bitlathe.ir.walk import loads, variables
from bitlathe.targets.cpu import Cpu

T = TypeVar("T")

_CROWDED_BYTES: Final = 1024  # Rows that are a multiple of this apart fall in few of a cache's sets.


def choose_layouts(graph: Graph, cpu: Cpu) -> Graph:
    innermost, movable = _innermost_axes(graph), whole_results(graph).keys() - pinned_in(graph)
    laid = {buffer: _laid_out(buffer, axis, cpu) for buffer, axis in innermost.items() if buffer in movable}
    laid = {old: new for old, new in laid.items() if new.shape != old.shape or innermost[old] < len(old.shape) - 1}

    def moved(load: Load) -> Load:
        if load.buffer not in laid:
            return load
        return Load(laid[load.buffer], _ending_with(load.indices, innermost[load.buffer]), load.mask)

    def rewritten(operation: Operation) -> Operation:
        operation = operation.with_loads(moved) if laid.keys() & operation.reads else operation
        if not isinstance(operation, Compute) or (output := operation.output) not in laid:
            return operation
        axes, shape = _ending_with(operation.axes, innermost[output]), _ending_with(operation.shape, innermost[output])
        return Compute(axes, shape, moved(operation.place), operation.value)

    return Graph([*map(rewritten, graph.operations)], {laid.get(buffer, buffer) for buffer in graph.temporaries})


def _innermost_axes(graph: Graph) -> dict[Buffer, int]:
    """Forwards from the results of products, and then backwards from their operands. The first wish stands."""
    calls = (each for each in graph.operations if isinstance(each, KernelCall) and each.is_laid_out)
    chosen = {buffer: len(buffer.shape) - 1 for call in calls for buffer in call.pinned}
    computes = graph.computes
    given = (
        buffer for operation in computes for buffer in (*operation.reads, operation.output) if len(buffer.shape) == 4
    )
    chosen |= {buffer: 1 for buffer in given if buffer.strides and buffer.strides[1] is lift(1) is not buffer.shape[1]}
    products = {op.output: found for op in computes if (found := match_contraction(op, graph))}
    layers = {output: found for output, found in products.items() if found.weight}

    def wish(place: Load, along: Var) -> None:
        if place.buffer not in chosen:
            for axis in [axis for axis, index in enumerate(simplify(place.indices)) if along in variables(index)][-1:]:
                chosen[place.buffer] = axis

    for operation in computes:
        if layer := layers.get(operation.output):
            wish(operation.place, layer.columns.variables[-1])
            continue
        if (
            (product := products.get(operation.output))
            and len(product.depth.variables) > 1
            and len(product.rows.variables) > 1
            and product.columns.variables
        ):
            continue  # A filter's gradient sums over pixels, so their layout says nothing of its own.
        for load in (load for load in loads(operation.value) if load.buffer in chosen):
            index = simplify(load.indices[chosen[load.buffer]])
            used = [axis for axis in operation.axes if axis in variables(index)]
            for axis in ([axis for axis in used if Sum.of(index).terms.get(axis) == 1] or used)[-1:]:
                wish(operation.place, axis)
    for operation in reversed(computes):
        if layer := layers.get(operation.output):
            along = layer.depth.variables[-1]
        elif operation.output.format is not None or (operation.output.strides and operation.output in chosen):
            along = operation.axes[-1]
        elif operation.output in chosen and operation.place.indices == operation.axes:
            along = operation.axes[chosen[operation.output]]
        else:
            continue
        for load in loads(operation.value):
            wish(load, along)
    return chosen


def _laid_out(buffer: Buffer, innermost: int, cpu: Cpu) -> Buffer:
    *outer, last = _ending_with(buffer.shape, innermost)
    if isinstance(last, Const) and last.value * buffer.dtype.nbytes % _CROWDED_BYTES == 0:
        last += cpu.line_bytes // buffer.dtype.nbytes
    return replace(buffer, shape=(*outer, last))


def _ending_with(items: tuple[T, ...], at: int) -> tuple[T, ...]:
    return *items[:at], *items[at + 1 :], items[at]
