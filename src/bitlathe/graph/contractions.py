"""Recognising a sum of products, and the elementwise reader that can finish it."""

from dataclasses import dataclass, replace

from bitlathe.dsl.compute import Compute
from bitlathe.graph.graph import Graph, Operation
from bitlathe.ir.expr import Binary, Buffer, Const, Expr, Load, Op, Reduce, Var, flatten, lift, unflatten
from bitlathe.ir.simplify import simplify
from bitlathe.ir.types import f32
from bitlathe.ir.walk import Tree, loads, substitute, variables, walk
from bitlathe.kernels.product import Epilogue, Loops


@dataclass(frozen=True, slots=True)
class Match:
    definition: Compute
    loops: tuple[Loops, Loops, Loops, Loops]  # The batch, the rows, the columns and the sum.
    factors: tuple[Expr, Expr]
    stored: tuple[Buffer, Buffer] | None  # Converted activations and a weight, if the factors are just those.

    def fixed(self, tree: Tree) -> Tree:
        """With zero for each axis that has one step, and is left out of the loops."""
        running = {var for loops in self.loops for var in loops.variables}
        return substitute(tree, {axis: lift(0) for axis in self.definition.axes if axis not in running})


def match_contraction(operation: Operation, graph: Graph) -> Match | None:
    if not isinstance(operation, Compute):
        return None
    term, summed = operation.value, {}
    while isinstance(term, Reduce) and term.op is Op.ADD:
        summed[term.axis], term = term.extent, term.body
    if not (summed and isinstance(term, Binary) and term.op is Op.MUL and term.dtype == f32):
        return None
    extents = dict(zip(operation.axes, operation.shape, strict=True)) | summed

    def loops(some: list[Var]) -> Loops:
        return Loops(tuple(some), tuple(extents[var] for var in some))

    if stored := _stored_operands(operation, graph):
        row, column = ([axis] for axis in operation.axes)
        return Match(operation, (Loops(), loops(row), loops(column), loops([*summed])), (term.a, term.b), stored)
    is_static = all(isinstance(extent, Const) and extent.value > 0 for extent in extents.values())
    if (
        not is_static
        or any(isinstance(node, Reduce) for node in walk(term))
        or operation.place.indices != operation.axes
    ):
        return None

    x, w = variables(term.a), variables(term.b)
    free = [axis for axis in operation.axes if extents[axis] is not lift(1)]
    batch = [axis for axis in free if axis in x and axis in w]
    rows, columns = [axis for axis in free if axis not in w], [axis for axis in free if axis in w and axis not in x]
    if not (loads(term.a) and loads(term.b) and (columns or x.intersection(rows))):
        return None  # No element is used twice, so registers have nothing to hold.
    return Match(operation, (loops(batch), loops(rows), loops(columns), loops([*summed])), (term.a, term.b), None)


def _stored_operands(operation: Compute, graph: Graph) -> tuple[Buffer, Buffer] | None:
    match operation:
        case Compute((m, n), _, place, Reduce(Op.ADD, k, extent, Binary(Op.MUL, Load(x) as a, Load(w) as b))) if (
            (a.indices, b.indices, place.indices) == ((m, k), (n, k), (m, n))
            and operation.shape == place.buffer.shape == (x.shape[0], w.shape[0])
            and extent is x.shape[1] is w.shape[1]
            and x.format
            and x in graph.temporaries
            and w.format
            and w not in graph.temporaries
        ):
            return x, w
    return None


def plain_epilogue(product: Compute) -> Epilogue:
    total = Var("total", f32)
    return Epilogue(total, product.place, total)


def as_epilogue(reader: Compute, product: Compute) -> Epilogue | None:
    """`reader` as a function of one element of `product`, if it takes each exactly once and in order."""
    accesses = [access for access in loads(reader.value) if access.buffer is product.output]
    if reader.reduces or len(accesses) != 1:
        return None
    point: tuple[Expr, ...] = product.axes
    if (reader.shape, reader.axes) != (product.shape, accesses[0].indices):
        if len(product.axes) != 2 or len(reader.axes) < 2:
            return None
        row_shape = reader.shape[1:]  # It may give each row another shape.
        in_order = (reader.axes[0], flatten(reader.axes[1:], row_shape))
        width = flatten(tuple(extent - 1 for extent in row_shape), row_shape) + 1
        differences = (simplify(index - wanted) for index, wanted in zip(accesses[0].indices, in_order, strict=True))
        if (reader.shape[0], width) != product.shape or any(difference is not lift(0) for difference in differences):
            return None
        point = (product.axes[0], *unflatten(product.axes[1], row_shape))
    total = Var("total", f32)
    place, value = replace(reader, value=substitute(reader.value, {accesses[0]: total})).at(*point)
    return Epilogue(total, place, value)
