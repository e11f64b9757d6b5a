"""Recognise attention from its parts: a product, any elementwise work, a softmax, and another product.

Whatever lies between the two products is written out as one expression, so views and casts need no rules of their own.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile
from typing import Final

from bitlathe.graph.contraction import Epilogue
from bitlathe.graph.dense_attention import DenseAttention
from bitlathe.graph.fusion.write_through import write_through
from bitlathe.graph.graph import Graph
from bitlathe.graph.passes.dce import eliminate_dead_code
from bitlathe.ir.affine import Sum, is_size
from bitlathe.ir.builder import loop_variable
from bitlathe.ir.compute import Compute
from bitlathe.ir.expr import (
    Binary,
    Buffer,
    Cast,
    Const,
    Expr,
    Interval,
    Load,
    Math,
    MathOp,
    Op,
    Reduce,
    Select,
    Var,
    exp,
    lift,
    static,
    unflatten,
)
from bitlathe.ir.functions import where
from bitlathe.ir.operation import Operation
from bitlathe.ir.simplify import simplify
from bitlathe.ir.types import f32, i64
from bitlathe.ir.walk import loads, rewrite, substitute, variables, walk

_MOST_PARTS: Final = 32
_MAXIMA: Final = (Op.MAX, Op.NAN_MAX)  # With either, a NaN reaches its whole row through the denominator.
_LARGEST_GROUP: Final = 64  # A task holds all of a group's rows.
_LARGEST_HEAD: Final = 1024  # A page of larger ones would not stay in a core's caches.


@dataclass(frozen=True, slots=True)
class _Softmax:
    score: Expr
    sink: Expr | None  # One more score, which has no value.
    hidden_rows_are_zero: bool = False


@dataclass(frozen=True, slots=True)
class _Row:
    """The positions of the second product. A softmax may have one more term, before them or after."""

    position: Var
    length: Expr

    def within(self, expr: Expr) -> Expr:
        """`expr`, with the comparisons decided that hold at every position, as those of a concatenation do."""
        from_end = {self.position: self.length - 1 - Var("before", i64, Interval(0))}

        def decided(node: Expr) -> Expr:
            is_limit = isinstance(node, Binary) and node.op.compares and node.a.dtype == i64
            return known if is_limit and isinstance(known := simplify(substitute(node, from_end)), Const) else node

        return simplify(rewrite(simplify(expr), decided))

    def is_over(self, reduction: Expr, op: Op, term: Expr) -> bool:
        return isinstance(reduction, Reduce) and reduction.op is op and self._first(reduction, term) is not None

    def is_maximum(self, reduction: Expr, term: Expr) -> bool:
        return any(self.is_over(reduction, op, term) for op in _MAXIMA)

    def extra_term(self, reduction: Reduce, term: Expr) -> Expr | None:
        """The term of a reduction over `term` that belongs to no position, as a sink's does, if it has one."""
        if reduction.extent is self.length:
            return None
        place = lift(0) if self._first(reduction, term) else self.length
        return simplify(substitute(reduction.body, {reduction.axis: place}))

    def _first(self, reduction: Reduce, term: Expr) -> int | None:
        """Where the positions start among a reduction's terms, if they are these."""
        extra = simplify(reduction.extent - self.length)
        if extra not in (lift(0), lift(1)) or self.position in variables(reduction.body):
            return None
        terms = (substitute(reduction.body, {reduction.axis: self.position + at}) for at in range(static(extra) + 1))
        return next((at for at, own in enumerate(terms) if self.within(own) is term), None)


def find_attention(graph: Graph, page_size: int) -> Graph:
    """Make each attention one operation, unless something else reads its scores or anything made of them."""
    if not any(map(_finds_maxima, graph.computes)):
        return graph
    for first in (each for each in graph.computes if _products(each.value)):
        if parts := _parts(graph, first):
            merged, last = write_through(graph, parts[-1])
            if (found := _attention(parts, last, page_size)) and _can_wait(graph, first, found):
                graph = eliminate_dead_code(merged.with_changes({id(last): [found]}))
    return graph


def _finds_maxima(operation: Compute) -> bool:
    return any(isinstance(node, Reduce) and node.op in _MAXIMA for node in walk(operation.value))


def _products(expr: Expr) -> list[Reduce]:
    sums = (node for node in walk(expr) if isinstance(node, Reduce) and node.op is Op.ADD and node.dtype == f32)
    return [each for each in sums if isinstance(each.body, Binary) and each.body.op is Op.MUL]


