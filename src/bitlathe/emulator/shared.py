"""A block's shared memory, with a record of who last touched each part of it.

An asynchronous copy moves its bytes at once, but under the name of an agent that no thread knows of until the wait.
So a missing wait is an error whatever the schedule and whatever the data.
"""

from typing import Final, NoReturn

import numpy as np

from bitlathe.emulator.clocks import ASYNC, GENERIC, NEVER, Clocks
from bitlathe.emulator.faults import EmulationError, Fault, check_addresses, check_alignment
from bitlathe.emulator.lanes import Lanes
from bitlathe.emulator.types import WARP, Array

SHARED_START: Final = 1024  # As on a GPU, which keeps the first kilobyte for itself.
CHUNK: Final = 16  # The widest access, and the unit that swizzles move.
MBARRIER_BYTES: Final = 8


def swizzle(addresses: Array, span: int) -> Array:
    """Exchange the chunks within each `span` bytes, by the low bits of the number of their 128-byte line."""
    return np.asarray(addresses ^ (addresses >> 7) % max(span // CHUNK, 1) * CHUNK)


class _Visits:
    """For each cell and warp, the latest access of a kind of which any number may overlap, such as reads."""

    def __init__(self, cells: int, warps: int, first_agent: int) -> None:
        self.agents = first_agent + np.arange(warps)
        self.times = np.zeros((cells, warps), np.int32)
        self.visitors = np.zeros((cells, warps), np.int16)  # The thread, or the warp's agent if there were several.


class SharedMemory:
    def __init__(self, end: int, threads: int, clocks: Clocks) -> None:
        self._end, self._warps, self._clocks = end, threads // WARP, clocks
        self._data = np.zeros(end + -end % CHUNK, np.uint8)
        self._cell = CHUNK  # The bytes that one record covers: the narrowest access so far.
        self._writers = np.full(len(self._data) // CHUNK, clocks.nobody)
        self._written = np.full(len(self._writers), NEVER, np.int32)  # An mbarrier is written by nobody, at a time.
        self._visits: dict[str, _Visits] = {}

    def load(self, threads: Array, addresses: Array, width: int, line: int, by_warp: bool = False) -> Array:
        """A row of `width` bytes for each thread. With `by_warp`, other lanes than the thread receive them."""
        cells = self._cells(threads, addresses, width)
        if by_warp:  # Then knowing one's own writes is not enough, so ask on behalf of a neighbour too.
            self._check_writes(threads ^ 1, cells, "read")
        self._check_writes(threads, cells, "read")
        self._check_visits(threads, cells, "read", ("atomic",))
        self._visit("read", threads, cells, line, by_warp)
        return self._data.reshape(-1, width).take(addresses // width, axis=0)

    def store(self, threads: Array, addresses: Array, values: Array, line: int, agents: Array | None = None) -> None:
        width = values.shape[1]
        self._overwrite(threads, addresses, width, self._clocks.tick(line), threads if agents is None else agents)
        rows, data = addresses // width, self._data.reshape(-1, width)
        data[rows] = values
        if (lost := data.take(rows, axis=0) != values).any():
            problem = "gets different values from two threads at once"
            check_addresses(lost.any(axis=1), Fault.RACE, threads, addresses, problem)

    def atomically(self, threads: Array, addresses: Array, width: int, line: int) -> Array:
        """Check and record atomic updates. They are then to be made in place, in the bytes returned."""
        cells = self._cells(threads, addresses, width)
        self._check_writes(threads, cells, "atomic")
        self._check_visits(threads, cells, "atomic", ("read", "wgmma"))
        self._visit("atomic", threads, cells, line, by_warp=False)
        return self._data

    def load_for_wgmma(self, lanes: Lanes, addresses: Array, line: int) -> Array:
        """The chunks at `addresses`, which a warp group goes on reading until it has waited."""
        cells = self._cells(np.full(len(addresses), lanes.first), addresses, CHUNK)
        writers, times = self._writers[cells], self._written[cells]
        known = self._clocks.known_to_all(lanes)
        if (known[ASYNC][writers] < times).any():
            proxy = GENERIC if (known[GENERIC][writers] < times).any() else ASYNC
            self._blame_write(lanes.first, cells[known[proxy][writers] < times][0], "wgmma", proxy)
        visits = self._visits_of("wgmma")
        warps = slice(lanes.warps[0], lanes.warps[-1] + 1)
        visits.times[cells, warps] = self._clocks.tick(line)
        visits.visitors[cells, warps] = visits.agents[warps]
        return self._data.reshape(-1, CHUNK).take(addresses // CHUNK, axis=0)

    def store_in_bulk(self, thread: int, addresses: Array, chunks: Array, line: int, engine: int) -> None:
        self._overwrite(np.array([thread]), addresses, CHUNK, self._clocks.tick(line), np.array([engine]), ASYNC)
        self._data.reshape(-1, CHUNK)[addresses // CHUNK] = chunks

    def reserve(self, thread: int, address: int, line: int) -> None:
        """Make an mbarrier of these bytes, which nothing else may then touch."""
        nobody = np.array([self._clocks.nobody])
        self._overwrite(np.array([thread]), np.array([address]), MBARRIER_BYTES, self._clocks.tick(line), nobody)

    def unreserve(self, address: int) -> None:
        self._written[address // self._cell : (address + MBARRIER_BYTES) // self._cell] = NEVER

    def _cells(self, threads: Array, addresses: Array, width: int) -> Array:
        """Check some accesses, and return the indices of their records, with a row for each of `threads`."""
        blamed = np.broadcast_to(threads, addresses.shape) if len(threads) != len(addresses) else threads
        outside = (addresses < SHARED_START) | (addresses > self._end - width)
        problem = f"with {width} bytes is outside shared memory, {SHARED_START:#x} to {self._end:#x}"
        check_addresses(outside, Fault.OUT_OF_BOUNDS, blamed, addresses, problem)
        check_alignment(blamed, addresses, width)
        if width < self._cell:
            self._refine(width)
        cells: Array = (addresses // self._cell)[:, None] + np.arange(width // self._cell)
        return cells.reshape(len(threads), -1)

    def _refine(self, cell: int) -> None:
        parts, self._cell = self._cell // cell, cell
        self._writers, self._written = self._writers.repeat(parts), self._written.repeat(parts)
        for visits in self._visits.values():
            visits.times, visits.visitors = visits.times.repeat(parts, axis=0), visits.visitors.repeat(parts, axis=0)

    def _overwrite(
        self, threads: Array, addresses: Array, width: int, time: int, agents: Array, proxy: int = GENERIC
    ) -> None:
        cells = self._cells(threads, addresses, width)
        self._check_writes(threads, cells, "write")
        if proxy == ASYNC:
            self._check_writes(threads, cells, "write", ASYNC)
        self._check_visits(threads, cells, "write", ("read", "atomic", "wgmma"))
        self._writers[cells], self._written[cells] = agents[:, None], time

    def _visits_of(self, kind: str) -> _Visits:
        if kind not in self._visits:
            first_agent = self._clocks.wgmmas if kind == "wgmma" else self._clocks.warp_reads
            self._visits[kind] = _Visits(len(self._writers), self._warps, first_agent)
        return self._visits[kind]

    def _visit(self, kind: str, threads: Array, cells: Array, line: int, by_warp: bool) -> None:
        visits, threads = self._visits_of(kind), threads[:, None]
        times, visitors = visits.times.reshape(-1), visits.visitors.reshape(-1)
        places, whole_warp = cells * self._warps + threads // WARP, visits.agents[threads // WARP]
        if by_warp:
            visitors[places] = whole_warp
        else:
            # A thread stands for the cell's visitors only if it comes after the earlier ones, and comes alone.
            several = (visitors[places] != threads) & self._clocks.unordered(threads, whole_warp, times[places])
            visitors[places] = threads
            several |= visitors[places] != threads
            if several.any():
                visitors[places[several]] = visits.agents[places[several] % self._warps]
        times[places] = self._clocks.tick(line)

    def _check_writes(self, threads: Array, cells: Array, access: str, proxy: int = GENERIC) -> None:
        times = self._written[cells]
        if access == "write":
            times[times == NEVER] = 0
        late = self._clocks.unordered(threads[:, None], self._writers[cells], times, proxy)
        if late.any():
            row, column = np.argwhere(late)[0]
            self._blame_write(int(threads[row]), cells[row, column], access, proxy)

    def _check_visits(self, threads: Array, cells: Array, access: str, kinds: tuple[str, ...]) -> None:
        for kind in kinds:
            if (visits := self._visits.get(kind)) is None:
                continue
            times = visits.times.take(cells, axis=0)
            if not self._clocks.unordered(threads[:, None], visits.agents, times.max(axis=1)).any():
                continue
            rows, columns, warps = self._clocks.unordered(threads[:, None, None], visits.agents, times).nonzero()
            suspects, times = cells[rows, columns], times[rows, columns, warps]
            visitors = visits.visitors[suspects, warps]
            if (late := self._clocks.unordered(threads[rows], visitors, times)).any():
                first = late.argmax()
                self._blame(int(threads[rows[first]]), suspects[first], access, kind, visitors[first], times[first])

    def _blame_write(self, thread: int, cell: int, access: str, proxy: int) -> NoReturn:
        writer, time = self._writers[cell], self._written[cell]
        place = f"shared address {cell * self._cell:#x}"
        if time == NEVER:
            raise EmulationError(Fault.UNINITIALISED, f"{place} was never written.", thread)
        line = self._clocks.lines[time]
        if writer == self._clocks.nobody:
            raise EmulationError(Fault.UNDEFINED, f"{place} holds the mbarrier made at line {line}.", thread)
        if proxy == ASYNC:
            detail = f"{place} was written at line {line}, and no fence.proxy.async comes between that and this."
            raise EmulationError(Fault.MISSING_FENCE, detail, thread)
        self._blame(thread, cell, access, "write", writer, time)

    def _blame(self, thread: int, cell: int, access: str, earlier: str, agent: int, time: int) -> NoReturn:
        detail = (
            f"this {access} of shared address {cell * self._cell:#x} is not ordered after the {earlier} "
            f"by {self._clocks.describe(agent)} at line {self._clocks.lines[time]}."
        )
        if self._clocks.is_awaited(agent, time):
            raise EmulationError(Fault.RACE, f"{detail} A barrier or mbarrier must come between them.", thread)
        raise EmulationError(Fault.MISSING_WAIT, f"{detail} Nothing has waited for that to end.", thread)
