"""How blocks hand results to whichever of them finishes last, so that none waits for another."""

from collections.abc import Iterator
from contextlib import contextmanager

from bitlathe.ir.builder import Builder
from bitlathe.ir.expr import Expr, Load
from bitlathe.ir.types import i32
from bitlathe.targets import ptx


@contextmanager
def if_last(k: Builder, counter: Load, blocks: Expr, ticket: Load, thread: Expr, threads: int) -> Iterator[None]:
    """Run a body in the last of so many blocks to get here. It sees all that the others have stored.

    The `counter` is left at zero. A block's first `threads` take part, and share its `ticket` in shared memory.
    """
    k.run(ptx.device_fence())
    k.run(ptx.barrier(threads))
    with k.when(thread.equals(0)):
        k.store(ticket, ptx.take_ticket(counter))
    k.run(ptx.barrier(threads))
    with k.when(ticket.equals(blocks.cast(i32) - 1)):
        k.run(ptx.device_fence())
        with k.when(thread.equals(0)):
            k.store(counter, 0)
        yield
