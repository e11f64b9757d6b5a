"""Bitlathe: a hardware-aware tensor compiler for low-precision deep learning.

The names in `__all__` are public. Every submodule but `lang`, `torch` and `sim.ptx` is internal.
"""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from bitlathe.errors import BitlatheError
    from bitlathe.exporting.export import export
    from bitlathe.formats.elements import Float, Int, Table
    from bitlathe.formats.format import Format
    from bitlathe.frontends.einsum import einsum
    from bitlathe.frontends.linear import linear
    from bitlathe.frontends.weight import quantize
    from bitlathe.llm.llm import LLM
    from bitlathe.report.explain import explain
    from bitlathe.targets.target import Level, Target

__all__ = [
    "LLM",
    "BitlatheError",
    "Float",
    "Format",
    "Int",
    "Level",
    "Table",
    "Target",
    "einsum",
    "explain",
    "export",
    "linear",
    "quantize",
]

# Imported on first use, so that the command line can answer an interrupt before NumPy and LLVM have loaded.
_HOMES = {
    "LLM": "llm.llm",
    "BitlatheError": "errors",
    "Float": "formats.elements",
    "Format": "formats.format",
    "Int": "formats.elements",
    "Level": "targets.target",
    "Table": "formats.elements",
    "Target": "targets.target",
    "einsum": "frontends.einsum",
    "explain": "report.explain",
    "export": "exporting.export",
    "linear": "frontends.linear",
    "quantize": "frontends.weight",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'bitlathe' has no attribute {name!r}")
    globals()[name] = getattr(_importlib.import_module(f"bitlathe.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
