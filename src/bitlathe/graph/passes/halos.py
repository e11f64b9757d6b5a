"""Padding as a halo: a product writes straight into the padded array, and a small kernel fills the border."""

import math
from dataclasses import dataclass, replace

from bitlathe.graph.graph import Graph, pinned_in, readers_of, writers_of
from bitlathe.ir.affine import Sum, conjuncts, is_size
from bitlathe.ir.compute import Compute, axes_of, scatter
from bitlathe.ir.expr import Binary, Buffer, Const, Expr, Load, Op, Select, lift, maximum, minimum, select, unflatten
from bitlathe.ir.operation import Operation
from bitlathe.ir.simplify import simplify
from bitlathe.ir.types import boolean, i64
from bitlathe.ir.walk import substitute


@dataclass(frozen=True, slots=True)
class Padding:
    """An operation that gives `fill` everywhere outside a box."""

    whole: Compute
    interior: Compute
    starts: tuple[Expr, ...]
    fill: Expr

    def border(self) -> Compute:
        """The axes with margins run as one, through a slab for each: its margins, inside those of the axes before."""
        outer, inner = self.whole.shape, self.interior.shape
        padded = [at for at in range(len(outer)) if outer[at] is not inner[at]]
        slabs = [
            tuple(inner[b] if b < a else simplify(outer[a] - inner[a]) if b == a else outer[b] for b in padded)
            for a in padded
        ]
        sizes = [math.prod(slab, start=lift(1)) for slab in slabs]

        def place(*point: Expr) -> Load:
            position, chosen = point[padded[0]], dict[int, Expr]()
            for a, slab, size in zip(padded, slabs, sizes, strict=True):
                own = unflatten(maximum(position, 0), tuple(maximum(extent, 1) for extent in slab))
                for b, index in zip(padded, own, strict=True):
                    skipped = select(index < self.starts[a], 0, inner[a]) if b == a else self.starts[b] * int(b < a)
                    chosen[b] = select(position < 0, chosen[b], index + skipped) if b in chosen else index + skipped
                position -= size
            return self.whole.at(*(chosen.get(at, index) for at, index in enumerate(point)))[0]

        total = simplify(sum(sizes, start=lift(0)))
        shape = [total if at == padded[0] else 1 if at in padded else extent for at, extent in enumerate(outer)]
        return scatter(shape, place, lambda *_: self.fill)


def match_padding(operation: Operation) -> Padding | None:
    match operation:
        case Compute(axes, shape, _, Select(inside, body, Const() as constant)):
            fill: Expr = constant
        case Compute(axes, shape, _, Load(_, _, Expr() as inside) as body):
            fill = lift(0, body.dtype)
        case _:
            return None
    starts, ends = dict.fromkeys(axes, lift(0)), dict(zip(axes, shape, strict=True))
    for condition in conjuncts(inside):
        if not (isinstance(condition, Binary) and condition.op in (Op.LT, Op.LE) and condition.a.dtype == i64):
            return None
        room = Sum.of(condition.b - condition.a - int(condition.op is Op.LT))  # It holds where this is not negative.
        axis = next((axis for axis in axes if abs(room.terms.get(axis, 0)) == 1), None)
        if axis is None or not is_size(rest := (room + Sum.of(axis) * -room.terms[axis]).expression()):
            return None
        if room.terms[axis] > 0:
            starts[axis] = simplify(maximum(starts[axis], -rest))
        else:
            ends[axis] = simplify(minimum(ends[axis], rest + 1))
    inner = tuple(ends[a] if starts[a] is lift(0) else simplify(ends[a] - starts[a]) for a in axes)
    if inner == shape:
        return None
    own, body = axes_of(inner), substitute(body, dict.fromkeys(conjuncts(inside), lift(1, boolean)))
    place, value = simplify(replace(operation, value=body).at(*(i + starts[a] for i, a in zip(own, axes, strict=True))))
    return Padding(operation, Compute(own, inner, place, value), tuple(starts.values()), fill)


def share_halos(graph: Graph) -> Graph:
    """The other readers of an array that is padded read inside the padded one, so that only that one is stored."""
    readers, writers, homes = readers_of(graph), writers_of(graph), dict[Buffer, Padding]()
    pinned = pinned_in(graph)
    for padding in filter(None, map(match_padding, graph.operations)):
        copy, padded = padding.interior, padding.whole.output
        if isinstance(copy.value, Load) and (x := copy.value.buffer) in graph.temporaries and x.format is None:
            is_copy = copy.value is x[simplify(copy.axes)] and copy.shape == x.shape and padded in graph.temporaries
            is_shared = len(readers[x]) > 1 and len(writers[x]) == len(writers[padded]) == 1
            if is_copy and is_shared and x not in pinned:
                homes.setdefault(x, padding)

    def inside(load: Load) -> Expr:
        if (home := homes.get(load.buffer)) is None:
            return load
        indices = (index + start for index, start in zip(load.indices, home.starts, strict=True))
        return Load(home.whole.output, tuple(indices), load.mask)

    moved, operations = {id(home.whole) for home in homes.values()}, list[Operation]()
    for operation in graph.operations if homes else ():
        if id(operation) not in moved:
            operations.append(operation.with_loads(inside))
        operations += (homes[buffer].whole for buffer in operation.writes if buffer in homes)
    return Graph(operations, graph.temporaries) if homes else graph
