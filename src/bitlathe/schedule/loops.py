"""Loops that the templates share."""

from collections.abc import Iterator

from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Const, Expr, Index, ceil_div, iota, lift, select
from bitlathe.ir.walk import masked


def is_multiple(extent: Expr, unit: int) -> bool:
    """Whether `extent` is known at compile time to be a multiple of `unit`."""
    return unit == 1 or (isinstance(extent, Const) and extent.value % unit == 0)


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
