"""Have an operation write its result as its one reader wants it: through that reader's views and elementwise work."""

from collections.abc import Mapping
from dataclasses import replace

from bitlathe.graph.fusion.renaming import inverse
from bitlathe.graph.graph import Graph
from bitlathe.ir.compute import Compute, compute
from bitlathe.ir.expr import Buffer, Const, Expr, Load, Reduce, Var, lift
from bitlathe.ir.operation import Operation
from bitlathe.ir.simplify import simplify
from bitlathe.ir.walk import applied, loads, substitute, variables, walk


def write_through(graph: Graph, writer: Compute) -> tuple[Graph, Compute]:
    """The new graph, and what `writer` has become. It may run later, so what it reads must not change meanwhile."""
    readers = [operation for operation in graph.operations if writer.output in operation.reads]
    if writer.output not in graph.temporaries or len(readers) != 1 or not isinstance(reader := readers[0], Compute):
        return graph, writer
    access, *others = (load for load in loads(reader.place, reader.value) if load.buffer is writer.output)
    reductions = {node.axis: node.extent for node in walk(reader.value) if isinstance(node, Reduce)}
    loops = reader.domain | reductions
    ones = {var: lift(0) for var, extent in loops.items() if extent is lift(1)}
    running = {var: extent for var, extent in loops.items() if var in variables(access) and var not in ones}
    own = substitute(access, ones)
    reshaped = Buffer(writer.output.name, access.dtype, tuple(running.values()))
    view = Compute(tuple(running), reshaped.shape, reshaped[tuple(running)], own)
    if others or access.mask is not None or (point := _point_of(view, own, writer.place)) is None:
        return graph, writer

    def changed(new: Mapping[int, list[Operation]], *temporaries: Buffer) -> Graph:
        return Graph(graph.with_changes(new).operations, graph.temporaries.union(temporaries))

    is_elementwise = not reductions and len(running) + len(ones) == len(loops)
    if is_elementwise and reader.output.format is None and not loads(*reader.place.indices):
        total = Var("total", access.dtype)
        written = substitute((reader.place, substitute(reader.value, {access: total})), ones)
        place, value = applied(written, view.axes, point)
        merged = replace(writer, place=place, value=substitute(value, {total: writer.value}))
        return write_through(changed({id(writer): [], id(reader): [merged]}), merged)
    if all(isinstance(index, Var | Const) for index in simplify(own.indices)):  # Then it has the reader's axes already.
        return graph, writer
    moved = replace(writer, place=reshaped[point])
    direct = replace(reader, value=substitute(reader.value, {access: view.place}))
    return changed({id(writer): [moved], id(reader): [direct]}, reshaped), moved


def _point_of(view: Compute, access: Load, place: Load) -> tuple[Expr, ...] | None:
    """The point at which a view takes the element at `place`, if it takes each exactly once."""
    whole = compute(place.buffer.name, place.buffer.shape, lambda *point: place.buffer[point])
    point = inverse(view, access, whole)
    return None if point is None else applied(point, whole.axes, place.indices)
