"""The fast path of a repeated call: if its arrays have the shapes, strides and types of an earlier call's, it skips
every check and runs the same program on their addresses.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from operator import call, itemgetter
from typing import Any, Final, NamedTuple, TypeAlias

import numpy as np

from bitlathe.frontends.array_libraries import Library, library_of
from bitlathe.frontends.arrays import as_numpy
from bitlathe.frontends.placement import Placement
from bitlathe.ir.expr import Buffer
from bitlathe.runtime.memory import address
from bitlathe.runtime.pool import thread_count
from bitlathe.runtime.program import Program, Replay

_REMEMBERED: Final = 256


class Served(NamedTuple):
    """A call that a program has just served."""

    place: Placement
    program: Program
    given: Mapping[Buffer, Any]  # What it ran on: the caller's arrays, the results, and then any others.
    written: Collection[int] = ()  # The positions of the caller's arrays that it changed.
    returned: Callable[[list[Any]], Any] = itemgetter(0)  # What the caller got, from its results.


class _Writes(NamedTuple):
    """Which of a call's arrays it writes. Overlap depends on addresses, so every repeat must check it."""

    positions: Collection[int]
    spans: Sequence[tuple[int, int]]  # The bytes that each array reaches, from its first element.

    def may_overlap(self, starts: Sequence[int]) -> bool:
        spans = [(start + low, start + high) for start, (low, high) in zip(starts, self.spans, strict=True)]
        return any(
            low < spans[at][1] and spans[at][0] < high
            for at in self.positions
            for other, (low, high) in enumerate(spans)
            if other != at
        )


class _Call(NamedTuple):
    replay: Replay
    makers: Sequence[Callable[[], Any]]
    gpu: int | None
    returned: Callable[[list[Any]], Any]
    writes: _Writes | None
    held: Sequence[Any]  # The 0-d arrays that hold its numbers. The replay has only their addresses.


Calls: TypeAlias = dict[Hashable, _Call]


def repeated(calls: Calls, key: Hashable, arrays: Sequence[Any], threads: int | None = None) -> Any:
    """Repeat a remembered call, or return NotImplemented. The `key` is all that it depends on, but for the arrays."""
    try:
        library: Any = library_of(first := arrays[0])
        forms = library.form(first) if len(arrays) == 1 else tuple(map(library.form, arrays))
        replay, makers, gpu, returned, writes, _ = calls[key, forms]
    except (AttributeError, LookupError, TypeError):  # An unknown library or call, or a key that has no hash.
        return NotImplemented
    if writes and writes.may_overlap([*map(library.start, arrays)]):
        return NotImplemented
    results, threads = [*map(call, makers)], thread_count(threads)
    addresses = map(library.address, (*arrays, *results))
    if gpu is None:
        has_run = library.on_threads(threads, replay, addresses, threads, 0)
    else:
        has_run = replay(addresses, threads, library.stream(gpu))
    if not has_run:
        return NotImplemented
    if writes:
        library.note_written([arrays[at] for at in writes.positions])
    return returned(results)


def remember(calls: Calls, key: Hashable, arrays: Sequence[Any], results: Sequence[Any], served: Served) -> None:
    """Remember a call for `repeated`, unless it had to copy or convert one of its arrays."""
    library = library_of(arrays[0]) if arrays else None
    if library is None or any(library_of(result) is not library or 0 in result.shape for result in results):
        return
    given, count = [*served.given.values()], len(arrays) + len(results)
    if None in (forms := [*map(library.form, arrays)]):
        return
    if not all(_is_read_in_place(library, *pair) for pair in zip(arrays, given, strict=False)):
        return
    if replay := served.program.replay(served.given, count, library.is_indirect):
        if len(calls) >= _REMEMBERED:
            calls.clear()
        pairs = zip(results, given[len(arrays) :], strict=False)
        makers = [library.maker(result, tuple(result.shape), read.dtype) for result, read in pairs]
        writes = _Writes(served.written, [*map(_span, given[: len(arrays)])]) if served.written else None
        numbers = [each for each in given[count:] if not each.shape]
        remembered = _Call(replay, makers, served.place.gpu, served.returned, writes, numbers)
        calls[key, forms[0] if len(forms) == 1 else tuple(forms)] = remembered


def _is_read_in_place(library: Library, array: Any, read: Any) -> bool:
    if not isinstance(read, np.ndarray):
        return bool(library.start(array) == read.address)
    return library.start(array) == address(read) and as_numpy(array, "an array").dtype == read.dtype


def _span(array: Any) -> tuple[int, int]:
    reaches = [(extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True) if extent]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + array.dtype.itemsize
