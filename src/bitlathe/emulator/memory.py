"""Global memory, which also holds the constant tables."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Final
from weakref import WeakKeyDictionary

import numpy as np

from bitlathe.emulator.faults import EmulationError, Fault, check_addresses, check_alignment
from bitlathe.emulator.types import Array

# Each allocation has a window of addresses to itself, so an address names its allocation and no overrun reaches
# another. Shared memory, local memory and the parameters have a window each for their generic addresses.
WINDOW_BITS: Final = 38
WINDOWS: Final = {"shared": 1, "local": 2, "param": 3}
_ALIGNMENT: Final = 256


@dataclass(slots=True)
class _Allocation:
    address: int
    nbytes: int
    space: str
    data: Array
    written: Array | None  # None once that is true of every byte.

    def rows(self, threads: Array, addresses: Array, width: int, space: str) -> Array:
        """Where the accesses fall when the allocation is cut into rows of `width` bytes."""
        if space not in (self.space, "any"):
            detail = f"address {int(addresses[0]):#x} is in .{self.space} memory, not .{space}."
            raise EmulationError(Fault.OUT_OF_BOUNDS, detail, int(threads[0]))
        offsets = addresses - self.address
        outside = (offsets < 0) | (offsets > self.nbytes - width)
        problem = f"with {width} bytes is outside the {self.nbytes} bytes at {self.address:#x}"
        check_addresses(outside, Fault.OUT_OF_BOUNDS, threads, addresses, problem)
        return np.asarray(offsets // width)


class Memory:
    """A device's memory, which lasts from one launch to the next."""

    def __init__(self) -> None:
        self._allocations: dict[int, _Allocation] = {}
        self._windows = count(len(WINDOWS) + 1)
        self.variables: WeakKeyDictionary[object, dict[str, int]] = WeakKeyDictionary()  # Of each module in use.

    def allocate(self, nbytes: int, space: str = "global") -> int:
        """The address of `nbytes` uninitialised bytes. They take up no memory until they are touched."""
        if not 0 <= nbytes < 1 << WINDOW_BITS - 1:
            raise EmulationError(Fault.OUT_OF_BOUNDS, f"cannot allocate {nbytes} bytes.")
        window = next(self._windows)
        address, padded = (window << WINDOW_BITS) + _ALIGNMENT, nbytes + -nbytes % _ALIGNMENT
        data, written = np.zeros(padded, np.uint8), np.zeros(padded, bool)
        self._allocations[window] = _Allocation(address, nbytes, space, data, written)
        return address

    def free(self, address: int) -> None:
        if self._span(address, 0)[0].address != address:
            raise EmulationError(Fault.OUT_OF_BOUNDS, f"{address:#x} is not the start of an allocation.")
        del self._allocations[address >> WINDOW_BITS]

    def write(self, address: int, values: Array) -> None:
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        allocation, span = self._span(address, len(data))
        allocation.data[span] = data
        _mark_written(allocation, span)

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        allocation, span = self._span(address, nbytes)
        if byte == 0 and nbytes == allocation.nbytes:
            allocation.data = np.zeros(len(allocation.data), np.uint8)  # Fresh pages cost nothing.
        else:
            allocation.data[span] = byte
        _mark_written(allocation, span)

    def read(self, address: int, nbytes: int) -> Array:
        """A copy of a range of bytes, all of which must have been written."""
        allocation, span = self._span(address, nbytes)
        if allocation.written is not None and not allocation.written[span].all():
            offset = int(allocation.written[span].argmin())
            raise EmulationError(Fault.UNINITIALISED, f"byte {offset} of the {nbytes} at {address:#x} is unwritten.")
        return allocation.data[span].copy()

    def load(self, threads: Array, addresses: Array, width: int, space: str) -> Array:
        """A row of `width` bytes for each thread, from the given space or from "any"."""
        values = np.empty((len(addresses), width), np.uint8)
        for allocation, part in self._by_allocation(threads, addresses, width):
            rows = allocation.rows(threads[part], addresses[part], width, space)
            if allocation.written is not None:
                unwritten = np.asarray(~allocation.written.reshape(-1, width).take(rows, axis=0).all(axis=1))
                check_addresses(unwritten, Fault.UNINITIALISED, threads[part], addresses[part], "was never written")
            values[part] = allocation.data.reshape(-1, width).take(rows, axis=0)
        return values

    def store(self, threads: Array, addresses: Array, values: Array) -> None:
        width = values.shape[1]
        for allocation, part in self._by_allocation(threads, addresses, width):
            rows = allocation.rows(threads[part], addresses[part], width, "global")
            allocation.data.reshape(-1, width)[rows] = values[part]
            if allocation.written is not None:
                allocation.written.reshape(-1, width)[rows] = True

    def _by_allocation(
        self, threads: Array, addresses: Array, width: int
    ) -> Iterator[tuple[_Allocation, Array | slice]]:
        check_alignment(threads, addresses, width)
        for window, part in by_window(addresses):
            if window not in self._allocations:
                wrong = addresses >> WINDOW_BITS == window
                check_addresses(wrong, Fault.OUT_OF_BOUNDS, threads, addresses, "is in no allocation")
            yield self._allocations[window], part

    def _span(self, address: int, nbytes: int) -> tuple[_Allocation, slice]:
        allocation = self._allocations.get(address >> WINDOW_BITS)
        if allocation is None or not 0 <= address - allocation.address <= allocation.nbytes - nbytes or nbytes < 0:
            raise EmulationError(Fault.OUT_OF_BOUNDS, f"no allocation holds {nbytes} bytes at {address:#x}.")
        return allocation, slice(address - allocation.address, address - allocation.address + nbytes)


def by_window(addresses: Array) -> list[tuple[int, Array | slice]]:
    """Each window that the addresses fall in, and which of them do."""
    windows = addresses >> WINDOW_BITS
    if len(windows) and (windows == windows[0]).all():
        return [(int(windows[0]), slice(None))]
    return [(int(window), windows == window) for window in np.unique(windows)]


def _mark_written(allocation: _Allocation, span: slice) -> None:
    if span.stop - span.start == allocation.nbytes:
        allocation.written = None
    elif allocation.written is not None:
        allocation.written[span] = True
