"""A GPU that is the PTX emulator. It runs the very text that a driver would get, and has no streams."""

import ctypes
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from bitlathe.formats.codec import Array
from bitlathe.locks import fork_safe_lock
from bitlathe.runtime.device import Call, Device, Function, Stream
from bitlathe.sim import ptx
from bitlathe.targets.nvidia import Gpu
from bitlathe.targets.ptx import SWIZZLE_BYTES


class EmulatedDevice(Device):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu)
        self.memory, self._lock, self._released = ptx.Memory(), fork_safe_lock(), list[int]()
        self.history: deque[tuple[str, ptx.Counters]] = deque(maxlen=8)  # The last launches, by their kernels' names.

    @contextmanager
    def current(self, stream: Stream) -> Iterator[bool]:
        with self._lock:
            while self._released:
                self.memory.free(self._released.pop())
            yield False

    def allocate(self, nbytes: int) -> int:
        return self.memory.allocate(nbytes)

    def release(self, address: int) -> None:
        self._released.append(address)

    def clear(self, address: int, nbytes: int, stream: Stream) -> None:
        self.memory.fill(address, 0, nbytes)

    def write(self, address: int, source: int, nbytes: int, stream: Stream) -> None:
        self.memory.write(address, np.frombuffer(memoryview((ctypes.c_char * nbytes).from_address(source)), np.uint8))

    def read(self, address: int, destination: Array, stream: Stream) -> None:
        destination[...] = (
            self.memory.read(address, destination.nbytes).view(destination.dtype).reshape(destination.shape)
        )

    def wait(self, stream: Stream) -> None:
        """Everything has ended already."""

    def load(self, code: bytes, name: str, shared_bytes: int) -> Function:
        return Function((ptx.parse(code.decode()), name), shared_bytes)

    def tensor_map(self, address: int, element_bytes: int, shape: tuple[int, int], box_rows: int) -> bytes:
        box = SWIZZLE_BYTES // element_bytes, box_rows
        return ptx.tensor_map(address, element_bytes, shape[::-1], [shape[1] * element_bytes], box, SWIZZLE_BYTES)

    def launch(self, calls: Sequence[Call], stream: Stream) -> None:
        for call in calls:
            (module, name), shared_bytes = call.function.handle, call.function.shared_bytes
            counters = ptx.launch(module, name, self.memory, call.blocks, call.threads, call.arguments, shared_bytes)
            self.history.append((name, counters))
