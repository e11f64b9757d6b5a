"""Which modules are libraries. The globals that a library's code reads are taken to be its own affair."""

import os
import random
import sys
from functools import lru_cache
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, Final

_TORCH_SAMPLERS: Final = ("rand", "normal", "bernoulli", "multinomial", "poisson")


def is_library(module: object) -> bool:
    """Whether a module, by name, is Python's, Bitlathe's, or in an installed package that does not use Bitlathe."""
    package = str(module).partition(".")[0]
    return package in sys.stdlib_module_names or package == "bitlathe" or _is_foreign(package, len(sys.modules))


def hidden_state(value: Any) -> tuple[Any, ...]:
    """The random generator or the environment behind a library's module or function, if users can set it."""
    if value is random or value is sys.modules.get("numpy.random", random):
        return (value.random,)  # A method of the module's generator.
    if (
        type(value) is BuiltinFunctionType
        and value.__module__ == "torch"
        and value.__name__.startswith(_TORCH_SAMPLERS)
    ):
        return (sys.modules["torch"].default_generator,)
    return (os.environ,) if value is os or value is os.getenv else ()


@lru_cache(maxsize=256)
def _is_foreign(package: str, modules_loaded: int) -> bool:
    """Whether a package is installed and holds nothing of Bitlathe's. Any import may change the answer."""
    if package in ("numpy", "torch"):  # They have too many modules to search.
        return True
    loaded = sys.modules.copy()  # Another thread may be importing, and only copying is atomic.
    modules = [vars(module) for name, module in loaded.items() if module and name.partition(".")[0] == package]
    is_installed = package != "__main__" and any("-packages" in str(each.get("__file__")) for each in modules)
    return is_installed and not any(_is_ours(value) for each in modules for value in each.copy().values())


def _is_ours(value: Any) -> bool:
    kind = type(value)
    module = value.__name__ if kind is ModuleType else (value if kind is FunctionType else kind).__module__
    return str(module).partition(".")[0] == "bitlathe"
