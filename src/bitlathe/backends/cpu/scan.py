"""A scan on a CPU. A strip of columns lies along the lanes, and its state stays near through a whole run.

A short state is held in registers. A deep one stays in the first cache: a slot stores each strip in one piece, and it
is updated there, with no copy.
"""

import math
from dataclasses import dataclass
from typing import Final

from bitlathe.analysis.access_patterns import Sizes, step
from bitlathe.backends.cpu.summary import Summary
from bitlathe.backends.scan import ScanTile, Share
from bitlathe.graph.scan import COLUMN_GRANULE, Scan
from bitlathe.ir.affine import bounds
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Expr, Load, Memory, ceil_div, iota, lift, maximum, minimum, round_up, static, unflatten
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.walk import masked, variables
from bitlathe.schedule.loop_tasks import Body, rule_candidates
from bitlathe.schedule.loops import is_multiple
from bitlathe.targets.cpu import Cpu

_DEEPEST_IN_REGISTERS: Final = 8
_SHARED_REGISTERS: Final = 4  # For the numbers that all of a strip's vectors are multiplied by.
_STRIP_SHARE: Final = 0.7  # Of the first cache. The steps' inputs pass through the rest.
_TASK_ELEMENTS: Final = 1 << 12  # The fewest updates of an element that pay for a task.


@dataclass(frozen=True, slots=True)
class ScanKernel:
    scan: Scan

    def build(self, cpu: Cpu) -> Kernel:
        k, scan, share = Builder(), self.scan, self._share(cpu)
        shape = (*scan.shape[:-1], ceil_div(scan.shape[-1], share.lanes))
        shift = int(step(scan.place, scan.step) == 1)  # Where runs lie end to end, a task takes neighbouring ones.
        strips, work = math.prod(shape, start=lift(1)), scan.steps // scan.shape[0] * (scan.depth * share.lanes)
        each = _TASK_ELEMENTS // maximum(work, 1) + 1
        for task in k.parallel((strips + each - 1) // each):
            for own in k.serial(minimum(each, strips - task * each), "strip"):
                point = unflatten(task * each + own, _rotated(shape, shift))
                *outer, strip = (k.let("index", index) for index in _rotated(point, -shift))
                _Strip(k, scan, share, (*outer, strip * share.lanes + iota(share.lanes)), strip, cpu).run()
        return k.kernel("scan")

    def summary(self, sizes: Sizes, cpu: Cpu) -> Summary:
        scan, share, nest = self.scan, self._share(cpu), self.scan.nest(sizes)
        cycles = scan.operations / cpu.fma.per_cycle / min(share.lanes, cpu.lanes)
        chosen = rule_candidates(nest, Body((*[1] * (len(scan.axes) - 2), share.lanes), cycles), 0, 1, False)
        where = "registers" if share.memory is Memory.REGISTER else cpu.levels[0].name
        tiles = {"strip": {scan.axes[-1].name: share.lanes, scan.row.name: scan.depth}}
        return Summary("scan", cpu.fma, f"state in {where}", tiles, chosen, nest, 2 * scan.operations * nest.iterations)

    def _share(self, cpu: Cpu) -> Share:
        scan = self.scan
        if scan.depth <= _DEEPEST_IN_REGISTERS:
            return Share(scan.depth, self._width(scan.depth, cpu), Memory.REGISTER, is_unrolled=True)
        memory = Memory.GLOBAL if scan.slots and scan.is_row_local else Memory.SCRATCH
        return Share(scan.depth, self._width(0, cpu), memory, is_unrolled=False)

    def _width(self, rows_in_registers: int, cpu: Cpu) -> int:
        """The columns of a strip: as many as the registers and the first cache have room for."""
        scan, nbytes, columns = self.scan, self.scan.before.dtype.nbytes, bounds(self.scan.shape[-1]).high
        if columns < COLUMN_GRANULE and not scan.slots:
            return 1 << max(int(columns) - 1, 0).bit_length()
        live = rows_in_registers + len(scan.reductions_before + scan.reductions_after) + 2  # A row, and its change.

        def fits(width: int) -> bool:
            vectors = width * nbytes // cpu.family.vector_bytes
            is_whole = not scan.slots or round_up(static(scan.shape[-1]), COLUMN_GRANULE) % width == 0
            has_room = vectors * live + _SHARED_REGISTERS <= cpu.family.registers
            is_near = width * nbytes * scan.depth <= _STRIP_SHARE * cpu.capacity(0)
            return is_whole and has_room and is_near and width < 2 * columns

        return next(filter(fits, (4 * COLUMN_GRANULE, 2 * COLUMN_GRANULE)), COLUMN_GRANULE)


def _rotated(items: tuple[Expr, ...], count: int) -> tuple[Expr, ...]:
    return items[count:] + items[:count]


@dataclass
class _Strip(ScanTile):
    strip: Expr
    cpu: Cpu

    def position(self, turn: Expr) -> Expr:
        scan, width = self.scan, self.share.lanes
        strips = round_up(static(scan.shape[-1]), COLUMN_GRANULE) // width
        return ((scan.head(self.point) * strips + self.strip) * scan.depth + turn) * width + iota(width)

    def placed(self, expr: Expr) -> Expr:
        expr, columns = super().placed(expr), self.scan.shape[-1]
        return expr if is_multiple(columns, self.share.lanes) else masked(expr, self.point[-1] < columns)

    def hinted(self, place: Load) -> list[tuple[Expr, ...]]:
        """A strip takes a few lines from each step's row of an array, which a core's own prefetcher does not follow."""
        scan, width, per_line = self.scan, self.share.lanes, self.cpu.line_bytes // place.dtype.nbytes
        if abs(step(place, scan.step) or 0) < per_line:
            return []
        offsets = range(0, width if scan.axes[-1] in variables(place) else 1, per_line)
        return [(*self.point[:-1], self.strip * width + offset) for offset in offsets]
