"""Activations as an instruction wants them, and the choice of that instruction."""

import math
from dataclasses import dataclass

from bitlathe.decode.packing import Packing
from bitlathe.decode.ranges import ACTIVATION_PEAK, safe_run
from bitlathe.dsl.builder import array
from bitlathe.formats.format import F16, F32, Format, Int
from bitlathe.ir.expr import Buffer, Expr, ceil_div, fma, iota, lift
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.layout import Axis
from bitlathe.ir.tile import Tile
from bitlathe.ir.types import SHIFTER, DType, Kind, f32, i32
from bitlathe.targets.cpu import Cpu, Instruction


@dataclass(frozen=True, slots=True)
class Feed:
    """How rows of activations are stored for one instruction.

    An integer sum runs over one *segment*: columns in which neither operand's scale changes, and too few to overflow.
    Segments depend on nothing but K, the formats and the target, so neither do a result's bits.
    """

    format: Format  # What the values are rounded to.
    row: Tile  # How one row is then held.
    instruction: Instruction
    segment: int
    bias: int  # The weight's, which each segment's sums start by taking away.
    shifted: bool  # Whether sums also start at the bits of `SHIFTER`, so that they end as floats with no conversion.

    @property
    def columns(self) -> int:
        return self.row.shape[1]

    @property
    def group(self) -> int:
        return min(self.format.group or self.columns, self.columns)

    def starting_sum(self, total: Expr) -> Expr:
        """Where a sum starts, given the total of the activations that it will take."""
        start = total * -self.bias
        return (start + lift(SHIFTER, f32).bitcast(i32) if self.shifted else start).cast(self.instruction.sums.element)

    def scaled(self, sums: Expr, scale: Expr) -> Expr:
        """A segment's finished sums times the weight's scale, rounded once."""
        if self.shifted:
            return fma(sums.bitcast(f32), scale, scale * -SHIFTER)
        widen = self.instruction.widen
        return (widen(sums) if widen else sums).cast(f32) * scale

    @property
    def scaling_operations(self) -> int:
        return 1 if self.shifted else 2 + (self.instruction.widen is not None)

    @property
    def bytes_per_column(self) -> float:
        return self.instruction.activations.element.nbytes + (8 / self.segment if self.instruction.is_integer else 0)


def derive_feed(packing: Packing, format: Format, target: Cpu) -> Feed:
    element, columns = packing.format.element, packing.tile.shape[1]
    row = Tile((1, columns), format)
    if not (isinstance(element, Int) and format.is_scaled):
        return Feed(format, row.convert(F32), target.fma, columns, 0, False)
    common = math.gcd(packing.group, min(format.group or columns, columns))
    longest = min(common, safe_run(packing.instruction, element))
    segment = max(length for length in range(packing.span, longest + 1, packing.span) if common % length == 0)
    shifted = (
        packing.instruction.sums.element == i32
        and segment * -element.lowest * ACTIVATION_PEAK < 1 << 22
        # Taking the shifter away again must be exact: a short scale, and one rounding.
        and packing.format.scale == F16
        and target.family.fuses_multiply_add
    )
    return Feed(format, row, packing.instruction, segment, packing.bias, shifted)


@dataclass(frozen=True, slots=True)
class Activations(Composite):
    """The buffers of a feed. For an integer instruction, each segment of a row has a scale and a starting sum."""

    feed: Feed
    planes: tuple[Buffer, ...]

    @staticmethod
    def allocate(matrix: Buffer, feed: Feed, target: Cpu) -> "Activations":
        def plane(name: str, dtype: DType, *row_shape: int) -> Buffer:
            return array(f"{matrix.name}.{name}", dtype, matrix.shape[0], *row_shape, memory=matrix.memory)

        instruction = feed.instruction
        element = instruction.activations.element
        per_line = target.family.line_bytes // element.nbytes
        lines = ceil_div(feed.columns, per_line) | 1  # Rows an odd number of lines apart use different cache sets.
        planes = [plane("values", element, lines * per_line)]
        if instruction.is_integer:
            segments = feed.columns // feed.segment
            planes.append(plane("scales", f32, segments))
            planes.append(plane("starts", instruction.sums.element, segments, instruction.slots))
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

    def operand(self, row: Expr, column: Expr) -> Expr:
        layout = self.feed.instruction.activations.layout
        return _in_every_lane(self.values[row, column + iota(layout.extent(Axis.SLOT))], layout.extent(Axis.LANE))

    def start(self, row: Expr, segment: Expr) -> Expr:
        instruction = self.feed.instruction
        return _in_every_lane(self.starts[row, segment, iota(instruction.slots)], instruction.rows)


def _in_every_lane(slots: Expr, lanes: int) -> Expr:
    if slots.lanes == 1:
        return slots.broadcast(lanes)
    return slots.bitcast(DType(Kind.UINT, 8 * slots.dtype.nbytes)).broadcast(lanes).bitcast(slots.dtype)
