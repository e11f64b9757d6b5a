"""A scan on a GPU. A team of neighbouring threads holds a column's state in its registers through a whole run."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Final

from bitlathe.backends.gpu.launch import Launch
from bitlathe.backends.gpu.loops import across_warp
from bitlathe.backends.scan import ScanTile, Share
from bitlathe.graph.scan import COLUMN_GRANULE, Scan
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Expr, Fold, Load, Memory, Op, ceil_div, iota, lift, minimum, round_up, static, unflatten
from bitlathe.ir.stmt import Kernel
from bitlathe.ir.walk import substitute
from bitlathe.targets.nvidia import Gpu

_THREADS: Final = 128  # Small blocks, since columns are few beside a card's multiprocessors.
_ROWS_OF_A_THREAD: Final = 16  # With fewer, a team's exchanges would take longer than its arithmetic.
_MOST_UNROLLED: Final = 64  # A thread keeps any more rows on its stack, which the first cache holds.
_LOAD_LANES: Final = 4


def scan_launch(scan: Scan, gpu: Gpu) -> Launch:
    team = _team_size(scan, gpu.warp)
    return Launch(_kernel(scan, team, gpu.warp), "f32 scalars", {"column": {"thread": team}})


def _team_size(scan: Scan, warp: int) -> int:
    """The threads that share a column's rows. They can exchange only 32 bits at a time."""
    reductions, team = scan.reductions_before + scan.reductions_after, 1
    if scan.is_row_local and all(each.dtype.bits == 32 for each in reductions):
        while team < warp and scan.depth > team * _ROWS_OF_A_THREAD and scan.depth % (2 * team) == 0:
            team *= 2
    return team


@lru_cache(maxsize=64)
def _kernel(scan: Scan, team: int, warp: int) -> Kernel:
    k, rows = Builder(), scan.depth // team
    lanes = math.gcd(rows, _LOAD_LANES) if team > 1 else 1
    share = Share(rows // lanes, lanes, Memory.REGISTER, rows <= _MOST_UNROLLED)
    # The threads of a warp exchange their sums, so they must all be in one run.
    shape = (*scan.shape[:-1], round_up(scan.shape[-1], warp // team if team > 1 else 1))
    threads = math.prod(shape, start=lift(team))
    for block, thread in k.grid(ceil_div(threads, _THREADS), _THREADS):
        with k.when(block * _THREADS + thread < threads):
            point = tuple(k.let("index", each) for each in unflatten((block * _THREADS + thread) // team, shape))
            _Team(k, scan, share, point, thread % team, team).run()
    return k.kernel("scan")


@dataclass
class _Team(ScanTile):
    member: Expr
    size: int

    def row(self, turn: Expr) -> Expr:
        if self.size == 1:
            return turn
        return (turn * self.size + self.member) * self.share.lanes + iota(self.share.lanes)

    def position(self, turn: Expr) -> Expr:
        """Neighbouring threads take neighbouring elements: a team's rows, or else the columns of threads alone."""
        scan, column = self.scan, self.point[-1]
        head, columns = scan.head(self.point), round_up(static(scan.shape[-1]), COLUMN_GRANULE)
        if self.size == 1:
            return (head * scan.depth + turn) * columns + column
        return (head * columns + column) * scan.depth + self.row(turn)

    def placed(self, expr: Expr) -> Expr:
        return substitute(expr, dict(zip(self.scan.axes, self._clamped, strict=True)))

    def hinted(self, place: Load) -> list[tuple[Expr, ...]]:
        """A run has too few warps to hide the latency of its loads."""
        return [] if place.buffer in self.scan.writes else [self._clamped]

    @property
    def _clamped(self) -> tuple[Expr, ...]:
        """A team past the last column repeats it, so that no exchange is under a branch."""
        column = self.point[-1] if self.size == 1 else minimum(self.point[-1], self.scan.shape[-1] - 1)
        return *self.point[:-1], column

    def combined(self, op: Op, total: Expr) -> Expr:
        return across_warp(self.k, op, Fold(op, total) if total.lanes > 1 else total, self.size)

    def write(self, place: Load, value: Expr) -> None:
        with self.k.when(self.member.equals(0) & (self.point[-1] < self.scan.shape[-1])):
            self.k.store(place, value)
