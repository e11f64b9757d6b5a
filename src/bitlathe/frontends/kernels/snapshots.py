"""Snapshots of the Python state that a user's code can reach.

Python runs once, while a kernel is traced. So compiled code is valid only while that state is as it was, and the body
of a run-time loop or branch must leave it as it was found. Both are decided by comparing two snapshots.

The walk starts from named values. It follows containers, attributes, classes, and what functions mention, and it sees
into objects that are written in C through the pickle protocol. It does not follow the code of libraries.
"""

import ctypes
import gc
import marshal
import sys
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from functools import cached_property  # noqa: TID251 - Users' classes have it.
from itertools import chain
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, Final, TypeAlias

import numpy as np

from bitlathe.frontends.kernels.libraries import hidden_state, is_library
from bitlathe.frontends.kernels.mentions import MISSING, Mention, dictionary_of, mentions

# A hashable token for a value itself, and the values that it holds. A part that is a `Mention` has a name of its own.
_Description: TypeAlias = tuple[object, Iterable[Any]]

_SCALARS: Final = frozenset({type(None), bool, int, float, complex, str, bytes})
_ROUTINES: Final = frozenset({FunctionType, np.ufunc, type(np.sum)})
# Instances of these packages' classes are immutable values, or else are known by their identity.
_OWN: Final = ("bitlathe.frontends.", "bitlathe.schedule.", "bitlathe.formats.", "bitlathe.lang.")


class Namespace(dict[str, Any]):
    """The variables of a kernel that is being read. The reader itself accounts for their being bound again."""


class _Identity(int):
    """An object's `id`. It keeps the object alive, so that no other can take it."""

    value: object


def _identity(value: object) -> _Identity:
    (token := _Identity(id(value))).value = value
    return token


