"""A compiled graph: waves of native kernels, and the memory between them."""

import copy
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, Self

import numpy as np

from bitlathe.backends.cpu.table import BoundTable, Launch, Table
from bitlathe.formats.codec import Array
from bitlathe.graph.plan import Repeat
from bitlathe.ir.expr import Buffer, Const, Expr, Size, round_up
from bitlathe.locks import fork_safe_lock
from bitlathe.runtime.device import Stream
from bitlathe.runtime.memory import ALIGNMENT, address, allocate
from bitlathe.runtime.pool import shared_pool
from bitlathe.runtime.program import Arrays, Program, Replay
from bitlathe.runtime.sizes import NO_SIZES, check_given, evaluate, shape_of, sizes_of


class _Arena:
    """The temporaries' memory, which one call at a time has."""

    def __init__(self) -> None:
        self.memory, self.lock = allocate((0,), np.uint8), fork_safe_lock()


class CpuProgram(Program):
    """Every parameter has a slot. A call fills the slots that changed, and copies them into the steps' arguments."""

    def __init__(
        self, waves: Sequence[Sequence[Launch]], regions: Sequence[Sequence[Buffer]], repeats: Sequence[Repeat] = ()
    ) -> None:
        """The temporary buffers in each of `regions` are never live together, and share the memory of its first."""
        self._waves, self._repeats, launches = waves, repeats, [*chain(*waves)]  # They keep the kernels loaded.
        parameters = dict.fromkeys(parameter for launch in launches for parameter in launch.arguments)
        self._slot_of = {parameter: slot for slot, parameter in enumerate(parameters)}
        self._slots = np.array([p.value if isinstance(p, Const) else 0 for p in parameters], np.int64)
        self._table = Table(waves, repeats, self._slot_of, defaultdict(int))
        self._scratch_bytes = max((launch.kernel.scratch_bytes for launch in launches), default=0)
        self._regions = [(region[0].nbytes, [self._slot_of[b] for b in region]) for region in regions]
        self._unbound = {p for p in self._slot_of if isinstance(p, Buffer)}.difference(*regions)
        self._bound: dict[Buffer, Array] = {}  # Keeps alive what the slots point at.
        self._bound_sizes: dict[Expr, int] = {}
        self._checked: tuple[object, dict[Expr, int]] | None = None  # All that the last check read, and its sizes.
        self._arena = _Arena()
        self._placed: tuple[dict[Expr, int], int] | None = None  # The sizes and the arena that the slots are for.

    def fork(self) -> Self:
        with self._arena.lock:
            twin = copy.copy(self)
            twin._slots, twin._bound, twin._unbound = self._slots.copy(), dict(self._bound), set(self._unbound)
        return twin

    def takes(self, buffer: Buffer) -> bool:
        return buffer in self._slot_of

    def bind(self, arrays: Mapping[Buffer, Any]) -> None:
        with self._arena.lock:
            self._bound_sizes = sizes_of(arrays, self._bound_sizes)
            self._attach({buffer: address(array) for buffer, array in arrays.items()})
            self._bound |= arrays
            self._unbound -= arrays.keys()

    def reserve(
        self, state: Sequence[Buffer], huge_pages: bool = False, sizes: Mapping[Expr, int] = NO_SIZES
    ) -> dict[Buffer, Array]:
        self.bind(arrays := {b: allocate(shape_of(b, sizes), b.dtype.numpy, huge_pages) for b in state})
        return arrays

    def __call__(
        self, arrays: Arrays, threads: int = 1, stream: Stream = 0, sizes: Mapping[Expr, int] = NO_SIZES
    ) -> None:
        self.prepared(arrays, threads, sizes)()

    def prepared(
        self, arrays: Mapping[Buffer, Any], threads: int, sizes: Mapping[Expr, int] = NO_SIZES
    ) -> Callable[[], None]:
        check_given(self._unbound, arrays)
        known, checked = {**self._bound_sizes, **sizes}, self._checked
        forms = [(buffer, a.dtype, a.shape, a.strides, a.flags.aligned) for buffer, a in arrays.items()], known
        if checked is None or checked[0] != forms:
            checked = self._checked = forms, sizes_of(arrays, known)
        return partial(self.run_at, {buffer: address(array) for buffer, array in arrays.items()}, threads, checked[1])

    def run_at(self, addresses: Mapping[Buffer, int], threads: int, sizes: Mapping[Expr, int]) -> None:
        """For a caller that has itself checked what lies at these addresses, and knows every size."""
        with self._arena.lock:
            self._attach(addresses)
            if (sizes, len(self._arena.memory)) != self._placed:  # It moves only when it grows.
                self._resize(sizes)
            table = self._table
            table.arguments[table.places] = self._slots[table.sources]
            shared_pool(threads).run(table.rows_at, len(table.rows), self._scratch_bytes)

    def replay(self, arrays: Mapping[Buffer, Any], count: int, is_indirect: bool) -> Replay | None:
        arena, own = self._arena, weakref.ref(self)
        with arena.lock:  # Another thread may have made a call since.
            self._attach({buffer: address(array) for buffer, array in arrays.items()})
            if (sizes := sizes_of(arrays, self._bound_sizes), len(arena.memory)) != self._placed:
                self._resize(sizes)
            table = BoundTable(self._table, self._slots, [*map(self._slot_of.get, arrays)][:count], is_indirect)
            room = len(arena.memory)

        def again(addresses: Iterable[int], threads: int, stream: Stream) -> bool:
            if (program := own()) is None:
                return False
            with (held := program._arena).lock:
                if len(held.memory) != room:  # It has moved.
                    return False
                table.give(*addresses)
                shared_pool(threads).run(table.rows_at, table.steps, program._scratch_bytes)
            return True

        return again

    def temporary_bytes(self, sizes: Mapping[Expr, int]) -> int:
        return sum(self._lengths(defaultdict(lambda: 1, sizes)))

    def _lengths(self, sizes: Mapping[Expr, int]) -> list[int]:
        return [round_up(evaluate(nbytes, sizes), ALIGNMENT) for nbytes, _ in self._regions]

    def _attach(self, addresses: Mapping[Buffer, int]) -> None:
        for buffer, place in addresses.items():
            if buffer in self._slot_of:
                self._slots[self._slot_of[buffer]] = place

    def _resize(self, sizes: Mapping[Expr, int]) -> None:
        self._placed = None  # In case this is interrupted.
        if [evaluate(repeat.count, sizes) for repeat in self._repeats] != self._table.counts:
            self._table = Table(self._waves, self._repeats, self._slot_of, sizes)
        lengths = self._lengths(sizes)
        if sum(lengths) > len(self._arena.memory):
            self._arena.memory = allocate((sum(lengths),), np.uint8, huge_pages=True)
        position = address(self._arena.memory)
        for length, (_, slots) in zip(lengths, self._regions, strict=True):
            self._slots[slots] = position
            position += length
        for symbol, value in sizes.items():
            if isinstance(symbol, Size) and symbol in self._slot_of:
                self._slots[self._slot_of[symbol]] = value
        self._placed = dict(sizes), len(self._arena.memory)
