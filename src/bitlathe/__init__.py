"""Bitlathe: a hardware-aware tensor compiler for low-precision deep learning.

The names in `__all__` are public. Every submodule but `lang`, `torch` and `sim.ptx` is internal.
"""

import importlib as _importlib
import sys as _sys
import typing as _typing

if _sys.platform == "win32":
    raise ImportError("Bitlathe does not run on Windows. Use it under WSL 2, or on Linux or macOS.")

if _typing.TYPE_CHECKING:
    from bitlathe.errors import BitlatheError
    from bitlathe.exporting.export import export
    from bitlathe.formats.codebooks import Codebook, Radix, Tables, Trellis
    from bitlathe.formats.elements import Float, Int, Table
    from bitlathe.formats.format import Format
    from bitlathe.formats.functions import Function
    from bitlathe.frontends.einsum import einsum
    from bitlathe.frontends.linear import linear
    from bitlathe.frontends.weight import from_codes, quantize
    from bitlathe.llm.calibration.quantize import quantize_model
    from bitlathe.llm.llm import LLM
    from bitlathe.report.explain import explain
    from bitlathe.targets.target import Level, Target

__all__ = [
    "LLM",
    "BitlatheError",
    "Codebook",
    "Float",
    "Format",
    "Function",
    "Int",
    "Level",
    "Radix",
    "Table",
    "Tables",
    "Target",
    "Trellis",
    "einsum",
    "explain",
    "export",
    "from_codes",
    "linear",
    "quantize",
    "quantize_model",
]

# Imported on first use, so that the command line can answer an interrupt before NumPy and LLVM have loaded.
_HOMES = {
    "LLM": "llm.llm",
    "BitlatheError": "errors",
    "Codebook": "formats.codebooks",
    "Float": "formats.elements",
    "Format": "formats.format",
    "Function": "formats.functions",
    "Int": "formats.elements",
    "Level": "targets.target",
    "Radix": "formats.codebooks",
    "Table": "formats.elements",
    "Tables": "formats.codebooks",
    "Target": "targets.target",
    "Trellis": "formats.codebooks",
    "einsum": "frontends.einsum",
    "explain": "report.explain",
    "export": "exporting.export",
    "from_codes": "frontends.weight",
    "linear": "frontends.linear",
    "quantize": "frontends.weight",
    "quantize_model": "llm.calibration.quantize",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'bitlathe' has no attribute {name!r}")
    globals()[name] = getattr(_importlib.import_module(f"bitlathe.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
