"""A sum of products of several arrays as operations of a graph, each a product of two."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bitlathe.formats.format import F32, Format
from bitlathe.graph.graph import Graph
from bitlathe.graph.ops import nn
from bitlathe.ir.compute import compute, reduce
from bitlathe.ir.expr import Buffer, Expr, Op, flatten, lift, unflatten
from bitlathe.ir.types import DType, f32

Point = Mapping[str, Expr]


@dataclass(frozen=True, slots=True)
class Subscript:
    weights: dict[str, int]  # By loop.
    offset: int = 0

    def plus(self, other: "Subscript", times: int = 1) -> "Subscript":
        loops = {**self.weights, **other.weights}
        weights = {loop: self.weights.get(loop, 0) + times * other.weights.get(loop, 0) for loop in loops}
        return Subscript({loop: w for loop, w in weights.items() if w}, self.offset + times * other.offset)

    def reach(self, sizes: Mapping[str, int]) -> tuple[int, int]:
        """Its least and its greatest value. A loop with no size, or no steps, stays at zero."""
        ends = [weight * max(sizes.get(loop, 1) - 1, 0) for loop, weight in self.weights.items()]
        return self.offset + sum(min(end, 0) for end in ends), self.offset + sum(max(end, 0) for end in ends)

    @property
    def loop(self) -> str | None:
        """The loop, if the subscript is nothing more."""
        return next(iter(self.weights)) if [*self.weights.values()] == [1] and not self.offset else None


@dataclass(frozen=True, slots=True)
class Factor:
    buffer: Buffer
    subscripts: tuple[Subscript, ...]
    dtype: DType = f32  # That it is multiplied and summed in.
    unrounded: tuple[Buffer, Format] | None = None  # If `buffer` is these activations, rounded to this format.

    @staticmethod
    def plain(buffer: Buffer, loops: Sequence[str], dtype: DType = f32) -> "Factor":
        return Factor(buffer, tuple(Subscript({loop: 1}) for loop in loops), dtype)

    @property
    def loops(self) -> list[str]:
        return [*dict.fromkeys(loop for subscript in self.subscripts for loop in subscript.weights)]

    def is_read_along_rows(self, loop: str, extent: int) -> bool:
        """Whether `loop` takes the whole of its last axis in order, and moves along no other."""
        *others, last = self.subscripts
        return (last.loop, extent) == (loop, self.buffer.extents[-1]) and not any(loop in s.weights for s in others)

    def at(self, point: Point) -> Expr:
        terms = ((point[loop] * weight for loop, weight in s.weights.items()) for s in self.subscripts)
        indices = (sum(some, start=lift(s.offset)) for some, s in zip(terms, self.subscripts, strict=True))
        return self.buffer[tuple(indices)].cast(self.dtype)


def over_loops(
    g: Graph,
    name: str,
    kept: Sequence[str],
    reduced: Sequence[str],
    sizes: Mapping[str, int],
    term: Callable[[Point], Expr],
    op: Op = Op.ADD,
) -> Buffer:
    """An array indexed by the `kept` loops: `term`, combined over the others."""

    def element(point: Point, left: Sequence[str]) -> Expr:
        if not left:
            return term(point)
        return reduce(op, sizes[left[0]], lambda index: element({**point, left[0]: index}, left[1:]), left[0])

    shape = [sizes[loop] for loop in kept]
    return g.create(compute(name, shape, lambda *axes: element(dict(zip(kept, axes, strict=True)), reduced), kept))


def contract(g: Graph, name: str, factors: Sequence[Factor], output: Sequence[str], sizes: Mapping[str, int]) -> Buffer:
    """The product of `factors`, summed over every loop that `output` lacks."""
    pending = list(factors)
    if len(pending) == 1:
        return _summed(g, name, pending, output, sizes)
    for position, factor in enumerate(pending):  # A loop that one factor alone has is summed first.
        needed = {*output, *(loop for other in pending if other is not factor for loop in other.loops)}
        if any(loop not in needed and sizes[loop] > 1 for loop in factor.loops):
            kept = [loop for loop in factor.loops if loop in needed]
            pending[position] = Factor.plain(_summed(g, "sum", [factor], kept, sizes), kept, factor.dtype)
    for positions in _pairs(pending, output, sizes):
        pair = [pending.pop(position) for position in sorted(positions, reverse=True)][::-1]
        needed = {*output, *(loop for other in pending for loop in other.loops)}
        present = [loop for factor in pair for loop in factor.loops if loop in needed]
        loops = [*dict.fromkeys([*(loop for loop in output if loop in present), *present])]  # So that rows stay first.
        loops, label = (loops, "product") if pending else (list(output), name)
        result = _with_weight(g, label, pair, loops, sizes) or _summed(g, label, pair, loops, sizes)
        pending.append(Factor.plain(result, loops, pair[0].dtype))
    return pending[0].buffer


def _pairs(factors: Sequence[Factor], output: Sequence[str], sizes: Mapping[str, int]) -> list[tuple[int, ...]]:
    """The positions to multiply, in turn. Each product joins the end of the list."""
    if len(factors) == 2:
        return [(0, 1)]
    numbers = {loop: number for number, loop in enumerate(sizes)}
    arguments: list[Any] = []
    for factor in factors:
        arguments += [
            np.broadcast_to(False, [sizes[loop] for loop in factor.loops]),
            [numbers[i] for i in factor.loops],
        ]
    kept = [numbers[loop] for loop in output if any(loop in factor.loops for factor in factors)]
    _, *steps = np.einsum_path(*arguments, kept, optimize=("greedy", 2**62))[0]
    pairs: list[tuple[int, ...]] = []
    for step in steps:  # NumPy takes several at once where no order of them saves anything.
        *rest, second, last = sorted(step)
        pairs.append((second, last))
        for position in reversed(rest):
            pairs.append((position, len(factors) - len(pairs) - 1))
    return pairs


def _summed(g: Graph, name: str, factors: Sequence[Factor], kept: Sequence[str], sizes: Mapping[str, int]) -> Buffer:
    summed = [*dict.fromkeys(loop for factor in factors for loop in factor.loops if loop not in kept)]
    first, *others = factors
    return over_loops(
        g, name, kept, summed, sizes, lambda point: math.prod((f.at(point) for f in others), start=first.at(point))
    )


def _with_weight(
    g: Graph, name: str, pair: Sequence[Factor], kept: Sequence[str], sizes: Mapping[str, int]
) -> Buffer | None:
    """As a linear layer, if one of the pair is a packed weight that is summed along its rows, as it was packed for."""
    x, w = sorted(pair, key=lambda factor: factor.buffer.format is not None)
    if w.buffer.format is None:
        return None
    n, k = (subscript.loop for subscript in w.subscripts)
    rows = [loop for loop in kept if loop != n]
    if n is None or k is None or n not in kept or {*x.loops} != {*rows, k} or k in kept:
        return None
    shape, format = tuple(lift(sizes[loop]) for loop in rows), F32
    if x.unrounded and x.is_read_along_rows(k, sizes[k]):  # Then the product's own conversion rounds it alike.
        source, format = x.unrounded
        x = replace(x, buffer=source)

    def matrix_element(row: Expr, column: Expr) -> Expr:
        return x.at({**dict(zip(rows, unflatten(row, shape), strict=True)), k: column})

    matrix = g.compute(x.buffer.name, (math.prod(sizes[loop] for loop in rows), sizes[k]), matrix_element)
    y = nn.linear(g, nn.convert(g, matrix, format), w.buffer, loops=("·".join(rows) or "1", n, k))
    return over_loops(
        g, name, kept, (), sizes, lambda point: y[flatten(tuple(point[i] for i in rows), shape), point[n]]
    )
