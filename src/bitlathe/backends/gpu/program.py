"""A compiled graph on a GPU: launches in a row on the caller's stream, and the memory between them."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from typing import Final, Self

import numpy as np

from bitlathe.backends.gpu.launch import MOST_BLOCKS, PARTIALS, TICKETS, Launch
from bitlathe.backends.gpu.launches import launches_of
from bitlathe.codegen.emit_gpu import grid_loops
from bitlathe.errors import DeviceMemoryError, ShapeError
from bitlathe.formats.codec import Array
from bitlathe.graph.graph import overwritten
from bitlathe.graph.groups import Group
from bitlathe.graph.plan import Plan
from bitlathe.ir.expr import Buffer, Expr, round_up
from bitlathe.ir.stmt import Parameter
from bitlathe.runtime.device import Allocation, Call, Device, DeviceArray, Stream
from bitlathe.runtime.program import Program
from bitlathe.runtime.sizes import NO_SIZES, check_given, evaluate, row_major_strides, shape_of, sizes_of
from bitlathe.targets.nvidia import Gpu

_ALIGNMENT: Final = 256
_REMEMBERED: Final = 32  # Sets of sizes and addresses.


@cache
def device_of(gpu: Gpu) -> Device:
    if gpu.is_emulated:
        from bitlathe.runtime.emulated import EmulatedDevice  # Neither is needed for a CPU.

        return EmulatedDevice(gpu)
    from bitlathe.runtime.cuda import CudaDevice

    return CudaDevice(gpu)


@dataclass(frozen=True, slots=True)
class _Step:
    group: Group
    parameters: tuple[Parameter, ...]  # The group's own.
    arguments: tuple[Parameter, ...]  # What stands for each of them here.


@dataclass(slots=True)
class _Prepared:
    calls: list[Call]
    replay: Callable[[Stream], None] | None = None


class GpuProgram(Program):
    """An array of the host's is copied for each call. A call with an earlier one's sizes and places is replayed."""

    def __init__(self, plan: Plan, gpu: Gpu) -> None:
        self.device, self._plan, self._regions = device_of(gpu), plan, plan.regions
        self._steps = [_Step(*plan.groups[step.digest], step.parameters) for wave in plan.waves for step in wave]
        self._written = {buffer for group in plan.steps for buffer in group.writes}
        self._overwritten = overwritten(plan.stages.late)  # What these hold before a call need not be copied.
        self._taken = {p for step in self._steps for p in step.arguments if isinstance(p, Buffer)}.difference(
            *plan.regions
        )
        self._unbound = set(self._taken)
        self._bound: dict[Buffer, DeviceArray] = {}
        self._bound_sizes: dict[Expr, int] = {}
        self._copies: dict[Buffer, object] = {}
        self._workspaces: dict[Buffer | None, Allocation] = {}  # The temporaries are under None.
        self._prepared: OrderedDict[tuple[object, ...], _Prepared] = OrderedDict()

    def fork(self) -> Self:
        return type(self)(self._plan, self.device.gpu)

    def free_bytes(self) -> int | None:
        with self.device.current(0):
            return self.device.free_bytes()

    def temporary_bytes(self, sizes: Mapping[Expr, int]) -> int:
        return sum(self._lengths(defaultdict(lambda: 1, sizes)))

    def _lengths(self, sizes: Mapping[Expr, int]) -> list[int]:
        return [round_up(evaluate(region[0].nbytes, sizes), _ALIGNMENT) for region in self._regions]

    def takes(self, buffer: Buffer) -> bool:
        return buffer in self._taken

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
        self,
        arrays: Mapping[Buffer, Array | DeviceArray],
        threads: int = 1,
        stream: Stream = 0,
        sizes: Mapping[Expr, int] = NO_SIZES,
    ) -> None:
        """It returns at once, unless it has results to copy to the host. The host's `threads` play no part."""
        check_given(self._unbound, arrays)
        sizes, device = sizes_of(arrays, {**self._bound_sizes, **sizes}), self.device
        with device.current(stream) as is_captured:
            device.follow(stream)  # Calls share their temporaries.
            try:
                addresses = {buffer: self._placed(buffer, array, stream) for buffer, array in arrays.items()}
                self._launcher(sizes, addresses, stream, is_captured)(stream)
            except DeviceMemoryError:
                self._give_back(stream)
                raise
            finally:
                device.finish(stream)  # After a failure too, since what was queued before it still runs.
            for buffer, array in arrays.items():
                if isinstance(array, np.ndarray) and buffer in self._written:
                    device.download(addresses[buffer], array, stream)

    def _launcher(
        self, sizes: Mapping[Expr, int], addresses: Mapping[Buffer, int], stream: Stream, is_captured: bool
    ) -> Callable[[Stream], None]:
        key = (*sizes.items(), *addresses.items())
        if prepared := self._prepared.get(key):
            self._prepared.move_to_end(key)
            if not prepared.replay and not is_captured and len(prepared.calls) > 1:
                prepared.replay = self.device.record(prepared.calls)
        else:
            prepared = self._prepared[key] = _Prepared(self._calls(sizes, addresses, stream))
            if len(self._prepared) > _REMEMBERED:
                self._prepared.popitem(last=False)
        if is_captured:
            self.device.captured.update(self._workspaces.values(), (call.function for call in prepared.calls))
        return prepared.replay if prepared.replay and not is_captured else partial(self.device.launch, prepared.calls)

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
        self._prepared.clear()

    def _placed(self, buffer: Buffer, array: Array | DeviceArray, stream: Stream) -> int:
        if isinstance(array, np.ndarray):
            device, reused = self.device, self._copies.get(buffer)
            is_read = buffer not in self._overwritten
            array = device.upload(array, stream, reused) if is_read else device.empty_like(array, reused)
            self._copies[buffer] = array.owner
        elif array.address % (16 if buffer.strides is None else array.dtype.itemsize):
            raise ShapeError(f"{buffer.name} is unaligned. Pass a copy.")
        return array.address

    def _calls(self, sizes: Mapping[Expr, int], addresses: Mapping[Buffer, int], stream: Stream) -> list[Call]:
        planned, solved = list[tuple[_Step, Launch, dict[Expr, int]]](), dict[object, list[Launch]]()
        for step in self._steps:
            pairs = zip(step.parameters, step.arguments, strict=True)
            own: dict[Expr, int] = {p: sizes[a] for p, a in pairs if isinstance(p, Expr) and isinstance(a, Expr)}
            if (key := (id(step.group), *own.values())) not in solved:  # A model's layers are solved once.
                solved[key] = launches_of(step.group, partial(evaluate, sizes=own), self.device.gpu)
            planned += [(step, launch, {**own, **launch.sizes}) for launch in solved[key]]

        places = {buffer: array.address for buffer, array in self._bound.items()} | dict(addresses)
        *offsets, total = accumulate(self._lengths(sizes), initial=0)
        start = self._workspace(None, total, stream)
        places |= {buffer: start + at for region, at in zip(self._regions, offsets, strict=True) for buffer in region}
        for buffer in (PARTIALS, TICKETS):
            length = max((own.get(buffer.shape[0], 0) for *_, own in planned), default=0)
            places[buffer] = self._workspace(buffer, length * buffer.dtype.nbytes, stream)
        return [self._call(*each, places) for each in planned]

    def _call(self, step: _Step, launch: Launch, sizes: Mapping[Expr, int], places: Mapping[Buffer, int]) -> Call:
        renamed = {p: a for p, a in zip(step.parameters, step.arguments, strict=True) if isinstance(a, Buffer)}

        def argument(parameter: Parameter) -> int | bytes:
            if not isinstance(parameter, Buffer):
                return sizes.get(parameter, 0)
            if boxes := launch.tensor_maps.get(parameter):
                rows, columns = (evaluate(extent, sizes) for extent in boxes.matrix.shape)
                address, element = places[renamed[boxes.matrix]], boxes.matrix.dtype
                return self.device.tensor_map(address, element.nbytes, (rows, columns), boxes.rows)
            return places[renamed.get(parameter, parameter)]

        blocks, threads = (evaluate(loop.extent, sizes) for loop in grid_loops(launch.kernel))
        if blocks >= MOST_BLOCKS:
            raise ShapeError(f"a kernel would need {blocks:,} blocks, too many for one launch. Take the rows in parts.")
        return Call(self.device.function(launch.kernel), blocks, threads, [*map(argument, launch.kernel.parameters)])

    def _workspace(self, buffer: Buffer | None, nbytes: int, stream: Stream) -> int:
        if buffer not in self._workspaces or self._workspaces[buffer].nbytes < nbytes:
            self._prepared.clear()
            self._workspaces.pop(buffer, None)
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
