"""Definitions that are joined row by row: a team of threads takes a row through all of them."""

import math
from dataclasses import replace
from functools import lru_cache, partial
from typing import Final

from bitlathe.backends.gpu.launch import Launch
from bitlathe.backends.gpu.loops import THREADS, in_team, own_indices, resident_blocks, team_size
from bitlathe.graph.fusion.split_reductions import term_count
from bitlathe.graph.groups import Fused
from bitlathe.ir.affine import bounds
from bitlathe.ir.builder import Builder
from bitlathe.ir.compute import Compute, reductions_in, without_reductions
from bitlathe.ir.expr import Buffer, Expr, Load, Memory, ceil_div, lift, minimum, select, unflatten
from bitlathe.ir.stmt import Kernel, Let
from bitlathe.ir.walk import loads, rewrite
from bitlathe.targets import ptx
from bitlathe.targets.nvidia import Gpu

_SHORT_ROW: Final = 16
_LONG_ROW: Final = 8 * THREADS


def by_rows(group: Fused, rows: int, gpu: Gpu) -> Launch:
    team = max(_least_team(group, gpu.warp), *(team_size(definition, rows, gpu) for definition in _definitions(group)))
    return Launch(_kernel(group, team, gpu.warp), "f32 scalars", {"row": {"thread": team}})


@lru_cache(maxsize=256)
def _least_team(group: Fused, warp: int) -> int:
    """A short row takes one thread. A long one takes a block, so that it stays in the cache until its last read."""
    elements = max(bounds(math.prod(each.shape, start=lift(1))).high for each in _definitions(group))
    terms = max((term_count(r) for each in _definitions(group) for r in reductions_in(each.value)), default=1)
    return THREADS if elements >= _LONG_ROW else 1 if max(elements, terms) < _SHORT_ROW else warp


def _definitions(group: Fused) -> list[Compute]:
    return [member for member in group.members if isinstance(member, Compute)]


@lru_cache(maxsize=256)
def _kernel(group: Fused, team: int, warp: int) -> Kernel:
    k, threads, rows = Builder(), max(team, THREADS), lift(group.rows)
    numbers: dict[Buffer, Expr] = {}  # Of the results that have one for a row. Every thread of the team holds it.
    pending: set[Buffer] = set()  # Written since the last barrier.

    def held(expr: Expr) -> Expr:
        if isinstance(expr, Load) and expr.buffer in numbers:
            return numbers[expr.buffer] if expr.mask is None else select(expr.mask, numbers[expr.buffer], 0)
        return expr

    for block, thread in k.grid(ceil_div(rows, threads // team), threads):
        row, member = block * (threads // team) + thread // team, thread % team
        k.add(Let(group.start, minimum(row, rows - 1)))  # A team past the end keeps step, so that barriers are met.
        for definition in _definitions(group):
            definition = Compute(
                definition.axes, definition.shape, *rewrite((definition.place, definition.value), held)
            )
            if any(load.buffer in pending for load in loads(definition.place, definition.value)):
                k.run(ptx.block_barrier())
                pending.clear()
            length = math.prod(definition.shape, start=lift(1))
            if length is lift(1):
                place, value = definition.at(*(lift(0) for _ in definition.axes))
                value = without_reductions(k, value, partial(in_team, thread=thread, team=team, warp=warp))
                numbers[place.buffer] = value = k.let(place.buffer.name, value)
                if place.buffer.memory is Memory.GLOBAL:
                    with k.when((row < rows) & member.equals(0)):
                        k.store(place, value)
                continue
            with k.when(row < rows):
                for indices in own_indices(k, length, member, team):
                    elements = (definition.at(lift(0), *unflatten(index, definition.shape[1:])) for index in indices)
                    for place, value in [(p, k.let("element", without_reductions(k, v))) for p, v in elements]:
                        k.store(place, value)
            pending.add(definition.output)
    return replace(k.kernel("rows"), resident=resident_blocks(threads))
