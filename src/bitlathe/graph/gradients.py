"""Reverse-mode differentiation of a graph. The gradient of an index expression is another, so it fuses as any does."""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce as fold
from typing import TypeAlias

from bitlathe.analysis.access_patterns import nominal
from bitlathe.graph.fusion.renaming import inverse
from bitlathe.graph.graph import Graph
from bitlathe.graph.kernel_call import KernelCall
from bitlathe.graph.passes.reductions import over
from bitlathe.ir.affine import Sum, bounds, is_size
from bitlathe.ir.builder import Builder, nested, twin
from bitlathe.ir.compute import Compute, compute, reductions_in
from bitlathe.ir.derivatives import NoGradient, derivative, slope_type, times
from bitlathe.ir.expr import Buffer, Expr, Load, Op, Reduce, Var, lift, maximum, minimum, select
from bitlathe.ir.functions import where
from bitlathe.ir.operation import Operation
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import LoopKind
from bitlathe.ir.types import boolean
from bitlathe.ir.walk import applied, loads, substitute, variables

Domain: TypeAlias = dict[Var, Expr]  # Each loop with its extent, the outermost first.
# From the gradients of what an operation writes, it adds those of what that reads to the graph.
Adjoint: TypeAlias = Callable[[Mapping[Buffer, Buffer]], Mapping[Buffer, Buffer]]


def add_gradients(
    g: Graph, seeds: Sequence[tuple[Buffer, Buffer]], inputs: Sequence[Buffer], adjoints: Mapping[Operation, Adjoint]
) -> list[Buffer]:
    """The gradients of the `inputs`, in f32 or f64, given some buffers with theirs.

    Any operation on the way that is no index expression needs one of the `adjoints`.
    """
    operations, g.operations, active = g.operations, [], set(inputs)
    for operation in operations:
        if active.isdisjoint(operation.reads) or not any(each.dtype.is_float for each in operation.writes):
            g.operations.append(operation)
            continue
        first = len(g.operations)
        g.operations.append(_unnested(g, operation) if isinstance(operation, Compute) else operation)
        active.update(each for added in g.operations[first:] for each in added.writes if each.dtype.is_float)
    terms = defaultdict[Buffer, list[Buffer]](list)
    for buffer, seed in seeds:
        terms[buffer].append(seed)

    def total(buffer: Buffer) -> Buffer:
        parts, dtype = terms.pop(buffer, []), slope_type(buffer.dtype)
        return g.compute(
            "gradient",
            buffer.shape,
            lambda *i: fold(operator.add, [part[i].cast(dtype) for part in parts] or [lift(0, dtype)]),
        )

    for operation in g.operations[::-1]:
        if active.isdisjoint(operation.reads) or terms.keys().isdisjoint(operation.writes):
            continue
        slopes = {buffer: total(buffer) for buffer in operation.writes if buffer.dtype.is_float}
        if isinstance(operation, Compute):
            found = _through(g, operation, slopes[operation.output], active)
        elif operation in adjoints:
            found = [*adjoints[operation](slopes).items()]
        else:
            raise NoGradient(f"{operation.name} has no backward")
        for buffer, term in found:
            terms[buffer].append(term)
    return [*map(total, inputs)]


def _unnested(g: Graph, definition: Compute) -> Compute:
    """`definition`, with each reduction that is only a part of its value moved to an operation of its own."""
    loops, op, term = _parts(definition)
    for inner in reductions_in(term):
        used = {var: extent for var, extent in loops.items() if var in variables(inner)}
        if not all(map(is_size, used.values())):
            raise NoGradient("a reduction lies inside another whose length varies")
        term = substitute(term, {inner: g.create(_unnested(g, over("reduced", used, inner)))[tuple(used)]})
    return replace(definition, value=_reduced(op, dict([*loops.items()][len(definition.axes) :]), term))


def _parts(definition: Compute) -> tuple[Domain, Op, Expr]:
    """A definition's loops, including its outermost reductions, and those reductions' operator and term."""
    loops, term = definition.domain, definition.value
    op = term.op if isinstance(term, Reduce) else Op.ADD
    while isinstance(term, Reduce) and term.op is op:
        loops[term.axis], term = term.extent, term.body
    return loops, op, term


