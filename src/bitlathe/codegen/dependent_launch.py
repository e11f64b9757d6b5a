"""Programmatic dependent launch: a kernel is started, and sets itself up, while the one ahead of it still runs."""

from dataclasses import replace

from bitlathe.codegen.emit_gpu import grid_loops
from bitlathe.ir.expr import Memory, Var
from bitlathe.ir.stmt import Kernel, Let
from bitlathe.ir.walk import loads
from bitlathe.targets import ptx


def wait_for_previous_kernel(kernel: Kernel) -> Kernel:
    """Every thread waits just before the first statement that touches global memory, and then releases the next kernel.

    So no kernel ends before the one ahead of it, and only one at a time is started early.
    """
    blocks, threads = grid_loops(kernel)
    outside = (Memory.GLOBAL, Memory.PARAMETER)  # A tensor map stands for its matrix.
    touching = (at for at, stmt in enumerate(threads.body) if any(x.buffer.memory in outside for x in loads(stmt)))
    first = next(touching, 0)
    hand_over = (Let(Var("_"), call) for call in (ptx.wait_for_previous_kernel(), ptx.release_next_kernel()))
    threads = replace(threads, body=(*threads.body[:first], *hand_over, *threads.body[first:]))
    return replace(kernel, body=(replace(blocks, body=(threads,)),))
