"""All the state of one block of threads, and its view of the address spaces."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

import numpy as np

from bitlathe.emulator.barriers import MBarrier, NamedBarriers
from bitlathe.emulator.clocks import Clocks, CommitGroups
from bitlathe.emulator.counters import LineCounters
from bitlathe.emulator.faults import EmulationError, Fault, check_addresses, check_alignment
from bitlathe.emulator.lanes import Lanes, complete, lanes_of
from bitlathe.emulator.memory import WINDOW_BITS, WINDOWS, Memory, by_window
from bitlathe.emulator.shared import SharedMemory
from bitlathe.emulator.types import WARP, WARP_GROUP, Array
from bitlathe.emulator.warp_groups import WarpGroup

_GARBAGE: Final = 0xFB
_SPACES: Final = {window: space for space, window in WINDOWS.items()}


@dataclass(frozen=True, slots=True)
class Resources:
    """What is the same for every block of a launch."""

    memory: Memory
    parameters: Array
    shared_end: int
    local_bytes: int
    counters: Mapping[int, LineCounters]
    overlaps: bool  # Whether the kernel ahead of this one may still be running.


@dataclass(slots=True)
class BusyMemory:
    """Global memory while the kernel ahead may still use it. Only the threads that have waited may touch it."""

    memory: Memory
    waited: Lanes

    def load(self, threads: Array, addresses: Array, width: int, space: str) -> Array:
        if space != "const":
            self._check(threads, addresses)
        return self.memory.load(threads, addresses, width, space)

    def store(self, threads: Array, addresses: Array, values: Array) -> None:
        self._check(threads, addresses)
        self.memory.store(threads, addresses, values)

    def _check(self, threads: Array, addresses: Array) -> None:
        problem = "is touched before griddepcontrol.wait, while the kernel ahead may still use it"
        check_addresses(~self.waited.mask[threads], Fault.MISSING_WAIT, threads, addresses, problem)


class Block:
    def __init__(self, index: tuple[int, ...], live: Lanes, registers: list[Array], resources: Resources) -> None:
        size = len(live.mask)  # Whole warps, of which the last may have lanes that never live.
        self.index, self.live, self.counters = index, live, resources.counters
        self.memory = BusyMemory(resources.memory, live - live) if resources.overlaps else resources.memory
        self.registers = registers  # An array is never changed in place, so several registers may share one.
        self.threads = np.arange(size)
        self.carry: Array = np.zeros(size, bool)
        self.clocks = Clocks(size)
        self.shared = SharedMemory(resources.shared_end, size, self.clocks)
        self._parameters = resources.parameters
        self._local = np.full((size, resources.local_bytes), _GARBAGE, np.uint8)
        self.barriers = NamedBarriers(lanes_of(np.ones(size, bool)), self.clocks)
        self.mbarriers: dict[int, MBarrier] = {}
        self.copy_groups = CommitGroups(size)
        self.wgmma_groups = CommitGroups(size // WARP)
        self.warp_groups = [WarpGroup() for _ in range(0, size, WARP_GROUP)]
        self.spinning = live - live  # Threads that found nothing new when they polled, and let the others run.
        self.polls: dict[tuple[int, int], bytes] = {}  # For a line and thread, what it last saw in global memory.
        self.progress = 0  # Counts whatever might end another thread's wait.

    def converge(self, lanes: Lanes) -> None:
        self.clocks.converge(complete(lanes, self.live).warps)

    def wait_for_previous_kernel(self, lanes: Lanes) -> None:
        if isinstance(self.memory, BusyMemory):
            self.memory.waited |= lanes
            if not self.live - self.memory.waited:
                self.memory = self.memory.memory

    def spin(self, lanes: Lanes) -> Lanes:
        self.spinning |= lanes
        return lanes

    def poll(self, lanes: Lanes, line: int, addresses: Array, values: Array) -> Lanes | None:
        """Record what a polling load saw. Threads that see the same as last time are spinning, and yield to others."""
        seen = addresses.tobytes() + values.tobytes()
        if self.polls.get((line, lanes.first)) == seen:
            return self.spin(lanes)
        self.polls[line, lanes.first] = seen
        self.progress += 1
        return None

    def mbarrier(self, address: int, lanes: Lanes) -> MBarrier:
        if address not in self.mbarriers:
            raise EmulationError(Fault.UNINITIALISED, f"shared address {address:#x} holds no mbarrier.", lanes.first)
        self.mbarriers[address].check_visible(lanes)
        return self.mbarriers[address]

    def load(self, space: str, threads: Array, addresses: Array, width: int, line: int) -> Array:
        """Load a row of `width` bytes for each thread, from any state space."""
        if space == "generic":
            values = np.empty((len(threads), width), np.uint8)
            for actual, part, within in resolve(addresses):
                values[part] = self.load(actual or "any", threads[part], within, width, line)
            return values
        if space == "shared":
            values = self.shared.load(threads, addresses, width, line)
            self.counters[line].count_shared(threads, addresses, width)
            return values
        if space == "local":
            return self._local[threads[:, None], _bytes_at(self._local, space, threads, addresses, width)]
        if space == "param":
            return self._parameters[_bytes_at(self._parameters, space, threads, addresses, width)]
        if space in ("global", "any"):
            self.counters[line].count_global(threads, addresses, width)
        return self.memory.load(threads, addresses, width, space)

    def store(self, space: str, threads: Array, addresses: Array, values: Array, line: int) -> None:
        width = values.shape[1]
        if space == "generic":
            for actual, part, within in resolve(addresses):
                self.store(actual or "global", threads[part], within, values[part], line)
        elif space == "shared":
            self.shared.store(threads, addresses, values, line)
            self.counters[line].count_shared(threads, addresses, width)
        elif space == "local":
            self._local[threads[:, None], _bytes_at(self._local, space, threads, addresses, width)] = values
        elif space == "param":
            raise EmulationError(Fault.UNDEFINED, "a kernel's parameters cannot be written.", int(threads[0]))
        else:
            self.memory.store(threads, addresses, values)
            self.counters[line].count_global(threads, addresses, width)
            self.progress += 1


def _bytes_at(data: Array, space: str, threads: Array, addresses: Array, width: int) -> Array:
    outside = (addresses < 0) | (addresses > data.shape[-1] - width)
    problem = f"is outside the {data.shape[-1]} bytes of .{space} memory"
    check_addresses(outside, Fault.OUT_OF_BOUNDS, threads, addresses, problem)
    check_alignment(threads, addresses, width)
    return addresses[:, None] + np.arange(width)


def resolve(addresses: Array) -> list[tuple[str | None, Array | slice, Array]]:
    """Sort generic addresses: a space, or None for device memory; which of them are in it; their addresses there."""
    return [
        (_SPACES.get(window), part, addresses[part] - (window << WINDOW_BITS if window in _SPACES else 0))
        for window, part in by_window(addresses)
    ]
