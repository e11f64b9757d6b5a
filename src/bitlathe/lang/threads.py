"""Loops and memories for a kernel that deals out its own work."""

from typing import Any

from bitlathe.frontends.kernels import loops
from bitlathe.frontends.kernels.barriers import Barrier
from bitlathe.frontends.kernels.layouts import Layout, unwrapped
from bitlathe.frontends.kernels.ranges import Loop
from bitlathe.frontends.kernels.tile import Place, Tile, as_dtype, as_shape
from bitlathe.frontends.kernels.values import fresh
from bitlathe.frontends.kernels.writer import writer
from bitlathe.ir.expr import Memory
from bitlathe.ir.stmt import LoopKind


def parallel(*ends: Any) -> Loop:
    """A `range` whose iterations are programs: tasks for a CPU's cores, or blocks of a GPU's threads."""
    return loops.counting(LoopKind.PARALLEL, *ends)


def unrolled(*ends: Any) -> Loop:
    """A `range` that is written out in full, so that it can index registers."""
    return loops.counting(LoopKind.UNROLLED, *ends)


def threads(count: int) -> Loop:
    """The threads of one program. All of them have finished before what follows the loop starts."""
    return loops.threads(count)


def barrier() -> None:
    """No thread goes on until all have come here."""
    if writer().team:  # Outside a loop over threads, each statement already follows the one before.
        writer().add(Barrier())


def shared(shape: Any, dtype: Any = "f32") -> Tile:
    """A tile that the threads of a program have in common. Its contents start undefined."""
    return Place(fresh(writer().naming or "shared", as_dtype(dtype), as_shape(shape), Memory.SHARED))


def registers(shape: Any, dtype: Any = "f32", layout: Layout | None = None) -> Tile:
    """A tile for each thread, or with a layout one that is dealt among them. Its contents start undefined."""
    dealt = None if layout is None else unwrapped(layout)
    return Place(fresh(writer().naming or "registers", as_dtype(dtype), as_shape(shape), Memory.REGISTER, dealt))
