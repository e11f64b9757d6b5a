"""A real GPU, through NVIDIA's driver alone. It works in the card's primary context, as PyTorch and CuPy do."""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from bitlathe.errors import DeviceError
from bitlathe.formats.codec import Array
from bitlathe.locks import fork_safe_lock
from bitlathe.runtime.cuda_launches import Graph, Launcher
from bitlathe.runtime.device import Device, Function, LaunchTable, Stream
from bitlathe.targets.cuda_driver import bindings, call, call_directly
from bitlathe.targets.nvidia import Gpu

_LOG_BYTES: Final = 4096
_UNSIGNED_TYPES: Final = {1: 0, 2: 1, 4: 2, 8: 4}  # CUtensorMapDataType, by the bytes of an element.
_SWIZZLES: Final = {32: 1, 64: 2, 128: 3}  # CUtensorMapSwizzle, by the bytes of a row.
_TENSOR_MAP_OPTIONS: Final = 2, 0  # L2 promotion by 128 bytes; zeros outside.
_Sizes: Final = ctypes.c_uint64 * 2
_Box: Final = ctypes.c_uint32 * 2


class CudaDevice(Device):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu)
        self._driver, self._lock = bindings(), fork_safe_lock()
        self._context = call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", gpu.device))
        self._relaxed = self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self._not_capturing = self._driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE
        self._dead_memory, self._dead_modules = list[int](), list[Any]()
        self._dead_graphs: list[tuple[str, Any]] = []  # Each with the function that destroys it.
        self._capture: int | None = None  # The driver's number for the one that the current stream is in.
        self._ends: dict[int | None, Any] = {}  # An event after the last launch in each capture, and in none.

    @contextmanager
    def current(self, stream: Stream) -> Iterator[bool]:
        with self._lock:
            call("cuCtxPushCurrent", self._context)
            try:
                # In the usual mode, to allocate or wait here would spoil a capture on any other stream, in any thread.
                mode = call("cuThreadExchangeStreamCaptureMode", self._relaxed)
                try:
                    self._capture = self._capture_of(stream)
                    self.collect()
                    yield self._capture is not None
                finally:
                    call("cuThreadExchangeStreamCaptureMode", mode)
            finally:
                call("cuCtxPopCurrent")

    def allocate(self, nbytes: int) -> int:
        self._refuse_in_capture()
        self.collect()
        return int(call("cuMemAlloc", nbytes))

    def free_bytes(self) -> int:
        free, _ = call("cuMemGetInfo")
        return int(free)

    def release(self, address: int) -> None:
        """Queue memory for `collect`, since Python's collector can call this at any time, even during a capture."""
        self._dead_memory.append(address)

    def collect(self) -> None:
        if self._capture is not None:
            return
        while self._dead_graphs:  # The driver lets one that is running end first.
            call(*self._dead_graphs.pop())
        if (self._dead_memory or self._dead_modules) and None in self._ends:
            call("cuEventSynchronize", self._ends[None])
        while self._dead_modules:
            call("cuModuleUnload", self._dead_modules.pop())
        while self._dead_memory:
            call("cuMemFree", self._dead_memory.pop())

    def clear(self, address: int, nbytes: int, stream: Stream) -> None:
        call("cuMemsetD8Async", address, 0, nbytes, stream)

    def write(self, address: int, source: int, nbytes: int, stream: Stream) -> None:
        self._refuse_in_capture()
        call("cuMemcpyHtoDAsync", address, source, nbytes, stream)

    def read(self, address: int, destination: Array, stream: Stream) -> None:
        call("cuMemcpyDtoHAsync", destination.ctypes.data, address, destination.nbytes, stream)
        self.wait(stream)

    def wait(self, stream: Stream) -> None:
        call("cuStreamSynchronize", stream)

    def load(self, code: bytes, name: str, shared_bytes: int) -> Function:
        self._refuse_in_capture()
        option, log = self._driver.CUjit_option, bytearray(_LOG_BYTES)
        options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        try:
            module = call("cuModuleLoadDataEx", code + b"\0", len(options), options, [log, len(log)])
        except DeviceError as error:
            reason = log.partition(b"\0")[0].decode(errors="replace")
            raise DeviceError(f"the kernel {name} cannot be loaded: {error} {reason}".rstrip()) from error
        function = Function(int(call("cuModuleGetFunction", module, name.encode())), shared_bytes)
        weakref.finalize(function, self._dead_modules.append, module)
        attribute = self._driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call("cuFuncSetAttribute", function.handle, attribute, shared_bytes)
        return function

    def encode_tensor_map(
        self, words: NDArray[np.int64], address: int, element_bytes: int, shape: tuple[int, int], box_rows: int
    ) -> None:
        """The bindings would encode it into memory of their own, which is not aligned as the driver asks."""
        rows, columns = shape
        call_directly(
            "cuTensorMapEncodeTiled",
            words.ctypes.data,
            _UNSIGNED_TYPES[element_bytes],
            2,
            address,
            _Sizes(columns, rows),
            _Sizes(columns * element_bytes),
            _Box(self.gpu.swizzle_bytes // element_bytes, box_rows),
            _Box(1, 1),
            0,  # No interleaving.
            _SWIZZLES[self.gpu.swizzle_bytes],
            *_TENSOR_MAP_OPTIONS,
        )

    def launcher(self, table: LaunchTable) -> Callable[[Stream], None]:
        return Launcher(table, self.gpu.has_dependent_launch)

    def graph(self, table: LaunchTable) -> Callable[[LaunchTable, Stream], None]:
        return Graph(table, self.gpu.has_dependent_launch, self._dead_graphs.append)

    def follow(self, stream: Stream) -> None:
        """Wait even if the handle is the last call's: it may name a new stream by now, or one for each thread."""
        if self._capture in self._ends:
            call("cuStreamWaitEvent", stream, self._ends[self._capture], 0)

    def finish(self, stream: Stream) -> None:
        if self._capture not in self._ends:
            flags = self._driver.CUevent_flags.CU_EVENT_DISABLE_TIMING.value
            self._ends[self._capture] = call("cuEventCreate", flags)
        call("cuEventRecord", self._ends[self._capture], stream)

    def _capture_of(self, stream: Stream) -> int | None:
        if call("cuStreamIsCapturing", stream) == self._not_capturing:
            return None
        _, number, *_ = call("cuStreamGetCaptureInfo", stream)
        return int(number)

    def _refuse_in_capture(self) -> None:
        if self._capture is not None:
            raise DeviceError(
                "this call must allocate, copy or compile, which a CUDA graph cannot capture. "
                "Make the same call once before the capture, with every array on the GPU."
            )
