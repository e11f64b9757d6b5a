"""The template that computes rows of activations, rounds them to their format and stores them for an instruction."""

import math
from dataclasses import dataclass

from bitlathe.decode.activations import Activations
from bitlathe.decode.ranges import ACTIVATION_PEAK
from bitlathe.dsl.builder import Builder
from bitlathe.ir.expr import (
    Buffer,
    Expr,
    Fold,
    Op,
    Var,
    ceil_div,
    iota,
    lift,
    maximum,
    minimum,
    nearest,
    round_up,
    select,
)
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.types import f32, i32
from bitlathe.ir.walk import applied
from bitlathe.kernels.tiling import vectors, zero_unless
from bitlathe.solver.tasks import iterations_per_task
from bitlathe.targets.target import Target


@dataclass(frozen=True, slots=True)
class Encode(Composite):
    axes: tuple[Var, ...]  # The row and the column.
    columns: int
    value: Expr  # The fused prologue.
    output: Activations

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.output.planes

    def build(self, target: Target) -> Kernel:
        k, feed, rows = Builder(), self.output.feed, self.output.values.shape[0]
        per_task = iterations_per_task(feed.columns, target)
        for task in k.parallel(ceil_div(rows, per_task)):
            for local in k.serial(minimum(rows - task * per_task, per_task), "row"):
                row = task * per_task + local
                if feed.format.is_scaled:
                    self._quantize(k, row, target)
                else:
                    for column in vectors(k, feed.columns, math.gcd(feed.columns, target.lanes)):
                        k.store(self.output.values[row, column], self._value(row, column))
        return k.kernel("encode")

    def _value(self, row: Expr, column: Expr) -> Expr:
        return zero_unless(column < self.columns, applied(self.value, self.axes, (row, column)))

    def _quantize(self, k: Builder, row: Expr, target: Target) -> None:
        """Three short loops over the row overlap better than one long one."""
        output, feed, instruction = self.output, self.output.feed, self.output.feed.instruction
        lanes = math.gcd(feed.group, feed.segment, 2 * target.lanes)
        padded = round_up(feed.columns, feed.group)
        values, scales = k.scratch("values", f32, padded), k.scratch("scales", f32, padded // feed.group)
        for column in vectors(k, padded, math.gcd(padded, target.lanes)):
            k.store(values[column], self._value(row, column))

        for group in k.serial(padded // feed.group, "group"):
            # Magnitudes order as their bits do, and compared so, a NaN wins and reaches the result.
            peak = k.variable("peak", lift(0, i32).broadcast(lanes))
            for column in vectors(k, feed.group, lanes):
                k.store(peak, values[group * feed.group + column].bitcast(i32) & 0x7FFFFFFF, Op.MAX)
            k.store(scales[group], Fold(Op.MAX, peak).bitcast(f32) / ACTIVATION_PEAK)

        def code(column: Expr, scale: Expr) -> Expr:
            ratio = values[column] / select(scale.equals(0), lift(1, f32), scale)
            return nearest(minimum(maximum(ratio, -ACTIVATION_PEAK), ACTIVATION_PEAK))

        if not instruction.is_integer:
            for column in vectors(k, feed.columns, lanes):
                shared = scales[column // feed.group]
                k.store(output.values[row, column], code(column, shared) * shared)
            return

        for segment in k.serial(feed.columns // feed.segment, "segment"):
            scale = k.let("scale", scales[segment * feed.segment // feed.group])
            total = k.variable("total", lift(0, i32).broadcast(lanes))
            for offset in vectors(k, feed.segment, lanes):
                column = segment * feed.segment + offset
                codes = k.let("codes", code(column, scale).cast(i32))
                k.store(output.values[row, column], codes.cast(output.values.dtype))
                k.store(total, codes, Op.ADD)
            k.store(output.scales[row, segment], scale)
            slot_of_lane = iota(lanes) // (instruction.depth // instruction.slots) % instruction.slots
            for slot in k.unrolled(instruction.slots, "slot"):
                share = Fold(Op.ADD, select(slot_of_lane.equals(slot), total, 0))
                k.store(output.starts[row, segment, slot], feed.starting_sum(share))
