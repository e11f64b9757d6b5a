"""The factor x, whose elements are broadcast to the lanes: what reading it costs, and its way to the registers."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Final

from bitlathe.analysis.access_patterns import gathers, is_computed, operations
from bitlathe.backends.cpu.activations import uncrowded
from bitlathe.backends.cpu.cost import cycles
from bitlathe.backends.cpu.gemm.cost import Schedule
from bitlathe.backends.cpu.gemm.steps import DepthBlock, Source, Steps, in_lanes_along, step_columns
from bitlathe.backends.cpu.summary import vector_cycles
from bitlathe.decode.activations import in_every_lane
from bitlathe.decode.operands import ArrayOperand, EncodedOperand
from bitlathe.graph.contraction import Contraction
from bitlathe.ir.expr import Const, Expr, Memory, ceil_div, iota, lift, minimum, static
from bitlathe.ir.layout import spatial
from bitlathe.ir.tile import StoredTile, Tile
from bitlathe.ir.types import f32
from bitlathe.schedule.caches import shared_cache_cycles
from bitlathe.schedule.loops import is_multiple
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.instruction import Instruction, InstructionOperand
from bitlathe.targets.portable import lanewise_multiply_add

_LONGEST_RUN: Final = 3  # In usual trips: the longest inner loops of a sum that are unrolled whole.


@dataclass(frozen=True)
class Broadcaster(ABC):
    c: Contraction
    cpu: Cpu

    @staticmethod
    def of(c: Contraction, cpu: Cpu) -> "Broadcaster":
        match c.x:
            case EncodedOperand() as x:
                return EncodedBroadcaster(c, cpu, x)
            case ArrayOperand(value):
                return (ArrayBroadcaster if value.dtype == c.dtype else NarrowBroadcaster)(c, cpu, value)
        raise AssertionError(f"a {type(c.x).__name__} cannot be broadcast")

    @property
    @abstractmethod
    def stepper(self) -> Instruction:
        """The instruction for one row, whose operands are what one step decodes."""

    @property
    @abstractmethod
    def span(self) -> int:
        """A number of columns that no instruction may reach across."""

    @property
    def instructions(self) -> list[Instruction]:
        """The instructions that the solver may choose among. A tall one rounds floats its own way, so it is forced."""
        own = (tall for tall in self.cpu.family.tall_instructions if tall.elements == self.stepper.elements)
        tall = next((tall for tall in own if self.span % tall.depth == 0), None)
        return [self.stepper, tall] if tall and tall.is_integer else [tall or self.stepper]

    def trip(self, instruction: Instruction) -> int:
        """The columns in one trip of the inner loop."""
        steps = math.gcd(self.span, self.cpu.family.unrolled_steps * step_columns(self.stepper))
        return math.lcm(steps, instruction.depth)

    @abstractmethod
    def stagings(self, instruction: Instruction) -> tuple[bool, ...]:
        """Whether a task may read x in place (False), and whether it may stage it in scratch (True)."""

    @abstractmethod
    def stage_cycles(self, instruction: Instruction) -> float:
        """The cycles to stage one vector of x."""

    @abstractmethod
    def element(self, block: DepthBlock, row: Expr, offset: Expr) -> Expr: ...

    def run(self, block: DepthBlock, row: Expr, offset: Expr, length: int) -> Expr:
        """Neighbours along the sum, as an instruction takes them."""
        return self.element(block, row, offset + iota(length))

    def tile(self, s: Schedule, instruction: Instruction, rows: int, depth: int) -> Tile:
        """The operand of one instruction, with the moves that lead to it from a matrix of that size."""
        tile, operand = self.c.x.tile(rows, depth).slice(s.task_rows, s.depth), instruction.activations
        if s.stages_rows and instruction.height > 1:
            tile = tile.convert(operand.element).map(operand.layout, Memory.SCRATCH)
        elif s.stages_rows:
            tile = tile.convert(operand.element).pad(1, uncrowded(s.depth, operand.element, self.cpu))
            tile = tile.map(spatial(1, 1), Memory.SCRATCH)
        return tile.slice(*operand.layout.shape).convert(operand.element).map(operand.layout, Memory.REGISTER)

    def source(self, steps: Steps, tile: Tile, block: DepthBlock, first: Expr, count: Expr) -> Source:
        """Make the moves of `tile` for a task's rows, and give their operands. Rows are counted from the `first`."""
        k, lanes, (height, step) = steps.k, self.cpu.lanes, tile.shape
        if (in_scratch := tile.at(Memory.SCRATCH)) is None:
            return lambda row, offset: in_every_lane(self.run(block, first + row, offset, step), lanes)
        if height > 1:  # A tall instruction takes a band of rows. The last row stands in for any that follow it.
            bands = StoredTile.allocate(k, "bands", in_scratch, tile.layout)
            operand = InstructionOperand(bands.buffer.dtype.scalar, tile.layout)
            for band in k.serial(ceil_div(count, height), "band"):
                rows = [k.let("row", first + minimum(band * height + row, count - 1)) for row in range(height)]
                for index in k.serial(block.depth // step, "step"):
                    runs = [self.run(block, row, index * step, step) for row in rows]
                    k.store(bands[band, index], operand.arranged(runs, spatial(height, step)))
            return lambda row, offset: bands[row // height, offset // step]
        staged = StoredTile.allocate(k, "rows", in_scratch)
        is_aligned = is_multiple(block.longest, lanes) and is_multiple(steps.length, lanes)
        for row in k.serial(count, "row"):
            for vector in k.serial(block.depth // lanes, "vector"):
                offsets = vector * lanes + iota(lanes)
                k.store(staged[row, offsets], self.element(block, first + row, offsets))
            for offset in () if is_aligned else steps.last(block.depth, lanes):
                k.store(staged[row, offset], self.element(block, first + row, offset))
        return lambda row, offset: in_every_lane(staged[row, offset + iota(step)], lanes)


@dataclass(frozen=True)
class ArrayBroadcaster(Broadcaster):
    value: Expr

    @property
    def stepper(self) -> Instruction:
        return self.cpu.fma if self.c.dtype == f32 else lanewise_multiply_add(self.cpu.lanes, self.c.dtype)

    @property
    def span(self) -> int:
        return static(self.c.length)

    def trip(self, instruction: Instruction) -> int:
        """Whole runs of the sum's inner loops, which makes their subscripts constants."""
        if instruction.depth > 1:
            return super().trip(instruction)
        most, covered = self.cpu.family.unrolled_steps, 1
        for extent in (static(each) if isinstance(each, Const) else 0 for each in reversed(self.c.depth.extents[1:])):
            if not 0 < covered * extent <= _LONGEST_RUN * most:
                covered *= max(part for part in range(1, max(most // covered, 1) + 1) if extent % part == 0)
                return covered if covered > 2 else most
            covered *= extent
        return covered * max(most // covered, 1)

    def stagings(self, instruction: Instruction) -> tuple[bool, ...]:
        """Beside a packed weight, a convolution reads in place: staging would unfold its taps."""
        if not self.c.w.decoder:
            return False, True
        return (True,) if is_computed(self.value) else (False,) if len(self.c.depth.variables) > 1 else (False, True)

    def stage_cycles(self, instruction: Instruction) -> float:
        waiting = shared_cache_cycles(self.cpu.family.vector_bytes, self.cpu)  # No arithmetic hides it meanwhile.
        return vector_cycles(self.cpu, in_lanes_along(self.value, self.c.depth, self.cpu)) + waiting

    def element(self, block: DepthBlock, row: Expr, offset: Expr) -> Expr:
        return self.c.bind(self.value, block.batch, row, step=block.start + offset)


class NarrowBroadcaster(ArrayBroadcaster):
    """An array in the type that a dot-product instruction takes. The sum is whole steps of that instruction."""

    @property
    def stepper(self) -> Instruction:
        if weight := self.c.w.decoder:
            return weight.packing.recipe.instruction
        exact = (each for each in self.cpu.family.instructions if each.saturation is None)
        return next(each for each in exact if each.activations.element == self.value.dtype)

    def stagings(self, instruction: Instruction) -> tuple[bool, ...]:
        is_at_hand = not (is_computed(self.value) or gathers(in_lanes_along(self.value, self.c.depth, self.cpu)))
        return (False, True) if is_at_hand and instruction.height == 1 else (True,)


@dataclass(frozen=True)
class EncodedBroadcaster(Broadcaster):
    x: EncodedOperand

    @property
    def stepper(self) -> Instruction:
        return self.x.layout.instruction

    @property
    def span(self) -> int:
        return self.x.layout.segment

    def stagings(self, instruction: Instruction) -> tuple[bool, ...]:
        return (not self.x.layout.is_ready or instruction.height > 1,)

    def stage_cycles(self, instruction: Instruction) -> float:
        cpu = self.cpu
        if instruction.height > 1:
            return cycles(0, 2, 0, cpu) * cpu.lanes / instruction.depth
        if self.x.layout.is_ready:
            return 0
        return cycles(operations(self.x.activations.element(lift(0), iota(cpu.lanes))), 3, 0, cpu)

    def stored_at(self, block: DepthBlock, row: Expr, offset: Expr) -> tuple[Expr, Expr]:
        """The row and the column of the activations that a row of the product takes at an offset into a block."""
        return self.c.bind((self.x.row, self.c.depth.variables[-1]), block.batch, row, step=block.start + offset)

    def element(self, block: DepthBlock, row: Expr, offset: Expr) -> Expr:
        return self.x.activations.element(*self.stored_at(block, row, offset))

    def run(self, block: DepthBlock, row: Expr, offset: Expr, length: int) -> Expr:
        row, column = self.stored_at(block, row, offset)
        return self.x.activations.values[row, column + iota(length)]
