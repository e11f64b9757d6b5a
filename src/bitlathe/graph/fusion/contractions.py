"""Recognising a sum of products, and the elementwise reader that can finish it."""

from dataclasses import dataclass, replace
from typing import Final, TypeGuard

from bitlathe.analysis.access_patterns import gathers
from bitlathe.backends.cpu.gemm.view import Epilogue, Loops
from bitlathe.graph.fusion.renaming import inverse
from bitlathe.graph.graph import Graph, Operation
from bitlathe.ir.affine import is_size
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import Binary, Buffer, Expr, Load, Op, Reduce, Var, fma, iota, lift, round_up, static
from bitlathe.ir.simplify import simplify
from bitlathe.ir.walk import Tree, loads, substitute, variables, walk
from bitlathe.targets.cpu import Cpu

_WIDEST_STRIP: Final = 16  # On any CPU.
_MOST_UNROLLED: Final = 49


@dataclass(frozen=True, slots=True)
class Match:
    definition: Compute
    batch: Loops
    rows: Loops
    columns: Loops
    depth: Loops
    x: Expr
    w: Expr
    weight: Buffer | None = None  # If w just reads one, in the order of `weight_indices`.
    converted: Load | None = None  # If, beside that, x just reads converted activations, along their rows.

    @property
    def loops(self) -> tuple[Loops, Loops, Loops, Loops]:
        return self.batch, self.rows, self.columns, self.depth

    @property
    def weight_shape(self) -> tuple[Expr, Expr]:
        return self.batch.size * self._rows_per_batch, self.depth.size

    @property
    def weight_indices(self) -> tuple[Expr, Expr]:
        return simplify((self.batch.position * self._rows_per_batch + self.columns.position, self.depth.position))

    def is_in_order(self, weight: Load) -> bool:
        return (weight.buffer.shape, simplify(weight.indices)) == (self.weight_shape, self.weight_indices)

    def swapped(self) -> "Match":
        return Match(self.definition, self.batch, self.columns, self.rows, self.depth, self.w, self.x)

    def fixed(self, tree: Tree) -> Tree:
        """With zero for each axis that has one step, and is left out of the loops."""
        running = {var for loops in self.loops for var in loops.variables}
        return substitute(tree, {axis: lift(0) for axis in self.definition.axes if axis not in running})

    def rebuilt(self) -> Compute:
        """The definition, with these factors and this order of the sum."""
        value = self.x * self.w
        for var, extent in reversed([*zip(self.depth.variables, self.depth.extents, strict=True)]):
            value = Reduce(Op.ADD, var, extent, value)
        return replace(self.definition, value=value)

    def unrolled(self) -> Expr:
        """Its sum, written out if it is short."""
        if not self.depth.is_static or static(self.depth.size) > _MOST_UNROLLED:
            return self.rebuilt().value
        total = lift(0, self.x.dtype)
        for step in range(static(self.depth.size)):
            x, w = substitute((self.x, self.w), self.depth.at(lift(step)))
            total = fma(x, w, total) if total.dtype.is_float else total + x * w
        return total

    @property
    def _rows_per_batch(self) -> Expr:
        return round_up(self.columns.size, _WIDEST_STRIP) if self.batch.variables else self.columns.size


def match_contraction(operation: Operation, graph: Graph) -> Match | None:
    if not isinstance(operation, Compute) or operation.place.indices != operation.axes:
        return None
    term, summed = operation.value, {}
    while isinstance(term, Reduce) and term.op is Op.ADD:
        summed[term.axis], term = term.extent, term.body
    if not (summed and isinstance(term, Binary) and term.op is Op.MUL and term.dtype.bits >= 32):
        return None
    extents = dict(zip(operation.axes, operation.shape, strict=True)) | summed
    if not all(map(is_size, extents.values())) or any(isinstance(node, Reduce) for node in walk(term)):
        return None

    def loops(some: list[Var]) -> Loops:
        return Loops(tuple(some), tuple(extents[var] for var in some))

    def running(some: list[Var]) -> list[Var]:
        return [var for var in some if extents[var] is not lift(1)]

    depth = running([*summed]) or [*summed][-1:]
    x, w = (substitute(factor, {var: lift(0) for var in summed if var not in depth}) for factor in (term.a, term.b))
    in_x, in_w, weight = variables(x), variables(w), w if _has_format(w) and w.buffer not in graph.temporaries else None
    free = [*operation.axes] if weight is not None and len(operation.axes) == 2 else running([*operation.axes])
    batch = [axis for axis in free if axis in in_x and axis in in_w]
    rows, columns = [axis for axis in free if axis not in in_w], [a for a in free if a in in_w and a not in in_x]
    found = Match(operation, loops(batch), loops(rows), loops(columns), loops(depth), x, w)
    if weight is not None and columns and found.is_in_order(weight):
        if _has_format(x) and x.buffer in graph.temporaries and x.indices[1] is depth[-1]:
            return replace(found, weight=weight.buffer, converted=x)
        found = replace(found, weight=weight.buffer)
    if lift(0) in extents.values() or not (loads(x) and loads(w) and (columns or in_x.intersection(rows))):
        return None  # No element is used twice, so registers have nothing to hold.
    return found


def _has_format(factor: Expr) -> TypeGuard[Load]:
    return isinstance(factor, Load) and factor.buffer.format is not None and factor.mask is None


def runs_along_batch(found: Match, cpu: Cpu) -> bool:
    """Whether only its batch walks memory in order, as a depthwise convolution's channels do if they are last."""

    def is_in_order(loops: Loops) -> bool:
        return any(not gathers(*substitute((found.x, found.w), {var: iota(cpu.lanes)})) for var in loops.variables)

    return not found.columns.variables and is_in_order(found.batch) and not is_in_order(found.rows)


def plain_epilogue(product: Compute) -> Epilogue:
    total = Var("total", product.value.dtype)
    return Epilogue(total, product.place, total)


def as_epilogue(reader: Compute, product: Compute) -> Epilogue | None:
    """`reader` as a function of one element of `product`, if it takes each exactly once, in whatever shape."""
    accesses = [access for access in loads(reader.value) if access.buffer is product.output]
    if reader.reduces or len(accesses) != 1 or accesses[0].mask is not None or product.place.indices != product.axes:
        return None
    if (point := inverse(reader, accesses[0], product)) is None or accesses[0] in loads(*reader.place.indices):
        return None
    total = Var("total", product.value.dtype)
    place, value = simplify(replace(reader, value=substitute(reader.value, {accesses[0]: total})).at(*point))
    return Epilogue(total, place, value)


def with_lanes(epilogue: Epilogue, found: Match) -> Epilogue:
    """A weight of one row still has its columns in the lanes, so the place must move with them."""
    if found.columns.size is not lift(1):
        return epilogue
    *outer, last = epilogue.place.indices
    return replace(
        epilogue, place=Load(epilogue.place.buffer, (*outer, last + found.columns.position), epilogue.place.mask)
    )
