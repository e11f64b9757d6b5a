"""The code of a graph's kernels, as text."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Final

from bitlathe.analysis.access_patterns import Sizes
from bitlathe.codegen import machine
from bitlathe.codegen.dump import Dump
from bitlathe.codegen.pipeline import llvm_module
from bitlathe.errors import BitlatheError
from bitlathe.graph.backend import Backend
from bitlathe.graph.groups import Group
from bitlathe.ir.printer import show
from bitlathe.ir.stmt import Kernel
from bitlathe.targets.nvidia import Gpu

STAGES: Final = ("ir", "llvm", "asm")


def listing(groups: Iterable[Group], sizes: Sizes, backend: Backend, stage: str) -> str:
    """Every kernel's code, under its group's name."""
    if stage not in STAGES:
        raise BitlatheError(f"cannot emit {stage!r:.40}. Use one of {', '.join(STAGES)}.")
    kernels = [(group.name, kernel) for group in groups for kernel in backend.kernels(group, sizes)]
    parts, target, comment = [], backend.target, ";" if stage == "llvm" else "#"
    if isinstance(target, Gpu) and stage == "asm" and kernels:
        return _ptx_module(kernels, target)
    for name, kernel in kernels:
        text = show(kernel) if stage == "ir" else llvm_module(kernel, target, Dump(kernel.name))[0]
        parts.append(f"{comment} {name}\n{machine.assembly(text, target) if stage == 'asm' else text}")
    return "\n\n".join(parts)


def _ptx_module(kernels: Sequence[tuple[str, Kernel]], gpu: Gpu) -> str:
    """One module, which `ptxas` takes whole. Its kernels are numbered, since their names repeat."""
    numbered = [(name, replace(kernel, name=f"{kernel.name}_{at}")) for at, (name, kernel) in enumerate(kernels)]
    first, *others = (llvm_module(kernel, gpu, Dump(kernel.name))[0] for _, kernel in numbered)
    text = machine.assembly(first, gpu, others)
    for name, kernel in numbered:
        entry, comment = f".visible .entry {kernel.name}(", name.encode("unicode_escape").decode()  # PTX is ASCII.
        text = text.replace(entry, f"// {comment}\n{entry}")
    return text
