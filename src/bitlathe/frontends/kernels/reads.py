"""Stale reads. Memory is read where a value is used. A name holds a copy, but Python can keep a value in other ways.

One that a list or a plain function has kept would give what was stored since, so its use is refused.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Final

from bitlathe.errors import KernelError
from bitlathe.ir.expr import Buffer, Expr
from bitlathe.ir.stmt import Source
from bitlathe.ir.walk import loads

now: Final = count().__next__


@dataclass(slots=True)
class Reads:
    stored: dict[Buffer, int] = field(default_factory=dict)  # When each was last written.
    uses: list[tuple[Expr, int, Source | None]] = field(default_factory=list)

    def use(self, expr: Expr, made: int, source: Source | None) -> None:
        self._refuse_stale(expr, made, source)
        self.uses.append((expr, made, source))

    @contextmanager
    def repeating(self) -> Iterator[None]:
        """Enclose a loop's body, and refuse its uses of outer values that its own stores would make stale next trip."""
        start, first = now(), len(self.uses)
        yield
        for expr, made, source in self.uses[first:]:
            if made < start:
                self._refuse_stale(expr, made, source)

    def _refuse_stale(self, expr: Expr, made: int, source: Source | None) -> None:
        for load in loads(expr):
            if self.stored.get(load.buffer, made) > made:
                raise KernelError(
                    f"this uses a value that was read from {load.buffer.name}, which has been written since. "
                    "Give that value a name, in a function that is marked with @lang.kernel.",
                    source,
                )
