"""Loops that the templates share."""

from collections.abc import Iterator
from typing import Final

from bitlathe.backends.cpu.cost import row_tiles
from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Const, Expr, Index, Intrinsic, Var, ceil_div, iota, lift, select
from bitlathe.ir.stmt import Let
from bitlathe.ir.types import i64
from bitlathe.ir.walk import masked

_HIDDEN: Final = Intrinsic(
    "hidden", (i64,), i64, '{out} = call i64 asm "", "=r,0"(i64 {0}) memory(none) nounwind', lambda index: index
)


def plain_loop(k: Builder, extent: Expr, name: str) -> Iterator[Expr]:
    """LLVM cannot follow its counter. It would search for cheaper addresses, for longer than all else takes."""
    for counter in k.serial(extent, name):
        if isinstance(counter, Var):
            k.add(Let(hidden := Var(name, i64, counter.bounds), _HIDDEN(counter)))
        yield hidden if isinstance(counter, Var) else counter


def is_multiple(extent: Expr, unit: int) -> bool:
    """Whether that is known when compiling."""
    return unit == 1 or (isinstance(extent, Const) and extent.value % unit == 0)


def register_tiles(k: Builder, count: Expr, rows: int, unit: int = 1) -> Iterator[tuple[Expr, int]]:
    """Cover `count` rows, a multiple of `unit`, with tiles of `rows` and smaller ones: each's first row and size."""
    whole, *smaller = (size * unit for size in row_tiles(rows // unit))
    for tile in k.serial(count // whole, "tile"):
        yield tile * whole, whole
    for size in smaller:
        left = count % whole % (2 * size)
        with k.when(left >= size):
            yield k.let("row", count - left), size


def vectors(k: Builder, extent: Index, lanes: int) -> Iterator[Expr]:
    """The indices below `extent`, a vector at a time. `lanes` divides `extent`."""
    for vector in k.serial(extent // lanes, "vector"):
        yield vector * lanes + iota(lanes)


def shared_out(k: Builder, count: int, thread: Expr, threads: int, unrolled: bool = True) -> Iterator[Expr]:
    """A thread's places among `count`, with neighbouring threads at neighbouring places."""
    for turn in (k.unrolled if unrolled else k.serial)(ceil_div(count, threads), "turn"):
        with k.when(turn * threads + thread < count):
            yield turn * threads + thread


def zero_unless(valid: Expr, value: Expr) -> Expr:
    """`value`, which touches no memory and is zero in the lanes that are not valid."""
    return select(valid, masked(value, valid), lift(0, value.dtype))
