"""The template that computes rows of activations, rounds them to their format and stores them for an instruction."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

from bitlathe.analysis.access_patterns import Sizes, Summary, accesses_of, at_sizes, operations, vector_cycles
from bitlathe.analysis.nest import Access, Nest
from bitlathe.analysis.subspaces import identity
from bitlathe.backends.cpu.cost import cycles
from bitlathe.decode.activations import ActivationLayout, Activations
from bitlathe.decode.grid import grid_of
from bitlathe.decode.lanewise import nearest_code, nearest_integer
from bitlathe.formats.format import F32, Format
from bitlathe.formats.rounding import levels_of
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import (
    Buffer,
    Const,
    Expr,
    Fold,
    Op,
    Var,
    ceil_div,
    iota,
    lift,
    maximum,
    minimum,
    round_up,
    select,
)
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.types import f32, i32
from bitlathe.ir.walk import applied, loads, substitute
from bitlathe.schedule.loop_tasks import Body, rule_candidates, solve_rule
from bitlathe.schedule.loops import vectors, zero_unless
from bitlathe.schedule.policy import SAMPLED_ROWS
from bitlathe.targets.cpu import Cpu

_ROUNDING_OPERATIONS: Final = 16  # For a vector: its peak, a division, clamping, narrowing and its sum.


@dataclass(frozen=True, slots=True)
class Encode(Composite):
    axes: tuple[Var, ...]  # The row and the column.
    columns: int
    value: Expr  # The fused prologue.
    output: Activations

    @property
    def name(self) -> str:
        return f"{self.output.values.name.removesuffix('.values')} in {self.output.feed.format}"

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.output.planes

    def build(self, target: Cpu) -> Kernel:
        k, columns, rows = Builder(), self.output.feed.columns, self.output.values.shape[0]
        per_task = self._rows_per_task(target)
        for task in k.parallel(ceil_div(rows, per_task)):
            for local in k.serial(minimum(rows - task * per_task, per_task), "row"):
                span = Span(task * per_task + local, lift(0), lift(columns), columns)
                encode_span(k, self.output, span, self._value, target)
        return k.kernel("encode")

    def summary(self, sizes: Sizes, target: Cpu) -> Summary:
        rows, per_task = at_sizes(self.output.values.shape[0], sizes), self._rows_per_task(target)
        nest, format = self.nest(rows), self.output.feed.format
        return Summary(
            "encode",
            target.fma,
            f"writes {format} for {self.output.feed.instruction.name}",
            {"task": {"m": min(per_task, rows)}},
            rule_candidates(nest, self._body(target), 0, per_task, False),
            self.nest(rows, exact=True),
            nest.iterations * (operations(self.value) + _ROUNDING_OPERATIONS * format.is_scaled),
        )

    def _rows_per_task(self, target: Cpu) -> int:
        rows = self.output.values.shape[0]
        samples = [at_sizes(rows, {})] if isinstance(rows, Const) else SAMPLED_ROWS
        return solve_rule([*map(self.nest, samples)], self._body(target), target).steps

    def nest(self, rows: int, exact: bool = False) -> Nest:
        output = Access("activations", identity(2), 8 * self.output.feed.bytes_per_column, writes=True)
        inputs = accesses_of(self.axes, loads(self.value), None, exact)
        return Nest(("m", "k"), (rows, max(self.columns, 1)), (output, *inputs))

    def _body(self, target: Cpu) -> Body:
        column, lanes = self.axes[1], target.lanes
        prologue = vector_cycles(target, substitute(self.value, {column: column * lanes + iota(lanes)}))
        return Body((1,), (prologue + rounding_cycles(self.output.feed, target)) / lanes)

    def _value(self, row: Expr, column: Expr) -> Expr:
        return zero_unless(column < self.columns, applied(self.value, self.axes, (row, column)))


@dataclass(frozen=True, slots=True)
class Span:
    """Some columns of one row. They start with a group, and end with one or with the row."""

    row: Expr
    first: Expr
    count: Expr
    most: int


def rounding_cycles(feed: ActivationLayout, target: Cpu) -> float:
    """For a vector of f32."""
    return cycles(_ROUNDING_OPERATIONS, 4, 0, target) * feed.format.is_scaled


def encode_span(k: Builder, output: Activations, span: Span, value: Callable[[Expr, Expr], Expr], target: Cpu) -> None:
    """`value` takes the row and columns, and is zero past the matrix. Short loops overlap better than a long one."""
    feed, row, first = output.feed, span.row, span.first
    if not feed.format.is_scaled:
        for offset in vectors(k, span.count, math.gcd(feed.columns, target.lanes)):
            k.store(output.values[row, first + offset], value(row, first + offset).cast(feed.dtype))
        return

    lanes = math.gcd(feed.group, feed.segment, target.family.vector_bytes // 2)  # Codes narrow by way of 16 bits.
    groups, most = ceil_div(span.count, feed.group), round_up(span.most, feed.group)
    values, scales = k.scratch("values", f32, most), k.scratch("scales", f32, most // feed.group)
    for offset in vectors(k, groups * feed.group, math.gcd(feed.group, target.lanes)):
        k.store(values[offset], value(row, first + offset))

    for group in k.serial(groups, "group"):
        peak = k.variable("peak", lift(0, i32).broadcast(lanes))
        for offset in vectors(k, feed.group, lanes):
            k.store(peak, magnitude_bits(values[group * feed.group + offset]), Op.MAX)
        k.store(scales[group], scale_for(k.let("peak", Fold(Op.MAX, peak)), feed.format))

    if feed.instruction.is_integer:
        for segment in k.serial(span.count // feed.segment, "segment"):
            start, scale = segment * feed.segment, k.let("scale", scales[segment * feed.segment // feed.group])
            total = k.variable("total", lift(0, i32).broadcast(lanes))
            for offset in vectors(k, feed.segment, lanes):
                integers = k.let(
                    "integers", nearest_integer(ratio_to(scale, values[start + offset]), feed.format.element)
                )
                k.store(output.values[row, first + start + offset], integers.cast(feed.dtype))
                k.store(total, integers, Op.ADD)
            _finish_segment(k, output, row, first // feed.segment + segment, scale, total)
        return
    for offset in vectors(k, span.count, lanes):
        codes = nearest_code(ratio_to(scales[offset // feed.group], values[offset]), feed.format.element)
        k.store(output.values[row, first + offset], codes.cast(feed.dtype))
    for group in k.serial(groups, "group"):
        k.store(output.scales[row, first // feed.group + group], scales[group])


def magnitude_bits(value: Expr) -> Expr:
    """Magnitudes order as their bits do, and compared so, a NaN wins and reaches the result."""
    return value.bitcast(i32) & 0x7FFFFFFF


def ratio_to(scale: Expr, value: Expr) -> Expr:
    """What is left to round. A group of zeros has a scale of zero."""
    return value / select(scale.equals(0), lift(1, f32), scale)


def scale_for(peak: Expr, format: Format) -> Expr:
    """From the bits of a group's largest magnitude. It is finite only if that is."""
    highest = levels_of(format.element).highest
    if format.scale == F32:
        return peak.bitcast(f32) / highest
    power = maximum((peak & 0x7F800000) - (math.frexp(highest)[1] - 1 << 23), 1 << 22)
    return select(peak < 0x7F800000, minimum(power, 254 << 23), 0x7FC00000).bitcast(f32)


def _finish_segment(k: Builder, output: Activations, row: Expr, segment: Expr, scale: Expr, total: Expr) -> None:
    feed, instruction, grid = output.feed, output.feed.instruction, grid_of(output.feed.format.element)
    assert grid
    scale = scale if grid.unit == 1 else scale * grid.unit
    slot_of_lane = iota(total.lanes) // (instruction.depth // instruction.slots) % instruction.slots
    shares = [Fold(Op.ADD, select(slot_of_lane.equals(slot), total, 0)) for slot in range(instruction.slots)]
    k.store(output.scales[row, segment], scale)
    for slot, share in enumerate(shares):
        k.store(output.starts[row, segment, slot], feed.starting_sum(share))
    if feed.has_totals:
        k.store(output.totals[row, segment], sum(shares[1:], shares[0]).cast(f32) * scale)
