"""The ways in which a CPU can take a contraction: which factor and loop fill the lanes, and by which instruction."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Final

from bitlathe.analysis.access_patterns import Sizes, at_sizes, gathers
from bitlathe.backends.cpu.encode import rounding_cycles
from bitlathe.backends.cpu.gemm.broadcast import Broadcaster
from bitlathe.backends.cpu.gemm.cost import Product, Schedule, W
from bitlathe.backends.cpu.gemm.panels import Panels
from bitlathe.backends.cpu.gemm.steps import Steps, in_lanes_along
from bitlathe.backends.cpu.summary import vector_cycles
from bitlathe.decode.operands import ArrayOperand
from bitlathe.graph.contraction import Contraction
from bitlathe.ir.affine import bounds
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import iota, round_up, static
from bitlathe.ir.tile import Tile
from bitlathe.ir.types import f32
from bitlathe.ir.walk import substitute, variables
from bitlathe.locks import cached_property
from bitlathe.schedule.policy import SAMPLED_ROWS
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.instruction import Instruction

_CHAIN_ADDITIONS: Final = 1024  # In one f32 accumulator. Its rounding error grows with their number.


class View:
    """A contraction whose columns fill the lanes of one instruction."""

    def __init__(self, c: Contraction, cpu: Cpu, instruction: Instruction) -> None:
        self.c, self.cpu, self.instruction, self.x = c, cpu, instruction, Broadcaster.of(c, cpu)
        self.w = Panels.of(c, cpu, instruction, self.x.stepper)
        self.trip = self.x.trip(instruction)
        self.period = self.w.period(self.trip)
        self.unit = math.lcm(self.period, c.segment or 1)  # A sum can be cut at the multiples of this.

    @cached_property
    def chain(self) -> int | None:
        """The steps after which f32 accumulators are added to f64 ones and start afresh. None if no sum is so long.

        It is the same in every view, so that no schedule changes a result's bits.
        """
        c, units = self.c, (View(self.c, self.cpu, instruction).unit for instruction in self.x.instructions)
        steps = round_up(_CHAIN_ADDITIONS * (c.segment or 1), math.lcm(*units))
        return steps if c.dtype == f32 and bounds(c.length).high > steps else None

    def steps(self, k: Builder, schedule: Schedule) -> Steps:
        trip = round = self.trip if schedule.staged else self.period
        if segment := self.c.segment:
            trip = math.gcd(trip, segment)
            round = trip if trip < segment else math.lcm(segment, round)
        return Steps(k, self.c.length, self.instruction.depth, self.period, trip, round, not self.c.x.layout)

    def tiles(self, schedule: Schedule, sizes: Sizes) -> tuple[Tile, Tile]:
        """The operands of x and w in registers, each with the chain of moves that brings it from memory."""
        rows, columns, depth = (at_sizes(n, sizes) for n in (self.c.rows.size, self.c.columns.size, self.c.length))
        return self.x.tile(schedule, self.instruction, rows, depth), self.w.tile(schedule, columns, depth)

    def product(self, sizes: Sizes) -> Product:
        """The problem for the solver. A size that is not given is taken to be large, unless it only counts batches."""
        c, cpu, instruction, epilogue = self.c, self.cpu, self.instruction, self.c.epilogue
        # A grouped product is solved for its fewest batches, which are the hardest to share among the cores.
        symbols = () if c.ragged else variables(c.rows.size, c.columns.size, c.depth.size)
        nest = c.nest(sizes := {**{symbol.name: SAMPLED_ROWS[0] for symbol in symbols}, **sizes})
        ends = accumulate((len(group.variables) for group in c.loops), initial=0)
        batch, rows, columns, depth = (tuple(range(start, end)) for start, end in pairwise(ends))
        costs = self.w.costs(nest.accesses[W])
        finish = vector_cycles(cpu, *in_lanes_along((epilogue.place, epilogue.value), c.columns, cpu))
        return Product(
            nest,
            batch,
            rows,
            columns,
            depth,
            instruction,
            strips=at_sizes(self.w.strips, sizes),
            unit=math.lcm(self.unit, costs.unit),
            decode=costs.decode,
            stage_cycles=costs.stage_cycles,
            row_stagings=self.x.stagings(instruction),
            row_stage_cycles=self.x.stage_cycles(instruction),
            finish_cycles=finish + (rounding_cycles(epilogue.encoded.layout, cpu) if epilogue.encoded else 0),
            encoding=c.x.layout,
            group=epilogue.granule,
            segment=c.segment,
            is_packed=bool(c.w.decoder),
            symbolic=tuple(
                at for at, extent in zip(rows, c.rows.extents, strict=True) if c.ragged or variables(extent)
            ),
        )


def views_of(c: Contraction, cpu: Cpu) -> list[View]:
    return [
        View(each, cpu, instruction)
        for each in _arrangements(c, cpu)
        for instruction in Broadcaster.of(each, cpu).instructions
    ]


def _arrangements(c: Contraction, cpu: Cpu) -> Iterator[Contraction]:
    """Either factor in the lanes, along a loop that walks it or the result in order; padded to vectors, or not."""
    _, weights, activations = Broadcaster.of(c, cpu).stepper.elements
    if not c.can_transpose or weights != activations:
        yield c
        return
    both = [each for each in (c, c.transposed()) if each.columns.variables]
    if not (c.rows.is_static and c.columns.is_static):  # Schedules go by ranges of one number of rows.
        both = [max(both, key=lambda each: each.columns.is_static)]
    for each in both:
        assert isinstance(each.w, ArrayOperand)
        loops = each.columns.variables
        in_order = [var for var in loops[:-1] if not gathers(substitute(each.w.value, {var: iota(cpu.lanes)}))]
        for last in (*loops[-1:], *in_order[-1:]):
            columns = each.columns.ending_with(last)
            yield replace(each, columns=columns)
            if len(loops) > 1 and columns.is_static and (padding := -static(columns.extents[-1]) % cpu.lanes):
                yield replace(each, columns=replace(columns, padding=padding))
