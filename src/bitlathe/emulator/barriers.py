"""A block's sixteen named barriers, and its mbarriers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final

import numpy as np

from bitlathe.emulator.clocks import Clocks
from bitlathe.emulator.faults import EmulationError, Fault
from bitlathe.emulator.lanes import Lanes, complete
from bitlathe.emulator.types import WARP, Array

_NAMES: Final = 16
_MOST_PENDING: Final = (1 << 20) - 1


@dataclass(slots=True)
class _BarrierPhase:
    """One phase of a named barrier, from the first arrival to the last."""

    expected: int | None  # None for every thread that has not exited.
    clock: Array
    arrived: Lanes
    waiting: Lanes
    votes: int = 0
    on_end: list[Callable[[int, int], None]] = field(default_factory=list)


class NamedBarriers:
    def __init__(self, everyone: Lanes, clocks: Clocks) -> None:
        self._clocks, self._everyone = clocks, everyone
        self._phases: dict[int, _BarrierPhase] = {}
        self._nobody = everyone - everyone
        self.held = self._nobody

    def arrive(self, name: int, expected: int | None, lanes: Lanes, live: Lanes, wait: bool) -> None:
        if name >= _NAMES or (expected is not None and (expected == 0 or expected % WARP)):
            detail = f"barrier {name} with {expected} threads: names are below 16, and counts are multiples of 32."
            raise EmulationError(Fault.UNDEFINED, detail, lanes.first)
        phase = self._phase(name, expected)
        if phase.expected != expected or phase.arrived & lanes:
            detail = f"barrier {name} is still in use, by these same threads or with another count."
            raise EmulationError(Fault.UNDEFINED, detail, lanes.first)
        phase.arrived |= lanes
        if wait:
            phase.waiting |= lanes
            self.held |= lanes
        if expected is not None:
            self._clocks.converge((complete(phase.arrived, live) & lanes).warps)
            np.maximum(phase.clock, self._clocks.release(lanes), out=phase.clock)
        self.settle(live)

    def vote(self, name: int, expected: int | None, votes: int, on_end: Callable[[int, int], None]) -> None:
        """Add votes to a barrier's reduction, before arriving. `on_end` gets the number of votes and of voters."""
        phase = self._phase(name, expected)
        phase.votes += votes
        phase.on_end.append(on_end)

    def settle(self, live: Lanes) -> None:
        """End every phase that has all its threads. An exit may do that, as well as an arrival."""
        for name, phase in list(self._phases.items()):
            if phase.expected is None:
                if live - phase.arrived:
                    continue
                self._clocks.converge(self._everyone.warps)
                phase.clock = self._clocks.release(self._everyone)
            elif (count := complete(phase.arrived, live).warp_count * WARP) < phase.expected:
                continue
            elif count > phase.expected:
                raise EmulationError(Fault.UNDEFINED, f"{count} threads are at barrier {name} for {phase.expected}.")
            self._clocks.assign(phase.waiting, phase.clock)
            self.held -= phase.waiting
            for on_end in phase.on_end:
                on_end(phase.votes, phase.arrived.count)
            del self._phases[name]

    def _phase(self, name: int, expected: int | None) -> _BarrierPhase:
        if name not in self._phases:
            self._phases[name] = _BarrierPhase(expected, self._clocks.blank(), self._nobody, self._nobody)
        return self._phases[name]


class MBarrier:
    def __init__(self, expected: int, thread: int, clocks: Clocks) -> None:
        if not 1 <= expected <= _MOST_PENDING:
            raise EmulationError(Fault.UNDEFINED, f"an mbarrier cannot expect {expected} arrivals.", thread)
        self._clocks = clocks
        self._maker, self._made = np.array(thread), np.array(clocks.now)
        self._expected = self._pending = expected
        self._bytes = 0
        self._seen = True  # Whether a wait has seen the last phase end.
        self._published = clocks.blank()
        self.clock = clocks.blank()  # What the end of this phase will publish.
        self.phase = 0

    def __str__(self) -> str:
        return f"in phase {self.phase}, awaiting {self._pending} arrivals and {self._bytes} bytes"

    def check_visible(self, lanes: Lanes) -> None:
        if (late := self._clocks.unordered(lanes.threads, self._maker, self._made)).any():
            detail = f"no barrier orders this after the mbarrier.init at line {self._clocks.lines[self._made]}."
            raise EmulationError(Fault.RACE, detail, int(lanes.threads[late.argmax()]))

    def publish(self, clock: Array) -> None:
        np.maximum(self.clock, clock, out=self.clock)

    def update(self, arrivals: int = 0, nbytes: int = 0) -> None:
        """Count arrivals, and bytes that are now expected or, if negative, have come."""
        if arrivals > self._pending:
            raise EmulationError(Fault.UNDEFINED, f"{arrivals} arrivals are too many for an mbarrier {self}.")
        if arrivals and not self._seen:
            detail = f"this arrives in phase {self.phase} of an mbarrier before any wait has seen the last one end."
            raise EmulationError(Fault.UNDEFINED, detail)
        self._pending -= arrivals
        self._bytes += nbytes
        if abs(self._bytes) > _MOST_PENDING:
            raise EmulationError(Fault.UNDEFINED, f"an mbarrier cannot count {self._bytes} bytes.")
        if self._pending == self._bytes == 0:
            self.phase += 1
            self._pending, self._published, self._seen = self._expected, self.clock.copy(), False

    def test(self, lanes: Lanes, parities: Array) -> Lanes:
        """The threads for which the phase of the given parity has ended. They acquire what it published."""
        passed = lanes.where(parities & 1 != self.phase & 1)
        if passed:
            self._seen = True
            self._clocks.acquire(passed, self._published)
        return passed
