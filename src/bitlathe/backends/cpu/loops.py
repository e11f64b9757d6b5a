"""Everything that is not a template: its plain loops, rewritten by rule with the scheduling primitives."""

import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Final

from bitlathe.analysis.access_patterns import (
    Sizes,
    all_loops,
    all_reductions,
    gathers,
    nest_of,
    nominal,
    operations,
)
from bitlathe.backends.cpu.summary import Summary, vector_cycles
from bitlathe.errors import ScheduleError
from bitlathe.ir.affine import bounds
from bitlathe.ir.compute import Compute, loop_nest
from bitlathe.ir.expr import Const, Expr, Reduce, Size, Var, ceil_div, iota
from bitlathe.ir.stmt import Block, For, Kernel, LoopKind, Stmt
from bitlathe.ir.types import f32
from bitlathe.ir.walk import loads, rewrite, substitute, variables, walk
from bitlathe.schedule.gathered_rows import with_rows_prefetched
from bitlathe.schedule.loop_tasks import Body, RuleSchedule, rule_candidates, solve_rule
from bitlathe.schedule.merge_loops import merge_loops
from bitlathe.schedule.partition import partition
from bitlathe.schedule.policy import SAMPLED_ROWS, Candidates
from bitlathe.schedule.primitives import parallel, reorder, split, vectorize
from bitlathe.schedule.reductions import in_blocks, in_lanes, suits_lanes
from bitlathe.targets.cpu import Cpu

_LONG_CHAIN: Final = 16  # Operations.
_MOST_UNROLLED: Final = 32  # Loads and operations, of all the steps of a short reduction.


@dataclass(frozen=True, slots=True)
class _Vectorized:
    definition: Compute  # With its loops merged.
    kernel: Kernel
    axes: list[Var]  # Its independent loops.
    spread: dict[Var, int]  # The definition's loops that are in the lanes, and their number.
    body: Body


@dataclass(frozen=True, slots=True)
class ByRule:
    definition: Compute

    def build(self, cpu: Cpu) -> Kernel:
        vectorized = _vectorized(merge_loops(self.definition), cpu)
        if not vectorized.axes:
            return _finished(vectorized.kernel, vectorized, (), cpu)
        schedule, others = _schedule(vectorized, cpu), list(vectorized.axes)
        kernel, tasks, steps = split(vectorized.kernel, others.pop(schedule.loop), schedule.steps)
        order = (tasks, *others, steps) if schedule.is_blocked else (tasks, steps, *others)
        return _finished(parallel(reorder(kernel, *order), tasks), vectorized, order[-1:], cpu)

    def as_one_task(self, cpu: Cpu) -> Kernel:
        vectorized = _vectorized(merge_loops(self.definition), cpu)
        return _finished(vectorized.kernel, vectorized, vectorized.axes[-1:], cpu)

    def summary(self, sizes: Sizes, cpu: Cpu) -> Summary:
        vectorized = _vectorized(merge_loops(self.definition), cpu)
        nest = nest_of(vectorized.definition, sizes)
        tiles = {"registers": {var.name: lanes for var, lanes in vectorized.spread.items()}}
        chosen, choices = Candidates(nest, (), (), nest.iterations * vectorized.body.cycles), {}
        if vectorized.axes:
            s = _schedule(vectorized, cpu)
            chosen = rule_candidates(nest, vectorized.body, s.loop, s.steps, s.is_blocked)
            tiles["task"] = {nest.loops[s.loop]: min(s.steps * vectorized.body.units[s.loop], nest.extents[s.loop])}
            choices["order"] = (
                f"tasks ({nest.loops[s.loop]}), then {', '.join(nest.loops[c.axis[0]] for c in chosen.inner_cuts)}"
            )
        scattered = gathers(*_in_vectors(vectorized.definition, vectorized.spread, cpu))
        reading = f"{scattered} of its accesses go lane by lane" if scattered else "read a vector at a time"
        work = nest.iterations * (operations(self.definition.value) + self.definition.reduces)
        decoder = reading if vectorized.spread else "not vectorised"
        return Summary(
            "rule", cpu.fma, decoder, tiles, chosen, nest_of(self.definition, sizes, exact=True), work, choices
        )


def _in_vectors(definition: Compute, loops: Collection[Var], cpu: Cpu) -> tuple[Expr, Expr]:
    vectors = {var: var * cpu.lanes + iota(cpu.lanes) for var in loops}
    return substitute((definition.place, definition.value), vectors)


