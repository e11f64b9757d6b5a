"""The factor w, whose columns fill the lanes: what reading it costs, and the way of each panel to the registers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Final, NamedTuple

from bitlathe.analysis.access_patterns import gathers, operations
from bitlathe.analysis.nest import Access
from bitlathe.backends.cpu.cost import cycles
from bitlathe.backends.cpu.gemm.cost import Schedule
from bitlathe.backends.cpu.gemm.steps import DepthBlock, Source, Steps, in_lanes_along, step_columns
from bitlathe.backends.cpu.summary import vector_cycles
from bitlathe.backends.cpu.transpose import transpose
from bitlathe.decode.operands import ArrayOperand, PackedOperand
from bitlathe.decode.recipe import BYTES_PER_LANE
from bitlathe.graph.contraction import Contraction
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Expr, Memory, ceil_div, iota, lift, maximum, static
from bitlathe.ir.layout import repeat, spatial
from bitlathe.ir.tile import StoredTile, Tile
from bitlathe.ir.types import f32
from bitlathe.ir.walk import masked
from bitlathe.locks import cached_property
from bitlathe.schedule.caches import shared_cache_cycles
from bitlathe.schedule.loops import is_multiple
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.instruction import Instruction

_STAGING_DRAG: Final = 1.45  # Nothing is fetched while a packed panel is decoded into scratch. Measured on Zen 3.
_LONGEST_STEPS: Final = 32  # That are unrolled. More would overflow a core's cache of decoded instructions.


class Reading(Enum):
    """How the lanes of an array's operand come from memory."""

    CONTIGUOUS = "read a vector at a time"
    TRANSPOSED = "transposed in registers"
    GATHERED = "gathered"


@dataclass(frozen=True, slots=True)
class Panel:
    """Some strips of w over one block of the sum."""

    strip: Expr
    block: DepthBlock
    operand: Source
    factors: tuple[Source, ...] = ()  # Where sums are scaled: the scale, and any offset.


class PanelCosts(NamedTuple):
    decode: float | None  # Operations to make an operand in registers. None if it must be staged.
    stage_cycles: float  # To stage one operand.
    unit: int = 1  # A staged block's depth is a multiple of this.


