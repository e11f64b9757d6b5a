"""What a launch did, line by line."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Final

import numpy as np

from bitlathe.emulator.types import WARP, Array

_BANKS: Final = 32
_BANK_BYTES: Final = 4
SECTOR_BYTES: Final = 32


@dataclass(slots=True)
class LineCounters:
    line: int
    text: str
    instructions: int = 0  # Once for each warp that reached the line, whatever its guard said.
    threads: int = 0  # Once for each thread whose guard held.
    wavefronts: int = 0  # Passes through the banks of shared memory.
    bank_conflicts: int = 0  # The passes that a better arrangement would have saved.
    sectors: int = 0  # Of global memory, counted anew for each warp's request.
    global_bytes: int = 0
    bytes_per_thread: int = 0  # The width of a global access.

    def count_shared(self, slots: Array, addresses: Array, width: int) -> None:
        """Count a shared access. Neighbouring `slots`, numbered as threads are, share a pass if their banks differ."""
        wavefronts, fewest = _wavefronts(slots.tobytes(), addresses.tobytes(), width)
        self.wavefronts += wavefronts
        self.bank_conflicts += wavefronts - fewest

    def count_global(self, threads: Array, addresses: Array, width: int) -> None:
        requests = np.sort(addresses // SECTOR_BYTES * WARP + threads // WARP)
        self.sectors += int(np.count_nonzero(requests[1:] != requests[:-1])) + (len(requests) > 0)
        self.global_bytes += width * len(addresses)
        self.bytes_per_thread = width


@dataclass(frozen=True, slots=True)
class Counters:
    lines: dict[int, LineCounters]  # Those that ran, by number.

    @property
    def instructions(self) -> int:
        return sum(line.instructions for line in self.lines.values())

    @property
    def wavefronts(self) -> int:
        return sum(line.wavefronts for line in self.lines.values())

    @property
    def bank_conflicts(self) -> int:
        return sum(line.bank_conflicts for line in self.lines.values())

    @property
    def sectors(self) -> int:
        return sum(line.sectors for line in self.lines.values())

    @property
    def global_bytes(self) -> int:
        return sum(line.global_bytes for line in self.lines.values())

    def conflicted(self) -> list[LineCounters]:
        return [line for line in self.lines.values() if line.bank_conflicts]

    def matching(self, text: str) -> list[LineCounters]:
        return [line for line in self.lines.values() if text in line.text]


@lru_cache(maxsize=4096)  # A loop repeats its shared addresses.
def _wavefronts(slots: bytes, addresses: bytes, width: int) -> tuple[int, int]:
    """The passes needed, and the fewest possible. A pass serves 32, 16 or 8 slots, for up to 4, 8 or 16 bytes each."""
    unit = max(width, _BANK_BYTES)
    together = _BANKS * _BANK_BYTES // unit
    phases, units = np.frombuffer(slots, np.int64) // together, np.frombuffer(addresses, np.int64) // unit
    distinct = np.unique(phases << 32 | units)  # Threads that want the same bytes get them by broadcast.
    demand = np.bincount((distinct >> 32) * together + distinct % together, minlength=(phases[-1] + 1) * together)
    passes = demand.reshape(-1, together).max(axis=1)
    return int(passes.sum()), int(np.count_nonzero(passes))