class Snapshot:
    """The state that some named values reach. Equal `structure` means equal types and values, arrays' elements aside.

    A snapshot `of_reads` leaves out the items of a list that the code only appends to.
    """

    def __init__(self, roots: Mapping[str, Any], of_reads: bool = False, earlier: "Snapshot | None" = None) -> None:
        self._of_reads, self._root_count = of_reads, len(roots)
        self._namespaces: dict[int, dict[str, Any]] = earlier._namespaces if earlier else {}
        self._arrays: dict[int, Any] = {}  # The bytes of each array, by its position in the walk.
        self._owners: list[tuple[str, type]] = []  # For each position, the nearest value above it that has a name.
        self._positions: dict[int, int] = {}
        tokens = list[object]()
        queue: list[tuple[tuple[str, type], Any]] = [((name, type(value)), value) for name, value in roots.items()]
        for owner, value in queue:  # Breadth first. The queue keeps temporaries alive, and so their ids apart.
            position = len(tokens)
            if type(value) is Mention:
                is_log = of_reads and type(value.value) is list and value.attribute == "append"
                owner, value = (value.name, type(value.value)), None if is_log else value.value
            self._owners.append(owner)
            if type(value) in _SCALARS:
                tokens.append(marshal.dumps(value, 2))  # It tells 2 from 2.0, 1 from True and 0.0 from -0.0.
            elif type(value) in _ROUTINES and _is_fixed(value):
                tokens.append(value)
            elif (first := self._positions.setdefault(id(value), position)) != position:
                tokens.append(first)
            else:
                token, parts = self._described(value)
                length = len(queue)
                queue += ((owner, part) for part in parts)
                tokens.append((token, len(queue) - length))
        self.structure = tuple(tokens)

    @property
    def has_arrays(self) -> bool:
        return bool(self._arrays)

    def reaches(self, value: object) -> bool:
        return id(value) in self._positions

    def freeze(self) -> "Snapshot":
        """Copy the elements of its arrays, which until now it only refers to."""
        self._arrays = {position: bytearray(elements) for position, elements in self._arrays.items()}
        return self

    def change(self, later: "Snapshot") -> tuple[str, type] | None:
        """The name and type of a value that differs between this frozen snapshot and a later one, if any does."""
        if self.structure != later.structure:
            pairs = zip(self._owners, self.structure, later.structure, strict=False)
            return next(owner for owner, before, after in pairs if before != after)
        return next((self._owners[at] for at, before in self._arrays.items() if before != later._arrays[at]), None)

    def _described(self, value: Any) -> _Description:
        kind = type(value)
        if kind in (tuple, list, set, frozenset, dict):
            items = [*chain.from_iterable(value.items())] if kind is dict else [*value]
            return ((kind, marshal.dumps(items, 2)), ()) if _SCALARS.issuperset(map(type, items)) else (kind, items)
        if kind is FunctionType:
            return self._function(value)
        if issubclass(kind, ModuleType):
            return _identity(value), hidden_state(value) if is_library(value.__name__) else _members(value)
        if issubclass(kind, type):
            return _identity(value), () if is_library(value.__module__) else [*_members(value), *value.__bases__]
        if kind is MethodType:
            return kind, (value.__self__, value.__func__)
        if kind is BuiltinFunctionType:
            owner = None if isinstance(value.__self__, ModuleType) else value.__self__
            return (value.__module__, value.__qualname__), (owner, *hidden_state(value))
        # The type of a ctypes array is shared, and is named after whichever module made it first.
        if kind.__module__.startswith(_OWN) and not isinstance(value, ctypes.Array):
            wrapped = dictionary_of(value).get("__wrapped__")
            return (kind, value) if _is_hashable(value) else _identity(value), (wrapped,) if wrapped else ()
        if value is MISSING or kind in (object, CodeType, FrameType) or value is sys.stdout or value is sys.stderr:
            return _identity(value), ()
        token, parts = self._library_state(value)
        return token, parts if is_library(kind.__module__) else (kind, *self._attributes(value), *parts)

    def _function(self, function: FunctionType) -> _Description:
        scope = function.__globals__
        if isinstance(scope, Namespace):
            scope = self._namespaces.setdefault(id(scope), dict(scope))
        elif is_library(scope.get("__name__")) and len(self._owners) > self._root_count:
            return _identity(function), (*vars(function).values(), *hidden_state(function))
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        return function.__code__, (*mentions(function, scope), *defaults, *chain(*vars(function).items()))

    def _attributes(self, instance: Any) -> Iterator[Any]:
        """The names and values in the dictionary and the slots of an instance of a user's class."""
        kind = type(instance)
        slots = (slot for base in kind.__mro__ if "__slots__" in vars(base) for slot in _slots_of(base))
        for slot in slots:
            with suppress(AttributeError):  # It is empty.
                yield from (slot.__get__(instance), slot.__name__)
        for name, value in dictionary_of(instance).items():
            # Filling a cache is no side effect.
            if self._of_reads or not isinstance(getattr(kind, name, None), cached_property):
                yield from (name, value)

    def _library_state(self, value: Any) -> _Description:
        """What an object holds by virtue of the library's class that it has, or inherits from."""
        base = next(base for base in type(value).__mro__ if is_library(base.__module__) and _has_state(base))
        if base is object:
            return None, ()
        if issubclass(base, np.ndarray):
            if value.dtype.hasobject:
                return (base, value.shape), value.flat
            self._arrays[len(self._owners) - 1] = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
            return (base, value.dtype, value.shape), dictionary_of(value).values()
        if issubclass(base, np.generic | np.dtype):
            return (base, value.dtype, value.tobytes()) if isinstance(value, np.generic) else (base, value), ()
        if base is np.ufunc:  # One from `np.frompyfunc` refers to a user's function.
            return _identity(value), gc.get_referents(value)
        if base is GeneratorType:  # Its referents are its variables, and the iterators of its open loops.
            return (base, value.gi_frame and value.gi_frame.f_lasti), gc.get_referents(value)
        if base is ContextVar:
            return base, (value.get(MISSING),)
        if issubclass(base, weakref.ref):
            return base, (value(),)
        with suppress(TypeError, ValueError):  # Memory that it lends, as a ctypes array or an mmap does.
            self._arrays[len(self._owners) - 1] = memoryview(value).tobytes()
        try:
            return base, _pickled_state(value, base)
        except Exception:  # Each class refuses in its own way.
            # Nothing shows how far such an iterator has come, so it differs even from itself.
            return (object(), ()) if isinstance(value, Iterator) else (_identity(value), gc.get_referents(value))


def _is_fixed(routine: Any) -> bool:
    """Whether a function is NumPy's or Bitlathe's own, and so reads nothing that a user can change."""
    return str(getattr(routine, "__module__", "")).partition(".")[0] in ("numpy", "bitlathe")


def _pickled_state(value: Any, base: type) -> Iterable[Any]:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        elements = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        return str(value.dtype), (*value.shape,), elements, value.grad if value.is_leaf else None
    with warnings.catch_warnings(action="ignore") if isinstance(value, Iterator) else nullcontext():
        reduced = base.__reduce_ex__(value, 4)  # type: ignore[call-arg]
    if isinstance(reduced, str):  # The name of a global.
        return reduced, getattr(value, "__wrapped__", None)
    return *reduced[:3], *(items and [*items] for items in reduced[3:5])


def _members(holder: type | ModuleType) -> list[Any]:
    """The attributes of a class or module, without Python's own records, such as `__slotnames__` and `_abc_impl`."""
    return [
        Mention(f"{holder.__name__}.{name}", value)
        for name, value in vars(holder).copy().items()
        if isinstance(value, FunctionType) or not name.startswith(("__", "_abc_"))
    ]


def _slots_of(kind: type) -> Iterator[Any]:
    return (member for member in vars(kind).values() if type(member) is MemberDescriptorType)


def _has_state(kind: type) -> bool:
    """Whether a library's class is more than a mixin, such as `ABC`, `Generic` or `Iterator`."""
    return kind.__module__ not in ("abc", "collections.abc", "typing") or kind is object


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
