"""A real GPU, through NVIDIA's driver alone. It works in the card's primary context, as PyTorch and CuPy do."""

import ctypes
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from bitlathe.errors import DeviceError
from bitlathe.formats.codec import Array
from bitlathe.locks import fork_safe_lock
from bitlathe.runtime.device import Call, Device, Stream
from bitlathe.targets.cuda_driver import bindings, call
from bitlathe.targets.nvidia import Gpu
from bitlathe.targets.ptx import SWIZZLE_BYTES


class CudaDevice(Device):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu)
        self._driver, self._lock = bindings(), fork_safe_lock()
        self._context = call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", gpu.device))
        self._garbage: list[tuple[str, Any]] = []  # Each with the function that frees it.
        self._is_captured = False
        self._end: Any = None  # An event after the last launch, and the stream that it was on.
        self._last_stream: Stream | None = None

    @contextmanager
    def current(self, stream: Stream) -> Iterator[bool]:
        with self._lock:
            call("cuCtxPushCurrent", self._context)
            try:
                status = call("cuStreamIsCapturing", stream)
                self._is_captured = status != self._driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE
                if self._garbage and not self._is_captured:
                    self._collect()
                yield self._is_captured
            finally:
                call("cuCtxPopCurrent")

    def allocate(self, nbytes: int) -> int:
        self._refuse_in_capture()
        self._collect()
        return int(call("cuMemAlloc", nbytes))

    def release(self, address: int) -> None:
        """Later, since the collector can call this at any time, such as during someone's capture."""
        self._garbage.append(("cuMemFree", address))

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

    def load(self, code: bytes, name: str, shared_bytes: int) -> Any:
        self._refuse_in_capture()
        text = np.frombuffer(code + b"\0", np.uint8)
        function = call("cuModuleGetFunction", call("cuModuleLoadData", text.ctypes.data), name.encode())
        attribute = self._driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call("cuFuncSetAttribute", function, attribute, shared_bytes)
        return function

    def tensor_map(self, address: int, element_bytes: int, shape: tuple[int, int], box_rows: int) -> bytes:
        driver, (rows, columns) = self._driver, shape
        encoded = call(
            "cuTensorMapEncodeTiled",
            driver.CUtensorMapDataType[f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * element_bytes}"],
            2,
            address,
            [driver.cuuint64_t(columns), driver.cuuint64_t(rows)],
            [driver.cuuint64_t(columns * element_bytes)],
            [driver.cuuint32_t(SWIZZLE_BYTES // element_bytes), driver.cuuint32_t(box_rows)],
            [driver.cuuint32_t(1), driver.cuuint32_t(1)],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        return ctypes.string_at(encoded.getPtr(), 128)

    def launch(self, calls: Sequence[Call], stream: Stream) -> None:
        for each in calls:
            values = [x if isinstance(x, bytes) else x.to_bytes(8, "little", signed=True) for x in each.arguments]
            packed = np.frombuffer(b"".join(values), np.uint8)
            pointers = packed.ctypes.data + np.cumsum([0, *map(len, values[:-1])])
            function, shape = each.function, (each.blocks, 1, 1, each.threads, 1, 1)
            call("cuLaunchKernel", function.handle, *shape, function.shared_bytes, stream, pointers.ctypes.data, 0)

    def record(self, calls: Sequence[Call]) -> Callable[[Stream], None]:
        """As a CUDA graph, on a stream of its own: the default one cannot be captured."""
        stream = call("cuStreamCreate", self._driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
        try:
            call("cuStreamBeginCapture", stream, self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
            try:
                self.launch(calls, int(stream))
            finally:
                graph = call("cuStreamEndCapture", stream)
            try:
                executable = call("cuGraphInstantiate", graph, 0)
            finally:
                call("cuGraphDestroy", graph)
        finally:
            call("cuStreamDestroy", stream)

        def replay(on: Stream) -> None:
            call("cuGraphLaunch", executable, on)

        weakref.finalize(replay, self._garbage.append, ("cuGraphExecDestroy", executable))
        return replay

    def follow(self, stream: Stream) -> None:
        if self._last_stream not in (None, stream) and not self._is_captured:
            call("cuStreamWaitEvent", stream, self._end, 0)

    def finish(self, stream: Stream) -> None:
        if self._is_captured:
            return
        if self._end is None:
            self._end = call("cuEventCreate", self._driver.CUevent_flags.CU_EVENT_DISABLE_TIMING.value)
        call("cuEventRecord", self._end, stream)
        self._last_stream = stream

    def _collect(self) -> None:
        if self._garbage and self._end is not None:
            call("cuEventSynchronize", self._end)
        while self._garbage:
            call(*self._garbage.pop())

    def _refuse_in_capture(self) -> None:
        if self._is_captured:
            raise DeviceError(
                "this call must allocate, copy or compile, which a CUDA graph cannot capture. "
                "Make the same call once before the capture, with every array on the GPU."
            )
