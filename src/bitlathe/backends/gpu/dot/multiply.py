"""A thread's part in the product of two tiles: by `ldmatrix` and `mma`, or by `wgmma` straight from shared memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from bitlathe.backends.gpu.dot.match import Dot, WarpGrid
from bitlathe.backends.gpu.dot.tiles import swizzle_bytes
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Buffer, Expr, Load, Var, join, lift, pick
from bitlathe.ir.layout import Axis, spatial
from bitlathe.ir.types import boolean
from bitlathe.ir.walk import substitute
from bitlathe.targets import ptx
from bitlathe.targets.instruction import InstructionOperand
from bitlathe.targets.nvidia import Gpu

_MOST_UNROLLED: Final = 8  # Steps of `mma` along the sum.
_MATRIX_ROWS: Final = 8  # Of what `ldmatrix` loads into one word of each thread.
_ANY_INTEGER_WIDTH: Final = 32  # A wider `wgmma` of integers takes only multiples of 16 columns.


@dataclass(frozen=True, slots=True)
class _Tile:
    """A factor, by its own axis and the sum's."""

    access: Load
    axis: Var
    k: Var

    @property
    def is_transposed(self) -> bool:
        """Whether its own axis is the contiguous one."""
        return self.access.indices[-1] is self.axis

    def at(self, own: Expr, k: Expr) -> Load:
        return substitute(self.access, {self.axis: own, self.k: k})

    def words(self, operand: InstructionOperand, count: int, first: Expr, start: Expr, lane: Expr) -> Expr:
        """This thread's fragments of `count` operands. Each word is a matrix, whose rows the threads name in turn."""
        layout = spatial(count, 1) * operand.layout
        words, within = layout.extent(Axis.LANE), lane % _MATRIX_ROWS
        row, column = layout.coordinates({Axis.LANE: lane // _MATRIX_ROWS % words})
        row, column = (row, column + within) if self.is_transposed else (row + within, column)
        return ptx.load_matrices(self.at(first + row, start + column), words, self.is_transposed)

    def descriptor(self, first: Expr, start: Expr) -> Expr:
        width = swizzle_bytes(self.access.buffer)
        slab_bytes = self.access.buffer.extents[-2] * width * self.is_transposed
        return ptx.describe_tile(self.at(first, start), lift(0), width, slab_bytes)


class Multiplication:
    def __init__(self, dot: Dot, grid: WarpGrid, gpu: Gpu) -> None:
        self.dot, self.grid, self.core, self._warp_group = dot, grid, dot.core, gpu.warp_group
        factors = [factor for factor in dot.factors if isinstance(factor, Load)]
        tiles = [_Tile(factor, axis, dot.k) for factor, axis in zip(factors, dot.axes, strict=True)]
        self.a, self.b = tiles[:: -1 if grid.tall else 1]

    @property
    def tiles(self) -> list[Buffer]:
        return [self.a.access.buffer, self.b.access.buffer]

    @property
    def name(self) -> str:
        return f"wg{self.core.name}" if self.by_warp_groups else self.core.name

    @property
    def by_warp_groups(self) -> bool:
        width, slab = self.grid.width, swizzle_bytes(self.b.access.buffer) // self.core.activations.element.nbytes
        has_shape = not self.core.is_integer or width <= _ANY_INTEGER_WIDTH or width % 16 == 0
        is_described = all(swizzle_bytes(tile) in ptx.SWIZZLES for tile in self.tiles)
        return self.grid.by_warp_groups and has_shape and is_described and not (self.b.is_transposed and width % slab)

    def totals(self, k: Builder, thread: Expr, starts: Sequence[Expr]) -> list[Expr]:
        """The thread's accumulators after the product, given what they start from."""
        grid, core = self.grid, self.core
        length = grid.steps // grid.turns if self.by_warp_groups else core.sums.layout.length // core.warp
        sums = [k.variable("sums", join(starts[at : at + length])) for at in range(0, grid.steps, length)]
        (self._by_wgmma if self.by_warp_groups else self._by_mma)(k, sums, thread // core.warp, thread % core.warp)
        return [pick(vector, [lane]) for vector in (k.let("totals", each) for each in sums) for lane in range(length)]

    def _by_mma(self, k: Builder, sums: Sequence[Load], warp: Expr, lane: Expr) -> None:
        grid, core, steps = self.grid, self.core, self.dot.depth // self.core.depth
        tiles, size = grid.width // core.height, core.activations.layout.extent(Axis.LANE)
        together = 1 if tiles % 2 else 2
        for step in k.unrolled(steps, "step") if steps <= _MOST_UNROLLED else k.serial(steps, "step"):
            start, corners = step * core.depth, [grid.corner(warp, turn) for turn in range(grid.turns)]
            operands = [k.let("a", self.a.words(core.weights, 1, row, start, lane)) for row, _ in corners]
            for first in range(0, tiles, together):
                column = corners[0][1] + first * core.height
                words = k.let("b", self.b.words(core.activations, together, column, start, lane))
                for tile in range(together):
                    b = pick(words, range(tile * size, (tile + 1) * size))
                    for own, a in zip(sums[first + tile :: tiles], operands, strict=True):
                        k.store(own, core.multiply(own, a, b))

    def _by_wgmma(self, k: Builder, sums: Sequence[Load], warp: Expr, lane: Expr) -> None:
        core, leader = self.core, warp // self._warp_group * self._warp_group
        transposed = self.a.is_transposed, self.b.is_transposed
        for own in sums:
            k.store(own, ptx.pinned(own))
        k.run(ptx.fence_copy_engine())  # The tiles were written by threads, before the last barrier.
        k.run(ptx.begin_products())
        for step in k.unrolled(self.dot.depth // core.depth, "step"):
            for turn, own in enumerate(sums):
                row, column = self.grid.corner(leader, turn)
                a, b = self.a.descriptor(row, step * core.depth), self.b.descriptor(column, step * core.depth)
                k.store(own, ptx.wgmma(core.depth, core.types, own, a, b, lift(1, boolean), transposed))
        k.run(ptx.commit_products())
        k.run(ptx.wait_for_products(0))
        for own in sums:
            k.store(own, ptx.pinned(own))