@dataclass(frozen=True)
class Panels(ABC):
    c: Contraction
    cpu: Cpu
    instruction: Instruction
    stepper: Instruction  # The one for a single row. An operand of a tall instruction is several of its own.

    @staticmethod
    def of(c: Contraction, cpu: Cpu, instruction: Instruction, stepper: Instruction) -> "Panels":
        match c.w:
            case PackedOperand() as w:
                return PackedPanels(c, cpu, instruction, stepper, w)
            case ArrayOperand(value):
                return ArrayPanels(c, cpu, instruction, stepper, value)
        raise AssertionError(f"a {type(c.w).__name__} cannot fill the lanes")

    @property
    def strips(self) -> Expr:
        """The vectors that cover the columns."""
        return ceil_div(self.c.columns.size, self.cpu.lanes)

    @property
    def has_partial_strips(self) -> bool:
        size = self.c.columns.size
        return bool(self.c.columns.padding) or size is lift(0) or not is_multiple(size, self.cpu.lanes)

    def finished(self, total: Expr, batch: Expr, strip: Expr) -> Expr:
        """A strip's whole total, times whatever its terms have left out."""
        return total

    def period(self, trip: int) -> int:
        """The columns to unroll where w is converted."""
        return trip

    @property
    @abstractmethod
    def description(self) -> str: ...

    @abstractmethod
    def costs(self, access: Access) -> PanelCosts: ...

    @abstractmethod
    def in_place(self, block: DepthBlock, strip: Expr) -> Panel:
        """A panel whose operands are made from memory each time that they are used."""

    def tile(self, s: Schedule, columns: int, depth: int) -> Tile:
        """One step's operands, with the moves that lead to them from a matrix of that size."""
        operand = self.instruction.weights
        layout = repeat(s.vectors, 1) * operand.layout
        tile = self.c.w.tile(columns, depth).slice(layout.shape[0], s.depth)
        tile = tile.convert(operand.element).map(layout, Memory.SCRATCH) if s.staged else tile
        return tile.slice(*layout.shape).convert(operand.element).map(layout, Memory.REGISTER)

    def panel(self, steps: Steps, tile: Tile, block: DepthBlock, strip: Expr) -> Panel:
        """Make the moves of `tile` for the panel that starts at a strip."""
        source = self.in_place(block, strip)
        if (in_scratch := tile.at(Memory.SCRATCH)) is None:
            return source
        k, step = steps.k, self.instruction.depth
        staged = StoredTile.allocate(k, "operands", in_scratch, self.instruction.weights.layout)
        for offset in self._stage_some(steps, staged, source):
            for vector in k.unrolled(in_scratch.shape[0] // self.instruction.rows):
                k.store(staged[vector, offset // step], source.operand(vector, offset))
        factors = (self._staged_factor(k, in_scratch, factor, block.depth) for factor in source.factors)
        return Panel(strip, block, lambda vector, offset: staged[vector, offset // step], tuple(factors))

    def _joined(self, part: Callable[[int], Expr]) -> Expr:
        """An operand of the instruction, from the stepper's at each of its columns."""
        parts = [*map(part, range(0, self.instruction.depth, self.stepper.depth))]
        return self.instruction.weights.arranged(parts, repeat(1, len(parts)) * self.stepper.weights.layout)

    def _stage_some(self, steps: Steps, staged: StoredTile, source: Panel) -> Iterable[Expr]:
        """Stage what has a quicker way, and give the offsets that are left to copy."""
        return steps.each(source.block.depth, steps.period)

    def _staged_factor(self, k: Builder, panel: Tile, factor: Source, depth: Expr) -> Source:
        lanes, segment = self.instruction.rows, self.c.segment
        assert segment
        vectors = panel.shape[0] // lanes
        staged = k.scratch("factors", f32.vector(lanes), panel.shape[1] // segment, vectors)
        for index in k.serial(depth // segment, "segment"):
            for vector in k.unrolled(vectors):
                k.store(staged[index, vector], factor(vector, index * segment))
        return lambda vector, offset: staged[offset // segment, vector]


@dataclass(frozen=True)
class ArrayPanels(Panels):
    value: Expr

    @cached_property
    def reading(self) -> Reading:
        c, cpu = self.c, self.cpu
        if not gathers(in_lanes_along(self.value, c.columns, cpu)):
            return Reading.CONTIGUOUS
        is_long = not c.depth.is_static or static(c.length) >= cpu.lanes
        is_in_order = is_long and not gathers(in_lanes_along(self.value, c.depth, cpu))
        return Reading.TRANSPOSED if is_in_order else Reading.GATHERED

    @property
    def description(self) -> str:
        return self.reading.value

    def costs(self, access: Access) -> PanelCosts:
        c, cpu, depth, slots = self.c, self.cpu, self.instruction.depth, self.stepper.depth
        if self.reading is Reading.TRANSPOSED:
            stage = cycles(operations(self.value) + 2 * math.log2(cpu.lanes), 2, 0, cpu)
            return PanelCosts(None, depth // slots * stage, cpu.lanes * slots)
        stage = vector_cycles(cpu, in_lanes_along(self.value, c.columns, cpu))
        if self.reading is Reading.CONTIGUOUS:  # A mask takes a register, as a decoder's does.
            interleaving = math.log2(slots)
            decode = operations(self.value) + 0.5 * self.has_partial_strips + interleaving
            return PanelCosts(depth * decode, depth * (stage + interleaving / cpu.family.vector_ports))
        if access.steps:  # Nothing prefetches for a gather, and each lane may have its own line.
            apart = abs(access.steps[len((c.batch + c.rows + c.columns).variables) - 1]) * access.bits / 8
            stage += shared_cache_cycles(cpu.lanes * min(apart, cpu.line_bytes), cpu)
        return PanelCosts(None, depth * stage)

    def in_place(self, block: DepthBlock, strip: Expr) -> Panel:
        c, lanes, slots, weights = self.c, self.cpu.lanes, self.stepper.depth, self.stepper.weights

        def across(vector: Expr, offset: Expr) -> Expr:
            columns = (strip + vector) * lanes + iota(lanes)
            value = c.bind(self.value, block.batch, column=columns, step=block.start + offset)
            return (masked(value, c.columns.holds(columns)) if self.has_partial_strips else value).broadcast(lanes)

        def part(vector: Expr, offset: Expr) -> Expr:
            if slots > 1 and self.reading is Reading.TRANSPOSED:
                runs = [self._run(block, (strip + vector) * lanes + lane, offset, slots) for lane in range(lanes)]
                return weights.arranged(runs, spatial(lanes, slots))
            rows = [across(vector, offset + slot) for slot in range(slots)]
            return weights.arranged(rows, repeat(1, slots).spatial(lanes, 1))

        return Panel(strip, block, lambda vector, offset: self._joined(lambda at: part(vector, offset + at)))

    def _run(self, block: DepthBlock, column: Expr, offset: Expr, length: int) -> Expr:
        """Neighbours along the sum. A column past the last repeats one that exists, and its sums are never stored."""
        column = self.c.columns.nearest(column) if self.has_partial_strips else column
        run = self.c.bind(self.value, block.batch, column=column, step=block.start + offset + iota(length))
        return run.broadcast(length)

    def _stage_some(self, steps: Steps, staged: StoredTile, source: Panel) -> Iterable[Expr]:
        """Transpose whole squares of words. A word is what one lane takes in one step."""
        if self.reading is not Reading.TRANSPOSED:
            return super()._stage_some(steps, staged, source)
        k, c, block, lanes, slots = steps.k, self.c, source.block, self.cpu.lanes, self.stepper.depth
        side, operands = lanes * slots, lanes * slots // steps.step
        for vector in k.serial(staged.tile.shape[0] // lanes, "vector"):
            for chunk in k.serial(block.depth // side, "chunk"):
                square = k.registers("square", c.dtype.vector(lanes), lanes)
                for lane in k.unrolled(lanes, "lane"):
                    run = self._run(block, (source.strip + vector) * lanes + lane, chunk * side, side)
                    k.store(square[lane], run.bitcast(square.dtype))
                transpose(k, square)
                for step in k.unrolled(operands, "step"):
                    first, part = step * (steps.step // slots), self.stepper.weights.vector
                    operand = self._joined(lambda at: square[first + at // slots].bitcast(part))  # noqa: B023
                    k.store(staged[vector, chunk * operands + step], operand)
        return () if is_multiple(c.length, side) else steps.last(block.depth, side, steps.step)


@dataclass(frozen=True)
class PackedPanels(Panels):
    w: PackedOperand

    @property
    def strips(self) -> Expr:
        return maximum(super().strips, 1)  # An empty weight is packed as one.

    @property
    def has_factors(self) -> bool:
        """Whether the sums of each segment are multiplied by the weight's scale."""
        return bool(self.c.segment and self.c.x.layout and self.c.x.layout.has_factors)

    def finished(self, total: Expr, batch: Expr, strip: Expr) -> Expr:
        if not total.dtype.is_float:  # The epilogue scales it.
            return total
        weight, unit = self.w.decoder, self.w.decoder.unit(self.instruction)
        if self.c.segment and not self.has_factors:
            total *= weight.factors(weight.rows(self.stored_strip(batch, strip)), lift(0), self.stepper)[0]
        return total if unit == 1 else total * unit

    def period(self, trip: int) -> int:
        """Long enough that shifts are by constants. Decoding a scale and prefetching also cost less in a long one."""
        packing, period = self.w.decoder.packing, trip
        spans = [plane.covers[1] for plane in packing.planes if plane.covers[0] <= self.cpu.lanes]
        wanted = [*spans, self.cpu.family.unrolled_steps * BYTES_PER_LANE] if packing.format.is_scaled else []
        most = max(_LONGEST_STEPS * step_columns(self.stepper), packing.span)
        for longer in sorted(wanted):
            fits = math.lcm(period, longer) <= most
            if fits and static(self.c.length) % longer == 0:
                period = math.lcm(period, longer)
        return period

    @property
    def description(self) -> str:
        return self.w.decoder.description(self.instruction)

    def costs(self, access: Access) -> PanelCosts:
        """An operand bears its share of decoding the scale and the offset, beyond one conversion of a plain scale."""
        weight, segment, vectors = self.w.decoder, self.c.segment, self.instruction.weights.vectors
        packing, is_interleaved = weight.packing, self.instruction.height > 1 and not self.instruction.tiles
        shared = operations(*weight.scaling(weight.rows(lift(0)), lift(0)).parts) - 1 if packing.parts else 0
        is_scaled = not segment and not self.instruction.is_integer
        shared *= self.has_factors or is_scaled
        share = shared * self.stepper.depth / (segment or min(packing.group, _LONGEST_STEPS))
        applying = is_scaled * len(packing.parts)
        decode = vectors * (packing.recipe.operations(self.stepper) + applying + share + is_interleaved)
        return PanelCosts(decode, _STAGING_DRAG * cycles(decode + vectors, 2 * vectors, 0, self.cpu))

    def stored_strip(self, batch: Expr, strip: Expr) -> Expr:
        """Where a strip of one batch lies in the weight."""
        return self.c.bind(self.w.first_strip, batch) + strip

    def in_place(self, block: DepthBlock, strip: Expr) -> Panel:
        weight, first, stepper = self.w.decoder, self.stored_strip(block.batch, strip), self.stepper

        def factors(vector: Expr, offset: Expr) -> tuple[Expr, ...]:
            return (
                weight.factors(weight.rows(first + vector), block.start + offset, stepper) if self.has_factors else ()
            )

        def factor(which: int) -> Source:
            return lambda vector, offset: factors(vector, offset)[which].broadcast(stepper.rows)

        def decoded(vector: Expr, offset: Expr) -> Expr:
            start, is_scaled = block.start + offset, not self.c.segment
            return self._joined(lambda column: weight.operand(stepper, first + vector, start + column, is_scaled))

        return Panel(strip, block, decoded, tuple(map(factor, range(len(factors(lift(0), lift(0)))))))
