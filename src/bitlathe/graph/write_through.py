"""Have an operation write its result as its one reader wants it: through that reader's views and elementwise work."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from bitlathe.dsl.compute import Compute
from bitlathe.graph.graph import Graph, Operation, reads
from bitlathe.ir.affine import Sum
from bitlathe.ir.expr import Binary, Buffer, Const, Expr, Op, Reduce, Var, lift
from bitlathe.ir.simplify import simplify
from bitlathe.ir.walk import loads, substitute, variables, walk


def write_through(graph: Graph, writer: Compute) -> tuple[Graph, Compute]:
    """The new graph, and what `writer` has become. It may run later, so what it reads must not change meanwhile."""
    readers = [operation for operation in graph.operations if writer.output in reads(operation)]
    if writer.output not in graph.temporaries or len(readers) != 1 or not isinstance(reader := readers[0], Compute):
        return graph, writer
    access, *others = (load for load in loads(reader.place, reader.value) if load.buffer is writer.output)
    reductions = {node.axis: node.extent for node in walk(reader.value) if isinstance(node, Reduce)}
    loops = dict(zip(reader.axes, reader.shape, strict=True)) | reductions
    ones = {var: lift(0) for var, extent in loops.items() if extent is lift(1)}
    running = {var: extent for var, extent in loops.items() if var in variables(access) and var not in ones}
    indices = simplify(substitute(access.indices, ones))
    point = _inverse(indices, running, writer.place.indices)
    is_bijection = _factors(running.values()) == _factors(writer.output.shape) and simplify(
        tuple(_inverse(indices, running, indices).values())
    ) == tuple(running)
    if others or access.mask is not None or not is_bijection:
        return graph, writer

    def changed(new: Mapping[int, Operation | None], *temporaries: Buffer) -> Graph:
        operations = (new.get(id(operation), operation) for operation in graph.operations)
        return Graph([operation for operation in operations if operation], graph.temporaries.union(temporaries))

    is_elementwise = not reductions and len(running) + len(ones) == len(loops)
    if is_elementwise and reader.output.format is None and not loads(*reader.place.indices):
        total = Var("total", access.dtype)
        place, value = substitute((reader.place, substitute(reader.value, {access: total})), point | ones)
        merged = replace(writer, place=place, value=substitute(value, {total: writer.value}))
        return write_through(changed({id(writer): None, id(reader): merged}), merged)
    if all(isinstance(index, Var | Const) for index in indices):  # Then only strides could differ.
        return graph, writer
    reshaped = Buffer(writer.output.name, access.dtype, tuple(running.values()))
    moved = replace(writer, place=reshaped[tuple(point.values())])
    direct = replace(reader, value=substitute(reader.value, {access: reshaped[tuple(running)]}))
    return changed({id(writer): moved, id(reader): direct}, reshaped), moved


def _inverse(indices: tuple[Expr, ...], loops: Mapping[Var, Expr], point: tuple[Expr, ...]) -> dict[Var, Expr]:
    """The loops' values at which `indices` are `point`, supposing that each index is made of digits of the loops."""
    values = dict.fromkeys(loops, lift(0))
    for index, rest in zip(indices, point, strict=True):
        for term, weight in sorted(Sum.of(index).terms.items(), key=lambda item: -item[1]):
            if weight > 0 and (digit := _digit(term)) and digit[0] in loops:
                values[digit[0]] += rest // weight * digit[1]
                rest %= weight
    return values


def _digit(term: Expr) -> tuple[Var, Expr] | None:
    """Of which variable it is a digit, and its place value there."""
    match term:
        case Var():
            return term, lift(1)
        case Binary(Op.MOD, source):
            return _digit(source)
        case Binary(Op.FLOOR_DIV, source, divisor) if digit := _digit(source):
            return digit[0], digit[1] * divisor
    return None


def _factors(extents: Iterable[Expr]) -> tuple[int, Counter[Expr]]:
    """A product, in a form that does not depend on its order."""
    constant, symbols, pending = 1, Counter[Expr](), list(extents)
    while pending:
        match pending.pop():
            case Const(int(value)):
                constant *= value
            case Binary(Op.MUL, a, b):
                pending += a, b
            case other:
                symbols[other] += 1
    return constant, symbols
