"""NVIDIA's driver as `cuda.bindings.driver` offers it, on the PTX emulator, and arrays that live in its memory.

It is as strict as the driver, and as late as the driver may be: work runs only when something waits for it. So a
missing dependency, or memory freed too soon, gives a wrong result or one of the emulator's faults.
"""

import ctypes
import gc
import itertools
import math
import traceback
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver

from bitlathe.backends.gpu.program import device_of
from bitlathe.formats.elements import bfloat16
from bitlathe.frontends import einsum, linear
from bitlathe.sim import ptx
from bitlathe.targets import cuda_driver

Result, Mode, Capturing = driver.CUresult, driver.CUstreamCaptureMode, driver.CUstreamCaptureStatus
_NEED_NO_CONTEXT = ("cuInit", "cuDriver", "cuDevice", "cuCtxPush", "cuThread")
_UNSAFE_IN_CAPTURE = ("cuMemAlloc", "cuMemFree", "cuEventSynchronize", "cuStreamSynchronize", "cuModuleLoadDataEx")
# Those that are called through their addresses, with their arguments as in cudaTypedefs.h: a pointer, or an integer.
_SIGNATURES = {
    "cuGraphAddDependencies": "PPPPN",
    "cuGraphAddKernelNode": "PPPNP",
    "cuGraphExecKernelNodeSetParams": "PPP",
    "cuLaunchKernelEx": "PPPP",
    "cuTensorMapEncodeTiled": "PiiPPPPPiiii",
}
_C_TYPES = {"P": ctypes.c_size_t, "N": ctypes.c_size_t, "i": ctypes.c_int}
_parse = cache(ptx.parse)


def _finds_a_driver():
    try:
        driver.cuDriverGetVersion()
    except RuntimeError:
        return False
    return True


HAS_DRIVER = _finds_a_driver()


class Refusal(Exception):
    """Becomes the return code that it names."""


def require(condition, code="INVALID_VALUE"):
    if not condition:
        raise Refusal(code)


@dataclass(eq=False)
class Work:
    run: object
    after: set  # All that must come first, however indirectly.
    number: int
    is_done: bool = False


@dataclass(eq=False)
class Capture:
    number: int
    mode: object
    work: list = field(default_factory=list)
    is_spoilt: bool = False


@dataclass
class Queue:
    """A stream, or what an event holds of one."""

    card: int
    work: set = field(default_factory=set)
    capture: Capture | None = None


@dataclass
class Graph:
    """Chains of kernels."""

    kernels: dict = field(default_factory=dict)  # By their nodes.
    edges: dict = field(default_factory=dict)  # From a node: the next, and whether that may overlap it.
    original: int | None = None  # Of an executable one.


