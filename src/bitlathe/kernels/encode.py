"""The template that computes rows of activations, rounds them to their format and stores them for an instruction."""

import math
from dataclasses import dataclass
from typing import Final

from bitlathe.decode.activations import Activations
from bitlathe.decode.ranges import ACTIVATION_PEAK
from bitlathe.dsl.builder import Builder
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
    nearest,
    round_up,
    select,
)
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.types import f32, i32
from bitlathe.ir.walk import applied, loads, substitute
from bitlathe.kernels.nests import Sizes, Summary, accesses_of, at_sizes, operations, vector_cycles
from bitlathe.kernels.tiling import vectors, zero_unless
from bitlathe.solver.nest import Access, Nest
from bitlathe.solver.policy import SAMPLED_ROWS
from bitlathe.solver.registers import cycles
from bitlathe.solver.rules import Body, rule_candidates, solve_rule
from bitlathe.solver.subspaces import identity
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
        k, feed, rows = Builder(), self.output.feed, self.output.values.shape[0]
        per_task = self._rows_per_task(target)
        for task in k.parallel(ceil_div(rows, per_task)):
            for local in k.serial(minimum(rows - task * per_task, per_task), "row"):
                row = task * per_task + local
                if feed.format.is_scaled:
                    self._quantize(k, row, target)
                else:
                    for column in vectors(k, feed.columns, math.gcd(feed.columns, target.lanes)):
                        k.store(self.output.values[row, column], self._value(row, column))
        return k.kernel("encode")

    def summary(self, sizes: Sizes, target: Cpu) -> Summary:
        rows, per_task = at_sizes(self.output.values.shape[0], sizes), self._rows_per_task(target)
        nest, format = self._nest(rows), self.output.feed.format
        return Summary(
            "encode",
            target.fma,
            f"writes {format} for {self.output.feed.instruction.name}",
            {"task": {"m": min(per_task, rows)}},
            rule_candidates(nest, self._body(target), 0, per_task, False),
            self._nest(rows, exact=True),
            nest.iterations * (operations(self.value) + _ROUNDING_OPERATIONS * format.is_scaled),
        )

    def _rows_per_task(self, target: Cpu) -> int:
        rows = self.output.values.shape[0]
        samples = [at_sizes(rows, {})] if isinstance(rows, Const) else SAMPLED_ROWS
        return solve_rule([*map(self._nest, samples)], self._body(target), target).steps

    def _nest(self, rows: int, exact: bool = False) -> Nest:
        output = Access("activations", identity(2), 8 * self.output.feed.bytes_per_column, writes=True)
        inputs = accesses_of(self.axes, loads(self.value), None, exact)
        return Nest(("m", "k"), (rows, max(self.columns, 1)), (output, *inputs))

    def _body(self, target: Cpu) -> Body:
        column, lanes = self.axes[1], target.lanes
        rounding = cycles(_ROUNDING_OPERATIONS, 4, 0, target) * self.output.feed.format.is_scaled
        prologue = vector_cycles(target, substitute(self.value, {column: column * lanes + iota(lanes)}))
        return Body((1,), (prologue + rounding) / lanes)

    def _value(self, row: Expr, column: Expr) -> Expr:
        return zero_unless(column < self.columns, applied(self.value, self.axes, (row, column)))

    def _quantize(self, k: Builder, row: Expr, target: Cpu) -> None:
        """Three short loops over the row overlap better than one long one."""
        output, feed, instruction = self.output, self.output.feed, self.output.feed.instruction
        lanes = math.gcd(feed.group, feed.segment, target.family.vector_bytes // 2)  # Codes narrow by way of 16 bits.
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
