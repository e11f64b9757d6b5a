"""The template that computes rows of activations, rounds them to their format and stores them for an instruction."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

from bitlathe.analysis.access_patterns import Sizes, at_sizes, operations
from bitlathe.backends.cpu.cost import cycles
from bitlathe.backends.cpu.rotation import rotate, rotation_operations
from bitlathe.backends.cpu.summary import Summary, vector_cycles
from bitlathe.decode.activations import ActivationLayout, Activations
from bitlathe.decode.grid import grid_of
from bitlathe.decode.lanewise import (
    magnitude_bits,
    nearest_code,
    nearest_integer,
    outer_scale_for,
    ratio_to,
    reach_of,
    scale_for,
)
from bitlathe.graph.groups import Encode
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import (
    Buffer,
    Const,
    Expr,
    Fold,
    Index,
    Op,
    ceil_div,
    iota,
    lift,
    minimum,
    round_up,
    select,
)
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.types import f32, i32
from bitlathe.ir.walk import applied, substitute
from bitlathe.schedule.loop_tasks import Body, rule_candidates, solve_rule
from bitlathe.schedule.loops import vectors, zero_unless
from bitlathe.schedule.policy import SAMPLED_ROWS
from bitlathe.targets.cpu import Cpu

_ROUNDING_OPERATIONS: Final = 16  # For a vector: its peak, a division, clamping, narrowing and its sum.


@dataclass(frozen=True, slots=True)
class EncodeKernel:
    encode: Encode

    @property
    def output(self) -> Activations:
        return self.encode.output

    def build(self, target: Cpu) -> Kernel:
        k, columns, rows = Builder(), self.output.layout.columns, self.output.values.shape[0]
        per_task = self._rows_per_task(target)
        for task in k.parallel(ceil_div(rows, per_task)):
            for local in k.serial(minimum(rows - task * per_task, per_task), "row"):
                span = Span(task * per_task + local, lift(0), lift(columns), columns)
                encode_span(k, self.output, span, self._value, target)
        return k.kernel("encode")

    def summary(self, sizes: Sizes, target: Cpu) -> Summary:
        rows, per_task = at_sizes(self.output.values.shape[0], sizes), self._rows_per_task(target)
        nest, format = self.encode.nest(rows), self.output.layout.format
        return Summary(
            "encode",
            target.fma,
            self.output.layout.description,
            {"task": {"m": min(per_task, rows)}},
            rule_candidates(nest, self._body(target), 0, per_task, False),
            self.encode.nest(rows, exact=True),
            nest.iterations * (operations(self.encode.value) + _ROUNDING_OPERATIONS * format.is_scaled),
        )

    def _rows_per_task(self, target: Cpu) -> int:
        rows = self.output.values.shape[0]
        samples = [at_sizes(rows, {})] if isinstance(rows, Const) else SAMPLED_ROWS
        return solve_rule([*map(self.encode.nest, samples)], self._body(target), target).steps

    def _body(self, target: Cpu) -> Body:
        column, lanes = self.encode.axes[1], target.lanes
        prologue = vector_cycles(target, substitute(self.encode.value, {column: column * lanes + iota(lanes)}))
        return Body((1,), (prologue + rounding_cycles(self.output.layout, target)) / lanes)

    def _value(self, row: Expr, column: Expr) -> Expr:
        return zero_unless(column < self.encode.columns, applied(self.encode.value, self.encode.axes, (row, column)))


@dataclass(frozen=True, slots=True)
class Span:
    """Some columns of one row. They start with a group, and end with one or with the row."""

    row: Expr
    first: Expr
    count: Expr
    most: int


def rounding_cycles(layout: ActivationLayout, target: Cpu) -> float:
    """The cycles to rotate a vector of f32 and round it to the layout's format."""
    rotating = cycles(rotation_operations(layout.rotation, target), 2, 0, target) * (layout.rotation > 1)
    return cycles(_ROUNDING_OPERATIONS, 4, 0, target) * layout.format.is_scaled + rotating


