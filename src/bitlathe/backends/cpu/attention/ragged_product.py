"""Attention's two small matrix products, in which each row may have a sum of its own length."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

from bitlathe.backends.attention import RowRanges
from bitlathe.backends.cpu.attention.cost import AttentionSchedule
from bitlathe.backends.cpu.attention.pages import Fetch
from bitlathe.backends.cpu.gemm.steps import register_tiles
from bitlathe.graph.attention import Matrix
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Buffer, Expr, ceil_div, fma, lift, maximum, minimum, select
from bitlathe.ir.layout import repeat
from bitlathe.ir.types import f32
from bitlathe.schedule.loops import is_multiple
from bitlathe.targets.cpu import Cpu

# Steps to a round of prefetches. More would bunch them, which stalls a core, and fewer would take its load ports.
_ROUND: Final = 2


@dataclass(frozen=True, slots=True)
class RaggedProduct:
    """`result = initial + left @ right`, each row over its own `steps`, and to at least its own `width`."""

    result: Buffer
    left: Buffer
    right: Matrix
    initial: Matrix
    steps: RowRanges
    width: Callable[[Expr], Expr]
    meanwhile: Fetch | None

    def write(self, k: Builder, rows: Expr, schedule: AttentionSchedule, cpu: Cpu) -> None:
        columns = self.result.extents[1]
        lanes = math.gcd(columns, cpu.lanes)
        for first, count in register_tiles(k, rows, schedule.rows, schedule.unit):
            across = min(columns // lanes, schedule.vectors_beside(count, cpu))
            blocks, rest = divmod(columns // lanes, across)
            for block in k.serial(minimum(ceil_div(self.width(first + count - 1), across * lanes), blocks), "block"):
                self._tile(k, first, block * across * lanes, count, across, lanes)
            if rest:
                self._tile(k, first, lift(columns - rest * lanes), count, rest, lanes)

    def _tile(self, k: Builder, first: Expr, origin: Expr, count: int, across: int, lanes: int) -> None:
        # The operands of the shorter side stay in registers, while those of the longer pass through one.
        order = repeat(1, across).repeat(count, 1) if count < across else repeat(count, across)
        mapping, steps, last = order.spatial(1, lanes), self.steps, first + count - 1
        sums, depth = k.registers("sums", f32.vector(lanes), count * across), self.left.extents[1]

        def shared(step: Expr) -> None:
            for register, (m, n) in k.tasks(mapping):
                k.store(sums[register], fma(self.left[first + m, step], self.right(step, origin + n), sums[register]))

        def ragged(start: Expr, end: Expr) -> None:
            """Steps that only some rows take. A zero weight would not do, since a value may be infinite."""
            for offset in k.serial(end - start, "extra"):
                for register, (m, n) in k.tasks(mapping):
                    row, step = first + m, start + offset
                    factor = self.left[row, minimum(step, maximum(steps.end(row) - 1, 0))]
                    total = fma(factor, self.right(step, origin + n), sums[register])
                    k.store(sums[register], select(steps.holds(row, step), total, sums[register]))

        start = k.let("start", steps.first(last))
        end = k.let("end", steps.end(first) if start is lift(0) else maximum(steps.end(first), start))
        for register, (m, n) in k.tasks(mapping):
            k.store(sums[register], self.initial(first + m, origin + n))
        if steps.first(first) is not steps.first(last):
            ragged(steps.first(first), start)
        together, width = _ROUND if self.meanwhile else 1, across * lanes
        for trip in k.serial((end - start) // together, "trip"):
            step = start + trip * together
            if self.meanwhile:
                self.meanwhile(origin * depth + step * width, together * width, depth * self.result.extents[1])
            for later in k.unrolled(together, "step"):
                shared(step + later)
        if not is_multiple(end - start, together):
            for later in k.serial((end - start) % together, "step"):
                shared(end - (end - start) % together + later)
        if steps.end(first) is not steps.end(last):
            ragged(end, steps.end(last))
        for register, (m, n) in k.tasks(mapping):
            k.store(self.result[first + m, origin + n], sums[register])
