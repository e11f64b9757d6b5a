"""A loop over some of a graph's operations: a scan whose step is too large for one kernel, as an LSTM's is."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from bitlathe.graph.graph import Graph
from bitlathe.ir.expr import Buffer, Expr, Size
from bitlathe.ir.operation import Operation


@dataclass(frozen=True)
class LoopEdge(Operation):
    """The start or the end of operations that run `count` times, with `step` counting from zero.

    Both edges touch the `state`, so no pass moves a use of it into the loop or out of it. Every other result of the
    loop is for its own step alone.
    """

    step: Size
    count: Expr
    state: tuple[Buffer, ...]
    is_start: bool

    @property
    def name(self) -> str:
        return "loop" if self.is_start else "end"

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.state

    @property
    def pinned(self) -> tuple[Buffer, ...]:
        return self.state


@contextmanager
def loop(g: Graph, count: Expr, state: Sequence[Buffer]) -> Iterator[Expr]:
    """Repeat the operations that are added meanwhile, and give their step. Loops do not nest."""
    step = Size("step")
    g.update(LoopEdge(step, count, tuple(state), is_start=True))
    yield step
    g.update(LoopEdge(step, count, tuple(state), is_start=False))
