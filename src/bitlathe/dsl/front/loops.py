"""What a kernel's `for` can run over."""

from collections.abc import Generator
from typing import Any, Final

from bitlathe.dsl.front.barriers import without_barriers
from bitlathe.dsl.front.layouts import Loop
from bitlathe.dsl.front.tile import Tile, as_item
from bitlathe.dsl.front.values import Values, as_index, is_settled, settled
from bitlathe.dsl.front.writer import writer
from bitlathe.errors import KernelError
from bitlathe.ir.expr import Expr, ceil_div
from bitlathe.ir.layout import Layout
from bitlathe.ir.simplify import simplify
from bitlathe.ir.stmt import LoopKind

MOST_THREADS: Final = 1024


def counting(kind: LoopKind, *ends: Any) -> Loop:
    """With the arguments of `range`."""
    if not 0 < len(ends) <= 3:
        raise KernelError(f"a range takes 1 to 3 arguments, not {len(ends)}.")
    first, last, step = (0, *ends, 1) if len(ends) == 1 else (*ends, 1)[:3]
    if not isinstance(stride := as_item(step), int) or not stride:
        raise KernelError("a range's step must be a constant, and not zero. Count from zero, and multiply.")

    def open(name: str) -> Generator[Tile, None, None]:
        start, stop = (_held(end, "the end of a range") for end in (first, last))
        extent = simplify(ceil_div(stop - start if stride > 0 else start - stop, abs(stride)))
        return (Tile(Values(start + var * stride)) for var in writer().looping(name, extent, kind))

    return Loop(open)


def threads(count: Any) -> Loop:
    if not isinstance(size := as_item(count), int) or not 0 < size <= MOST_THREADS:
        raise KernelError(f"there cannot be {count!r} threads. Give a constant from 1 to {MOST_THREADS}.")
    return Loop(lambda name: (Tile(Values(var)) for var in writer().threads(name, size, without_barriers)))


def tasks(layout: Layout, worker: Any) -> Loop:
    def open(name: str) -> Generator[tuple[Tile, ...], None, None]:
        points = writer().tasks_of(layout, _held(worker, "a worker"))
        return (tuple(Tile(Values(index)) for index in point) for point in points)

    return Loop(open)


def _held(value: Any, role: str) -> Expr:
    index = Values(as_index(as_item(value), role))
    return (index if is_settled(index) else settled(index, "end")).expr