def _vectorized(definition: Compute, cpu: Cpu) -> _Vectorized:
    """Reductions take the lanes if they suit them. Otherwise the axis does in which an element costs least."""
    blocked = rewrite(definition.value, lambda expr: in_blocks(expr) if isinstance(expr, Reduce) else expr)
    if any(map(suits_lanes, all_reductions(definition.value))):
        return _along_reductions(definition, blocked, cpu)
    plain, axes, loops = loop_nest(replace(definition, value=blocked), "rule"), definition.axes, all_loops(definition)

    def cycles(axis: Var) -> float:
        length = max(nominal(loops[axis]), 1)
        return vector_cycles(cpu, *_in_vectors(definition, [axis], cpu)) * ceil_div(length, cpu.lanes) / length

    for axis in sorted(axes, key=lambda axis: (cycles(axis), -axes.index(axis))):
        is_in_order = not gathers(*_in_vectors(definition, [axis], cpu))
        lanes = _lanes(loops[axis], cpu.lanes * (_interleaved(definition, cpu) if is_in_order else 1))
        with suppress(ScheduleError):  # Then the next best is tried.
            kernel, outer, inner = split(plain, axis, lanes)
            order = [outer if other is axis else other for other in axes]
            body = Body(tuple(lanes if other is axis else 1 for other in axes), cycles(axis))
            return _Vectorized(definition, vectorize(reorder(kernel, *order, inner), inner), order, {axis: lanes}, body)
    body = Body((1,) * len(axes), vector_cycles(cpu, definition.place, definition.value))
    return _Vectorized(definition, plain, list(axes), {}, body)


def _along_reductions(definition: Compute, blocked: Expr, cpu: Cpu) -> _Vectorized:
    def lanes(reduction: Reduce) -> int:
        return _lanes(reduction.extent, cpu.lanes * cpu.fma.latency)

    def divided(expr: Expr) -> Expr:
        return in_lanes(expr, lanes(expr)) if isinstance(expr, Reduce) and suits_lanes(expr) else expr

    kernel = loop_nest(replace(definition, value=rewrite(blocked, divided)), "rule")
    spread = {each.axis: lanes(each) for each in all_reductions(definition.value) if suits_lanes(each)}
    cycles = vector_cycles(cpu, *_in_vectors(definition, spread, cpu)) / cpu.lanes
    return _Vectorized(definition, kernel, list(definition.axes), spread, Body((1,) * len(definition.axes), cycles))


def _interleaved(definition: Compute, cpu: Cpu) -> int:
    """The vectors of f32 in a step: enough to keep the units busy through a chain, or to fill one of a narrow type."""
    if not all(map(_is_short, all_reductions(definition.value))):
        return cpu.fma.latency
    if operations(definition.value) >= _LONG_CHAIN:
        return 2
    return max(f32.nbytes // access.dtype.nbytes or 1 for access in loads(definition.place, definition.value))


def _lanes(extent: Expr, most: int) -> int:
    return 1 << max(int(min(bounds(extent).high, most)) - 1, 1).bit_length()


def _is_short(reduction: Reduce) -> bool:
    steps = math.prod(bounds(each.extent).high for each in all_reductions(reduction))
    return steps * max(len(loads(reduction)), operations(reduction) // 2, 1) <= _MOST_UNROLLED


def _finished(kernel: Kernel, vectorized: _Vectorized, last_axis: Collection[Var], cpu: Cpu) -> Kernel:
    """Short reductions are unrolled, and the innermost loops lose their masks."""
    short = {each.axis for each in all_reductions(vectorized.definition.value) if _is_short(each)}
    axes_have_lanes = not vectorized.spread.keys().isdisjoint(vectorized.definition.axes)

    def finish(stmt: Stmt) -> Stmt | Block:
        if not isinstance(stmt, For):
            return stmt
        if stmt.var in short and isinstance(stmt.extent, Const):
            return replace(stmt, kind=LoopKind.UNROLLED)
        is_innermost = not any(isinstance(node, For) for node in walk(*stmt.body))
        return partition(stmt) if (stmt.var in last_axis if axes_have_lanes else is_innermost) else stmt

    return with_rows_prefetched(rewrite(kernel, statement=finish), cpu)


def _schedule(vectorized: _Vectorized, cpu: Cpu) -> RuleSchedule:
    symbols = [var.name for var in variables(*all_loops(vectorized.definition).values()) if isinstance(var, Size)]
    sizes = (dict.fromkeys(symbols, rows) for rows in SAMPLED_ROWS[: None if symbols else 1])
    return solve_rule([nest_of(vectorized.definition, each) for each in sizes], vectorized.body, cpu)
