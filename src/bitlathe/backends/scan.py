"""The loop of a scan, for one thread's share of the state. A back end says what that share is and where it is kept.

A step makes one pass over the state. As each row is updated, it is added into the reductions of this step's result and
into those of the next step's update. Only the first step needs a pass of its own for the latter, and that takes the
rows in the same order. So a result's bits do not depend on where a sequence was cut.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final

from bitlathe.graph.scan import Scan, Slots, invariants
from bitlathe.ir.builder import Builder
from bitlathe.ir.compute import without_reductions
from bitlathe.ir.expr import Binary, Buffer, Expr, Load, Memory, Op, Reduce, fma, minimum
from bitlathe.ir.reductions import identity
from bitlathe.ir.walk import relocated, substitute, variables, walk

_ROWS_AHEAD: Final = 64  # A step's inputs are asked for at least so many updates of a row before it.


@dataclass(frozen=True, slots=True)
class Share:
    """The part of the state that one thread holds: so many turns, each a vector of so many lanes."""

    turns: int
    lanes: int
    memory: Memory  # If it is global, the state is updated where it lies, in its slot.
    is_unrolled: bool


@dataclass
class ScanTile(ABC):
    k: Builder
    scan: Scan
    share: Share
    point: tuple[Expr, ...]  # The thread's own, on each of the scan's axes.
    state: Buffer = field(init=False)  # Unless it stays in its slot.

    @abstractmethod
    def position(self, turn: Expr) -> Expr:
        """Where a turn's part of the state lies in a slot."""

    def row(self, turn: Expr) -> Expr:
        """The row, or the vector of rows, that the thread holds in a turn. It must hold all unless rows are local."""
        return turn

    def placed(self, expr: Expr) -> Expr:
        """An expression of the scan's axes, at the thread's own point."""
        return substitute(expr, dict(zip(self.scan.axes, self.point, strict=True)))

    def combined(self, op: Op, total: Expr) -> Expr:
        """A reduction over all rows, from that over the thread's own."""
        return total

    def write(self, place: Load, value: Expr) -> None:
        self.k.store(place, value)

    @abstractmethod
    def hinted(self, place: Load) -> Sequence[tuple[Expr, ...]]:
        """The points of the scan's axes at which to prefetch an array that moves with the step."""

    def run(self) -> None:
        k, scan = self.k, self.scan
        start, end = k.let("start", self.placed(scan.start)), k.let("end", self.placed(scan.end))
        with k.when(start < end):
            slot = k.variable("slot", self.placed(scan.slots.source)) if scan.slots else None
            totals = self._begin(start, slot)
            for trip in k.serial(end - start, "trip"):
                step = k.let("step", start + trip)
                self._advance(step, end, totals, slot)

    @property
    def _is_in_slots(self) -> bool:
        return self.share.memory is Memory.GLOBAL

    def _begin(self, start: Expr, slot: Load | None) -> dict[Reduce, Load]:
        """Load the first state, and give the reductions of it that the first step needs."""
        k, scan, totals = self.k, self.scan, self._totals(self.scan.reductions_before)
        source = None if slot is None else k.let("source", slot)
        if not self._is_in_slots:
            self.state = self._allocate("state")
        for turn in self._turns() if totals or not self._is_in_slots else ():
            if isinstance(scan.initial, Slots):
                first = k.let("first", self._saved(source, turn))
            else:
                first = k.let("first", self._at(scan.initial, start, turn))
            self._accumulate(totals, scan.before, first, start, turn)
            if not self._is_in_slots:
                k.store(self.state[turn], first)
        return totals

    def _advance(self, step: Expr, end: Expr, totals: dict[Reduce, Load], slot: Load | None) -> None:
        """One step. `totals` come with the reductions for this step, and leave with those for the following one."""
        k, scan = self.k, self.scan
        following = k.let("following", minimum(step + 1, end - 1))
        ahead = k.let("ahead", minimum(step + _ROWS_AHEAD // scan.depth + 2, end - 1))
        self._prefetch(ahead, None)
        source = None if slot is None else k.let("source", slot)
        target = k.let("target", self._at(scan.slots.target, step)) if scan.slots else None
        update, old = substitute(scan.update, self._finished(totals)), self._old_state()
        held = {each: k.let("held", self._at(each, step, state=old)) for each in invariants(update, scan.row)}
        update, results = _with_parts(update, held), self._totals(scan.reductions_after)
        for reduction, total in totals.items():
            k.store(total, identity(reduction.op, reduction.dtype))

        for turn in self._turns():
            self._prefetch(ahead, turn)
            own = k.let("own", self._saved(source, turn) if self._is_in_slots else self.state[turn])
            new = k.let("new", self._at(substitute(update, {scan.before[scan.row]: own}), step, turn, old))
            self._accumulate(results, scan.after, new, step, turn)
            self._accumulate(totals, scan.before, new, following, turn)
            k.store(self._saved(target, turn) if self._is_in_slots else self.state[turn], new)

        value = substitute(scan.value, self._finished(results))
        for each in self._turns() if scan.row in variables(scan.place) else [None]:
            place = self._at(scan.place, step, each)
            assert isinstance(place, Load)
            self.write(place, self._at(value, step, each, None if self._is_in_slots else self.state))
        if scan.slots and slot is not None and target is not None:
            self._keep(slot, target, following.equals(step) | self._at(scan.slots.target, following).differs(target))

    def _prefetch(self, step: Expr, turn: Expr | None) -> None:
        """Each turn asks for its own row, since a burst of all a step's requests would stall a core."""
        scan = self.scan
        at = {scan.step: step} | ({} if turn is None else {scan.row: self.row(turn)})
        for place in (each for each in scan.streams if (scan.row in variables(each)) == (turn is not None)):
            for point in self.hinted(place):
                indices = substitute(place.indices, at | dict(zip(scan.axes, point, strict=True)))
                self.k.prefetch(Load(place.buffer, indices, None), 0)

    def _keep(self, slot: Load, target: Expr, is_final: Expr) -> None:
        """Leave the state in its target slot, if this is the last step to have that one."""
        if self._is_in_slots:
            self.k.store(slot, target)
            return
        with self.k.when(is_final):
            for turn in self._turns():
                self.k.store(self._saved(target, turn), self.state[turn])

    def _old_state(self) -> Buffer | None:
        """A copy of the state, if one row's update reads another. In registers it costs nothing."""
        if self.scan.is_row_local:
            return None
        old = self._allocate("old")
        for turn in self._turns():
            self.k.store(old[turn], self.state[turn])
        return old

    def _totals(self, reductions: list[Reduce]) -> dict[Reduce, Load]:
        return {r: self.k.variable("total", identity(r.op, r.dtype).broadcast(self.share.lanes)) for r in reductions}

    def _accumulate(self, totals: Mapping[Reduce, Load], state: Buffer, own: Expr, step: Expr, turn: Expr) -> None:
        for reduction, total in totals.items():
            body = substitute(substitute(reduction.body, {state[reduction.axis]: own}), {reduction.axis: self.scan.row})
            match self._at(body, step, turn):
                case Binary(Op.MUL, a, b) if reduction.op is Op.ADD and a.dtype.is_float:
                    self.k.store(total, fma(a, b, total))
                case term:
                    self.k.store(total, term, reduction.op)

    def _finished(self, totals: Mapping[Reduce, Load]) -> dict[Reduce, Expr]:
        return {each: self.combined(each.op, self.k.let("reduced", total)) for each, total in totals.items()}

    def _at(self, expr: Expr, step: Expr, turn: Expr | None = None, state: Buffer | None = None) -> Expr:
        """An expression of the scan's at a step and a turn. What it still reads of the state comes from `state`."""
        scan = self.scan
        expr = self.placed(substitute(expr, {scan.step: step} | ({} if turn is None else {scan.row: self.row(turn)})))
        return without_reductions(self.k, relocated(expr, {scan.before: state, scan.after: state} if state else {}))

    def _saved(self, slot: Expr | None, turn: Expr) -> Load:
        assert self.scan.slots and slot is not None
        return self.scan.slots.states[slot, self.position(turn)]

    def _allocate(self, name: str) -> Buffer:
        allocate = self.k.registers if self.share.memory is Memory.REGISTER else self.k.scratch
        return allocate(name, self.scan.before.dtype.vector(self.share.lanes), self.share.turns)

    def _turns(self) -> Iterator[Expr]:
        return (self.k.unrolled if self.share.is_unrolled else self.k.serial)(self.share.turns, "turn")


def _with_parts(expr: Expr, values: Mapping[Expr, Expr]) -> Expr:
    """Like `substitute`, where one part may lie inside another: the larger goes first."""
    for part in sorted(values, key=lambda each: -sum(1 for _ in walk(each))):
        expr = substitute(expr, {part: values[part]})
    return expr