def _reduced(op: Op, loops: Domain, term: Expr) -> Expr:
    for var, extent in reversed(loops.items()):
        term = Reduce(op, var, extent, term)
    return term


def _through(g: Graph, definition: Compute, slopes: Buffer, active: set[Buffer]) -> list[tuple[Buffer, Buffer]]:
    """For each access to an `active` buffer, that buffer and a term of its gradient."""
    (loops, op, term), seed = _parts(definition), slopes[definition.axes]
    weight: Expr = seed
    conditions = []
    if op not in (Op.ADD, Op.MAX, Op.MIN, Op.NAN_MAX, Op.NAN_MIN):
        raise NoGradient(f"a reduction by {op.value} has none")
    if op is not Op.ADD:  # The terms that equal the extreme share its gradient.
        conditions.append(is_extreme := term.equals(definition.place))
        inner = {var: extent for var, extent in loops.items() if var not in definition.axes}
        ties = g.create(over("ties", definition.domain, _reduced(Op.ADD, inner, is_extreme.cast(seed.dtype))))
        weight = seed / ties[definition.axes]
    found = []
    for access in loads(term):
        if access.buffer in active and (slope := derivative(term, access)) is not None:
            holds = [*conditions, *([] if access.mask is None else [access.mask])]
            value = times(weight, slope).cast(slope_type(access.dtype))
            value = select(fold(operator.and_, holds), value, 0) if holds else value
            gathered = _gathered(loops, access, value)
            found.append((access.buffer, g.create(gathered) if gathered else _scattered(g, loops, access, value)))
    return found


def _gathered(loops: Domain, access: Load, value: Expr) -> Compute | None:
    """For each element of an array, the sum of `value` over the points that access it, if those can be solved for."""
    whole = compute("gradient", access.buffer.shape, lambda *_: lift(0, value.dtype))
    if not all(map(is_size, loops.values())) or loads(*access.indices):
        return None
    if point := inverse(Compute((*loops,), (*loops.values(),), access, value), access, whole):  # As for a reshape.
        return replace(whole, value=simplify(applied(value, [*loops], point)))
    solved, holds = dict[Var, Expr](), lift(1, boolean)
    for axis, index in zip(whole.axes, access.indices, strict=True):
        own = Sum.of(index := simplify(substitute(index, solved)))
        free = [var for var in loops if var in own.terms and var not in variables(*(own.terms.keys() - {var}))]
        if not free:
            if not variables(index).isdisjoint(loops):
                return None
            holds &= axis.equals(index)
            continue
        var = max(free, key=lambda each: nominal(loops[each]))  # Solving for the longest leaves the shortest sum.
        step = own.terms[var]
        distance = simplify(axis - index + var * step)
        solution = {var: distance // step}
        solved = {other: substitute(known, solution) for other, known in solved.items()} | solution
        holds = substitute(holds, solution) & (distance % step).equals(0)
    for var, known in solved.items():
        holds &= (known >= 0) & (known < loops[var])
    inside = {var: maximum(minimum(known, loops[var] - 1), 0) for var, known in solved.items()}
    term, holds = simplify((substitute(value, inside), holds))
    rest = {var: twin(var) for var in loops if var not in solved}
    if holds is not lift(1, boolean):  # An empty loop has no point to clamp to, so its loads need masks.
        term = where(holds, term) if any(bounds(loops[var]).low < 1 for var in solved) else select(holds, term, 0)
    return replace(
        whole, value=_reduced(Op.ADD, {new: loops[old] for old, new in rest.items()}, substitute(term, rest))
    )


def _scattered(g: Graph, loops: Domain, access: Load, value: Expr) -> Buffer:
    """The sums that `_gathered` cannot solve for, by one task that adds each point's value in turn."""
    k, total = Builder(), g.compute("gradient", access.buffer.shape, lambda *_: lift(0, value.dtype))
    k.store(Load(total, access.indices, access.mask), value, Op.ADD)
    g.update(KernelCall("gradient", nested(loops.items(), LoopKind.SERIAL, k.block())))
    return total
