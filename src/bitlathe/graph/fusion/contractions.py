"""Recognising a sum of products, and the elementwise reader that can finish it."""

import math
from dataclasses import dataclass, replace
from typing import Final, TypeGuard

from bitlathe.graph.contraction import Epilogue
from bitlathe.graph.fusion.renaming import inverse
from bitlathe.graph.graph import Graph
from bitlathe.graph.runs import SortIntoRuns
from bitlathe.ir.affine import Sum, bounds, is_size
from bitlathe.ir.builder import array
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import Binary, Buffer, Expr, Load, Op, Reduce, Var, fma, lift, round_up, static
from bitlathe.ir.loops import Loops
from bitlathe.ir.operation import Operation
from bitlathe.ir.simplify import simplify
from bitlathe.ir.walk import Tree, loads, substitute, variables, walk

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
    weight: Buffer | None = None  # If w just reads one: whole rows, one for each column, from `first_row` on.
    converted: Load | None = None  # If, beside that, x just reads converted activations, along their rows.
    runs: SortIntoRuns | None = None  # If each row picks its weight by one of these sorted keys.

    @property
    def loops(self) -> tuple[Loops, Loops, Loops, Loops]:
        return self.batch, self.rows, self.columns, self.depth

    @property
    def is_linear(self) -> bool:
        """Whether it is one product of two matrices, with no window to slide."""
        return len(self.depth.variables) == 1 and not self.batch.variables

    @property
    def weight_shape(self) -> tuple[Expr, Expr]:
        return self.batch.size * self._rows_per_batch, self.depth.size

    @property
    def weight_indices(self) -> tuple[Expr, Expr]:
        return simplify((self.batch.position * self._rows_per_batch + self.columns.position, self.depth.position))

    def is_in_order(self, weight: Load) -> bool:
        """Whether each batch reads a run of the weight's rows in full, from the start of a strip."""
        own, moving = replace(self, w=weight), (self.rows + self.columns + self.depth).variables
        if (weight.buffer.shape[1], simplify(weight.indices[1])) != (self.depth.size, self.weight_indices[1]):
            return False
        return variables(own.first_row).isdisjoint(moving) and own.first_strip(_WIDEST_STRIP) is not None

    @property
    def first_row(self) -> Expr:
        """The row of the `weight` that a batch's first column reads. It may be loaded from memory."""
        assert isinstance(self.w, Load)
        return simplify(self.fixed(self.w.indices[0] - self.columns.position))

    def first_strip(self, height: int) -> Expr | None:
        """The strip of that height at which a batch's weight starts, if it is sure to start at one."""
        row = Sum.of(self.first_row)
        if math.gcd(row.constant, *row.terms.values()) % height:
            return None
        return Sum({term: factor // height for term, factor in row.terms.items()}, row.constant // height).expression()

    def swapped(self) -> "Match":
        return Match(self.definition, self.batch, self.columns, self.rows, self.depth, self.w, self.x)

    def fixed(self, tree: Tree) -> Tree:
        """`tree` with zero for each axis that is left out of the loops because it has one step."""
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
    extents = operation.domain | summed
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
    picking = variables(*loads(*weight.indices)) if weight is not None else set()  # Each step has a weight of its own.
    batch = [axis for axis in free if axis in in_w and (axis in in_x or axis in picking)]
    rows, columns = [axis for axis in free if axis not in in_w], [a for a in free if a in in_w and a not in batch]
    found = Match(operation, loops(batch), loops(rows), loops(columns), loops(depth), x, w)
    if weight is not None and columns and found.is_in_order(weight):
        found = _in_runs(replace(found, weight=weight.buffer), graph)
        if _has_format(x) and x.buffer in graph.temporaries and x.indices[1] is depth[-1]:
            return replace(found, converted=x)
    elif weight is None and columns:
        found = _in_runs(found, graph)
    if lift(0) in extents.values() or not (loads(x) and loads(w) and (columns or in_x.intersection(rows))):
        return None  # No element is used twice, so registers have nothing to hold.
    return found


def _in_runs(found: Match, graph: Graph) -> Match:
    """A grouped product, if each batch is one row whose weight depends on nothing but its sorted key."""
    match (
        found.batch.variables,
        found.rows.variables,
        [each for load in loads(found.w) for each in loads(*load.indices)],
    ):
        case (row,), (), [Load(keys, (index,)) as key] if index is row:
            sorts = (each for each in graph.operations if isinstance(each, SortIntoRuns) and each.keys is keys)
            if row not in variables(substitute(found.w, {key: lift(0, key.dtype)})) and (runs := next(sorts, None)):
                return replace(found, batch=Loops(), rows=found.batch, runs=runs)
    return found


def match_matrices(block: Compute) -> Match | None:
    """`match_contraction` for a kernel's block, wherever it is stored, if it multiplies matrices of fixed shapes.

    Its rows, its columns and its sum are then one loop each, and the rows are the earlier of the block's axes.
    """
    dense = replace(block, place=Buffer("product", block.value.dtype, block.shape)[block.axes])
    found = match_contraction(dense, Graph())
    if not found or not all(len(each.variables) == 1 and each.is_static for each in found.loops[1:]):
        return None
    (i,), (j,), (k,) = (each.variables for each in found.loops[1:])
    if found.depth.size is lift(1) or not ({i, k} <= variables(found.x) and k in variables(found.w)):
        return None
    found = replace(found, definition=block, x=found.fixed(found.x), w=found.fixed(found.w))
    return found if block.axes.index(i) < block.axes.index(j) else found.swapped()


def _has_format(factor: Expr) -> TypeGuard[Load]:
    return isinstance(factor, Load) and factor.buffer.format is not None and factor.mask is None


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


def as_section(reader: Compute, product: Compute, lanes: int) -> Epilogue | None:
    """`as_epilogue` for a reader that takes a range of the product's columns, in runs that fit in so many `lanes`."""
    columns = {a: Sum.of(simplify(a.indices[-1])) for a in loads(reader.value) if a.buffer is product.output}
    first = min(columns, key=lambda access: columns[access].constant)
    terms = columns[first].terms
    width = math.gcd(lanes, *terms.values())
    start, run = columns[first].constant // width * width, Sum(terms).split(width)[0].expression()
    is_one_row = all(access.indices[:-1] == first.indices[:-1] and access.mask is None for access in columns)
    is_one_run = all(own.terms == terms and own.constant < start + width for own in columns.values())
    if reader.reduces or start % lanes or not (is_one_row and is_one_run):
        return None
    count = int(min(bounds(run).high + 1, static(product.shape[-1])))
    runs = array("runs", first.dtype, *product.shape[:-1], count)
    totals = [Var("total", first.dtype) for _ in range(width)]
    value = substitute(reader.value, {access: totals[own.constant - start] for access, own in columns.items()})
    own_run = runs[*first.indices[:-1], run]
    point = inverse(reader, own_run, replace(product, shape=runs.shape, place=runs[product.axes]))
    if point is None:
        return None
    place, value = simplify(replace(reader, value=value).at(*point))
    return Epilogue(totals[0], place, value, None, range(start, start + count * width, width), tuple(totals[1:]))


def with_lanes(epilogue: Epilogue, found: Match) -> Epilogue:
    """A weight of one row still has its columns in the lanes, so the place must move with them."""
    if found.columns.size is not lift(1):
        return epilogue
    *outer, last = epilogue.place.indices
    return replace(
        epilogue, place=Load(epilogue.place.buffer, (*outer, last + found.columns.position), epilogue.place.mask)
    )
