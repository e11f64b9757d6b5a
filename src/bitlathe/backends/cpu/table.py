"""A program's table of steps, as the thread pool's driver reads it, with every loop written out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bitlathe.formats.codec import Array
from bitlathe.graph.plan import Repeat
from bitlathe.ir.expr import Const, Expr
from bitlathe.ir.stmt import Parameter
from bitlathe.runtime.loader import NativeKernel
from bitlathe.runtime.memory import address
from bitlathe.runtime.pool_kernels import TableColumn
from bitlathe.runtime.sizes import evaluate

Argument = Parameter | Const


@dataclass(frozen=True, slots=True)
class Launch:
    kernel: NativeKernel
    arguments: tuple[Argument, ...]


class Table:
    """A row for each step, which points at that step's words of `arguments`.

    The words at `places` are copies of the slots at `sources`. The others count the steps of loops.
    """

    def __init__(
        self,
        waves: Sequence[Sequence[Launch]],
        repeats: Sequence[Repeat],
        slot_of: Mapping[Argument, int],
        sizes: Mapping[Expr, int],
    ) -> None:
        self.counts = [evaluate(repeat.count, sizes) for repeat in repeats]
        parts, done = [], 0
        for repeat, count in zip(repeats, self.counts, strict=True):
            parts.append(_repeated(waves[done : repeat.waves.start], slot_of))
            parts.append(
                _repeated(waves[repeat.waves.start : (done := repeat.waves.stop)], slot_of, repeat.step, count)
            )
        self.rows, words = map(np.concatenate, zip(*parts, _repeated(waves[done:], slot_of), strict=True))
        self.places = np.flatnonzero(words >= 0)
        self.sources, self.arguments = words[self.places], ~words
        lengths = self.rows[:, TableColumn.ARGUMENTS]
        lengths[:] = address(self.arguments) + self.arguments.itemsize * (lengths.cumsum() - lengths)


def _repeated(
    waves: Sequence[Sequence[Launch]], slot_of: Mapping[Argument, int], step: Expr | None = None, count: int = 1
) -> tuple[Array, Array]:
    """Rows that hold the numbers of their arguments, and for each argument its slot, or the complement of its step."""
    launches = [(launch, launch is wave[-1]) for wave in waves for launch in wave]
    rows = [(each.kernel.run, each.kernel.tasks, len(each.arguments), ends_wave) for each, ends_wave in launches]
    slots = np.array([-1 if each is step else slot_of[each] for own, _ in launches for each in own.arguments], np.int64)
    words = np.where(slots < 0, ~np.arange(count)[:, None], slots)
    return np.tile(np.array(rows, np.int64).reshape(-1, len(TableColumn)), (count, 1)), words.ravel()
