"""The run-time loops of a kernel: checking their arguments, and opening them."""

from collections.abc import Generator
from typing import Any, Final

from bitlathe.errors import KernelError
from bitlathe.frontends.kernels.barriers import without_barriers
from bitlathe.frontends.kernels.ranges import Counting, Loop, Tasks, Threads
from bitlathe.frontends.kernels.tile import Tile, as_item
from bitlathe.frontends.kernels.values import Values, as_index, is_settled, settled
from bitlathe.frontends.kernels.writer import writer
from bitlathe.ir.expr import Expr, ceil_div
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import LoopKind

MOST_THREADS: Final = 1024


def counting(kind: LoopKind, *ends: Any) -> Loop:
    """A run-time loop of some kind, from the arguments of `range`."""
    if not 0 < len(ends) <= 3:
        raise KernelError(f"a range takes 1 to 3 arguments, not {len(ends)}.")
    first, last, step = (0, *ends, 1) if len(ends) == 1 else (*ends, 1)[:3]
    if not isinstance(stride := as_item(step), int) or not stride:
        raise KernelError("a range's step must be a constant, and not zero. Count from zero, and multiply.")
    return Counting(kind, first, last, stride)


def threads(count: Any) -> Loop:
    if not isinstance(size := as_item(count), int) or not 0 < size <= MOST_THREADS:
        raise KernelError(f"there cannot be {count!r} threads. Give a constant from 1 to {MOST_THREADS}.")
    return Threads(size)


def opened(loop: Loop, name: str) -> Generator[Tile | tuple[Tile, ...], None, None]:
    """Open a loop in the current writer, yield what its body gets as `name`, and close the loop when resumed."""
    match loop:
        case Counting(kind, first, last, step):
            start, stop = (_held(end, "the end of a range") for end in (first, last))
            extent = simplify(ceil_div(stop - start if step > 0 else start - stop, abs(step)))
            yield from (Tile(Values(start + var * step)) for var in writer().looping(name, extent, kind))
        case Threads(count):
            yield from (Tile(Values(var)) for var in writer().threads(name, count, without_barriers))
        case Tasks(layout, worker):
            points = writer().tasks_of(layout, _held(worker, "a worker"))
            yield from (tuple(Tile(Values(index)) for index in point) for point in points)


def _held(value: Any, role: str) -> Expr:
    index = Values(as_index(as_item(value), role))
    return (index if is_settled(index) else settled(index, "end")).expr
