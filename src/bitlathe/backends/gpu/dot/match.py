"""The stores to a block that are products for tensor cores, and how a program's warps share one."""

import math
from dataclasses import dataclass, replace
from typing import Final

from bitlathe.graph.fusion.contractions import match_matrices
from bitlathe.ir.compute import Compute, reductions_in
from bitlathe.ir.expr import Binary, Cast, Expr, Load, Op, Reduce, Var, lift, static
from bitlathe.ir.layout import Axis
from bitlathe.ir.stmt import Block, For, LoopKind
from bitlathe.schedule.sweeps import definition_of, outermost
from bitlathe.targets.nvidia import Gpu, WarpInstruction

MOST_HELD: Final = 128  # The elements of one block that a thread keeps in registers.
_PROGRAM_THREADS: Final = 128
_WIDEST_WGMMA: Final = 256


@dataclass(frozen=True, slots=True)
class Dot:
    """`start` plus the sum over `k` of the product of two `factors`, each of which moves with one of the `axes`."""

    core: WarpInstruction
    axes: tuple[Var, ...]
    k: Var
    depth: int
    factors: tuple[Expr, ...]  # In the type that the instruction takes.
    start: Expr

    @staticmethod
    def of(definition: Compute, gpu: Gpu) -> "Dot | None":
        """None unless a tensor core takes the factors just as they are, and its tile divides the shapes."""
        start, total = lift(0, definition.value.dtype), definition.value
        if isinstance(total, Binary) and total.op is Op.ADD:
            start, total = sorted(total.children, key=lambda term: isinstance(term, Reduce))
        if reductions_in(start) or len(definition.axes) != 2:
            return None
        if not (found := match_matrices(replace(definition, value=total))):
            return None
        factors, depth = (narrow(found.x), narrow(found.w)), static(found.depth.size)
        for core in gpu.instructions[1:]:
            element, (first, second) = core.weights.element, map(static, definition.shape)
            is_plain = core.is_integer or element.bits == 16  # FP8 is held in u8, and tf32 in f32.
            fits = any(r % core.rows == s % core.height == 0 for r, s in ((first, second), (second, first)))
            is_exact = {factor.dtype for factor in factors} == {element} and total.dtype == core.sums.element
            if is_plain and is_exact and fits and depth % core.depth == 0:
                return Dot(core, definition.axes, found.depth.variables[0], depth, factors, start)
        return None


def narrow(factor: Expr) -> Expr:
    return factor.source if isinstance(factor, Cast) and isinstance(factor.source, Load) else factor


def dots_in(body: Block, gpu: Gpu) -> dict[For, Dot]:
    found = ((sweep, Dot.of(definition_of(sweep), gpu)) for sweep in outermost(body, LoopKind.BLOCK))
    return {sweep: dot for sweep, dot in found if dot}


def program_threads(body: Block, gpu: Gpu) -> int:
    """The threads that blocks are dealt to: twice the usual number if a product's sums would not fit in registers."""
    largest = max((math.prod(map(static, definition_of(sweep).shape)) for sweep in dots_in(body, gpu)), default=0)
    return _PROGRAM_THREADS * (1 + (largest > MOST_HELD * _PROGRAM_THREADS))


@dataclass(frozen=True, slots=True)
class WarpGrid:
    """A product's accumulators, dealt to a grid of warps.

    The block's axis `tall` gives the rows of the instruction's first operand, and the other its columns. A warp takes
    every `down`-th tile of those rows, one in each *turn*, and one run of the columns.
    """

    core: WarpInstruction
    tall: int
    rows: int
    columns: int
    down: int
    across: int
    by_warp_groups: bool

    @staticmethod
    def best(core: WarpInstruction, shape: tuple[int, ...], warps: int, gpu: Gpu) -> "WarpGrid":
        """It allows `wgmma` if any does. Then it uses the most warps, and then reads the least shared memory."""
        grids = []
        for tall, (rows, columns) in enumerate((shape, shape[::-1])):
            for down in (n for n in range(1, warps + 1) if rows % (n * core.rows) == 0):
                for across in (n for n in range(1, warps // down + 1) if columns % (n * core.height) == 0):
                    in_groups = bool(gpu.warp_group) and down % gpu.warp_group == 0 and down * across == warps
                    in_groups &= columns <= across * _WIDEST_WGMMA
                    grids.append(WarpGrid(core, tall, rows, columns, down, across, in_groups))
        return max(grids, key=lambda g: (g.by_warp_groups, g.down * g.across, -g.rows // g.down - g.width))

    @property
    def turns(self) -> int:
        return self.rows // (self.down * self.core.rows)

    @property
    def width(self) -> int:
        """The columns of one warp."""
        return self.columns // self.across

    @property
    def steps(self) -> int:
        """The accumulators of one thread."""
        return self.turns * self.core.rows * self.width // self.core.warp

    def has_work(self, thread: Expr) -> Expr:
        return thread < self.down * self.across * self.core.warp

    def corner(self, warp: Expr, turn: Expr | int) -> tuple[Expr, Expr]:
        """The first row and column that a warp takes in one turn."""
        return (warp % self.down + turn * self.down) * self.core.rows, warp // self.down * self.width

    def point(self, thread: Expr, step: Expr) -> tuple[Expr, ...]:
        """The element of the block that is one of a thread's accumulators."""
        core, layout = self.core, self.core.sums.layout
        per_tile, per_turn = layout.length // core.warp, self.steps // self.turns
        row, column = self.corner(thread // core.warp, step // per_turn)
        own, tile = step % per_tile, step % per_turn // per_tile
        place = {Axis.THREAD: thread % core.warp, Axis.LANE: own // core.slots, Axis.SLOT: own % core.slots}
        across, down = layout.coordinates(place)
        return (row + down, column + tile * core.height + across)[:: -1 if self.tall else 1]
