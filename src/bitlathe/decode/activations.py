"""Activations as an instruction wants them, and the choice of that instruction."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from bitlathe.decode.decoder import significant_bits
from bitlathe.decode.grid import grid_of, longest_segment
from bitlathe.decode.lanewise import value_of
from bitlathe.decode.packing import Packing
from bitlathe.decode.recipe import Route
from bitlathe.formats.format import Format
from bitlathe.formats.rounding import levels_of
from bitlathe.ir.builder import array
from bitlathe.ir.expr import Buffer, Expr, ceil_div, fma, iota, lift
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.layout import Axis
from bitlathe.ir.types import SHIFTER, DType, Kind, f32, float_type, i32, u8, u32
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.instruction import Instruction

_SHORTEST_FLOAT_SEGMENT: Final = 32
_LONGEST_FLOAT_SEGMENT: Final = 128  # A block of the sum is whole segments, and must fit the first cache.


@dataclass(frozen=True, slots=True)
class ActivationLayout:
    """How rows of activations are stored for one instruction: as its integers, or else as their own codes.

    A sum of unscaled operands runs over one *segment*: columns in which neither scale changes, and too few to overflow.
    Segments depend on nothing but K, the formats and the target, so neither do a result's bits.
    """

    format: Format
    columns: int  # With the weight's padding.
    instruction: Instruction
    segment: int
    scales_sums: bool = True  # If not, the weight's operands are scaled, and a row is one segment.
    bias: int = 0  # The weight's, which each segment's sums start by taking away.
    shifted: bool = False  # Whether sums also start at the bits of `SHIFTER`, and so end as floats with no conversion.
    has_short_scales: bool = False  # Whether the weight's have few bits, and nothing like f32's range.
    has_totals: bool = False  # Whether the weight has offsets, which multiply the sum of each segment's activations.

    @property
    def group(self) -> int:
        return self.format.block((1, self.columns))[1]

    @property
    def dtype(self) -> DType:
        if self.instruction.is_integer:
            return self.instruction.activations.element
        return u8 if self.format.is_scaled else float_type(self.format.element)

    @property
    def is_ready(self) -> bool:
        """Whether the instruction can take the values as they are stored. If not, a task widens them into scratch."""
        return self.dtype == self.instruction.activations.element

    def choices(self, target: Cpu) -> list[Instruction | None]:
        """The tall instruction that can take these activations, and None for their own.

        Integer sums are the same either way. Floats round differently, so one choice must serve any number of rows.
        """
        fitting = (tall for tall in target.family.tall_instructions if self.segment % tall.depth == 0)
        tall = next((tall for tall in fitting if tall.elements == self.instruction.elements), None)
        return [None, tall] if tall and tall.is_integer else [tall]

    def starting_sum(self, total: Expr) -> Expr:
        """Where a sum starts, given the total of the activations that it will take."""
        start = total * -self.bias
        return (start + lift(SHIFTER, f32).bitcast(i32) if self.shifted else start).cast(self.instruction.sums.element)

    @property
    def scaling_operations(self) -> int:
        if not self.instruction.is_integer:
            return 0
        return self.has_totals + (1 if self.shifted else 2 + (self.instruction.widen is not None))

    @property
    def bytes_per_column(self) -> float:
        if self.instruction.is_integer:
            return self.dtype.nbytes + (8 + 4 * self.has_totals) / self.segment
        return self.dtype.nbytes + 4 * self.format.is_scaled / self.group


def derive_feed(packing: Packing, format: Format, target: Cpu, columns: int | None = None) -> ActivationLayout:
    """A row of activations meets a whole row of the weight, or else so many of its `columns`."""
    columns, instruction = columns or packing.tile.shape[1], packing.recipe.instruction
    weights, own = packing.recipe.grid, grid_of(format.element)
    # Only 8-bit integers are worth rounding a table for: beside anything else, it stays exact.
    if not (instruction.is_integer and weights and own and own.fits_bytes and (weights.exact or own.counts)):
        return _float_feed(packing, format, columns, target)
    levels = levels_of(format.element)
    peak = round(max(-levels.lowest, levels.highest) / own.unit)
    common = math.gcd(packing.group, format.block((1, columns))[1], columns)
    segment = longest_segment(common, weights, instruction, peak)
    is_short = significant_bits(packing.format) + 2 <= 24
    shifted = (
        instruction.sums.element == i32
        and segment * weights.peak * peak < 1 << 22
        # Taking the shifter away again must be exact: a short scale, and one rounding.
        and is_short
        and target.family.fuses_multiply_add
    )
    has_totals = bool(packing.format.zero or packing.format.minimum)
    return ActivationLayout(
        format, columns, instruction, segment, True, packing.recipe.bias, shifted, is_short, has_totals
    )


def _float_feed(packing: Packing, format: Format, columns: int, target: Cpu) -> ActivationLayout:
    """Small floats are slow enough to decode that scaling their sums, and not each of them, is worth a second tile."""
    instruction = packing.recipe.instruction
    if not format.is_scaled and float_type(format.element) == instruction.activations.element != f32:
        return ActivationLayout(format, columns, instruction, columns, scales_sums=False)
    segment = math.gcd(packing.group, columns, _LONGEST_FLOAT_SEGMENT)
    is_small_float = packing.recipe.route in (Route.HALVES, Route.FIELDS) and not packing.format.minimum
    if is_small_float and segment >= _SHORTEST_FLOAT_SEGMENT:
        return ActivationLayout(format, columns, target.fma, segment)
    return ActivationLayout(format, columns, target.fma, columns, scales_sums=False)


@dataclass(frozen=True, slots=True)
class Activations(Composite):
    """The buffers of a feed. For an integer instruction, each segment has a scale, a starting sum and maybe a total."""

    feed: ActivationLayout
    planes: tuple[Buffer, ...]

    @staticmethod
    def allocate(matrix: Buffer, feed: ActivationLayout, target: Cpu) -> "Activations":
        def plane(name: str, dtype: DType, *row_shape: int) -> Buffer:
            return array(f"{matrix.name}.{name}", dtype, matrix.shape[0], *row_shape, memory=matrix.memory)

        instruction, segments = feed.instruction, feed.columns // feed.segment
        per_line = target.family.line_bytes // feed.dtype.nbytes
        lines = ceil_div(feed.columns, per_line) | 1  # Rows an odd number of lines apart use different cache sets.
        planes = [plane("values", feed.dtype, lines * per_line)]
        if instruction.is_integer:
            planes.append(plane("scales", f32, segments))
            planes.append(plane("starts", instruction.sums.element, segments, instruction.slots))
            planes += [plane("totals", f32, segments)] * feed.has_totals
        elif feed.format.is_scaled:
            planes.append(plane("scales", f32, ceil_div(feed.columns, feed.group)))
        return Activations(feed, tuple(planes))

    @property
    def values(self) -> Buffer:
        return self.planes[0]

    @property
    def scales(self) -> Buffer:
        return self.planes[1]

    @property
    def starts(self) -> Buffer:
        return self.planes[2]

    @property
    def totals(self) -> Buffer:
        return self.planes[-1]

    def element(self, row: Expr, column: Expr) -> Expr:
        """As f32, where they are stored as their own codes."""
        feed, stored = self.feed, self.values[row, column]
        if not feed.format.is_scaled:
            return stored.cast(f32)
        return value_of(stored.cast(u32), feed.format.element) * self.scales[row, column // feed.group]

    def operand(self, row: Expr, column: Expr) -> Expr:
        layout = self.feed.instruction.activations.layout
        return _in_every_lane(self.values[row, column + iota(layout.extent(Axis.SLOT))], layout.extent(Axis.LANE))

    def start(self, row: Expr, segment: Expr) -> Expr:
        instruction = self.feed.instruction
        if not instruction.is_integer:
            return lift(0, f32)
        return _in_every_lane(self.starts[row, segment, iota(instruction.slots)], instruction.rows)

    def added(self, total: Expr, sums: Expr, factors: Sequence[Expr], row: Expr, segment: Expr) -> Expr:
        """A total with one more segment's sums, given the weight's factors."""
        feed, scale, widen = self.feed, factors[0], self.feed.instruction.widen
        if not feed.instruction.is_integer:
            return fma(sums, scale, total)
        own = self.scales[row, segment]
        converted = (widen(sums) if widen else sums).cast(f32)
        if feed.shifted:
            total = fma(fma(sums.bitcast(f32), scale, scale * -SHIFTER), own, total)
        else:  # Scales that meet first take another register, but a sum times a huge one could overflow.
            total = fma(converted * scale, own, total) if feed.has_short_scales else fma(converted, scale * own, total)
        return fma(factors[1], self.totals[row, segment], total) if feed.has_totals else total


def _in_every_lane(slots: Expr, lanes: int) -> Expr:
    if slots.lanes == 1:
        return slots.broadcast(lanes)
    return slots.bitcast(DType(Kind.UINT, 8 * slots.dtype.nbytes)).broadcast(lanes).bitcast(slots.dtype)