def encode_span(k: Builder, output: Activations, span: Span, value: Callable[[Expr, Expr], Expr], target: Cpu) -> None:
    """`value` takes the row and columns, and is zero past the matrix. Short loops overlap better than a long one."""
    layout, row, first = output.layout, span.row, span.first
    if not layout.format.is_scaled:
        values = _held(k, layout, span, value, target) if layout.rotation > 1 else None
        for offset in vectors(k, span.count, math.gcd(layout.columns, target.lanes)):
            own = values[offset] if values else value(row, first + offset)
            k.store(output.values[row, first + offset], own.cast(layout.dtype))
        return

    lanes = math.gcd(layout.group, layout.segment, target.family.vector_bytes // 2)  # Codes narrow by way of 16 bits.
    groups, values = ceil_div(span.count, layout.group), _held(k, layout, span, value, target)
    scales = k.scratch("scales", f32, ceil_div(span.most, layout.group))

    def peak_of(start: Expr, count: Index) -> Expr:
        peak = k.variable("peak", lift(0, i32).broadcast(lanes))
        for offset in vectors(k, count, lanes):
            k.store(peak, magnitude_bits(values[start + offset]), Op.MAX)
        return k.let("peak", Fold(Op.MAX, peak))

    outer = None
    if layout.format.has_outer_scale:  # The span is then a whole row.
        outer = k.let("outer", outer_scale_for(peak_of(lift(0), groups * layout.group), layout.format))
    for group in k.serial(groups, "group"):
        k.store(scales[group], scale_for(peak_of(group * layout.group, layout.group), layout.format, outer))

    if layout.instruction.is_integer:
        for segment in k.serial(span.count // layout.segment, "segment"):
            start, scale = segment * layout.segment, k.let("scale", scales[segment * layout.segment // layout.group])
            total = k.variable("total", lift(0, i32).broadcast(lanes))
            for offset in vectors(k, layout.segment, lanes):
                ratio, reach = ratio_to(scale, values[start + offset]), reach_of(layout.format)
                integers = k.let("integers", nearest_integer(ratio, layout.format.element, -reach))
                k.store(output.values[row, first + start + offset], integers.cast(layout.dtype))
                k.store(total, integers, Op.ADD)
            _finish_segment(k, output, row, first // layout.segment + segment, scale, total)
        return
    for offset in vectors(k, span.count, lanes):
        codes = nearest_code(ratio_to(scales[offset // layout.group], values[offset]), layout.format.element)
        k.store(output.values[row, first + offset], codes.cast(layout.dtype))
    for group in k.serial(groups, "group"):
        k.store(output.scales[row, first // layout.group + group], scales[group])


def _held(k: Builder, layout: ActivationLayout, span: Span, value: Callable[[Expr, Expr], Expr], target: Cpu) -> Buffer:
    """The span's values in scratch, as whole granules, and rotated if the layout is."""
    values, count = k.scratch("values", f32, round_up(span.most, layout.granule)), round_up(span.count, layout.granule)
    for offset in vectors(k, count, math.gcd(layout.granule, target.lanes)):
        k.store(values[offset], value(span.row, span.first + offset))
    if layout.rotation > 1:
        rotate(k, values, count, layout.rotation, target)
    return values


def _finish_segment(k: Builder, output: Activations, row: Expr, segment: Expr, scale: Expr, total: Expr) -> None:
    layout, instruction, grid = output.layout, output.layout.instruction, grid_of(output.layout.format.element)
    assert grid
    scale = scale if grid.unit == 1 else scale * grid.unit
    slot_of_lane = iota(total.lanes) // (instruction.depth // instruction.slots) % instruction.slots
    shares = [Fold(Op.ADD, select(slot_of_lane.equals(slot), total, 0)) for slot in range(instruction.slots)]
    k.store(output.scales[row, segment], scale)
    for slot, share in enumerate(shares):
        k.store(output.starts[row, segment, slot], layout.starting_sum(share))
    if layout.has_totals:
        k.store(output.totals[row, segment], sum(shares[1:], shares[0]).cast(f32) * scale)
