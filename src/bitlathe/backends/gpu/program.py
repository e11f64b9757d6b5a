"""A compiled graph on a GPU: launches in a row on the caller's stream, and the memory between them."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Final, Self

import numpy as np

from bitlathe.backends.gpu.launch import PARTIALS, TICKETS
from bitlathe.backends.gpu.tables import Tables, TensorMap
from bitlathe.errors import DeviceMemoryError, ShapeError
from bitlathe.formats.codec import Array
from bitlathe.graph.graph import overwritten
from bitlathe.graph.plan import Plan
from bitlathe.ir.expr import Buffer, Expr, round_up
from bitlathe.runtime.device import Allocation, Device, DeviceArray, LaunchTable, Stream, with_room_to_grow
from bitlathe.runtime.program import Arrays, Program, Replay
from bitlathe.runtime.sizes import NO_SIZES, check_given, evaluate, row_major_strides, shape_of, sizes_of
from bitlathe.targets.nvidia import Gpu

_ALIGNMENT: Final = 256
_REMEMBERED: Final = 256  # Sets of sizes.
_WORTH_A_GRAPH: Final = 8  # Launches. Fewer cost less one by one than as nodes that must be updated.


@cache
def device_of(gpu: Gpu) -> Device:
    if gpu.is_emulated:
        from bitlathe.runtime.emulated import EmulatedDevice  # Neither is needed for a CPU.

        return EmulatedDevice(gpu)
    from bitlathe.runtime.cuda import CudaDevice

    return CudaDevice(gpu)


@dataclass(slots=True, weakref_slot=True)
class _Prepared:
    """A call at some sizes, which lacks only the addresses of its own arrays."""

    table: LaunchTable
    maps: list[TensorMap]
    places: list[int | None]  # Of those addresses. None if no kernel takes the array.
    workspaces: list[Allocation]
    launch: Callable[[Stream], None] | None = None


class GpuProgram(Program):
    """An array of the host's is copied for each call.

    Each set of sizes gets a table of launches, into which a call stores its addresses. A long table is launched as a
    graph, of which there is one for each length.
    """

    def __init__(self, plan: Plan, gpu: Gpu) -> None:
        self.device, self._plan, self._region_bytes = device_of(gpu), plan, [each[0].nbytes for each in plan.regions]
        self._tables = Tables(plan, self.device)
        self._written = {buffer for group in plan.steps for buffer in group.writes}
        self._overwritten = overwritten(plan.stages.late)  # What these hold before a call need not be copied.
        self._unbound = set(self._tables.taken)
        self._bound: dict[Buffer, DeviceArray] = {}  # Keeps alive what the addresses point at.
        self._bound_sizes: dict[Expr, int] = {}
        self._addresses = np.zeros(self._tables.address_count, np.int64)
        self._copies: dict[Buffer, object] = {}
        self._workspaces: dict[Buffer | None, Allocation] = {}  # The temporaries are under None.
        self._prepared: dict[tuple[object, ...], _Prepared] = {}
        self._graphs: dict[int, Callable[[LaunchTable, Stream], None] | None] = {}  # None after a first call.

    def fork(self) -> Self:
        return type(self)(self._plan, self.device.gpu)

    def free_bytes(self) -> int | None:
        with self.device.current(0):
            return self.device.free_bytes()

    def temporary_bytes(self, sizes: Mapping[Expr, int]) -> int:
        return sum(self._lengths(defaultdict(lambda: 1, sizes)))

    def _lengths(self, sizes: Mapping[Expr, int]) -> list[int]:
        return [round_up(evaluate(nbytes, sizes), _ALIGNMENT) for nbytes in self._region_bytes]

    def takes(self, buffer: Buffer) -> bool:
        return buffer in self._tables.taken

    def bind(self, arrays: Mapping[Buffer, Array | DeviceArray]) -> None:
        with self.device.current(0):
            self._bound_sizes = sizes_of(arrays, self._bound_sizes)
            self._keep({b: a if isinstance(a, DeviceArray) else self.device.upload(a, 0) for b, a in arrays.items()})

    def reserve(
        self, state: Sequence[Buffer], huge_pages: bool = False, sizes: Mapping[Expr, int] = NO_SIZES
    ) -> dict[Buffer, DeviceArray]:
        with self.device.current(0):
            arrays = {b: _row_major(b, sizes, self._zeroed(evaluate(b.nbytes, sizes), 0)) for b in state}
            self._bound_sizes |= sizes
            self._keep(arrays)
        return arrays

    def __call__(
        self, arrays: Arrays, threads: int = 1, stream: Stream = 0, sizes: Mapping[Expr, int] = NO_SIZES
    ) -> None:
        """It returns at once, unless it has results to copy to the host. The host's `threads` play no part."""
        check_given(self._unbound, arrays)
        sizes, device = sizes_of(arrays, {**self._bound_sizes, **sizes}), self.device
        with device.current(stream) as is_captured:
            device.follow(stream)  # Calls share their temporaries.
            try:
                addresses = [self._placed(buffer, array, stream) for buffer, array in arrays.items()]
                prepared = self._prepared.get(_key(sizes, arrays)) or self._prepare(sizes, arrays, stream)
                self._launch(prepared, addresses, stream, is_captured)
            except DeviceMemoryError:
                self._give_back(stream)
                raise
            finally:
                device.finish(stream)  # After a failure too, since what was queued before it still runs.
            for (buffer, array), address in zip(arrays.items(), addresses, strict=True):
                if isinstance(array, np.ndarray) and buffer in self._written:
                    device.download(address, array, stream)

    def replay(self, arrays: Arrays, count: int, is_indirect: bool) -> Replay | None:
        addresses = [array.address for array in arrays.values() if isinstance(array, DeviceArray)]
        if len(addresses) < len(arrays):  # Those of the host's are copied.
            return None
        if not (last := self._prepared.get(_key(sizes_of(arrays, self._bound_sizes), arrays))):
            return None
        own_program, own_call, device = weakref.ref(self), weakref.ref(last), self.device

        def again(own: Iterable[int], threads: int, stream: Stream) -> bool:
            if not (program := own_program()) or not (prepared := own_call()):
                return False
            with device.current(stream) as is_captured:
                device.follow(stream)
                try:
                    program._launch(prepared, (*own, *addresses[count:]), stream, is_captured)
                finally:
                    device.finish(stream)
            return True

        return again

    def _launch(self, prepared: _Prepared, addresses: Sequence[int], stream: Stream, is_captured: bool) -> None:
        table, device = prepared.table, self.device
        words, length = table.words.data, len(table.places)
        for place, address in zip(prepared.places, addresses, strict=True):
            if place is not None:
                words[place] = address
        for each in prepared.maps:
            if each.address != (address := words[each.source]):
                device.encode_tensor_map(each.words, address, each.element_bytes, each.shape, each.box_rows)
                each.address = address

        if is_captured:
            device.captured.update(prepared.workspaces, table.functions)
        elif length in self._graphs:
            graph = self._graphs[length] = self._graphs[length] or device.graph(table)
            return graph(table, stream)
        elif length >= _WORTH_A_GRAPH:
            self._graphs[length] = None
        prepared.launch = prepared.launch or device.launcher(table)
        return prepared.launch(stream)

    def _prepare(self, sizes: Mapping[Expr, int], buffers: Iterable[Buffer], stream: Stream) -> _Prepared:
        solved, place_of = self._tables.solve(sizes), self._tables.place_of
        *offsets, total = accumulate(self._lengths(sizes), initial=0)
        start = self._workspace(None, total, stream)
        self._addresses[: len(offsets)] = [start + offset for offset in offsets]
        for buffer in (PARTIALS, TICKETS):
            length = max([each.sizes.get(buffer.shape[0], 0) for each in solved], default=0)
            self._addresses[place_of[buffer]] = self._workspace(buffer, length * buffer.dtype.nbytes, stream)
        table, maps = self._tables.table(solved, self._addresses)
        if len(self._prepared) == _REMEMBERED:
            del self._prepared[next(iter(self._prepared))]
        prepared = _Prepared(table, maps, [*map(place_of.get, buffers)], [*self._workspaces.values()])
        return self._prepared.setdefault(_key(sizes, buffers), prepared)

    def _give_back(self, stream: Stream) -> None:
        """A call that was too large must not keep the part of its memory that it did get."""
        self.device.finish(stream)  # Copies into it may still be queued.
        for held in (self._prepared, self._copies, self._workspaces):
            held.clear()
        self.device.collect()

    def _keep(self, arrays: Mapping[Buffer, DeviceArray]) -> None:
        self.device.wait(0)  # Any stream may use them next.
        self._bound |= arrays
        self._unbound -= arrays.keys()
        for buffer in filter(self.takes, arrays):
            self._addresses[self._tables.place_of[buffer]] = arrays[buffer].address
        self._prepared.clear()

    def _placed(self, buffer: Buffer, array: Array | DeviceArray, stream: Stream) -> int:
        if isinstance(array, np.ndarray):
            device, reused = self.device, self._copies.get(buffer)
            is_read = buffer not in self._overwritten
            array = device.upload(array, stream, reused) if is_read else device.empty_like(array, reused)
            self._copies[buffer] = array.owner
        elif array.address % (16 if buffer.strides is None or buffer.is_aligned else array.dtype.itemsize):
            raise ShapeError(f"{buffer.name} is unaligned. Pass a copy.")
        return array.address

    def _workspace(self, buffer: Buffer | None, nbytes: int, stream: Stream) -> int:
        if buffer not in self._workspaces or self._workspaces[buffer].nbytes < nbytes:
            self._prepared.clear()
            nbytes = with_room_to_grow(nbytes) if self._workspaces.pop(buffer, None) else nbytes
            self._workspaces[buffer] = (
                self._zeroed(nbytes, stream) if buffer is TICKETS else Allocation(self.device, nbytes)
            )
        return self._workspaces[buffer].address

    def _zeroed(self, nbytes: int, stream: Stream) -> Allocation:
        memory = Allocation(self.device, nbytes)
        self.device.clear(memory.address, max(nbytes, 1), stream)
        return memory


def _row_major(buffer: Buffer, sizes: Mapping[Expr, int], memory: Allocation) -> DeviceArray:
    shape = shape_of(buffer, sizes)
    strides = tuple(stride * buffer.dtype.nbytes for stride in row_major_strides(shape))
    return DeviceArray(memory.address, shape, strides, buffer.dtype.numpy, memory)


def _key(sizes: Mapping[Expr, int], buffers: Iterable[Buffer]) -> tuple[object, ...]:
    return *sizes.items(), *buffers