class FakeDriver:
    """No stream blocks the default one, as none of PyTorch's does."""

    def __init__(self, monkeypatch):
        self.version, self.capabilities, self.capacity = 13000, [(9, 0), (9, 0)], 1 << 30
        self.memory, self.allocations, self.handles = ptx.Memory(), {}, {}
        self.calls, self.launches = [], []  # The functions' names, and the stream of each kernel or graph.
        self.overlapped = []  # For each kernel that has run, whether it was a dependent launch.
        self.failures = {}  # By a call's place in `calls`, or by its name.
        self.contexts, self.mode, self.captures = [], Mode.CU_STREAM_CAPTURE_MODE_GLOBAL, []
        self._numbers, self._defaults = itertools.count(100), {}
        for name in dir(self):
            if name.startswith("cu") and name not in _SIGNATURES:
                monkeypatch.setattr(driver, name, partial(self._call, name, getattr(driver, name)))
        self._entry_points = {
            name: ctypes.CFUNCTYPE(ctypes.c_int, *map(_C_TYPES.get, letters))(partial(self._called_from_c, name))
            for name, letters in _SIGNATURES.items()
        }

    def _called_from_c(self, name, *arguments):
        try:
            return self._call(name, None, *arguments)[0]
        except Exception:  # ctypes would only print it, and return anything.
            traceback.print_exc()
            return Result.CUDA_ERROR_UNKNOWN

    def _call(self, name, real, *arguments):
        if real and not HAS_DRIVER:  # The binding converts its arguments, or raises TypeError, before it looks for one.
            with suppress(RuntimeError):
                real(*arguments)
        failure = self.failures.get(len(self.calls), self.failures.get(name))
        self.calls.append(name)
        try:
            require(not failure, failure)
            require(name in ("cuInit", "cuDriverGetVersion") or "cuInit" in self.calls, "NOT_INITIALIZED")
            require(self.contexts or name.startswith(_NEED_NO_CONTEXT), "INVALID_CONTEXT")
            if name in _UNSAFE_IN_CAPTURE and self.mode != Mode.CU_STREAM_CAPTURE_MODE_RELAXED:
                self._spoil([each for each in self.captures if each.mode != Mode.CU_STREAM_CAPTURE_MODE_RELAXED])
            result = getattr(self, name)(*arguments)
        except Refusal as refusal:
            return getattr(Result, f"CUDA_ERROR_{refusal}"), None
        return Result.CUDA_SUCCESS, *(() if result is None else result if isinstance(result, tuple) else (result,))

    # What a test does in the place of the caller's own library.

    def new_stream(self, card=0):
        return self._new(int, Queue(card))

    def enqueue(self, stream, run):
        queue = self._queue(stream)
        work = Work(run, set(queue.work), next(self._numbers))
        queue.work = queue.work | {work}
        if queue.capture:
            require(not queue.capture.is_spoilt, "STREAM_CAPTURE_INVALIDATED")
            queue.capture.work.append(work)

    def finish(self, stream):
        self._run(self._queue(stream).work)

    @contextmanager
    def capture(self, stream, *forks):
        """As `torch.cuda.graph` does. The list that it gives is the graph's work."""
        self.cuStreamBeginCapture(stream, Mode.CU_STREAM_CAPTURE_MODE_GLOBAL)
        capture = self._queue(stream).capture
        for fork in forks:
            self._queue(fork).capture, self._queue(fork).work = capture, set()
        try:
            yield capture.work
        finally:
            self.cuGraphDestroy(self.cuStreamEndCapture(stream))

    def replay(self, graph, stream):
        self.enqueue(stream, lambda: [work.run() for work in graph])

    def _new(self, kind, value):
        self.handles[number := next(self._numbers)] = value
        return kind(number)

    def _held(self, handle):
        require(int(handle) in self.handles, "INVALID_HANDLE")
        return self.handles[int(handle)]

    def _queue(self, stream):
        card = self.contexts[-1] if self.contexts else 0
        queue = self._held(stream) if int(stream) > 1 else self._defaults.setdefault(card, Queue(card))
        require(not self.contexts or queue.card == card, "INVALID_HANDLE")
        return queue

    def _run(self, work):
        for each in sorted(work, key=lambda each: each.number):
            if not each.is_done:
                each.is_done = True
                each.run()

    def _spoil(self, captures):
        for capture in captures:
            capture.is_spoilt = True
        require(not captures, "STREAM_CAPTURE_UNSUPPORTED")

    def _synchronize(self, queue):
        self._spoil([queue.capture] if queue.capture else [])
        self._run(queue.work)

    def _destroy(self, handle):
        self._held(handle)
        del self.handles[int(handle)]

    # The driver's functions.

    cuGraphDestroy = cuGraphExecDestroy = _destroy

    def cuInit(self, flags):
        require(self.capabilities, "NO_DEVICE")

    def cuDriverGetVersion(self):
        return self.version

    def cuDeviceGetCount(self):
        return len(self.capabilities)

    def cuDeviceGet(self, number):
        require(0 <= number < len(self.capabilities), "INVALID_DEVICE")
        return driver.CUdevice(number)

    def cuDeviceGetName(self, length, device):
        return b"Emulated H100".ljust(length, b"\0")

    def cuDeviceGetAttribute(self, attribute, device):
        major, minor = self.capabilities[int(device)]
        return {
            "COMPUTE_CAPABILITY_MAJOR": major,
            "COMPUTE_CAPABILITY_MINOR": minor,
            "MULTIPROCESSOR_COUNT": 2,  # Few blocks, and so little to emulate.
            "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": self._shared_bytes(int(device)),
        }[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def _shared_bytes(self, card):
        return {(8, 0): 164, (9, 0): 228}.get(self.capabilities[card], 100) << 10

    def cuDevicePrimaryCtxRetain(self, device):
        return driver.CUcontext(1 + int(device))

    def cuCtxPushCurrent(self, context):
        self.contexts.append(int(context) - 1)

    def cuCtxPopCurrent(self):
        return driver.CUcontext(1 + self.contexts.pop())

    def cuThreadExchangeStreamCaptureMode(self, mode):
        before, self.mode = self.mode, mode
        return before

    def cuMemAlloc(self, nbytes):
        require(nbytes > 0)
        require(sum(self.allocations.values()) + nbytes <= self.capacity, "OUT_OF_MEMORY")
        self.allocations[address := self.memory.allocate(nbytes)] = nbytes
        return driver.CUdeviceptr(address)

    def cuMemGetInfo(self):
        return self.capacity - sum(self.allocations.values()), self.capacity

    def cuMemFree(self, address):
        """It waits for nothing: the driver's manual says only that it may."""
        require(self.allocations.pop(int(address), None))
        self.memory.free(int(address))

    def cuMemsetD8Async(self, address, byte, nbytes, stream):
        self.enqueue(stream, partial(self.memory.fill, address, byte, nbytes))

    def cuMemcpyHtoDAsync(self, address, source, nbytes, stream):
        staged = np.frombuffer(ctypes.string_at(source, nbytes), np.uint8)
        self.enqueue(stream, partial(self.memory.write, address, staged))

    def cuMemcpyDtoHAsync(self, destination, address, nbytes, stream):
        self.enqueue(stream, lambda: ctypes.memmove(destination, self.memory.read(address, nbytes).tobytes(), nbytes))

    def cuModuleLoadDataEx(self, image, count, options, values):
        require(count == len(options) == len(values) and image.endswith(b"\0"))
        given, (major, minor) = dict(zip(options, values, strict=True)), self.capabilities[self.contexts[-1]]
        module = _parse(image[:-1].decode())
        if module.target.sm > 10 * major + minor:
            complaint = b"ptxas fatal : SM version specified by .target is higher than default SM version assumed"
            given[driver.CUjit_option.CU_JIT_ERROR_LOG_BUFFER][: len(complaint)] = complaint
            raise Refusal("INVALID_PTX")
        return self._new(driver.CUmodule, module)

    def cuModuleUnload(self, module):
        for number in [n for n, each in self.handles.items() if getattr(each, "owner", None) == int(module)]:
            del self.handles[number]
        self._destroy(module)

    def cuModuleGetFunction(self, module, name):
        require(kernel := self._held(module).kernels.get(name.decode()), "NOT_FOUND")
        function = SimpleNamespace(module=self._held(module), kernel=kernel, card=self.contexts[-1], shared=48 << 10)
        function.owner = int(module)
        return self._new(driver.CUfunction, function)

    def cuFuncSetAttribute(self, function, attribute, value):
        require(attribute == driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
        require(0 <= value <= self._shared_bytes(self.contexts[-1]) - 1024)
        self._held(function).shared = value

    def cuGetProcAddress(self, name, version, flags):
        require(12030 <= version <= self.version and not flags)  # The structures below are of no older one.
        return ctypes.cast(self._entry_points[name.decode()], ctypes.c_void_p).value, 0

    def cuTensorMapEncodeTiled(
        self, out, kind, rank, address, sizes, strides, box, steps, interleave, swizzle, _, fill
    ):
        require(out % 64 == 0 and _array(ctypes.c_uint32, steps, rank) == [1] * rank)
        require(driver.CUtensorMapInterleave(interleave).name.endswith("NONE"))
        require(driver.CUtensorMapFloatOOBfill(fill).name.endswith("NONE"))
        element_bytes = int(driver.CUtensorMapDataType(kind).name.rpartition("UINT")[2]) // 8
        swizzle_bytes = int(driver.CUtensorMapSwizzle(swizzle).name.rpartition("_")[2].removesuffix("B"))
        lists = _array(ctypes.c_uint64, sizes, rank), _array(ctypes.c_uint64, strides, rank - 1)
        encoded = ptx.tensor_map(address, element_bytes, *lists, _array(ctypes.c_uint32, box, rank), swizzle_bytes)
        ctypes.memmove(out, encoded, len(encoded))

    def cuLaunchKernelEx(self, config, handle, pointers, extra):
        attributes = ctypes.c_void_p.from_address(config + 40).value  # The bindings read only a list that they set.
        config, overlaps = driver.CUlaunchConfig(_ptr=config), False
        if config.numAttrs:
            require(config.numAttrs == 1)
            attribute = driver.CUlaunchAttribute(_ptr=attributes)
            require(attribute.id == driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
            overlaps = bool(attribute.value.programmaticStreamSerializationAllowed)
        require(not extra)
        self.enqueue(config.hStream, partial(self._kernel(handle, config, pointers), self._may_overlap(overlaps)))
        self.launches.append(int(config.hStream))

    def _may_overlap(self, is_asked):
        require(not is_asked or self.capabilities[self.contexts[-1]] >= (9, 0), "NOT_SUPPORTED")
        return is_asked

    def _kernel(self, handle, config, pointers):
        """What runs it with the arguments as they are now, given whether it overlaps the kernel ahead."""
        function, shared_bytes = self._held(handle), config.sharedMemBytes
        grid, block = ([getattr(config, f"{what}Dim{axis}") for axis in "XYZ"] for what in ("grid", "block"))
        require(function.card == self.contexts[-1], "INVALID_HANDLE")
        require(shared_bytes <= function.shared and min(*grid, *block) > 0)
        parameters = function.kernel.parameters
        places = _array(ctypes.c_void_p, pointers, len(parameters))
        values = [ctypes.string_at(at, parameter.nbytes) for at, parameter in zip(places, parameters, strict=True)]

        def run(overlaps):
            assert handle in self.handles, "the kernel has been unloaded"
            self.overlapped.append(overlaps)
            kernel = function.module, function.kernel.name
            ptx.launch(*kernel, self.memory, grid, block, values, shared_bytes, overlaps=overlaps)

        return run

    def _node(self, parameters):
        node = driver.CUDA_KERNEL_NODE_PARAMS(_ptr=parameters)
        require(not node.extra and not int(node.kern) and not int(node.ctx))
        return self._kernel(int(node.func), node, node.kernelParams)

    def cuStreamSynchronize(self, stream):
        self._synchronize(self._queue(stream))

    def cuStreamWaitEvent(self, stream, event, flags):
        queue, recorded = self._queue(stream), self._held(event)
        require(queue.capture is recorded.capture, "STREAM_CAPTURE_ISOLATION")
        queue.work = queue.work | recorded.work

    def cuEventCreate(self, flags):
        return self._new(driver.CUevent, Queue(self.contexts[-1]))

    def cuEventRecord(self, event, stream):
        queue, recorded = self._queue(stream), self._held(event)
        require(queue.card == recorded.card, "INVALID_HANDLE")
        recorded.work, recorded.capture = queue.work, queue.capture

    def cuEventSynchronize(self, event):
        self._synchronize(self._held(event))

    def cuStreamBeginCapture(self, stream, mode):
        require(int(stream) > 1, "STREAM_CAPTURE_UNSUPPORTED")
        require(not (queue := self._queue(stream)).capture, "ILLEGAL_STATE")
        self._run(queue.work)  # So that the stream need hold only what is captured.
        queue.capture, queue.work = Capture(next(self._numbers), mode), set()
        self.captures.append(queue.capture)

    def cuStreamIsCapturing(self, stream):
        capture = self._queue(stream).capture
        state = "NONE" if not capture else "INVALIDATED" if capture.is_spoilt else "ACTIVE"
        return getattr(Capturing, f"CU_STREAM_CAPTURE_STATUS_{state}")

    def cuStreamGetCaptureInfo(self, stream):
        number = driver.cuuint64_t(self._queue(stream).capture.number)
        return self.cuStreamIsCapturing(stream), number, driver.CUgraph(), [], [], 0

    def cuStreamEndCapture(self, stream):
        require(capture := self._queue(stream).capture, "ILLEGAL_STATE")
        self.captures.remove(capture)
        for queue in self.handles.values():
            if isinstance(queue, Queue) and queue.capture is capture:
                queue.capture, queue.work = None, set()
        require(not capture.is_spoilt, "STREAM_CAPTURE_INVALIDATED")
        return self._new(driver.CUgraph, capture.work)

    def cuGraphCreate(self, flags):
        return self._new(driver.CUgraph, Graph())

    def cuGraphAddKernelNode(self, out, graph, dependencies, count, parameters):
        require(not count)
        ctypes.c_void_p.from_address(out).value = node = next(self._numbers)
        self._held(graph).kernels[node] = self._node(parameters)

    def cuGraphAddDependencies(self, graph, sources, sinks, edges, count):
        graph, (source,), (sink,) = self._held(graph), *(_array(ctypes.c_void_p, at, count) for at in (sources, sinks))
        require({source, sink} <= graph.kernels.keys() and source not in graph.edges)
        if edges:
            edge = driver.CUgraphEdgeData(_ptr=edges)
            require(edge.type == driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
            require((edge.from_port, edge.to_port) == (driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, 0))
        graph.edges[source] = sink, self._may_overlap(bool(edges))

    def cuGraphInstantiate(self, handle, flags):
        graph = self._held(handle)
        return self._new(driver.CUgraphExec, Graph(dict(graph.kernels), dict(graph.edges), int(handle)))

    def cuGraphExecKernelNodeSetParams(self, executable, node, parameters):
        executable = self._held(executable)
        require(node in self._held(executable.original).kernels)
        executable.kernels[node] = self._node(parameters)

    def cuGraphLaunch(self, executable, stream):
        """A node that nothing orders after another runs before it."""
        require(not self._queue(stream).capture, "STREAM_CAPTURE_UNSUPPORTED")
        graph = self._held(executable)
        for node in sorted(graph.kernels.keys() - {sink for sink, _ in graph.edges.values()}, reverse=True):
            overlaps = False
            while node:
                self.enqueue(stream, partial(graph.kernels[node], overlaps))
                node, overlaps = graph.edges.get(node, (None, False))
        self.launches.append(int(stream))


def _array(kind, address, length):
    return list((kind * length).from_address(address))


class _ManagedTensor(ctypes.Structure):
    """From dlpack.h, and not from the code under test."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )


_CAPSULE_NAME = b"dltensor"
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class GpuArray:
    """`view` lies in `base`, a stand-in on the host, as the array lies in the allocation at `address`."""

    def __init__(self, library, card, address, base, view):
        self.library, self.card, self.address, self.base, self.view = library, card, address, base, view
        self.shape, self.dtype = view.shape, view.dtype

    @property
    def device(self):
        return self.card

    @property
    def pointer(self):
        return self.address + self.view.ctypes.data - self.base.ctypes.data

    def viewed(self, change):
        view = change(self.view)
        assert not view.size or np.shares_memory(view, self.base)
        return type(self)(self.library, self.card, self.address, self.base, view)

    def reshape(self, *shape):
        return self.viewed(lambda view: view.reshape(*shape))

    def set(self, values):
        """The whole allocation, on the current stream."""
        fake = self.library.fake
        fake.enqueue(self.library.stream, partial(fake.memory.write, self.address, values.astype(self.dtype)))

    def get(self):
        self.library.fake.finish(self.library.stream)
        self.base.reshape(-1).view(np.uint8)[:] = self.library.fake.memory.read(self.address, self.base.nbytes)
        return self.view.copy()

    def __array_namespace__(self):
        return self.library

    def __dlpack_device__(self):
        return 2, self.card

    def __dlpack__(self, *, stream=None):
        assert type(stream) is int and stream != 0, "DLPack forbids 0, which could mean either default stream."
        if stream not in (-1, self.library.stream or 1):
            self.library.fake.enqueue(stream, partial(self.library.fake.finish, self.library.stream))
        code = 4 if self.dtype == bfloat16() else {"i": 0, "f": 2}[self.dtype.kind]
        shape, strides = np.array(self.shape, np.int64), self._steps()
        offset = self.view.ctypes.data - self.base.ctypes.data
        fields = self.address, 2, self.card, len(shape), code, 8 * self.dtype.itemsize, 1, shape.ctypes.data
        tensor = _ManagedTensor(*fields, None if self.view.flags.c_contiguous else strides.ctypes.data, offset)
        self.library.exported.append((tensor, shape, strides))
        return _new_capsule(ctypes.addressof(tensor), _CAPSULE_NAME, None)

    def _steps(self):
        return np.array(self.view.strides, np.int64) // self.dtype.itemsize


class Library:
    """One that follows the array API, and whose streams Bitlathe cannot know."""

    Array = GpuArray
    float32, float16, bfloat16 = np.float32, np.float16, bfloat16()

    def __init__(self, fake):
        self.fake, self.card, self.stream, self.exported = fake, 0, 0, []
        self.next_result = None  # Stands for a pool that hands the same memory out again.

    def empty(self, shape, dtype, device=None):
        if self.next_result:
            return self.next_result
        base = np.empty(shape, dtype)
        address = self.fake.memory.allocate(math.prod(shape) * base.itemsize)
        return self.Array(self, self.card if device is None else device, address, base, base)

    def zeros(self, shape, dtype, device=None):
        return self.array(np.zeros(shape, dtype), device)

    def array(self, values, device=None):
        array = self.empty(values.shape, values.dtype, device)
        array.set(values)
        return array

    @contextmanager
    def on(self, card):
        before, self.card = self.card, card
        yield
        self.card = before


class Torch(Library):
    class Tensor(GpuArray):
        def detach(self):
            return self

        resolve_neg = detach

        def data_ptr(self):
            return self.pointer

        def stride(self):
            return tuple(self._steps())

        def is_neg(self):
            return False

        _is_zerotensor = is_neg
        requires_grad, itemsize = False, 1

        def __dlpack__(self, *, stream=None):
            if self.card != self.library.card:
                raise BufferError("Can't export tensors on a different CUDA device index.")
            return super().__dlpack__(stream=stream)

    Array, nn = Tensor, SimpleNamespace(Parameter=Tensor)
    autograd = SimpleNamespace(forward_ad=SimpleNamespace(_current_level=-1))
    inference_mode, from_numpy = staticmethod(nullcontext), staticmethod(np.asarray)
    _is_functional_tensor = staticmethod(lambda tensor: False)

    @property
    def cuda(self):
        return SimpleNamespace(device=self.on)

    @property
    def _C(self):
        return SimpleNamespace(
            _cuda_getCurrentRawStream=lambda card: self.stream,
            _has_storage=lambda tensor: True,
            _is_tracing=bool,
            _len_torch_dispatch_stack=int,
            _are_functorch_transforms_active=bool,
        )


class CuPy(Library):
    class ndarray(GpuArray):
        @property
        def device(self):
            return self.library.on(self.card)

        @property
        def data(self):
            return SimpleNamespace(ptr=self.pointer, device_id=self.card)

        @property
        def strides(self):
            return self.view.strides

        def _steps(self):
            """CuPy divides by a `size_t`."""
            return np.array(self.view.strides, np.int64).view(np.uint64) // np.uint64(self.dtype.itemsize)

    Array = ndarray

    @property
    def cuda(self):
        return SimpleNamespace(get_current_stream=lambda card: SimpleNamespace(ptr=self.stream))


def forget_programs():
    linear._compile.cache_clear()
    einsum._compile.cache_clear()
    gc.collect(0)


def forget_cards():
    for cached in (cuda_driver.bindings, cuda_driver.entry_point, cuda_driver._card_count, cuda_driver.card, device_of):
        cached.cache_clear()
    forget_programs()
