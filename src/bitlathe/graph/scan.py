"""A scan: the operation that carries state along an axis. `backends/scan.py` computes it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Final, Self

from bitlathe.analysis.access_patterns import Sizes, accesses_of, all_reductions, at_sizes, needed_once, operations
from bitlathe.analysis.nest import Access, Nest
from bitlathe.analysis.subspaces import identity
from bitlathe.ir.compute import reductions_in
from bitlathe.ir.expr import Buffer, Expr, Load, Memory, Reduce, Var, flatten, lift, round_up, static
from bitlathe.ir.fingerprint import Composite
from bitlathe.ir.operation import Operation
from bitlathe.ir.walk import loads, substitute, variables
from bitlathe.locks import cached_property

COLUMN_GRANULE: Final = 16  # A slot has room for a multiple of so many columns, so that no vector of state is ragged.


@dataclass(frozen=True, slots=True)
class Slots(Composite):
    """Where a scan's state lasts from call to call. The back end chooses the order of the elements in a slot.

    A run starts from its `source`, and each step's state goes to that step's `target`. The two may be one slot. No run
    may read or write a slot that another writes.
    """

    states: Buffer  # [slots, elements]
    source: Expr  # At a run.
    target: Expr  # At a step.

    @staticmethod
    def elements(shape: Sequence[Expr], depth: int) -> int:
        """The size of a slot, for a run whose columns have this shape."""
        *heads, columns = map(static, shape)
        return math.prod(heads) * round_up(columns, COLUMN_GRANULE) * depth


@dataclass(frozen=True)
class Scan(Operation):
    """Independent columns, each of which carries a vector of state through a run of steps.

        for each point of `axes`:
            before = initial
            for step in range(start, end):
                after[row] = update(before), for each row
                place = value(after), for each row if the place has one
                before = after

    `update` and `value` may reduce over the rows, as the delta rule does to multiply its state by a key.
    """

    axes: tuple[Var, ...]  # The run, any heads, and the column.
    shape: tuple[Expr, ...]
    step: Var
    steps: Expr  # Of all runs together.
    start: Expr  # This and `end` are at a run.
    end: Expr
    row: Var
    before: Buffer  # [rows]. This and `after` only stand for a column's state.
    after: Buffer
    initial: Expr | Slots
    update: Expr
    place: Load
    value: Expr

    @property
    def slots(self) -> Slots | None:
        return self.initial if isinstance(self.initial, Slots) else None

    @property
    def depth(self) -> int:
        """The rows of a column's state."""
        return static(self.before.shape[0])

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.place.buffer, self.slots.states) if self.slots else (self.place.buffer,)

    @property
    def pinned(self) -> tuple[Buffer, ...]:
        slots = self.initial
        origin = (slots.states[slots.source, 0], slots.target) if isinstance(slots, Slots) else (slots,)
        return tuple(load.buffer for load in loads(self.start, self.end, *origin))

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.update, self.value

    def with_expressions(self, expressions: tuple[Expr, ...]) -> Self:
        return replace(self, update=expressions[0], value=expressions[1])

    @property
    def domain(self) -> dict[Var, Expr]:
        return dict(zip((*self.axes[1:], self.step), (*self.shape[1:], self.steps), strict=True))

    @cached_property
    def reductions_before(self) -> list[Reduce]:
        """The reductions of `update` that take each row of the state in turn, and so can share a pass over it."""
        return self._row_by_row(self.update, self.before)

    @cached_property
    def reductions_after(self) -> list[Reduce]:
        """The reductions of `value` that take each row of the state in turn."""
        return self._row_by_row(self.value, self.after)

    @cached_property
    def is_row_local(self) -> bool:
        """Whether rows meet only in those reductions. Then they can be updated in place, or by different threads."""
        known = (*self.reductions_before, *self.reductions_after, self.before[self.row])
        rest = substitute((self.update, self.value), {each: lift(0, each.dtype) for each in known})
        return not any(load.buffer in (self.before, self.after) for load in loads(*rest))

    @cached_property
    def streams(self) -> list[Load]:
        """The accesses that move with the step, to places that are known beforehand. A reduction's are at `row`."""
        reductions = (each for expr in self.expressions for each in all_reductions(expr))
        by_row = {each.axis: self.row for each in reductions if each.extent is self.before.shape[0]}
        places = dict.fromkeys(substitute(tuple(loads(self.place, *self.expressions)), by_row))
        known = (
            p for p in places if not loads(*p.indices) and variables(*p.indices) <= {*self.axes, self.step, self.row}
        )
        return [place for place in known if self.step in variables(place)]

    @property
    def operations(self) -> float:
        """The vector operations that one step takes for each row."""
        passed = (*self.reductions_before, *self.reductions_after)
        rest = substitute((self.update, self.value), {each: lift(0, each.dtype) for each in passed})
        once = operations(*invariants(rest[0], self.row), rest[1])
        return len(passed) + operations(*rest) - once + once / self.depth

    def head(self, point: Sequence[Expr]) -> Expr:
        """The number, within its run, of the head at a point of the axes."""
        return flatten(tuple(point[1:-1]), self.shape[1:-1])

    def nest(self, sizes: Sizes) -> Nest:
        """Its steps are in no free order, so only the arrays' sizes bound the traffic."""
        loops = self.domain | {self.row: self.before.shape[0]}
        by_row = {each.axis: self.row for each in all_reductions(self.update) + all_reductions(self.value)}
        places = (substitute(load, by_row) for load in loads(self.place, self.update, self.value))
        arrays = [place for place in places if place.buffer.memory is Memory.GLOBAL]
        accesses = accesses_of([*loops], arrays, self.place, exact=True)
        if self.slots:
            *columns, _, row = identity(len(loops))
            accesses.append(Access("state", (*columns, row), self.before.dtype.bits, writes=True))
        extents = tuple(at_sizes(extent, sizes) for extent in loops.values())
        return Nest(tuple(var.name for var in loops), extents, needed_once(dict.fromkeys(accesses)))

    def _row_by_row(self, expr: Expr, state: Buffer) -> list[Reduce]:
        return [
            each
            for each in reductions_in(expr)
            if each.extent is state.shape[0]
            and [load for load in loads(each.body) if load.buffer is state] == [state[each.axis]]
            and self.row not in variables(each)
            and not reductions_in(each.body)
        ]


def invariants(expr: Expr, row: Var) -> list[Expr]:
    """The largest parts of a value that are the same in every row, and that take any work."""
    if row not in variables(expr):
        return [expr] if loads(expr) or operations(expr) else []
    parts = () if isinstance(expr, Load | Reduce) else expr.children
    return [*dict.fromkeys(each for part in parts for each in invariants(part, row))]
