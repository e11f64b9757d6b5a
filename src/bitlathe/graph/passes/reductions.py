"""Reductions as operations of their own: so that none is repeated, and so that threads can share a long one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Final

from bitlathe.analysis.access_patterns import nominal
from bitlathe.backends.cpu.loops import ByRule
from bitlathe.graph.fusion.contractions import match_contraction
from bitlathe.graph.fusion.groups import Group, Grouped
from bitlathe.graph.graph import Graph, Operation
from bitlathe.ir.affine import is_size
from bitlathe.ir.builder import array
from bitlathe.ir.compute import Compute, compute, reductions_in
from bitlathe.ir.expr import Buffer, Cast, Const, Expr, Reduce, Var, lift
from bitlathe.ir.fingerprint import Fingerprint, fingerprint
from bitlathe.ir.walk import applied, loads, substitute, variables
from bitlathe.schedule.merge_loops import merge_loops
from bitlathe.schedule.reductions import in_blocks, suits_lanes
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.nvidia import Gpu

_WORTH_SHARING: Final = 1 << 16  # Terms.
_RESULTS_PER_UNIT: Final = 2  # With so many for each core or multiprocessor, they are all busy anyway.


def hoist_reductions(graph: Graph) -> Graph:
    """One that a loop around it would repeat is computed beforehand. So is a product, which has a template."""
    hoister = _Hoister(Graph([], set(graph.temporaries)))
    for operation in graph.operations:
        if isinstance(operation, Compute):
            loops = dict(zip(operation.axes, operation.shape, strict=True))
            operation = replace(operation, value=hoister.hoisted(operation.value, loops))
        hoister.add(operation)
    return hoister.graph


@dataclass(frozen=True, slots=True)
class _Hoister:
    graph: Graph
    known: dict[Fingerprint, Buffer] = field(default_factory=dict)  # One that is written twice is computed once.

    def add(self, operation: Operation) -> None:
        self.graph.operations.append(operation)
        if any(operation.output in key.parameters for key in self.known):
            self.known.clear()

    def hoisted(self, expr: Expr, loops: dict[Var, Expr]) -> Expr:
        settled = set[Expr]()
        while waiting := [each for each in reductions_in(expr) if each not in settled]:
            old = waiting[0]
            new = Reduce(old.op, old.axis, old.extent, self.hoisted(old.body, loops | {old.axis: old.extent}))
            settled.add(result := self.placed(new, loops, is_whole=old is expr))
            expr = expr if result is old else substitute(expr, {old: result})
        return expr

    def placed(self, reduction: Reduce, loops: dict[Var, Expr], is_whole: bool) -> Expr:
        used = variables(reduction)
        own = {var: extent for var, extent in loops.items() if var in used}
        is_repeated = any(var not in own and extent is not lift(1) for var, extent in loops.items())
        may_be_product = not is_whole and len(loads(reduction)) > 1
        if not (is_repeated or may_be_product) or not all(map(is_size, own.values())):
            return reduction
        definition = _over(reduction.op.name.lower(), own, reduction)
        if not (is_repeated or match_contraction(definition, self.graph)):
            return reduction
        key = fingerprint((definition.axes, definition.shape, definition.value))
        if key not in self.known:
            self.known[key] = self.graph.create(definition)
        return self.known[key][tuple(own)]


def _over(name: str, loops: dict[Var, Expr], value: Expr) -> Compute:
    names = [var.name for var in loops]
    return compute(name, [*loops.values()], lambda *point: applied(value, [*loops], point), names)


def spread_reductions(grouped: Grouped, target: Cpu | Gpu) -> Grouped:
    """The blocks of a long reduction get a kernel of their own. On a CPU that changes no bits."""
    groups, temporaries = list[Group](), set(grouped.temporaries)
    for group in grouped.groups:
        if isinstance(group, ByRule) and len(steps := [*_spread(group.definition, target)]) > 1:
            groups += map(ByRule, steps)
            temporaries.update(step.output for step in steps[:-1])
        else:
            groups.append(group)
    return replace(grouped, groups=groups, temporaries=temporaries)


def _spread(definition: Compute, target: Cpu | Gpu) -> Iterator[Compute]:
    if any(_may_spread(reduction, definition, target) for reduction in reductions_in(definition.value)):
        definition = merge_loops(definition)
        for reduction in reductions_in(definition.value):
            if _should_spread(reduction, definition, target) and (steps := _in_two(reduction, definition, target)):
                partial, total = steps
                yield from _spread(partial, target)
                definition = replace(definition, value=substitute(definition.value, {reduction: total}))
    yield definition


def _may_spread(reduction: Reduce, definition: Compute, target: Cpu | Gpu) -> bool:
    """A quick test, before its loops are merged."""
    terms, count = _terms(reduction), _count(definition)
    units = target.multiprocessors if isinstance(target, Gpu) else target.cores
    return terms * count >= _WORTH_SHARING and (count <= _RESULTS_PER_UNIT * units or not suits_lanes(reduction))


def _count(definition: Compute) -> int:
    return math.prod(map(nominal, definition.shape))


def _terms(reduction: Reduce) -> int:
    """A symbolic number of them may be large."""
    is_symbolic = is_size(reduction.extent) and not isinstance(reduction.extent, Const)
    own = _WORTH_SHARING if is_symbolic else nominal(reduction.extent)
    return own * max(map(_terms, reductions_in(reduction.body)), default=1)


def _should_spread(reduction: Reduce, definition: Compute, target: Cpu | Gpu) -> bool:
    """If results are too few to share out. Or if each walks down a column, which a CPU does best in blocks of rows."""
    if not is_size(reduction.extent):
        return False
    if isinstance(target, Gpu):
        most = _RESULTS_PER_UNIT * target.multiprocessors if isinstance(reduction.extent, Const) else 1
        return _count(definition) <= most and _terms(reduction) >= _WORTH_SHARING
    is_down_columns = not reductions_in(reduction.body) and not suits_lanes(reduction)
    reuses = any(not variables(load) >= set(definition.axes) for load in loads(reduction.body))
    return _count(definition) < _RESULTS_PER_UNIT * target.cores or (is_down_columns and not reuses)


def _in_two(reduction: Reduce, definition: Compute, target: Cpu | Gpu) -> tuple[Compute, Expr] | None:
    """The terms of its outermost loop, if they are reductions themselves, and its value from those."""
    (outer,) = reductions_in(in_blocks(reduction))
    if not reductions_in(outer.body):
        return None
    term = outer.body.source if isinstance(outer.body, Cast) else outer.body
    loops = {outer.axis: outer.extent} | dict(zip(definition.axes, definition.shape, strict=True))
    partial = _over("partial", loops, term)
    if isinstance(target, Gpu):  # Its teams add as a tree, which needs no wider type.
        return partial, Reduce(outer.op, outer.axis, outer.extent, partial.output[tuple(loops)].cast(reduction.dtype))
    # Side by side, they would be taken in lanes, and so in another order.
    spare = () if definition.axes else (0,)
    terms = array("partial", term.dtype, *partial.shape, *(2 for _ in spare))
    total = Reduce(outer.op, outer.axis, outer.extent, terms[*loops, *spare].cast(outer.dtype))
    return replace(partial, place=terms[*partial.axes, *spare]), total.cast(reduction.dtype)
