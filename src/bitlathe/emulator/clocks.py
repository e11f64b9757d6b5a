"""Happens-before within a block, by vector clocks.

Every access to shared memory is made by an agent at a time. A thread knows, for each agent, the time up to which that
agent's accesses are ordered before its own next one. The agents are

- each thread;
- each thread's cp.async copies, which the thread itself learns of only by waiting;
- each warp's reads, which its lanes learn of at any instruction that they execute together;
- each warp's wgmma operations;
- the bulk copies that report to each mbarrier.

A clock has two rows. The second holds what was known at a fence.proxy.async, which is all that wgmma and TMA can see.
"""

from typing import Final

import numpy as np

from bitlathe.emulator.faults import refusal
from bitlathe.emulator.lanes import Lanes
from bitlathe.emulator.types import WARP, Array

GENERIC: Final = 0
ASYNC: Final = 1
NEVER: Final = np.iinfo(np.int32).max
MOST_GROUPS: Final = 64
_MOST_ENGINES: Final = 128


class Clocks:
    def __init__(self, threads: int) -> None:
        warps = threads // WARP
        # The first agent of each kind. The threads come first.
        self.copies = threads
        self.warp_reads = self.copies + threads
        self.wgmmas = self.warp_reads + warps
        self.engines = self.wgmmas + warps
        self.nobody = self.engines + _MOST_ENGINES
        self.lines = [0]  # For each time, the line that ran then.
        self._engines: dict[int, int] = {}
        # Threads that have learnt the same from others form a cohort with one clock, which keeps a barrier cheap.
        self._cohorts = np.zeros(threads, np.int64)
        self._learnt = np.zeros((threads + 1, 2, self.nobody + 1), np.int32)
        self._own = self.blank()  # What each agent's thread or warp knows of it at first hand.
        self._own[GENERIC, :threads] = NEVER - 1

    @property
    def now(self) -> int:
        return len(self.lines) - 1

    def tick(self, line: int) -> int:
        self.lines.append(line)
        return self.now

    def blank(self) -> Array:
        return np.zeros((2, self.nobody + 1), np.int32)

    def engine(self, mbarrier: int) -> int:
        if self._engines.setdefault(mbarrier, len(self._engines)) >= _MOST_ENGINES:
            raise refusal(f"bulk copies can report to at most {_MOST_ENGINES} mbarriers in the emulator.")
        return self.engines + self._engines[mbarrier]

    def unordered(self, threads: Array, agents: Array, times: Array, proxy: int = GENERIC) -> Array:
        """Whether each agent's access at its time is unknown to its thread. The arrays broadcast."""
        late: Array = self._learnt[self._cohorts[threads], proxy, agents] < times
        if late.any():
            warp = threads // WARP
            mine = (agents == threads) | (agents == self.copies + threads)
            mine |= (agents == self.warp_reads + warp) | (agents == self.wgmmas + warp)
            late &= ~mine | (self._own[proxy, agents] < times)
        return late

    def is_awaited(self, agent: int, time: int) -> bool:
        """Whether any thread knows that the access is over."""
        if self.warp_reads <= agent < self.wgmmas:
            return True
        return bool(max(self._own[GENERIC, agent], self._learnt[self._cohorts, GENERIC, agent].max()) >= time)

    def describe(self, agent: int) -> str:
        kinds = {
            0: "thread {}",
            self.copies: "the cp.async of thread {}",
            self.warp_reads: "warp {}",
            self.wgmmas: "warp {}",
            self.engines: "a bulk copy",
        }
        first = max(first for first in kinds if first <= agent)
        return kinds[first].format(agent - first)

    def known_to_all(self, lanes: Lanes) -> Array:
        """The clock of what every one of several threads has learnt."""
        clock: Array = self._learnt[self._cohorts_in(lanes)].min(axis=0)
        return clock

    def finish(self, agents: Array, times: Array | int) -> None:
        """Record that the owners of these agents have seen their accesses end, up to these times."""
        self._own[GENERIC, agents] = np.maximum(self._own[GENERIC, agents], times)

    def converge(self, warps: Array) -> None:
        """Record that these warps ran an instruction together. That ends their reads, but publishes no write."""
        self._own[GENERIC, self.warp_reads + warps] = self.now

    def release(self, lanes: Lanes) -> Array:
        """The clock of all that any of these threads knows."""
        clock: Array = self._learnt[self._cohorts_in(lanes)].max(axis=0)
        own = np.minimum(self._own[:, : self.engines], self.now) * self._owned_by(lanes)
        np.maximum(clock[:, : self.engines], own, out=clock[:, : self.engines])
        return clock

    def acquire(self, lanes: Lanes, clock: Array) -> None:
        for cohort, members in lanes.split(self._cohorts.copy()):
            self.assign(members, np.maximum(self._learnt[cohort], clock))

    def assign(self, lanes: Lanes, clock: Array) -> None:
        """Acquire a clock that already holds all that these threads know."""
        taken = np.bincount(self._cohorts[~lanes.mask], minlength=len(self._learnt))
        cohort = taken.argmin()
        self._cohorts[lanes.threads] = cohort
        self._learnt[cohort] = clock

    def fence_proxy(self, lanes: Lanes) -> None:
        for cohort, members in lanes.split(self._cohorts.copy()):
            self.assign(members, self._learnt[cohort, GENERIC].copy())
        owned = np.flatnonzero(self._owned_by(lanes))
        self._own[ASYNC, owned] = np.minimum(self._own[GENERIC, owned], self.now)

    def _cohorts_in(self, lanes: Lanes) -> Array:
        return np.flatnonzero(np.bincount(lanes.pick(self._cohorts)))

    def _owned_by(self, lanes: Lanes) -> Array:
        return np.concatenate([lanes.mask, lanes.mask, lanes.warp_mask, lanes.warp_mask])


class CommitGroups:
    """When each of some threads or warps committed its latest groups of asynchronous operations, newest first."""

    def __init__(self, owners: int) -> None:
        self._times = np.zeros((MOST_GROUPS, owners), np.int32)

    def commit(self, owners: Array, now: int) -> None:
        self._times[1:, owners] = self._times[:-1, owners]
        self._times[0, owners] = now

    def finished_by(self, owners: Array, pending: int) -> Array:
        """The time up to which operations are over once at most `pending` groups are not."""
        return np.asarray(self._times[pending, owners])
