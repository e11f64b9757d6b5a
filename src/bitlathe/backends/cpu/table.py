"""A program's table of steps, as the thread pool's driver reads it, with every loop written out."""

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from bitlathe.formats.codec import Array
from bitlathe.graph.plan import Repeat
from bitlathe.ir.expr import Const, Expr
from bitlathe.ir.stmt import Parameter
from bitlathe.runtime.loader import NativeKernel, load_kernel
from bitlathe.runtime.memory import address
from bitlathe.runtime.pool_kernels import TableColumn, binder
from bitlathe.runtime.sizes import evaluate
from bitlathe.targets.host import host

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
        self.rows_at = address(self.rows)


class BoundTable:
    """A copy of a table and its arguments, with a first step that puts new addresses in place of some slots'."""

    def __init__(self, table: Table, slots: Array, moving: Sequence[int | None], is_indirect: bool) -> None:
        self._binder = load_kernel(f"binder {is_indirect}", partial(binder, is_indirect), host())
        addresses, arguments = np.zeros(len(moving), np.int64), table.arguments.copy()
        arguments[table.places] = slots[table.sources]
        moves = [(at, place) for at, slot in enumerate(moving) for place in table.places[table.sources == slot]]
        held = addresses, np.array(moves, np.int64), arguments
        own = np.array([*map(address, held), len(moves), len(addresses), len(arguments)], np.int64)
        rows = np.vstack([np.array([self._binder.run, self._binder.tasks, address(own), True], np.int64), table.rows])
        rows[1:, TableColumn.ARGUMENTS] += address(arguments) - address(table.arguments)
        self.rows_at, self.steps, self._held = address(rows), len(rows), (*held, own, rows)
        self.give: Callable[..., None] = partial(struct.Struct(f"{len(moving)}q").pack_into, addresses.data, 0)


def _repeated(
    waves: Sequence[Sequence[Launch]], slot_of: Mapping[Argument, int], step: Expr | None = None, count: int = 1
) -> tuple[Array, Array]:
    """Rows that hold the numbers of their arguments, and for each argument its slot, or the complement of its step."""
    launches = [(launch, launch is wave[-1]) for wave in waves for launch in wave]
    rows = [(each.kernel.run, each.kernel.tasks, len(each.arguments), ends_wave) for each, ends_wave in launches]
    slots = np.array([-1 if each is step else slot_of[each] for own, _ in launches for each in own.arguments], np.int64)
    words = np.where(slots < 0, ~np.arange(count)[:, None], slots)
    return np.tile(np.array(rows, np.int64).reshape(-1, len(TableColumn)), (count, 1)), words.ravel()
