"""Loops and memories for a kernel that deals out its own work."""

from typing import Any

from bitlathe.errors import KernelError
from bitlathe.frontends.kernels import loops
from bitlathe.frontends.kernels.barriers import Barrier
from bitlathe.frontends.kernels.layouts import Layout, unwrapped
from bitlathe.frontends.kernels.ranges import Loop
from bitlathe.frontends.kernels.tile import Place, Tile, as_dtype, as_item, as_shape
from bitlathe.frontends.kernels.values import Values, as_index, as_values, fresh, settled
from bitlathe.frontends.kernels.writer import writer
from bitlathe.ir.expr import Memory, lift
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


def shuffle(value: Any, thread: Any) -> Tile:
    """The `value` that another thread has, whose number wraps round. All must come here, as to a barrier."""
    w, values = writer(), as_values(as_item(value))
    if not w.team:
        raise KernelError("only threads can shuffle. Call it inside `for t in lang.threads(...)`.")
    source = settled(Values(as_index(as_item(thread), "a thread's number")), "source").expr % w.team.size
    exchange = Place(fresh("exchange", values.dtype, (lift(w.team.size), *values.shape), Memory.SHARED))
    exchange[Tile(Values(w.team.thread))] = value
    barrier()
    result = settled(as_values(as_item(exchange[Tile(Values(source))])), "shuffled")
    barrier()  # Before any thread comes round to write it again.
    return Tile(result)


def shared(shape: Any, dtype: Any = "f32") -> Tile:
    """A tile that the threads of a program have in common. Its contents start undefined."""
    return Place(fresh(writer().naming or "shared", as_dtype(dtype), as_shape(shape), Memory.SHARED))


def registers(shape: Any, dtype: Any = "f32", layout: Layout | None = None) -> Tile:
    """A tile for each thread, or with a layout one that is dealt among them. Its contents start undefined."""
    dealt = None if layout is None else unwrapped(layout)
    return Place(fresh(writer().naming or "registers", as_dtype(dtype), as_shape(shape), Memory.REGISTER, dealt))
