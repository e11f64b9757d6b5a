"""A block's sixteen named barriers, and its mbarriers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final

import numpy as np

from bitlathe.emulator.clocks import Clocks
from bitlathe.emulator.faults import EmulationError, Fault
from bitlathe.emulator.lanes import Lanes, complete, lanes_of
from bitlathe.emulator.types import WARP, Array

_NAMES: Final = 16
_MOST_PENDING: Final = (1 << 20) - 1


@dataclass(slots=True)
class _Meeting:
    """One use of a named barrier, from the first arrival to the last."""

    expected: int | None  # None for every thread that has not exited.
    clock: Array
    arrived: Lanes
    waiting: Lanes
    votes: int = 0
    on_end: list[Callable[[int, int], None]] = field(default_factory=list)


class NamedBarriers:
    def __init__(self, everyone: Lanes, clocks: Clocks) -> None:
        self._clocks, self._everyone = clocks, everyone
        self._meetings: dict[int, _Meeting] = {}
        self._nobody = everyone - everyone
        self.held = self._nobody

    def arrive(self, name: int, expected: int | None, lanes: Lanes, live: Lanes, wait: bool) -> None:
        if name >= _NAMES or (expected is not None and (expected == 0 or expected % WARP)):
            detail = f"barrier {name} with {expected} threads: names are below 16, and counts are multiples of 32."
            raise EmulationError(Fault.UNDEFINED, detail, lanes.first)
        meeting = self._meeting(name, expected)
        if meeting.expected != expected or meeting.arrived & lanes:
            detail = f"barrier {name} is still in use, by these same threads or with another count."
            raise EmulationError(Fault.UNDEFINED, detail, lanes.first)
        meeting.arrived |= lanes
        if wait:
            meeting.waiting |= lanes
            self.held |= lanes
        if expected is not None:
            self._clocks.converge((complete(meeting.arrived, live) & lanes).warps)
            np.maximum(meeting.clock, self._clocks.release(lanes), out=meeting.clock)
        self.settle(live)

    def vote(self, name: int, expected: int | None, votes: int, on_end: Callable[[int, int], None]) -> None:
        """Add to a reduction, before arriving. `on_end` gets the number of votes and of voters."""
        meeting = self._meeting(name, expected)
        meeting.votes += votes
        meeting.on_end.append(on_end)

    def settle(self, live: Lanes) -> None:
        """End every meeting that has all its threads. An exit may do that, as well as an arrival."""
        for name, meeting in list(self._meetings.items()):
            if meeting.expected is None:
                if live - meeting.arrived:
                    continue
                self._clocks.converge(self._everyone.warps)
                meeting.clock = self._clocks.release(self._everyone)
            elif (count := complete(meeting.arrived, live).warp_count * WARP) < meeting.expected:
                continue
            elif count > meeting.expected:
                raise EmulationError(Fault.UNDEFINED, f"{count} threads are at barrier {name} for {meeting.expected}.")
            self._clocks.assign(meeting.waiting, meeting.clock)
            self.held -= meeting.waiting
            for on_end in meeting.on_end:
                on_end(meeting.votes, meeting.arrived.count)
            del self._meetings[name]

    def _meeting(self, name: int, expected: int | None) -> _Meeting:
        if name not in self._meetings:
            self._meetings[name] = _Meeting(expected, self._clocks.blank(), self._nobody, self._nobody)
        return self._meetings[name]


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
        passed = lanes_of(lanes.mask & (parities & 1 != self.phase & 1))
        if passed:
            self._seen = True
            self._clocks.acquire(passed, self._published)
        return passed
