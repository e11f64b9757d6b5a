"""Calling a function or a kernel again, when only the contents of its arrays have changed."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import ref

from bitlathe.frontends.array_libraries import library_of
from bitlathe.frontends.arrays import is_array
from bitlathe.frontends.kernels.snapshots import Snapshot
from bitlathe.frontends.kernels.writer import is_writing
from bitlathe.frontends.repeats import Calls, Served, remember, repeated
from bitlathe.frontends.trace import is_tracing, wants_interpreter
from bitlathe.frontends.weight import Weight
from bitlathe.lang.interface import Interface


class Call(NamedTuple):
    """A call that may be repeated. Its key is taken before it runs, since tracing may change what a function reads."""

    calls: Calls
    key: Hashable
    arrays: Mapping[int | str, Any]  # By position or keyword.

    def again(self) -> Any:
        return repeated(self.calls, self.key, [*self.arrays.values()])

    def remember(self, interface: Interface, results: Sequence[Any], served: Served, written: Collection[str]) -> None:
        parameters, buffers = [*interface.signature.parameters], interface.buffers
        own = [parameters[place] if isinstance(place, int) else place for place in self.arrays]
        names = [name for name, buffer in buffers.items() if not buffer.format]
        if {*own} != {*names} - interface.numbers or len({*buffers.values()}) < len(buffers):
            return  # An array came from a default, or the code was compiled for two names of one array.
        entries = [*served.given.items()]  # Those of `names` come first, under buffers that may have strides.
        first = [*(entries[names.index(name)] for name in own), *((b, served.given[b]) for b in interface.results)]
        given, positions = dict([*first, *entries]), [*map(own.index, written)]
        served = served._replace(given=given, written=positions, returned=interface.returned)
        remember(self.calls, self.key, [*self.arrays.values()], results, served)


class Repeats:
    """The remembered calls of one function, kernel or procedure."""

    def __init__(self, function: Callable[..., Any] | None) -> None:
        self._function, self._reads_arrays = function, False
        self._calls: Calls = {}

    def described(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], target: str | None, grid: Hashable = ()
    ) -> Call | None:
        """The call, or None if it depends on the elements of a captured array or will not run natively."""
        if self._reads_arrays or is_tracing() or is_writing() or wants_interpreter():
            return None
        arrays, weights, constants = dict[int | str, Any](), [], dict[str, Any]({"": self._function, "target": target})
        for place, value in dict[int | str, Any]([*enumerate(args), *kwargs.items()]).items():
            if library_of(value):
                arrays[place] = value
            elif type(value) is Weight:
                weights.append((place, ref(value)))  # So no key keeps a weight alive.
            elif is_array(value):
                return None
            else:
                constants[str(place)] = value
        state = Snapshot(constants, of_reads=True)
        if state.has_arrays:
            self._reads_arrays = True
            return None
        return Call(self._calls, (state.structure, (*arrays, *weights, *constants), grid), arrays)

    def again(self, args: Sequence[Any], kwargs: Mapping[str, Any], target: str | None, grid: Hashable = ()) -> Any:
        """What the call returns, or NotImplemented if none like it is remembered."""
        call = self.described(args, kwargs, target, grid) if self._calls else None
        return call.again() if call else NotImplemented