def _parts(graph: Graph, first: Compute) -> list[Compute]:
    """`first` and all that follows from it, as far as another product, if nothing else needs any but that."""
    parts: list[Compute] = []
    made: set[Buffer] = set()
    is_whole = False
    for operation in graph.operations:
        if operation is first or not made.isdisjoint(operation.reads):
            if is_whole or len(parts) == _MOST_PARTS or not isinstance(operation, Compute):
                return []
            parts.append(operation)
            is_whole = operation is not first and bool(_products(operation.value))
            if not is_whole:
                if operation.output not in graph.temporaries or operation.place.indices != operation.axes:
                    return []
                made.add(operation.output)
    return parts if is_whole and any(map(_finds_maxima, parts)) and not any(p.output.format for p in parts) else []


def _can_wait(graph: Graph, first: Operation, attention: DenseAttention) -> bool:
    """Whether nothing that it reads is overwritten once the parts have begun to read it."""
    needed, begun = set(attention.reads), set[Buffer]()
    for operation in dropwhile(lambda operation: operation is not first, graph.operations):
        begun.update(needed.intersection(operation.reads))
        if not begun.isdisjoint(operation.writes):
            return False
    return True


def _written_out(parts: Sequence[Compute], last: Compute) -> Expr:
    values: dict[Buffer, Compute] = {}

    def opened(expr: Expr) -> Expr:
        match expr:
            case Load(buffer, indices, mask) if buffer in values:
                value = values[buffer].at(*indices)[1]
                return value if mask is None else where(mask, value, lift(0, value.dtype))
        return expr

    for part in parts[:-1]:
        values[part.output] = replace(part, value=rewrite(part.value, opened))
    return rewrite(last.value, opened)


def _attention(parts: Sequence[Compute], last: Compute, page_size: int) -> DenseAttention | None:
    extents = {axis: extent for axis, extent in last.domain.items() if extent is not lift(1)}
    ones = {axis: lift(0) for axis in last.axes if axis not in extents}
    place, value = simplify(substitute((last.place, _written_out(parts, last)), ones))
    made = {part.output for part in parts[:-1]}
    is_opaque = any(load.buffer.format or load.buffer in made for load in loads(value)) or loads(*place.indices)
    if is_opaque or not (products := _products(value)):  # Simplifying may have shown that it is never chosen.
        return None
    outer, total, product = products[0], Var("total", f32), Var("product", f32)
    row = _Row(outer.axis, outer.extent)
    for weight, cell in _factors(outer):
        if not (softmax := _softmax(row.within(_unrounded(weight, cell)), row)):
            continue
        for inner in _products(softmax.score)[:1]:
            for query, key in _factors(inner):
                score, result = substitute(softmax.score, {inner: product}), substitute(value, {outer: total})
                scored, epilogue = replace(softmax, score=score), Epilogue(total, place, result)
                found = _Found(extents, outer, inner, query, key, cell, product, scored, epilogue)
                if found.fits():
                    return found.operation(page_size)
    return None


def _factors(product: Reduce) -> Iterator[tuple[Expr, Expr]]:
    assert isinstance(product.body, Binary)
    yield product.body.a, product.body.b
    yield product.body.b, product.body.a


def _unrounded(weight: Expr, cell: Expr) -> Expr:
    """Weights that are rounded only to be of the values' type keep their precision: the division comes too late."""
    match weight, cell:
        case Cast(Cast(exact, narrow)), Cast(stored) if (
            exact.dtype == f32 and narrow.is_float and narrow == stored.dtype
        ):
            return _unrounded(exact, cell)
    return weight


def _softmax(weight: Expr, row: _Row) -> _Softmax | None:
    match weight:
        case Select(Binary(Op.EQ, Reduce() as row_max, Const(least)), Const(0), share) if least == -math.inf:
            plain = _softmax(share, row) if row_max.extent is row.length else None
            if plain and plain.sink is None and row.is_over(row_max, Op.NAN_MAX, plain.score):
                return replace(plain, hidden_rows_are_zero=True)
        case Binary(Op.DIV, power, denominator) | Binary(Op.MUL, power, Binary(Op.DIV, Const(1), denominator)):
            match power, denominator:
                case Math(MathOp.EXP, (Binary(Op.SUB, score, Reduce() as row_max),)), Reduce() as total:
                    if row.is_maximum(row_max, score) and row.is_over(total, Op.ADD, power):
                        return _with_sink(score, row_max, total, row)
    return None


def _with_sink(score: Expr, row_max: Reduce, denominator: Reduce, row: _Row) -> _Softmax | None:
    """The softmax of a row, without any maximum that its author has subtracted already."""
    sink, weight = row.extra_term(row_max, score), row.extra_term(denominator, exp(score - row_max))
    if weight is not (None if sink is None else simplify(exp(sink - row_max))):
        return None
    match _without_casts(score):
        case Binary(Op.SUB, unshifted, shift) if isinstance(own_max := _without_casts(shift), Reduce):
            own = row.extra_term(own_max, unshifted)
            is_sink_shifted = own is sink if own is None or sink is None else _without_casts(sink) is own - shift
            if row.is_maximum(own_max, unshifted) and is_sink_shifted:
                return _Softmax(unshifted, own)
    return _Softmax(score, sink)


