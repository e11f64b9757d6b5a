"""What a program needs of a GPU, real or emulated: memory, kernels and streams."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Final, TypeAlias

import numpy as np
from numpy.typing import NDArray

from bitlathe.formats.codec import Array
from bitlathe.ir.stmt import Kernel
from bitlathe.runtime.loader import ptx_of
from bitlathe.targets.nvidia import Gpu

Stream: TypeAlias = int  # The driver's handle. Zero is its default stream.

_REMEMBERED: Final = 512  # Kernels that stay loaded when no program holds them.
_MOST_SPARE_BYTES: Final = 32 << 20


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class Function:
    """A kernel on a device. Its code is unloaded when this is collected."""

    handle: int
    shared_bytes: int


FUNCTION, BLOCKS, THREADS, SHARED_BYTES, FIRST_ARGUMENT = range(5)  # The columns of a launch table.


@dataclass(frozen=True, eq=False, slots=True)
class LaunchTable:
    """Kernel launches in a row. Each finds its function, its shape and its arguments at its `places` in `words`.

    So one store gives an array a new address in every launch. Only arguments may change. One that takes several words
    is named by its first, and the places of the others follow the last argument.
    """

    words: NDArray[np.int64]
    places: NDArray[np.intp]  # [launches, columns]
    functions: Collection[Function]


@dataclass(frozen=True, slots=True)
class DeviceArray:
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes.
    dtype: np.dtype[Any]
    owner: object  # Its memory lasts as long as this does.


class Allocation:
    def __init__(self, device: "Device", nbytes: int) -> None:
        self.nbytes, self.address = nbytes, device.allocate(max(nbytes, 1))
        weakref.finalize(self, device.release, self.address).atexit = False  # By then the driver may be gone.


class Device(ABC):
    """Every method but `release` is called within `current`."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._functions: dict[int, tuple[Kernel, Function]] = {}
        self._loaded = weakref.WeakValueDictionary[bytes, Function]()
        # A caller's graph may use these long after their program has gone.
        self.captured: set[Allocation | Function] = set()

    def function(self, kernel: Kernel) -> Function:
        if id(kernel) not in self._functions:
            binary = ptx_of(kernel, self.gpu)
            if (function := self._loaded.get(binary.code)) is None:
                function = self._loaded[binary.code] = self.load(binary.code, kernel.name, binary.scratch_bytes)
            if len(self._functions) == _REMEMBERED:
                del self._functions[next(iter(self._functions))]
            self._functions[id(kernel)] = kernel, function
        return self._functions[id(kernel)][1]

    def empty_like(self, values: Array, reused: object = None) -> DeviceArray:
        """A device array with the shape and strides of `values`, in the `reused` allocation if that is large enough."""
        before, nbytes = _span(values)
        if not isinstance(memory := reused, Allocation):
            memory = Allocation(self, nbytes)
        elif memory.nbytes < nbytes:
            memory = Allocation(self, with_room_to_grow(nbytes))
        return DeviceArray(memory.address + before, values.shape, values.strides, values.dtype, memory)

    def upload(self, values: Array, stream: Stream, reused: object = None) -> DeviceArray:
        copy, (before, nbytes) = self.empty_like(values, reused), _span(values)
        if nbytes:
            self.write(copy.address - before, values.ctypes.data - before, nbytes, stream)
        return copy

    def download(self, address: int, values: Array, stream: Stream) -> None:
        """Fill `values` from a device copy that has the same strides. What lies between its elements is not touched."""
        if not values.flags.c_contiguous:
            before, nbytes = _span(values)
            self.read(address - before, run := np.empty(nbytes, np.uint8), stream)
            values[...] = np.ndarray(values.shape, values.dtype, run, before, values.strides)
        elif values.size:
            self.read(address, values, stream)

    @abstractmethod
    def current(self, stream: Stream) -> AbstractContextManager[bool]:
        """Make the device current. Gives whether the stream is being captured into a graph of the caller's."""

    @abstractmethod
    def allocate(self, nbytes: int) -> int: ...

    @abstractmethod
    def release(self, address: int) -> None: ...

    @abstractmethod
    def clear(self, address: int, nbytes: int, stream: Stream) -> None: ...

    @abstractmethod
    def write(self, address: int, source: int, nbytes: int, stream: Stream) -> None:
        """Copy to the device from the host's address `source`, which may be reused once this returns."""

    @abstractmethod
    def read(self, address: int, destination: Array, stream: Stream) -> None:
        """Copy from the device into a row-major array, after all the work that the stream holds."""

    @abstractmethod
    def wait(self, stream: Stream) -> None: ...

    @abstractmethod
    def load(self, code: bytes, name: str, shared_bytes: int) -> Function: ...

    @abstractmethod
    def encode_tensor_map(
        self, words: NDArray[np.int64], address: int, element_bytes: int, shape: tuple[int, int], box_rows: int
    ) -> None:
        """Fill `words`, which are aligned to their length, with a map for swizzled boxes of a row-major matrix."""

    @abstractmethod
    def launcher(self, table: LaunchTable) -> Callable[[Stream], None]:
        """What launches a table's kernels one by one, with the arguments that it then holds.

        Where the GPU has dependent launch, each but the first may start before the one ahead of it has ended.
        """

    def graph(self, table: LaunchTable) -> Callable[[LaunchTable, Stream], None]:
        """What launches any table of this one's length at once. It costs least if few launches differ from the last."""
        return lambda table, stream: self.launcher(table)(stream)

    def free_bytes(self) -> int | None:
        """What is left to allocate, or None if its memory is the host's."""
        return None

    def collect(self) -> None:  # noqa: B027
        """Free now what was released, once nothing uses it."""

    def follow(self, stream: Stream) -> None:  # noqa: B027
        """Make a stream wait for all that this device was given before."""

    def finish(self, stream: Stream) -> None:  # noqa: B027
        """Mark the end of what a stream was given."""


def with_room_to_grow(nbytes: int) -> int:
    """What to allocate in the place of memory that was too small. To free memory, the host waits for the device."""
    return nbytes + min(nbytes, _MOST_SPARE_BYTES)


def _span(values: Array) -> tuple[int, int]:
    """Of the bytes from its lowest element to its highest: how many come before its first, and how many there are."""
    if values.flags.c_contiguous:  # As every empty array is.
        return 0, values.nbytes
    low, high = np.lib.array_utils.byte_bounds(values)
    return values.ctypes.data - low, high - low
