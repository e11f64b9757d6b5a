"""Activations that are rounded to a format, and stored as an instruction wants them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from bitlathe.decode.lanewise import value_of
from bitlathe.formats.format import Format
from bitlathe.ir.expr import Buffer, Expr, fma, iota, lift
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.types import SHIFTER, DType, Kind, f32, float_type, i32, u8, u32
from bitlathe.targets.instruction import Instruction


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
    has_factors: bool = True  # If not, the weight's only scale waits for the finished total.
    rotation: int = 1  # The columns that are rotated together, as the weight's are, before they are rounded.

    @property
    def granule(self) -> int:
        """The columns that must be encoded together."""
        return math.lcm(self.group if self.format.is_scaled else 1, self.rotation)

    @property
    def group(self) -> int:
        return self.format.block((1, self.columns))[1]

    @property
    def description(self) -> str:
        rotates = f"rotates blocks of {self.rotation}, and " * (self.rotation > 1)
        return f"{rotates}writes {self.format} for {self.instruction.name}"

    @property
    def dtype(self) -> DType:
        if self.instruction.is_integer:
            return self.instruction.activations.element
        return u8 if self.format.is_scaled else float_type(self.format.element)

    @property
    def is_ready(self) -> bool:
        """Whether the instruction can take the values as they are stored. If not, a task widens them into scratch."""
        return self.dtype == self.instruction.activations.element

    def starting_sum(self, total: Expr) -> Expr:
        """Where a sum starts, given the total of the activations that it will take."""
        start = total * -self.bias
        return (start + lift(SHIFTER, f32).bitcast(i32) if self.shifted else start).cast(self.instruction.sums.element)

    @property
    def scaling_operations(self) -> int:
        if not self.instruction.is_integer:
            return 0
        return self.has_totals + (1 if self.shifted else 1 + self.has_factors + (self.instruction.widen is not None))

    @property
    def bytes_per_column(self) -> float:
        if self.instruction.is_integer:
            return self.dtype.nbytes + (8 + 4 * self.has_totals) / self.segment
        return self.dtype.nbytes + 4 * self.format.is_scaled / self.group


@dataclass(frozen=True, slots=True)
class Activations(Composite):
    """Encoded rows. For an integer instruction, each segment has a scale, a starting sum and maybe a total."""

    layout: ActivationLayout
    planes: tuple[Buffer, ...]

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
    def outer_scales(self) -> Buffer:
        """One for each row, on a GPU, where they take the place of `starts`."""
        return self.planes[2]

    @property
    def totals(self) -> Buffer:
        return self.planes[-1]

    def element(self, row: Expr, column: Expr) -> Expr:
        """One activation as f32, for layouts that store the format's own codes."""
        layout, stored = self.layout, self.values[row, column]
        if not layout.format.is_scaled:
            return stored.cast(f32)
        return value_of(stored.cast(u32), layout.format.element) * self.scales[row, column // layout.group]

    def start(self, row: Expr, segment: Expr) -> Expr:
        instruction = self.layout.instruction
        if not (instruction.is_integer and (self.layout.bias or self.layout.shifted)):
            return lift(0, instruction.sums.element)
        return in_every_lane(self.starts[row, segment, iota(instruction.slots)], instruction.rows)

    def added(self, total: Expr, sums: Expr, factors: Sequence[Expr], row: Expr, segment: Expr) -> Expr:
        """A total with one more segment's sums, given the weight's factors."""
        layout, widen = self.layout, self.layout.instruction.widen
        if not layout.instruction.is_integer:
            return fma(sums, factors[0], total)
        own, converted = self.scales[row, segment], (widen(sums) if widen else sums).cast(f32)
        if not layout.has_factors:
            return fma(converted, own, total)
        scale = factors[0]
        if layout.shifted:
            total = fma(fma(sums.bitcast(f32), scale, scale * -SHIFTER), own, total)
        else:  # Scales that meet first take another register, but a sum times a huge one could overflow.
            total = (
                fma(converted * scale, own, total) if layout.has_short_scales else fma(converted, scale * own, total)
            )
        return fma(factors[1], self.totals[row, segment], total) if layout.has_totals else total


def in_every_lane(slots: Expr, lanes: int) -> Expr:
    """The few elements that one lane of an instruction takes, in every lane."""
    if slots.lanes == 1:
        return slots.broadcast(lanes)
    return slots.bitcast(DType(Kind.UINT, 8 * slots.dtype.nbytes)).broadcast(lanes).bitcast(slots.dtype)