def _without_casts(value: Expr) -> Expr:
    """An f32 as it was before it was rounded to another float and widened again."""
    match value:
        case Cast(Cast(exact, narrow)) if exact.dtype == value.dtype == f32 and narrow.is_float:
            return _without_casts(exact)
    return value


@dataclass(frozen=True, slots=True)
class _Found:
    """The pieces, in terms of the axes of the last operation."""

    extents: dict[Var, Expr]
    outer: Reduce  # Over positions.
    inner: Reduce  # Over the elements of a key.
    query: Expr
    key: Expr
    cell: Expr
    product: Var
    softmax: _Softmax  # Its score is in terms of the `product`.
    epilogue: Epilogue

    @property
    def scores(self) -> tuple[Expr, ...]:
        """The score, and any sink."""
        return tuple(score for score in (self.softmax.score, self.softmax.sink) if score is not None)

    @property
    def columns(self) -> list[Var]:
        return [axis for axis in self.extents if axis not in variables(self.query, self.key, *self.scores)]

    def fits(self) -> bool:
        sizes = [self.inner.extent, *(self.extents[axis] for axis in self.columns)]
        pieces = walk(self.query, self.key, self.cell, *self.scores, self.epilogue.value)
        return (
            len(sizes) == 2
            and all(isinstance(size, Const) and 0 < size.value <= _LARGEST_HEAD for size in sizes)
            and self.outer.axis not in variables(self.query)
            and lift(0) not in (self.outer.extent, *self.extents.values())
            and is_size(self.outer.extent)
            and not any(isinstance(node, Reduce) for node in pieces)
        )

    def operation(self, page_size: int) -> DenseAttention:
        """The last axis that keys and values do not depend on is the token. All other rows are numbered as heads."""
        (column,), position, keyed = self.columns, self.outer.axis, variables(self.key, self.cell)
        rows = sorted((axis for axis in self.extents if axis is not column), key=lambda axis: axis not in keyed)
        token = rows.pop() if rows and rows[-1] not in keyed else loop_variable("token", 1)
        shape = tuple(self.extents[axis] for axis in rows)
        heads = simplify(math.prod(shape, start=lift(1)))
        head, epilogue = loop_variable("head", heads), self.epilogue
        pieces = self.query, self.key, self.cell, epilogue.place, epilogue.value, self.scores
        numbered = dict(zip(rows, unflatten(head, shape), strict=True))
        query, key, cell, place, result, (score, *sinks) = simplify(substitute(pieces, numbered))
        hidden_rows_are_zero = self.softmax.hidden_rows_are_zero
        # Skipping a position is not quite weighing it by zero, as it may hold a NaN. Only SDPA's semantics allow that.
        score, diagonal = _without_causality(score, token, position) if hidden_rows_are_zero else (score, None)
        return DenseAttention(
            axes=(token, head, self.inner.axis),
            value=query,
            shape=(self.extents.get(token, lift(1)), heads, self.extents[column]),
            positions=self.outer.extent,
            size=static(self.inner.extent),
            group=_group((key, cell), head, heads),
            page_size=page_size,
            position=position,
            column=column,
            key=key,
            cell=cell,
            product=self.product,
            scored=score,
            extra_score=sinks[0] if sinks else None,
            diagonal=diagonal,
            hidden_rows_are_zero=hidden_rows_are_zero,
            epilogue=Epilogue(epilogue.total, place, result),
        )


def _group(shared: tuple[Expr, ...], head: Var, heads: Expr) -> int:
    """The longest runs of heads for which `shared` is the same."""
    count = Sum.of(heads)
    multiple = math.gcd(count.constant, *count.terms.values())
    for group in (group for group in range(_LARGEST_GROUP, 1, -1) if multiple % group == 0):
        run, member = loop_variable("run", heads // group), loop_variable("member", group)
        if member not in variables(*simplify(substitute(shared, {head: run * group + member}))):
            return group
    return 1


def _without_causality(score: Expr, token: Var, position: Var) -> tuple[Expr, Expr | None]:
    """The score of the positions that are seen, and the last that the first token sees."""
    match score:
        case Select(Binary(Op.LE, a, b), seen, Const(least)) if least == -math.inf and a.dtype == i64:
            diagonal = simplify(b - a + position - token)
            if is_size(diagonal):
                return seen, diagonal
    return score, None
