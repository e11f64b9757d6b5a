"""Undo a weight's rotation for whatever reads it, except the products that rotate their activations to meet it."""

from dataclasses import replace
from functools import partial

from bitlathe.errors import FormatError
from bitlathe.graph.backend import Backend
from bitlathe.graph.fusion.contractions import match_contraction
from bitlathe.graph.graph import Graph
from bitlathe.graph.kernel_call import KernelCall
from bitlathe.graph.ops.rotation import rotated
from bitlathe.graph.passes.cse import eliminate_common_subexpressions
from bitlathe.graph.weights import AsStored
from bitlathe.ir.expr import Buffer, Expr, Load
from bitlathe.ir.operation import Operation
from bitlathe.ir.walk import applied, relocated, variables


def unrotate_reads(graph: Graph, backend: Backend) -> Graph:
    g, views = Graph([], set(graph.temporaries)), dict[Buffer, Buffer]()

    def rows_of(weight: Buffer, axes: dict[Expr, Expr], row: Expr | None) -> Buffer:
        """The true values of one row at each point of the `axes`, or else of the whole weight."""
        stored = views.setdefault(weight, AsStored.of(weight))

        def element(*at: Expr) -> Expr:
            return stored[at[0] if row is None else applied(row, [*axes], at[:-1]), at[-1]]  # type: ignore[list-item]

        shape = weight.shape if row is None else (*axes.values(), weight.shape[1])
        return rotated(g, g.compute("rotated", shape, element), _block(weight), inverse=True)

    def read(operation: Operation, load: Load) -> Expr:
        if _block(load.buffer) == 1:
            return load
        row, column = load.indices
        axes: dict[Expr, Expr] = {axis: size for axis, size in operation.domain.items() if axis in variables(row)}
        if load.mask is None and variables(row) <= {*axes, *variables(*axes.values())}:
            return rows_of(load.buffer, axes, row)[*axes, column]
        return Load(rows_of(load.buffer, {}, None), load.indices, load.mask)

    for operation in graph.operations:
        weights = [buffer for buffer in operation.reads if _block(buffer) > 1]
        if weights and isinstance(operation, KernelCall):
            operation = replace(operation, body=relocated(operation.body, {w: rows_of(w, {}, None) for w in weights}))
        elif weights and not _rotates_activations(operation, graph, backend):
            operation = operation.with_loads(partial(read, operation))
        g.operations.append(operation)
    return eliminate_common_subexpressions(g) if views else graph


def _block(buffer: Buffer) -> int:
    return buffer.format.rotation_block(buffer.extents[1]) if buffer.format and buffer.format.rotation else 1


def _rotates_activations(operation: Operation, graph: Graph, backend: Backend) -> bool:
    found = match_contraction(operation, graph)
    if not (found and (found := backend.accept(found)) and found.weight and found.converted is not None):
        return False
    if len(found.depth.variables) > 1:
        raise FormatError(f"a convolution cannot have weights in {found.weight.format}. Leave out the rotation.")
    return True
