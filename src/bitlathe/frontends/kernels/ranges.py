"""What a kernel's `for` can run over at run time. These only describe a loop, and `loops.py` opens it."""

from dataclasses import dataclass
from typing import Any, NoReturn

from bitlathe.errors import KernelError
from bitlathe.ir.layout import Layout
from bitlathe.ir.stmt import LoopKind


class Loop:
    def __iter__(self) -> NoReturn:
        raise KernelError("this loop runs inside a kernel, so it belongs directly in a `for` statement of one.")


@dataclass(frozen=True, slots=True, eq=False)
class Counting(Loop):
    """A `range`, whose ends may be tiles."""

    kind: LoopKind
    start: Any
    stop: Any
    step: int


@dataclass(frozen=True, slots=True)
class Threads(Loop):
    """The threads of one program."""

    count: int


@dataclass(frozen=True, slots=True, eq=False)
class Tasks(Loop):
    """The elements that a layout deals to one worker, which is a tile."""

    layout: Layout
    worker: Any
