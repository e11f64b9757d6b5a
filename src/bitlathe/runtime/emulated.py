"""A GPU that is the PTX emulator. It runs the very text that a driver would get, and has no streams."""

import ctypes
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

import numpy as np
from numpy.typing import NDArray

from bitlathe.formats.codec import Array
from bitlathe.locks import fork_safe_lock
from bitlathe.runtime.device import FIRST_ARGUMENT, Device, Function, LaunchTable, Stream
from bitlathe.sim import ptx
from bitlathe.targets.nvidia import Gpu


class EmulatedDevice(Device):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu)
        self.memory, self._lock, self._released = ptx.Memory(), fork_safe_lock(), list[int]()
        self._handles, self._kernels = count(), dict[int, tuple[ptx.Module, str]]()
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
        function = Function(next(self._handles), shared_bytes)
        self._kernels[function.handle] = ptx.parse(code.decode()), name
        weakref.finalize(function, self._kernels.pop, function.handle)
        return function

    def encode_tensor_map(
        self, words: NDArray[np.int64], address: int, element_bytes: int, shape: tuple[int, int], box_rows: int
    ) -> None:
        width = self.gpu.swizzle_bytes
        box = width // element_bytes, box_rows
        encoded = ptx.tensor_map(address, element_bytes, shape[::-1], [shape[1] * element_bytes], box, width)
        words[:] = np.frombuffer(encoded, words.dtype)

    def launcher(self, table: LaunchTable) -> Callable[[Stream], None]:
        def launch(stream: Stream) -> None:
            for number, places in enumerate(table.places):
                handle, blocks, threads, shared_bytes = table.words[places[:FIRST_ARGUMENT]].tolist()
                module, name = self._kernels[handle]
                parameters = zip(module.kernels[name].parameters, places[FIRST_ARGUMENT:], strict=False)
                arguments = [table.words[place:].tobytes()[: each.nbytes] for each, place in parameters]
                overlaps = number > 0 and self.gpu.has_dependent_launch
                counters = ptx.launch(
                    module, name, self.memory, blocks, threads, arguments, shared_bytes, overlaps=overlaps
                )
                self.history.append((name, counters))

        return launch
