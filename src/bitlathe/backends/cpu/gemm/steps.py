"""The contraction template's loops: along a block of the sum, and over the register tiles of some rows."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Final, TypeAlias

from bitlathe.backends.cpu.cost import row_tiles
from bitlathe.decode.recipe import BYTES_PER_LANE
from bitlathe.ir.builder import Builder, loop_variable
from bitlathe.ir.expr import Expr, Intrinsic, Var, ceil_div, iota
from bitlathe.ir.loops import Loops
from bitlathe.ir.stmt import Let
from bitlathe.ir.types import i64
from bitlathe.ir.walk import Tree, substitute
from bitlathe.schedule.loops import is_multiple
from bitlathe.targets.cpu import Cpu
from bitlathe.targets.instruction import Instruction

Source: TypeAlias = Callable[[Expr, Expr], Expr]  # Of a row or a vector, and of a step from the start of the block.

_HIDDEN: Final = Intrinsic(
    "hidden", (i64,), i64, '{out} = call i64 asm "", "=r,0"(i64 {0}) memory(none) nounwind', lambda index: index
)


def plain_loop(k: Builder, extent: Expr, name: str) -> Iterator[Expr]:
    """A loop whose counter is hidden from LLVM, whose search for cheaper addresses would dominate compile time."""
    for counter in k.serial(extent, name):
        if isinstance(counter, Var):
            k.add(Let(hidden := Var(name, i64, counter.bounds), _HIDDEN(counter)))
        yield hidden if isinstance(counter, Var) else counter


def nothing(offset: Expr) -> None:
    """For a loop that has nothing to prefetch."""


@dataclass(frozen=True, slots=True)
class DepthBlock:
    """A range of the sum, in one batch."""

    batch: Expr
    start: Expr
    depth: Expr
    longest: Expr  # The depth of every block but the last.


@dataclass(frozen=True, slots=True)
class Steps:
    """Writes the loops along a block of the sum. All lengths are in columns of the sum."""

    k: Builder
    length: Expr  # Of the whole sum.
    step: int  # Of the instruction.
    period: int  # Unrolled where a weight is decoded.
    trip: int  # Unrolled in the inner loop.
    round: int  # Between two branches.
    has_index_maps: bool  # If so, LLVM is kept from searching for cheaper addresses.

    def each(self, depth: Expr, length: int, each_trip: Callable[[Expr], None] = nothing) -> Iterator[Expr]:
        """The offset of each of the instruction's steps, unrolled in trips of some length."""
        loop = plain_loop if self.has_index_maps else Builder.serial
        for trip in loop(self.k, depth // length, "trip"):
            each_trip(trip * length)
            for step in self.k.unrolled(length // self.step, "step"):
                yield trip * length + step * self.step
        if not is_multiple(self.length, length):
            yield from self.last(depth, length, self.step)

    def segments(self, depth: Expr, segment: int, each_round: Callable[[Expr], None]) -> Iterator[Expr]:
        """The offset of each segment. Short ones are unrolled together."""
        together = max(self.round // segment, 1)
        for outer in self.k.serial(depth // (together * segment), "segment"):
            each_round(outer * together * segment)
            for inner in self.k.unrolled(together, "part"):
                yield (outer * together + inner) * segment

    def last(self, depth: Expr, unit: int, stride: int = 1) -> Iterator[Expr]:
        """The offsets, `stride` apart, that follow the last multiple of `unit`."""
        done = self.k.let("done", depth // unit * unit)
        for step in self.k.serial((depth - done) // stride, "step"):
            yield done + step * stride


def register_tiles(
    k: Builder, count: Expr, rows: int, unit: int, remainders: Container[int] | None = None
) -> Iterator[tuple[Expr, int]]:
    """Cover `count` rows, a multiple of `unit`, with tiles of `rows` and smaller ones: each's first row and size.

    If the `remainders` that can occur are given, each has a tile of its own.
    """
    whole, *smaller = (size * unit for size in row_tiles(rows // unit, remainders is not None))
    for tile in k.serial(count // whole, "tile"):
        yield tile * whole, whole
    left = count % whole
    for size in (size for size in smaller if remainders is None or size in remainders):
        with k.when(left >= size if remainders is None else left.equals(size)):
            yield k.let("row", count - left), size
        left = left % size if remainders is None else left


def step_columns(stepper: Instruction) -> int:
    """The columns that one step decodes. Integer instructions go by whole vectors of codes."""
    return BYTES_PER_LANE if stepper.is_integer else stepper.depth


def in_lanes_along(tree: Tree, loops: Loops, cpu: Cpu) -> Tree:
    """An expression with the lanes of some vector along `loops`."""
    vectors = ceil_div(loops.size, cpu.lanes)
    return substitute(tree, loops.at(loop_variable("vector", vectors) * cpu.lanes + iota(cpu.lanes)))
