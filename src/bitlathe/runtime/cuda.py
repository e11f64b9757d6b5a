"""A real GPU, through NVIDIA's driver alone. It works in the card's primary context, as PyTorch and CuPy do."""

import ctypes
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Final

from bitlathe.errors import DeviceError
from bitlathe.formats.codec import Array
from bitlathe.locks import fork_safe_lock
from bitlathe.runtime.device import Call, Device, Function, Stream
from bitlathe.targets.cuda_driver import bindings, call
from bitlathe.targets.nvidia import Gpu
from bitlathe.targets.ptx import SWIZZLE_BYTES, TENSOR_MAP_BYTES

_LOG_BYTES: Final = 4096


class CudaDevice(Device):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu)
        self._driver, self._lock = bindings(), fork_safe_lock()
        self._context = call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", gpu.device))
        self._relaxed = self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self._dead_memory, self._dead_graphs, self._dead_modules = list[int](), list[Any](), list[Any]()
        self._capture: int | None = None  # The driver's number for the one that the current stream is in.
        self._ends: dict[int | None, Any] = {}  # An event after the last launch in each capture, and in none.

    @contextmanager
    def current(self, stream: Stream) -> Iterator[bool]:
        with self._lock, ExitStack() as undo:
            call("cuCtxPushCurrent", self._context)
            undo.callback(call, "cuCtxPopCurrent")
            # In the usual mode, to allocate or wait here would spoil a capture on any other stream, in any thread.
            mode = call("cuThreadExchangeStreamCaptureMode", self._relaxed)
            undo.callback(call, "cuThreadExchangeStreamCaptureMode", mode)
            self._capture = self._capture_of(stream)
            self.collect()
            yield self._capture is not None

    def allocate(self, nbytes: int) -> int:
        self._refuse_in_capture()
        self.collect()
        return int(call("cuMemAlloc", nbytes))

    def free_bytes(self) -> int:
        free, _ = call("cuMemGetInfo")
        return int(free)

    def release(self, address: int) -> None:
        """Later, since Python's collector can call this at any time, such as during someone's capture."""
        self._dead_memory.append(address)

    def collect(self) -> None:
        if self._capture is not None:
            return
        while self._dead_graphs:  # The driver lets one that is running end first.
            call("cuGraphExecDestroy", self._dead_graphs.pop())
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
        function = Function(call("cuModuleGetFunction", module, name.encode()), shared_bytes)
        weakref.finalize(function, self._dead_modules.append, module)
        attribute = self._driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call("cuFuncSetAttribute", function.handle, attribute, shared_bytes)
        return function

    def tensor_map(self, address: int, element_bytes: int, shape: tuple[int, int], box_rows: int) -> bytes:
        driver, (rows, columns) = self._driver, shape
        encoded = call(
            "cuTensorMapEncodeTiled",
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * element_bytes}"),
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
        return ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES)

    def launch(self, calls: Sequence[Call], stream: Stream) -> None:
        for each in calls:
            # The driver copies each argument, by its size in the PTX, before it returns.
            values = [x if isinstance(x, bytes) else int(x).to_bytes(8, "little", signed=True) for x in each.arguments]
            pointers = (ctypes.c_char_p * len(values))(*values)
            function, shape = each.function, (each.blocks, 1, 1, each.threads, 1, 1)
            arguments = ctypes.addressof(pointers)
            call("cuLaunchKernel", function.handle, *shape, function.shared_bytes, stream, arguments, 0)

    def record(self, calls: Sequence[Call]) -> Callable[[Stream], None]:
        """As a CUDA graph, on a stream of its own: the default one cannot be captured."""
        with ExitStack() as undo:
            stream = call("cuStreamCreate", self._driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
            undo.callback(call, "cuStreamDestroy", stream)
            call("cuStreamBeginCapture", stream, self._relaxed)
            try:
                self.launch(calls, int(stream))
            except BaseException:
                with suppress(DeviceError):  # The failure may have spoilt the capture, and it is the one to report.
                    call("cuGraphDestroy", call("cuStreamEndCapture", stream))
                raise
            graph = call("cuStreamEndCapture", stream)
            undo.callback(call, "cuGraphDestroy", graph)
            executable = call("cuGraphInstantiate", graph, 0)

            def replay(on: Stream) -> None:
                call("cuGraphLaunch", executable, on)

            weakref.finalize(replay, self._dead_graphs.append, executable)
            return replay

    def follow(self, stream: Stream) -> None:
        """Even if the handle is the last call's: it may name a new stream by now, or one for each thread."""
        if self._capture in self._ends:
            call("cuStreamWaitEvent", stream, self._ends[self._capture], 0)

    def finish(self, stream: Stream) -> None:
        if self._capture not in self._ends:
            flags = self._driver.CUevent_flags.CU_EVENT_DISABLE_TIMING.value
            self._ends[self._capture] = call("cuEventCreate", flags)
        call("cuEventRecord", self._ends[self._capture], stream)

    def _capture_of(self, stream: Stream) -> int | None:
        if call("cuStreamIsCapturing", stream) == self._driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE:
            return None
        _, number, *_ = call("cuStreamGetCaptureInfo", stream)
        return int(number)

    def _refuse_in_capture(self) -> None:
        if self._capture is not None:
            raise DeviceError(
                "this call must allocate, copy or compile, which a CUDA graph cannot capture. "
                "Make the same call once before the capture, with every array on the GPU."
            )
