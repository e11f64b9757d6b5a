"""The compiled forms of a user's function, each reused only while all that the function can read is as it was."""

from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache
from typing import Any, Final, Generic, TypeVar

from bitlathe.errors import BitlatheError
from bitlathe.frontends.arrays import is_array
from bitlathe.frontends.kernels.snapshots import Snapshot
from bitlathe.frontends.under_torch import noting_reads

REMEMBERED: Final = 64  # Compiled forms of one function.

Built = TypeVar("Built")


class Specialisations(Generic[Built]):
    """A cache of `build(constants, *key)`, by the key and by the state of the constant arguments and the function.

    The elements of the arrays in that state are compared, but are no part of the key. So a captured array that changes
    at every call replaces one entry, and does not fill the cache with its copies.
    """

    def __init__(self, function: Callable[..., Any], build: Callable[..., Built]) -> None:
        self._function, self._build = function, build
        self._entry: Callable[..., list[tuple[Snapshot, Built]]] = lru_cache(REMEMBERED)(lambda *key: [])

    def __call__(self, constants: Mapping[str, Any], *key: Hashable) -> Built:
        for name, value in constants.items():
            _require_constant(name, value)
        state = state_of(self._function, constants)
        for before, built in (entry := self._entry(state.structure, *key)):
            if not before.change(state):
                return built
        # It is frozen first, so a function that changes what it reads, as by drawing random numbers, is traced again.
        entry[:] = [(state.freeze(), built := self._build(constants, *key))]
        return built


class Origin:
    """The function that a procedure was traced from, and the Python state that became part of its loops."""

    def __init__(self, function: Callable[..., Any], constants: Mapping[str, Any]) -> None:
        self.function, self._names = function, [*constants]
        self._state = state_of(function, constants).freeze()

    def require_unchanged(self, arguments: Mapping[str, Any]) -> None:
        if change := self._state.change(state_of(self.function, {name: arguments[name] for name in self._names})):
            raise BitlatheError(f"this procedure was made for another {change[0]}. Make one for its present value.")


def state_of(function: Callable[..., Any], constants: Mapping[str, Any]) -> Snapshot:
    """All that tracing a function with these constant arguments can read."""
    with noting_reads():
        return Snapshot({"version of its function": function, **constants}, of_reads=True)


def _require_constant(name: str, value: Any) -> None:
    if isinstance(value, tuple):
        for item in value:
            _require_constant(name, item)
    elif is_array(value) or isinstance(value, list):
        raise BitlatheError(f"{name} holds a {type(value).__name__}. Pass an array by itself, or a tuple of constants.")
