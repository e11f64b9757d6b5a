"""Making a call again. If its arrays have the forms that they had before, it needs only their addresses."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Final, NamedTuple, TypeAlias

import numpy as np

from bitlathe.frontends.array_libraries import library_of
from bitlathe.frontends.arrays import as_numpy
from bitlathe.frontends.placement import Placement
from bitlathe.ir.expr import Buffer
from bitlathe.runtime.memory import address
from bitlathe.runtime.pool import thread_count
from bitlathe.runtime.program import Program, Replay

_REMEMBERED: Final = 256


class _Call(NamedTuple):
    replay: Replay
    new_result: Callable[[], Any]
    gpu: int | None


Calls: TypeAlias = dict[Hashable, _Call]


def repeated(calls: Calls, key: Hashable, arrays: Sequence[Any], threads: int | None = None) -> Any:
    """The result, or None if no such call is remembered. The `key` is all that it depends on, but for the arrays."""
    try:
        library: Any = library_of(first := arrays[0])
        forms = library.form(first) if len(arrays) == 1 else tuple(map(library.form, arrays))
        replay, new_result, gpu = calls[key, forms]
    except (AttributeError, LookupError, TypeError):
        return None
    addresses = map(library.address, (*arrays, result := new_result()))
    return result if replay(addresses, thread_count(threads), 0 if gpu is None else library.stream(gpu)) else None


def remember(
    calls: Calls,
    key: Hashable,
    arrays: Sequence[Any],
    result: Any,
    place: Placement,
    program: Program,
    given: Mapping[Buffer, Any],
) -> None:
    """Keep a call that was just made, unless it copied an array. `given` starts with the arrays and the result."""
    if (library := library_of(result)) is None or library is not library_of(arrays[0]) or 0 in result.shape:
        return
    if None in (forms := [*map(library.form, arrays)]):
        return
    for array, read in zip(arrays, given.values(), strict=False):
        if isinstance(read, np.ndarray):
            is_own = address(own := as_numpy(array, "an array")) == address(read) and own.dtype == read.dtype
            is_own &= library.is_indirect or library.address(array) == address(read)
        else:
            is_own = library.address(array) == read.address
        if not is_own:
            return
    if replay := program.replay(given, len(arrays) + 1, library.is_indirect):
        if len(calls) >= _REMEMBERED:
            calls.clear()
        dtype = [*given.values()][len(arrays)].dtype
        calls[key, forms[0] if len(forms) == 1 else tuple(forms)] = _Call(
            replay, library.maker(result, tuple(result.shape), dtype), place.gpu
        )
