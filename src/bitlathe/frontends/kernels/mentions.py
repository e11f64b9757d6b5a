"""The globals, captured variables and modules that a function's bytecode mentions, with their present values."""

import dis
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from importlib.util import resolve_name
from types import CodeType, FunctionType, ModuleType
from typing import Any, Final, NamedTuple

MISSING: Final = object()  # The value of a name that is not bound.

_GLOBAL: Final = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_CAPTURED: Final = {"LOAD_DEREF", "STORE_DEREF", "DELETE_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_ATTRIBUTE: Final = {"LOAD_ATTR", "LOAD_METHOD"}
_DYNAMIC: Final = {"globals", "eval", "exec"}  # With these, code can reach any global.


class Mention(NamedTuple):
    """A dotted name, followed as far as no code need run. `a.b.f()` gives "a.b", the value of `a.b`, and "f"."""

    name: str
    value: Any
    attribute: str | None = None


class _Path(NamedTuple):
    """A variable, and the attributes that the code takes of it straight away."""

    is_global: bool
    names: tuple[str, ...]


def mentions(function: FunctionType, scope: Mapping[str, Any]) -> Iterator[Mention]:
    """What a function and the functions nested in it mention. Globals are looked up in `scope`."""
    (paths, imports), captured = _scanned(function.__code__), captured_by(function)
    for is_global, (name, *attributes) in paths:
        value = (scope if is_global else captured).get(name, MISSING)
        if value is MISSING and name in _DYNAMIC:
            yield from (Mention(*item) for item in dict(scope).items() if not item[0].startswith("__"))
        yield _followed(name, value, attributes)
    for name in imports:
        with suppress(ImportError):  # A relative import outside any package.
            yield Mention(name, sys.modules.get(resolve_name(name, scope.get("__package__")), MISSING))


def captured_by(function: FunctionType) -> dict[str, Any]:
    """The present values of the variables in a function's closure."""
    captured = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has not been assigned yet.
            captured[name] = cell.cell_contents
    return captured


def dictionary_of(value: Any) -> Mapping[str, Any]:
    """An object's `__dict__`, if it has one, found without running any `__getattr__` or `__getattribute__`."""
    try:
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def _followed(name: str, value: Any, attributes: list[str]) -> Mention:
    for attribute in attributes:
        is_stored = attribute in dictionary_of(value) and not hasattr(type(value), attribute)
        if not (isinstance(value, ModuleType) or (is_stored and not isinstance(value, type))):
            return Mention(name, value, attribute)
        value = getattr(value, attribute, MISSING)
        name = f"{name}.{attribute}"
    return Mention(name, value)


@lru_cache(maxsize=4096)
def _scanned(code: CodeType) -> tuple[tuple[_Path, ...], tuple[str, ...]]:
    """The paths that the code starts from a global or a captured variable, and the modules that it imports."""
    paths, imports, is_open = list[_Path](), list[str](), False
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for position, each in enumerate(instructions):
        if is_open and each.opname in _ATTRIBUTE:
            paths[-1] = _Path(paths[-1].is_global, (*paths[-1].names, each.argval))
        elif is_open := each.opname in _GLOBAL | _CAPTURED:
            paths.append(_Path(each.opname in _GLOBAL, (each.argval,)))
        elif each.opname == "IMPORT_NAME":
            imports.append("." * instructions[position - 2].argval + each.argval)
    for inner_paths, inner_imports in (_scanned(each) for each in code.co_consts if isinstance(each, CodeType)):
        paths += inner_paths
        imports += inner_imports
    outside = (path for path in paths if path.is_global or path.names[0] in code.co_freevars)
    return tuple(dict.fromkeys(outside)), tuple(dict.fromkeys(imports))
